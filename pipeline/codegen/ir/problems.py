"""Work that a lowering states, and leaves to the engine: a product, a convolution, a sort."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from typing import ClassVar

from graphkiln.pipeline.codegen.ir.calls import Opaque
from graphkiln.pipeline.codegen.ir.scalars import Scalar
from graphkiln.pipeline.codegen.ir.tensor import Index, Tensor
from graphkiln.pipeline.codegen.ir.trace import current_trace
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Expr, Shape
from graphkiln.pipeline.graph.dtypes import DType
from graphkiln.pipeline.graph.model import Arithmetic

TensorType = tuple[DType, Shape]


@dataclass(frozen=True)
class Problem:
    """A subclass holds the operands and the attributes, and says nothing about any CPU.

    Its lowering has checked them, since shape inference runs no solver.
    """

    calls_kernel: ClassVar[bool] = True  # If not, its node may share loops with its neighbours.

    def results(self) -> Sequence[TensorType]:
        raise NotImplementedError

    def loops(self) -> Tensor | None:
        """Return the first result as plain loops, if it is to be folded when it can be."""
        return None

    @property
    def key(self) -> str:
        """The operator, the types and the sizes. Fields with `repr=False` are left out."""
        return _spell(self)


@dataclass(frozen=True)
class FloatProducts(Problem):
    """Sums of products of floats. `solve` gives such a problem its node's arithmetic."""

    arithmetic: Arithmetic = field(default=Arithmetic.FP32, kw_only=True)


class Solution(Tensor):
    """A problem's result.

    A lowering must decide alike during shape inference and during the build, so it cannot see
    what computes this. It becomes a view of `source` when the scheduler rewrites it.
    """

    def __init__(self, kind: TensorType, source: Tensor | None) -> None:
        super().__init__(*kind)
        self.source = source
        self.loops: Tensor | None = None
        self._connected = False

    def at(self, index: Index) -> Scalar:
        return self.source[index] if self._connected and self.source else super().at(index)

    def rewrite(self, change: object) -> None:
        self._connected = True


def solve(problem: Problem) -> Tensor:
    """Return a problem's only result."""
    (result,) = solve_all(problem)
    return result


def solve_all(problem: Problem) -> list[Tensor]:
    if isinstance(problem, FloatProducts) and (permitted := current_trace().node.arithmetic):
        problem = replace(problem, arithmetic=permitted)
    kinds, loops = problem.results(), problem.loops()
    sources: Sequence[Tensor | None] = [None] * len(kinds)
    if solver := current_trace().solver:
        sources = solver(problem)
    elif problem.calls_kernel:
        Opaque([])  # It stands for the call that the build will make.
    solutions = [Solution(*pair) for pair in zip(kinds, sources, strict=True)]
    solutions[0].loops = loops
    return list(solutions)


def _spell(item: object) -> str:
    """A free size is spelled as its typical value, since names differ from model to model."""
    match item:
        case Tensor():
            return f"{item.dtype}{_spell(item.shape)}"
        case Expr():
            return f"~{dims.typical(item)}"
        case list() | tuple():
            return f"[{','.join(map(_spell, item))}]"
        case Enum() | DType():
            return item.name
        case _ if is_dataclass(item):
            given = (f.name for f in fields(item) if f.repr and getattr(item, f.name) != f.default)
            parts = (f"{name}={_spell(getattr(item, name))}" for name in given)
            return f"{type(item).__name__}({' '.join(parts)})"
    return repr(item)
