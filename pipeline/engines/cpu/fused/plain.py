"""The fused operators that call no kernel family themselves."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Tensor
from graphkiln.pipeline.engines.fused import Fused, T
from graphkiln.pipeline.graph.dtypes import INT32, DType
from graphkiln.pipeline.ops.normalisation import group_normalization_by_group
from graphkiln.pipeline.ops.softmax import log_softmax


@dataclass(frozen=True)
class ByteTable(Fused[T]):
    x: T
    table: Sequence[int]  # Starts with the result for the least byte.
    to: DType

    def lower(self: "ByteTable[Tensor]") -> Tensor:
        results, least = ir.constant(self.table, self.to), self.x.dtype.limits[0]
        return ir.pointwise(lambda code: results[ir.lookup(code.cast(INT32) - least, 256)], self.x)


@dataclass(frozen=True)
class LogSoftmax(Fused[T]):
    x: T
    axis: int

    def lower(self: "LogSoftmax[Tensor]") -> Tensor:
        return log_softmax(self.x, axis=self.axis)


@dataclass(frozen=True)
class GroupNormalization(Fused[T]):
    x: T
    scale: T  # One for each group; so too the bias.
    bias: T
    groups: int
    epsilon: float

    def lower(self: "GroupNormalization[Tensor]") -> Tensor:
        return group_normalization_by_group(
            self.x, self.scale, self.bias, num_groups=self.groups, epsilon=self.epsilon
        )
