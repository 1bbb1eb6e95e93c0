"""The problems that matrix products state."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.graph.dims import Dim, Shape
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT8, INT32, UINT8
from graphkiln.pipeline.ops.epilogues import NO_EPILOGUE, Codes, Epilogue
from graphkiln.pipeline.ops.rounded_rows import Smoothing


@dataclass(frozen=True)
class MatrixProduct(ir.FloatProducts):
    """`a @ b` in float32, for operands of two or more axes. `b` may be of a narrow type."""

    a: Tensor
    b: Tensor
    constant: bool  # `b` is one matrix, which can be packed at compile time.
    sums: Tensor = field(repr=False)  # The result, as loops.

    def results(self) -> list[ir.TensorType]:
        return [(FLOAT32, self.sums.shape)]

    def loops(self) -> Tensor:
        return self.sums


@dataclass(frozen=True)
class Part:
    """Some columns of a product: `alpha * x @ ((weights - zero_points) * scales) + beta * bias`."""

    weights: Tensor  # [depth, columns]
    scales: Tensor | None = None  # One, or one for each column; so too the zero points.
    zero_points: Tensor | None = None  # Only for `IntegerLinear`.
    bias: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0

    @property
    def columns(self) -> int:
        columns = self.weights.shape[1]
        assert isinstance(columns, int)
        return columns

    def biases(self) -> Tensor:
        """Return what is added to each column."""
        bias = ir.reshape(self.bias, [self.bias.size]) if self.bias else ir.full([], 0, FLOAT32)
        return ir.broadcast_to(bias if self.beta == 1 else bias * self.beta, [self.columns])


@dataclass(frozen=True)
class ConstantProduct(ir.Problem):
    """The last axis of `x` times constant matrices, side by side."""

    x: Tensor
    parts: Sequence[Part]
    residual: Tensor | None = None
    epilogue: Epilogue = NO_EPILOGUE

    def __post_init__(self) -> None:
        depth = self.parts[0].weights.shape[0]
        ir.require_equal(self.x.shape[-1], depth, "its matrices' inner sizes")
        if self.x.dtype not in (FLOAT32, INT8, UINT8):
            raise TypeError(f"Cannot multiply {self.x}")
        for part in self.parts:
            part.biases()  # Requires them to fit, while the user can still be told which node.

    @property
    def shape(self) -> Shape:
        return (*self.x.shape[:-1], sum(part.columns for part in self.parts))


@dataclass(frozen=True)
class FloatLinear(ConstantProduct, ir.FloatProducts):
    """In float32."""

    item_rows: Dim = 0  # Runs of so many rows belong to one batch item; 0 keeps every row apart.

    def results(self) -> list[ir.TensorType]:
        return [(FLOAT32, self.shape)]


@dataclass(frozen=True)
class IntegerLinear(ConstantProduct):
    """In 8 bits. A float32 `x` gets DynamicQuantizeLinear, or with `smoothing`, RoundRows.

    The result is the int32 sums. If the parts have scales it is
    float32, or with `codes`, which take the place of a residual and an epilogue, bytes.
    """

    scale: Tensor | None = None
    zero_point: Tensor | None = None
    codes: Codes | None = None
    smoothing: Smoothing[Tensor] | None = None
    sums: Tensor | None = field(default=None, repr=False)  # The result, as loops.

    def results(self) -> list[ir.TensorType]:
        if self.codes:
            return [(INT8 if self.codes.signed else UINT8, self.shape)]
        return [(FLOAT32 if self.parts[0].scales else INT32, self.shape)]

    def loops(self) -> Tensor | None:
        return self.sums
