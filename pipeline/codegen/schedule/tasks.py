"""The scheduled form of a model: buffers, and the tasks that read and write them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from graphkiln.pipeline.codegen.ir.scalars import Scalar
from graphkiln.pipeline.codegen.ir.tensor import Tensor
from graphkiln.pipeline.codegen.ir.trace import Step
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim, Shape, Variable
from graphkiln.pipeline.graph.dtypes import BFLOAT16, DType
from graphkiln.pipeline.graph.model import Node
from graphkiln.pipeline.graph.terms import walk


@dataclass(eq=False)
class Buffer:
    """The memory of one tensor, which others may share. The tensor's kind says where it is."""

    tensor: Tensor
    rewritten: bool = False  # Some of its elements are written more than once.
    reuses: "Buffer | None" = None  # A dead buffer that this one overwrites in place.
    is_narrow: bool = False  # It holds a float32 tensor in bfloat16.

    @property
    def dtype(self) -> DType:
        return BFLOAT16 if self.is_narrow else self.tensor.dtype

    @property
    def home(self) -> "Buffer":
        return self.reuses or self


@dataclass(frozen=True)
class Place:
    """Where a tensor's elements lie. Offsets and strides count elements."""

    buffer: Buffer
    offset: Dim
    strides: Shape

    def address(self, index: Sequence[Dim]) -> Dim:
        return _address(tuple(index), self.strides) + self.offset


@lru_cache(maxsize=1 << 10)
def _address(index: tuple[Dim, ...], strides: Shape) -> Dim:
    return dims.total(i * stride for i, stride in zip(index, strides, strict=True))


class Load(Scalar):
    """`Load(dtype, buffer, address)`."""

    buffer: Buffer
    address: Dim

    def derive(self) -> None:
        self.dtype, self.buffer, self.address = self.args
        self.loads = True


@dataclass(eq=False)
class LoopTask:
    """Nested loops, outermost first, around one store."""

    loops: tuple[Variable, ...]
    buffer: Buffer
    address: Dim
    value: Scalar
    nodes: list[Node]
    combine: str | None = None
    ordered: bool = False
    # With these, `value` is reduced by `combine`, inside all the loops but the innermost.
    reduced: tuple[Variable, ...] = ()
    stream: int = 0

    @property
    def loads(self) -> list[Load]:
        terms = walk([self.value, self.address], stop=lambda term: not term.loads)
        return [term for term in terms if isinstance(term, Load)]

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for load in self.loads))

    @property
    def writes(self) -> list[Buffer]:
        return [self.buffer]


@dataclass(eq=False)
class StepTask:
    """Any other step, with the places of its operands and results."""

    step: Step
    operands: list[Place] = field(default_factory=list)
    results: list[Place] = field(default_factory=list)
    stream: int = 0

    @property
    def nodes(self) -> list[Node]:
        return [self.step.node]

    @property
    def reads(self) -> list[Buffer]:
        return [place.buffer for place in self.operands]

    @property
    def writes(self) -> list[Buffer]:
        return [place.buffer for place in self.results]


Task = LoopTask | StepTask


def step_of(task: Task) -> Step | None:
    return task.step if isinstance(task, StepTask) else None
