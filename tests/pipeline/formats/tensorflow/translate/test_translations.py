"""Each translation against TensorFlow's own kernel. One model holds many, to compile once."""

from dataclasses import replace

import numpy as np
import pytest

from graphkiln import GraphKilnError
from graphkiln.pipeline.formats.tensorflow.translate import TRANSLATIONS
from graphkiln.runtime.frameworks.tensorflow import find_operator
from tests.support import kernels, normal
from tests.tensorflow_harness import build, check, freeze, spec, tf

raw = tf.raw_ops
AWKWARD = np.array([-np.inf, -7.5, -2.5, -1, -0.5, 0, 0.5, 1.5, 2.5, 3, 9, np.inf, np.nan], "f")


def ints(*values):
    return np.array(values, np.int32)


def test_every_translation_names_its_outputs_as_tensorflow_does():
    for op, translation in TRANSLATIONS.items():
        arguments = [argument.name for argument in find_operator(op).output_arg]
        if len(arguments) > 1:
            assert list(translation.results[: len(arguments)]) == arguments, op


def test_unary_operators_at_awkward_values():
    names = """Abs Acos Asinh Atan Ceil Cos Elu Erf Erfc Exp Expm1 Floor Log Log1p Neg Reciprocal
        Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Softplus Softsign Sqrt Square Tanh
        LeakyRelu"""

    def model(x):
        def apply(name):
            return getattr(raw, name)(**{find_operator(name).input_arg[0].name: x})

        results = {name: apply(name) for name in [*names.split(), "IsNan", "IsInf", "IsFinite"]}
        return results | {"tail": tf.math.log(tf.math.erfc(x[6:11])), "gelu": tf.nn.gelu(x[1:-2])}

    check(model, {"x": AWKWARD})


def test_division_rounds_down_and_the_remainder_has_the_divisors_sign():
    def model(a, b):
        x, y = tf.cast(a, tf.float32) * 0.5, tf.cast(b, tf.float32)
        return {
            "floor": a // b,
            "mod": a % b,
            "real_floor": x // y,
            "real_mod": x % y,
            "cut": tf.truncatediv(a, b),
            "rest": tf.truncatemod(a, b),
            "whole": tf.cast(x, "int64"),
            "safe": tf.math.divide_no_nan(y, x),
            "zero": tf.math.multiply_no_nan(y / x, x),
            "power": a ** tf.abs(b),
            "gap": tf.math.squared_difference(x, y),
            "sum": tf.add_n([x, y, x]),
            "logic": (a != b) & ~(a < b) | (a >= 7),
            "clip": tf.clip_by_value(x, -1, 2),
            "buckets": raw.Bucketize(input=x, boundaries=[-1.0, 0.0, 3.5]),
            "rows": raw.Select(condition=a[:2] > 0, x=tf.stack([x, y]), y=tf.stack([y, x])),
        }

    check(model, {"a": ints(7, -7, 7, -7, 6, 0), "b": ints(2, 2, -2, -2, -3, 5)})


def test_reductions_and_positions():
    def model(x):
        reducers = ("sum", "mean", "max", "min", "prod", "euclidean_norm")
        results = {name: getattr(tf.math, f"reduce_{name}")(x, [0, -1]) for name in reducers}
        values, indices = tf.math.top_k(tf.round(x), 3)
        return results | {
            "all": tf.reduce_all(x > -1, 1, True),
            "any": tf.reduce_any(x > 2),
            "none": tf.reduce_sum(x, []),
            "argmax": tf.argmax(tf.round(x), 1),
            "argmin": tf.argmin(x, -1, tf.int32),
            "nan": tf.argmax(tf.sqrt(x), 2),
            "values": values,
            "indices": indices,
            "cumsum": tf.cumsum(x, 1, True, True),
            "softmax": tf.nn.log_softmax(x),
            "where": tf.where(x > 1),
        }

    check(model, {"x": normal(3, 4, 11)})


def random_index(rng, shape):
    def entry(size):
        def bound():
            return None if rng.random() < 0.3 else int(rng.integers(-size - 2, size + 3))

        whole = slice(bound(), bound(), int(rng.choice([1, 1, 2, -1, -3])))
        return int(rng.integers(-size, size)) if rng.random() < 0.25 else whole

    entries = [entry(size) for size in shape]
    first, last = sorted(rng.integers(0, len(shape) + 1, 2))
    entries[first:last] = [...] if rng.random() < 0.5 else entries[first:last]
    for _ in range(rng.integers(3)):
        entries.insert(rng.integers(len(entries) + 1), None)
    return tuple(entries)


@pytest.mark.parametrize("free", [(), (0, 1, 2)], ids=["fixed", "free"])
def test_strided_slices_with_every_mask(free):
    rng = np.random.default_rng(len(free))
    indices = [random_index(rng, (3, 4, 5)) for _ in range(24)]
    cases = [{"x": normal(3, 4, 5)}, *([{"x": normal(6, 5, 7)}] if free else [])]
    check(lambda x: {f"{n:02}": x[index] for n, index in enumerate(indices)}, *cases, free=free)


def test_moving_elements_under_a_free_batch():
    def model(x, ids):
        n = tf.shape(x)[0]
        return {
            "reshape": tf.reshape(x, [n, -1]),
            "squeeze": tf.squeeze(tf.expand_dims(x, -2), [2]),
            "stack": tf.stack(tf.unstack(x, axis=1)[::-1], -1),
            "split": tf.concat(tf.split(x, [1, -1, 2], 2)[::-1] + tf.split(x, 2, -1)[:1], 2),
            "slice": tf.slice(x, [0, 1, 2], [-1, 2, -1]),
            "reverse": tf.reverse(tf.transpose(x, [2, 0, 1]), [0, -1]),
            "sequence": tf.reverse_sequence(x, ids[:, 0], seq_axis=2, batch_axis=0),
            "pad": tf.pad(x, [[1, 0], [0, 2], [1, 1]], constant_values=3),
            "reflect": tf.pad(x, [[0, 0], [3, 1], [0, 2]], "REFLECT"),
            "symmetric": tf.pad(x, [[1, 0], [4, 1], [0, 0]], "SYMMETRIC"),
            "tile": tf.tile(ids, [2, 3]) + tf.size(x) + tf.rank(x),
            "fill": tf.fill([n, 2], 7) + tf.range(n)[:, None] + tf.ones_like(ids),
            "broadcast": tf.broadcast_to(x[:, :1], tf.shape_n([x, -x])[0]),
            "gather": tf.gather(x, ids, axis=2),
            "batched": tf.gather(x, ids, axis=2, batch_dims=1),
            "points": tf.gather_nd(x[0], ids),
            "scatter": tf.scatter_nd(ids, x[:, 0, 0], [4, 4]),
            "update": tf.tensor_scatter_nd_update(x[0], ids[:1], [9.0]),
            "one_hot": tf.one_hot(ids * 2 - 1, 4, axis=1),
            "band": tf.linalg.band_part(x, 1, 0),
        }

    ids = ints([0, 3], [2, 1], [2, 1])
    check(
        model, {"x": normal(3, 4, 6), "ids": ids}, {"x": normal(1, 4, 6), "ids": ids[:1]}, free=[0]
    )


def test_an_index_that_tensorflow_refuses_fails_the_run():
    graph = freeze(lambda ids: {"y": tf.gather([1.0, 2.0], ids)}, spec(ints(0, 0), "ids"))
    with build(graph) as model:
        for ids, cause in (ints(0, -1), "is negative"), (ints(2, 0), "outside"):
            with pytest.raises(GraphKilnError, match=cause):
                model.run({"ids": ids})


def test_matrix_products_and_attention():
    w = normal(16, 2, 8)

    def model(x):
        heads = tf.einsum("abc,cde->abde", x, w)
        weights = tf.nn.softmax(tf.einsum("aecd,abcd->acbe", heads * 0.3, heads))
        return {
            "attention": tf.einsum("acbe,aecd->abcd", weights, tf.tanh(heads)),
            "left_weights": tf.einsum("cde,abc->eab", w, x),
            "diagonal": tf.einsum("...ii->...i", x[:, :5, :5]),
            "outer": tf.einsum("a,b->ba", x[0, 0], x[0, :, 0]),
            "adjoint": tf.matmul(x, x[:1], adjoint_b=True),
            "transposed": tf.matmul(x[0], x[0], transpose_a=True),
        }

    description = check(model, {"x": normal(2, 6, 16)}, {"x": normal(1, 9, 16)}, free=[0, 1])
    assert "attention" in kernels(description.gears[0])


@pytest.mark.parametrize("free", [(), (0, 1, 2)], ids=["fixed", "free"])
def test_windows_pad_as_tensorflow_does(free):
    w, depthwise = normal(3, 2, 4, 6), normal(3, 3, 4, 2)

    def model(x):
        explicit = [[0, 0], [2, 0], [1, 3], [0, 0]]
        grown = tf.shape(x) * [1, 2, 2, 1] + [0, 0, 0, 2]
        return {
            "same": tf.nn.conv2d(x, w, 2, "SAME"),
            "dilated": tf.nn.conv2d(x, w, 1, "VALID", dilations=2),
            "explicit": tf.nn.conv2d(x, w, [1, 2], explicit),
            "depthwise": tf.nn.depthwise_conv2d(x, depthwise, [1, 2, 2, 1], "SAME"),
            "atrous": tf.nn.atrous_conv2d(x, w, 2, "SAME"),
            "transposed": tf.nn.conv2d_transpose(x, w.transpose(0, 1, 3, 2), grown, 2, "SAME"),
            "max": tf.nn.max_pool2d(x, 3, 2, "SAME"),
            "padded": tf.nn.max_pool2d(
                tf.pad(tf.nn.relu(x), [[0, 0], [1, 2], [0, 1], [0, 0]]), 3, 2, "VALID"
            ),
            "average": tf.nn.avg_pool2d(x, [3, 2], 2, "SAME"),
        }

    cases = [{"x": normal(1, 8, 7, 4)}, *([{"x": normal(2, 5, 10, 4)}] if free else [])]
    check(model, *cases, free=free)


def test_normalising_and_resizing_images():
    scale, offset, mean = (normal(4, seed=seed) for seed in range(3))

    def model(x):
        modes = {
            "plain": {},
            "corners": {"align_corners": True},
            "centres": {"half_pixel_centers": True},
        }
        resizers = {"linear": raw.ResizeBilinear, "nearest": raw.ResizeNearestNeighbor}
        results = {
            f"{name}_{mode}": resize(images=x, size=[14, 5], **flags)
            for name, resize in resizers.items()
            for mode, flags in modes.items()
        }
        norm = tf.compat.v1.nn.fused_batch_norm
        return results | {
            "double": tf.image.resize(x, [12, 16], "nearest"),
            "given": norm(x, scale, offset, mean, abs(mean), is_training=False)[0],
            "own": norm(x, scale, offset, is_training=True)[0],
            "lrn": tf.nn.lrn(x, 1, 2.0, 0.3, 0.75),
            "shuffle": tf.nn.depth_to_space(x, 2),
            "unshuffle": tf.nn.space_to_depth(x, 2),
            "volume": tf.nn.max_pool3d(
                tf.nn.conv3d(x[None], normal(2, 2, 2, 4, 3), [1] * 5, "SAME"), 2, 1, "VALID"
            ),
        }

    check(model, {"x": normal(2, 6, 8, 4)})


def test_a_residual_block_in_nhwc_is_only_its_convolutions():
    first, second, statistic = normal(3, 3, 16, 16), normal(1, 1, 16, 16), abs(normal(16))

    def model(x):
        y = tf.nn.conv2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), first, 1, "VALID")
        y = tf.compat.v1.nn.fused_batch_norm(y, *[statistic] * 4, is_training=False)[0]
        y = tf.nn.bias_add(tf.nn.conv2d(tf.nn.relu6(y), second, 1, "SAME"), statistic)
        return {"y": tf.nn.silu(tf.nn.batch_normalization(y, *[statistic] * 4, 1e-3) + x)}

    gear = check(model, {"x": normal(1, 6, 6, 16)}).gears[0]
    assert len([kernel for kernel in kernels(gear) if not kernel.startswith("loop")]) == 2
    assert len(kernels(gear)) <= 3  # At most a copy into the caller's buffer.


def test_a_declined_node_runs_in_tensorflow_with_the_reason():
    def model(x, axis):
        return {"y": tf.exp(tf.ensure_shape(tf.reduce_sum(x, axis, keepdims=True), [None, None]))}

    feeds = {"x": normal(2, 3), "axis": np.int32(1)}
    placed = {p.node: p for p in check(model, feeds, fallback=True).gears[0].placements}
    assert placed["Sum"].engine == "framework"
    assert "its axes must be" in placed["Sum"].refusals[0]
    assert placed["Exp"].engine == "native"


def test_an_invalid_node_is_blamed_on_the_model_and_a_faulty_translation_on_us(monkeypatch):
    graph = freeze(lambda x: {"y": tf.argmax(x, 0)}, tf.TensorSpec([2, 3], name="x"))
    with monkeypatch.context() as patch, pytest.raises(GraphKilnError, match="GraphKiln has a bug"):
        patch.setitem(
            TRANSLATIONS,
            "ArgMax",
            replace(TRANSLATIONS["ArgMax"], function=lambda *inputs, output_type: inputs[9]),
        )
        build(graph, fallback=True)
    axis = next(node for node in graph.node if node.op == "Const")
    axis.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([0, 1]))
    with pytest.raises(GraphKilnError, match=r"ArgMax node 'ArgMax' cannot run\. TensorFlow says"):
        build(graph)


@pytest.mark.parametrize("mode", ["align_corners", "half_pixel_centers", None])
@pytest.mark.parametrize("free", [(), (1, 2)])
def test_a_resized_picture_gives_tensorflows_bytes(mode, free):
    def model(x):
        resized = raw.ResizeBilinear(images=x, size=[37, 19], **({mode: True} if mode else {}))
        return {"y": tf.cast(resized, tf.uint8)}

    noise = np.random.default_rng(0).integers(0, 256, (1, 24, 26, 3), np.uint8)
    check(model, {"x": noise}, {"x": np.full_like(noise, 255)}, free=free)
