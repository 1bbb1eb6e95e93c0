"""Products with constant matrices, which are packed at compile time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import CName, Field, Operand, Tensor
from graphkiln.pipeline.engines.cpu.kernels.gemm import strassen
from graphkiln.pipeline.engines.cpu.kernels.gemm.packing import STORAGES, may_be_fast, pack_weights
from graphkiln.pipeline.engines.cpu.kernels.integer_gemm.packing import Codes, pack_integer_weights
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import Activation, Epilogue
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, INT8, INT32, UINT8, Array, DType

_NO_EPILOGUE = Epilogue()
_ANY_SIZE = (2,)  # Stands for the shape of an array that only a kernel reads.
_INTEGER_INPUTS = {
    FLOAT32: "KILN_QUANTIZE_DYNAMICALLY",
    UINT8: "KILN_UNSIGNED_BYTES",
    INT8: "KILN_SIGNED_BYTES",
}

_Arguments = tuple[Any, Any, Any, float]
"""A part's weights, scales, zero points and alpha. A packing gets its tensors as arrays."""


@dataclass(frozen=True)
class Part:
    """Some columns of a product: `alpha * x @ ((weights - zero_points) * scales) + beta * bias`."""

    weights: Tensor  # [depth, columns]
    scales: Tensor | None = None  # One, or one for each column; so too the zero points.
    zero_points: Tensor | None = None  # Only for `integer_linear`.
    bias: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0

    @property
    def columns(self) -> int:
        columns = self.weights.shape[1]
        assert isinstance(columns, int)
        return columns


def linear(
    x: Tensor,
    parts: Sequence[Part],
    *,
    residual: Tensor | None = None,
    epilogue: Epilogue = _NO_EPILOGUE,
    item_rows: Dim = 0,
    twins: Sequence[Tensor] = (),
) -> Tensor:
    """Multiply the last axis of a float32 `x` by the parts, side by side.

    Runs of `item_rows` rows belong to one batch item; 0 keeps every row apart.
    """
    depth = ir.require_equal(x.shape[-1], parts[0].weights.shape[0], "its matrices' inner sizes")
    a = ir.reshape(x, [dims.product(x.shape[:-1]), depth])
    operands = [Operand("a", a, ("a_stride", None))]
    operands += [Operand(name, array) for name, array in float_weights(parts).items()]
    storage = CName(f"KILN_{STORAGES[parts[0].weights.dtype.name].name}")
    fields: dict[str, Field] = {"storage": storage, "item_rows": item_rows}
    return _call("gemm", x, parts, operands, fields, residual, epilogue, FLOAT32, twins)


def integer_linear(
    x: Tensor,
    parts: Sequence[Part],
    *,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    residual: Tensor | None = None,
    epilogue: Epilogue = _NO_EPILOGUE,
    offsets: Tensor | None = None,
    codes: Codes | None = None,
    twins: Sequence[Tensor] = (),
) -> Tensor:
    """The same in 8 bits. A float32 `x` is quantised as DynamicQuantizeLinear would do it.

    The result is the int32 sums, which start from `offsets`. If the parts have scales it is
    float32, or with `codes`, which take the place of a residual and an epilogue, bytes.
    """
    ir.require_equal(x.shape[-1], parts[0].weights.shape[0], "its matrices' inner sizes")
    target, scaled = ir.settings().target, parts[0].scales is not None
    types = {"weights": INT8, "repeat_starts": INT32, "repeats": INT32, "column_sums": INT32}
    types |= {"step_kinds": UINT8} | ({"column_scales": FLOAT32} if scaled else {})
    kinds = {name: (dtype, _ANY_SIZE) for name, dtype in types.items()}
    arrays = ir.packed_together(kinds, _pack_integers, _arguments(parts), scaled, target)
    given = {"a": x, "a_scale": _stored(scale), "a_zero_point": _stored(zero_point), **arrays}
    given["offsets"] = offsets
    operands = [Operand(name, tensor) for name, tensor in given.items() if tensor]
    fields: dict[str, Field] = {"input": CName(_INTEGER_INPUTS[x.dtype])}
    dtype = FLOAT32 if scaled else INT32
    if codes:
        fields |= {f"codes.{name}": value for name, value in codes.fields().items()}
        dtype = INT8 if codes.signed else UINT8
    if epilogue.activation == Activation.GELU:  # Each rounding that differs grows layer by layer.
        epilogue = replace(epilogue, activation=Activation.PRECISE_GELU)
    return _call("integer_gemm", x, parts, operands, fields, residual, epilogue, dtype, twins)


def epilogue_fields(epilogue: Epilogue) -> dict[str, Field]:
    return {f"epilogue.{name}": value for name, value in epilogue.fields().items()}


def _call(
    kernel: str,
    x: Tensor,
    parts: Sequence[Part],
    operands: list[Operand],
    fields: dict[str, Field],
    residual: Tensor | None,
    epilogue: Epilogue,
    dtype: DType,
    twins: Sequence[Tensor],
) -> Tensor:
    rows, depth = dims.product(x.shape[:-1]), parts[0].weights.shape[0]
    columns = sum(part.columns for part in parts)
    if any(part.bias for part in parts):
        operands.append(Operand("epilogue.bias", _joined_bias(parts)))
    if residual:
        term = ir.reshape(residual, [rows, columns])
        operands.append(Operand("epilogue.residual", term, ("epilogue.residual_stride", None)))
    (y,) = ir.call(
        kernel,
        operands,
        [ir.Out("c", dtype, (rows, columns), ("c_stride", None))],
        {"rows": rows, "depth": depth, "columns": columns, **fields, **epilogue_fields(epilogue)},
        flops=2 * rows * depth * columns,
        twins=[ir.reshape(twin, [rows, columns]) for twin in twins],
    )
    return ir.reshape(y, (*x.shape[:-1], columns))


def float_weights(parts: Sequence[Part]) -> dict[str, Tensor]:
    settings, dtype = ir.settings(), parts[0].weights.dtype
    plain, panel = settings.options.plain_arithmetic, settings.target.panel
    depth, columns = parts[0].weights.shape[0], sum(part.columns for part in parts)
    assert isinstance(depth, int)
    fast = may_be_fast(depth, columns, plain)
    scaled = any(part.scales or part.alpha != 1 for part in parts)
    stored = columns + -columns % (2 * panel if fast else panel)
    types: dict[str, tuple[DType, tuple[int, ...]]]
    types = {"weights": (dtype, (stored // panel, depth, panel))}
    extras = {
        "column_scales": stored if fast or scaled else 0,
        "widening_scales": stored if fast and dtype is not FLOAT32 else 0,
        "least_weights": strassen.bounds(depth) if fast else 0,
    }
    types |= {name: (FLOAT32, (size,)) for name, size in extras.items() if size}
    arguments = _arguments(parts), scaled, settings.target, plain
    return ir.packed_together(types, _pack_floats, *arguments)


def _stored(x: Tensor | None) -> Tensor | None:
    """Keep a constant of one element in memory; as a literal it would need a loop to store it."""
    return ir.packed(x.dtype, [1], np.array, x) if x and ir.is_weight(x) else x


def _arguments(parts: Sequence[Part]) -> list[_Arguments]:
    return [(part.weights, part.scales, part.zero_points, part.alpha) for part in parts]


def _pack_floats(
    parts: Sequence[_Arguments], scaled: bool, target: Target, plain: bool
) -> Mapping[str, Any]:
    matrix, scales = _joined_weights(parts), _joined_scales(parts) if scaled else None
    return pack_weights(matrix, target, plain_arithmetic=plain, column_scales=scales).fields()


def _pack_integers(parts: Sequence[_Arguments], scaled: bool, target: Target) -> Mapping[str, Any]:
    zeros = [_per_column(zero_points, matrix, 0) for matrix, _, zero_points, _ in parts]
    matrix, scales = _joined_weights(parts), _joined_scales(parts) if scaled else None
    return pack_integer_weights(matrix, np.concatenate(zeros), scales, target)


def _joined_weights(parts: Sequence[_Arguments]) -> Array:
    matrices: list[Array] = [matrix for matrix, *_ in parts]
    return matrices[0] if len(parts) == 1 else np.concatenate(matrices, axis=1)


def _joined_scales(parts: Sequence[_Arguments]) -> Array:
    return np.concatenate(
        [_per_column(scales, w, 1).astype(np.float32) * alpha for w, scales, _, alpha in parts]
    )


def _per_column(values: Array | None, matrix: Array, default: int) -> Array:
    return np.broadcast_to(default if values is None else values.ravel(), matrix.shape[1])


def _joined_bias(parts: Sequence[Part]) -> Tensor:
    biases = []
    for part in parts:
        bias = ir.reshape(part.bias, [part.bias.size]) if part.bias else ir.full([], 0, FLOAT32)
        biases.append(ir.broadcast_to(bias if part.beta == 1 else bias * part.beta, [part.columns]))
    if all(part.bias is None or ir.is_weight(part.bias) for part in parts):
        shape = [sum(part.columns for part in parts)]
        return ir.packed(FLOAT32, shape, np.concatenate, biases)
    return ir.concat(biases, 0)
