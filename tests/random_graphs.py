"""Seeded random graphs, checked against ONNX Runtime.

    python -m tests.random_graphs COUNT [FIRST_SEED]

A size is a number, or a name that stands for one: equal names mean equal sizes.
"""

import math
import random
import sys
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.kernel_harness import guarded
from tests.support import build, normal, reference

FREE = ("N", "M")
SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 8, 12, 16, 17, 33)
MAX_ELEMENTS = 40_000
TYPICAL = 9


class Tensor(NamedTuple):
    name: str
    shape: tuple


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes, self.inputs, self.constants, self.tensors = [], [], [], []
        self.count = 0
        self.dynamic, self.empty = self.chance(0.5), self.chance(0.12)

    def model(self):
        self.tensors.append(self.input([self.size() for _ in range(self.random.randint(0, 4))]))
        steps = self.random.randint(2, 14)
        while len(self.tensors) <= steps:
            x = self.tensors[-1] if self.chance(0.65) else self.random.choice(self.tensors)
            y = self.random.choice(STEPS)(self, x)
            if y is not None and elements(y.shape) <= MAX_ELEMENTS:
                self.tensors.append(y)
        chosen = [y for y in self.tensors[1:-1] if self.chance(0.2)] + self.tensors[-1:]
        outputs = [helper.make_tensor_value_info(y.name, TensorProto.FLOAT, None) for y in chosen]
        graph = helper.make_graph(self.nodes, "g", self.inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    def feeds(self):
        sizes = {name: self.random.choice((1, 2, 3, 5, 8, 19)) for name in FREE}
        if self.empty and self.chance(0.4):
            sizes[self.random.choice(FREE)] = 0
        feeds = {}
        for info in self.inputs:
            shape = [sizes.get(d.dim_param, d.dim_value) for d in info.type.tensor_type.shape.dim]
            feeds[info.name] = np.asarray(normal(*shape, seed=self.random.randrange(2**30)))
        return feeds

    def chance(self, odds):
        return self.random.random() < odds

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def size(self):
        if self.dynamic and self.chance(0.35):
            return self.random.choice(FREE)
        return 0 if self.empty and self.chance(0.2) else self.random.choice(SIZES)

    def derived(self, size, function):
        return function(size) if isinstance(size, int) else self.name("size")

    def is_filled(self, size):
        return size > 0 if isinstance(size, int) else size in FREE and not self.empty

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def input(self, shape):
        name = self.name("x")
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return Tensor(name, tuple(shape))

    def constant(self, values, dtype=np.int64):
        name = self.name("c")
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def weights(self, *shape, scale=1.0):
        return self.constant(normal(*shape, seed=self.count) * scale, np.float32)

    def operand(self, shape):
        """Return an earlier tensor of this shape, a new input or a constant."""
        earlier = [t for t in self.tensors if t.shape == tuple(shape)]
        if earlier and self.chance(0.6):
            return self.random.choice(earlier)
        if all(isinstance(size, int) for size in shape) and self.chance(0.6):
            return Tensor(self.weights(*shape), tuple(shape))
        if all(isinstance(size, int) or size in FREE for size in shape):
            return self.input(shape)
        return self.random.choice(earlier) if earlier else None

    def node(self, op, inputs, shape=(), **attributes):
        names = [x.name if isinstance(x, Tensor) else x for x in inputs]
        self.nodes.append(helper.make_node(op, names, [self.name("t")], **attributes))
        return Tensor(self.nodes[-1].output[0], tuple(shape))


def elements(shape):
    return math.prod(size if isinstance(size, int) else TYPICAL for size in shape)


def with_size(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def unary(g, x):
    ops = ["Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Erf", "Gelu", "LeakyRelu", "HardSwish"]
    return g.node(g.random.choice([*ops, "Identity", "HardSigmoid", "Softplus"]), [x], x.shape)


def binary(g, x):
    kept = x.shape[g.random.randint(0, len(x.shape)) if g.chance(0.4) else 0 :]
    shape = [1 if g.chance(0.2) else g.size() if n == 1 and g.chance(0.3) else n for n in kept]
    if (y := g.operand(shape)) is None:
        return None
    padded = [1] * (len(x.shape) - len(shape)) + shape
    both = [b if a == 1 else a for a, b in zip(x.shape, padded, strict=True)]
    op = g.random.choice(["Add", "Add", "Sub", "Mul", "Max", "Min", "Where"])
    operands = g.random.sample([x, y], 2)
    return g.node(op, [g.node("Less", operands)] * (op == "Where") + operands, both)


def transpose(g, x):
    order = g.random.sample(range(len(x.shape)), len(x.shape))
    return g.node("Transpose", [x], [x.shape[n] for n in order], perm=order) if order else None


def merge_axes(g, x):
    if len(x.shape) < 2:
        return None
    axis = g.random.randrange(len(x.shape) - 1)
    a, b = x.shape[axis : axis + 2]
    sizes = g.node("Shape", [x])
    pair = g.node("Slice", [sizes, g.constant([axis]), g.constant([axis + 2])])
    middle = g.node("ReduceProd", [pair]) if g.empty or g.chance(0.5) else g.constant([-1])
    parts = [g.node("Shape", [x], end=axis), middle, g.node("Shape", [x], start=axis + 2)]
    both = a * b if isinstance(a, int) and isinstance(b, int) else g.name("size")
    shape = (*x.shape[:axis], both, *x.shape[axis + 2 :])
    return g.node("Reshape", [x, g.node("Concat", parts, axis=0)], shape, allowzero=int(g.empty))


def split_axis(g, x):
    size = x.shape[axis := g.axis(x)] if 0 < len(x.shape) < 5 else None
    if not isinstance(size, int) or size == 0:
        return None
    factor = g.random.choice([n for n in range(1, size + 1) if size % n == 0])
    parts = [g.node("Shape", [x], end=axis), g.constant([factor, size // factor])]
    target = g.node("Concat", [*parts, g.node("Shape", [x], start=axis + 1)], axis=0)
    shape = with_size(x.shape, axis, factor, size // factor)
    return g.node("Reshape", [x, target], shape, allowzero=int(g.empty))


def unsqueeze(g, x):
    axis = g.random.randint(0, len(x.shape))
    shape = (*x.shape[:axis], 1, *x.shape[axis:])
    return g.node("Unsqueeze", [x, g.constant([axis])], shape) if len(shape) < 6 else None


def cut(g, x):
    if not x.shape:
        return None
    axis, step = g.axis(x), g.random.choice([1, 1, 1, 2, 3, -1, -2])
    start, end = g.random.choice([0, 0, 1, -3]), g.random.choice([2**63 - 1, 2**63 - 1, -1, 5])
    start, end = (start, end) if step > 0 else (-1, -(2**63))
    size = g.derived(x.shape[axis], lambda n: len(range(n)[start:end:step]))
    bounds = [g.constant([n]) for n in (start, end, axis, step)]
    return g.node("Slice", [x, *bounds], with_size(x.shape, axis, size))


def concatenate(g, x):
    if not x.shape:
        return None
    axis = g.axis(x)
    others = [g.operand(with_size(x.shape, axis, g.size()) if g.chance(0.5) else x.shape)]
    parts = [part for part in (x, *others, *[unary(g, x)] * g.chance(0.4)) if part]
    g.random.shuffle(parts)
    sizes = [part.shape[axis] for part in parts]
    size = sum(sizes) if all(isinstance(n, int) for n in sizes) else g.name("size")
    return g.node("Concat", parts, with_size(x.shape, axis, size), axis=axis)


def gather(g, x):
    size = x.shape[axis := g.axis(x)] if x.shape else None
    if not isinstance(size, int) or size == 0:
        return None
    shape = g.random.choice([(), (1,), (3,), (2, 5)])
    indices = np.random.default_rng(g.count).integers(-size, size, shape)
    return g.node("Gather", [x, g.constant(indices)], with_size(x.shape, axis, *shape), axis=axis)


def pad(g, x):
    if not x.shape:
        return None
    axis, before, after = g.axis(x), g.random.randint(0, 2), g.random.randint(0, 3)
    inputs = [x, g.constant([before, after]), g.constant(0.5, np.float32), g.constant([axis])]
    size = g.derived(x.shape[axis], lambda n: n + before + after)
    return g.node("Pad", inputs, with_size(x.shape, axis, size))


def expand(g, x):
    like = g.operand([g.size() if n == 1 else n for n in x.shape])
    return like and g.node("Expand", [x, g.node("Shape", [like])], like.shape)


def reduce(g, x):
    if not x.shape:
        return None
    axes, keep = g.random.sample(range(len(x.shape)), g.axis(x) + 1), g.chance(0.6)
    # The mean of nothing is not defined.
    filled = all(g.is_filled(x.shape[n]) for n in axes)
    op = g.random.choice(
        ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"][: 4 if filled else 1]
    )
    shape = [1 if n in axes else size for n, size in enumerate(x.shape) if keep or n not in axes]
    y = g.node(op, [x, g.constant(axes)], shape, keepdims=int(keep))
    return g.node("Sub", [x, y], x.shape) if keep and g.chance(0.4) else y


def along_axis(g, x):
    if not x.shape:
        return None
    if g.chance(0.3):
        return g.node("CumSum", [x, g.constant(g.axis(x))], x.shape, reverse=int(g.chance(0.5)))
    bounded = g.node("Tanh", [x], x.shape)
    if g.chance(0.5) and isinstance(size := x.shape[-1], int) and size:
        return g.node("LayerNormalization", [bounded, g.weights(size)], x.shape, epsilon=0.01)
    return g.node(g.random.choice(["Softmax", "LogSoftmax"]), [bounded], x.shape, axis=g.axis(x))


def matmul(g, x):
    if not x.shape:
        return None
    batch = x.shape[:-2] if g.chance(0.3) else ()
    w = g.operand([*batch, x.shape[-1], g.size()])
    return w and g.node("MatMul", [x, w], (*x.shape[:-1], w.shape[-1]))


def window(g, x):
    if len(x.shape) not in (3, 4) or not isinstance(channels := x.shape[1], int):
        return None
    if not all(map(g.is_filled, x.shape)):
        return None
    rank, reach, stride = (
        len(x.shape) - 2,
        g.random.choice([0, 1, 1, 2]),
        g.random.choice([1, 1, 2]),
    )
    kernel = [2 * reach + 1] * rank
    form = {"kernel_shape": kernel, "pads": [reach] * 2 * rank, "strides": [stride] * rank}
    space = [n if stride == 1 else g.derived(n, lambda n: -(-n // 2)) for n in x.shape[2:]]
    if g.chance(0.25):
        op = g.random.choice(["MaxPool", "AveragePool"])
        return g.node(op, [x], (*x.shape[:2], *space), **form)
    group = g.random.choice([1, 1, *(n for n in (2, channels) if channels % n == 0)])
    count = group * g.random.choice([1, 1, 2] if group > 2 else [1, 3, 8, 16, 20])
    scale = (channels // group * math.prod(kernel)) ** -0.5
    inputs = [x, g.weights(count, channels // group, *kernel, scale=scale), g.weights(count)]
    return g.node(
        "Conv", inputs[: 2 + g.chance(0.7)], (x.shape[0], count, *space), group=group, **form
    )


STEPS = [
    *[unary, binary, binary, binary, transpose, transpose, merge_axes, split_axis, unsqueeze, cut],
    *[concatenate, gather, pad, expand, reduce, reduce, along_axis, matmul, window, window, window],
]


def check_seed(seed):
    """Compare one graph at up to three shapes, and return how many ONNX Runtime could run."""
    generator = Generator(seed)
    model = generator.model()
    cases = []
    for feeds in [generator.feeds() for _ in range(3 if generator.dynamic else 1)]:
        try:
            cases.append((feeds, reference(model, feeds)))
        except Exception:  # It refuses some empty tensors, and a 0 in a Reshape can misfit.
            continue
    if not cases:
        return 0
    with build(model) as compiled:
        for feeds, wanted in cases:
            fenced = {name: guarded(x, front=bool(seed % 2)) for name, x in feeds.items()}
            results = compiled.run(fenced).values()
            for (name, want), have in zip(wanted.items(), results, strict=True):
                scale = max(np.abs(want).max(initial=0), 1)
                assert have.shape == want.shape, f"{name}: {have.shape}, not {want.shape}"
                np.testing.assert_allclose(have, want, rtol=0, atol=2e-4 * scale, err_msg=name)
    return len(cases)


def main(count, seed=0):
    agreed = failed = unchecked = 0
    while agreed + failed < count:
        try:
            ran = check_seed(seed) > 0
            agreed, unchecked = agreed + ran, unchecked + (not ran)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error).strip()[:300]}", flush=True)
            if count == 1:
                print(onnx.printer.to_text(Generator(seed).model())[-3000:])
                raise
        seed += 1
    print(f"{agreed} agreed, {failed} failed; ONNX Runtime could not run {unchecked} more")
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
