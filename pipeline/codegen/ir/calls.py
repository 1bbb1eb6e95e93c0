"""Steps that are not loops: calls into the kernel library, and numbers read at run time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from graphkiln.pipeline.codegen.ir.tensor import Map, Tensor, counters
from graphkiln.pipeline.codegen.ir.trace import Step
from graphkiln.pipeline.graph.dims import Dim, Shape, Symbol
from graphkiln.pipeline.graph.dtypes import DType

Strides = tuple[str | None, ...]
"""For each axis, the argument that takes its stride in elements, or None if it must be dense:
1 for the last axis, else the next axis's stride times its size. () means dense throughout."""


@dataclass(frozen=True)
class CName:
    """An identifier from a kernel's header, such as an enumerator. Never a model's text."""

    text: str


Field = Dim | float | CName


class _OperandView(Map):
    """It gets no layout of its own, whatever it reads: a copy made for a kernel is row-major."""

    is_view = True


class Operand:
    """A tensor that a kernel reads. It is copied only if its layout does not fit `strides`.

    With `narrow_flag`, the kernel also takes a float32 tensor that is stored in bfloat16, and that
    argument tells it so. `rounds` says that it would round the elements to bfloat16 itself.
    """

    def __init__(
        self,
        name: str,
        tensor: Tensor,
        strides: Strides = (),
        narrow_flag: str = "",
        rounds: bool = False,
    ) -> None:
        self.name, self.narrow_flag, self.rounds = name, narrow_flag, rounds
        self.view: Map = _OperandView(tensor.shape, lambda *index: tensor[index])
        self.strides = strides or (None,) * tensor.rank
        self.broadcast_axes: set[int] = set()  # Their stride is 0, and the view has one entry.

    def drop_broadcasts(self) -> None:
        """Shrink a view that is to be copied, where the kernel can repeat it by a stride of 0."""
        view = self.view
        for axis, _ in enumerate(takewhile(bool, self.strides)):
            if view.shape[axis] != 1 and view.index[axis] not in view.body.variables:
                view.shape = (*view.shape[:axis], 1, *view.shape[axis + 1 :])
                self.broadcast_axes.add(axis)
        view.index = counters(view.shape)


@dataclass(frozen=True)
class Out:
    """A tensor that a kernel fills. With named strides it can be written into a larger one."""

    name: str
    dtype: DType
    shape: Shape
    strides: Strides = ()
    overwrites: str = ""  # An operand of the same layout whose memory it may take, if that is dead.
    narrow_flag: str = ""  # As for an operand.


class Opaque(Step):
    """A step that needs its operands in memory, and leaves its results there."""

    def __init__(self, operands: Iterable[Operand]) -> None:
        super().__init__()
        self.operands = list(operands)
        self.results: list[Result] = []


class Result(Tensor):
    def __init__(self, maker: Opaque, out: Out) -> None:
        super().__init__(out.dtype, out.shape)
        self.maker = maker
        self.name = out.name
        self.strides = out.strides or (None,) * self.rank
        self.overwrites, self.narrow_flag = out.overwrites, out.narrow_flag
        maker.results.append(self)


class Call(Opaque):
    def __init__(
        self, kernel: str, operands: Iterable[Operand], fields: Mapping[str, Field], flops: Dim
    ) -> None:
        super().__init__(operands)
        self.kernel = kernel
        self.fields = fields
        self.flops = flops


class Bind(Opaque):
    """Gives symbols the values of elements of an int64 tensor, by their flat positions."""

    def __init__(self, tensor: Tensor, symbols: Mapping[int, Symbol]) -> None:
        super().__init__([Operand("source", tensor)])
        self.symbols = symbols


class Input(Tensor):
    """One of the model's inputs."""

    def __init__(self, number: int, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self.number = number


class Copy(Map):
    """A dense copy that is made where it stands, whoever reads it."""

    is_view = False

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, lambda *index: tensor[index])


class Output(Copy):
    """One of the model's outputs."""

    def __init__(self, number: int, tensor: Tensor) -> None:
        super().__init__(tensor)
        self.number = number


def call(
    kernel: str,
    operands: Sequence[Operand],
    outs: Sequence[Out],
    fields: Mapping[str, Field],
    *,
    flops: Dim = 0,
) -> list[Tensor]:
    """Call `kiln_<kernel>`, which <kernel>.h declares, and return the outs.

    Names are members of `kiln_<kernel>_arguments`, and may be nested: "epilogue.bias".
    """
    step = Call(kernel, operands, fields, flops)
    return [Result(step, out) for out in outs]
