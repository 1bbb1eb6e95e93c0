"""DequantizePacked: the block formats of GGUF files, other than those that need a codebook.

Each decoder takes `[block, byte]` and returns `[block, element]`.
"""

from collections.abc import Callable, Sequence
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor, Unsupported
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import BY_NAME, FLOAT16, FLOAT32, INT8, INT32, UINT16, UINT32
from graphkiln.pipeline.ops.casts import dtype_of
from graphkiln.pipeline.ops.operands import take, with_shape
from graphkiln.pipeline.ops.registry import lowering

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


def _float(blocks: Tensor, at: int, size: int = 2) -> Tensor:
    whole, real = (UINT16, FLOAT16) if size == 2 else (UINT32, FLOAT32)
    low, *high = (ir.narrow(blocks, 1, at + n, 1).cast(whole) * 256**n for n in range(size))
    return ir.bitcast(sum(high, low), real).cast(FLOAT32)


def _signed(blocks: Tensor, at: int, count: int) -> Tensor:
    return ir.bitcast(ir.narrow(blocks, 1, at, count), INT8).cast(INT32)


def _fields(blocks: Tensor, at: int, count: int, bits: int, run: int) -> Tensor:
    """Read `count` small numbers. Each `run` of bytes gives all its lowest bits, then the next."""
    rows, planes = blocks.shape[0], 8 // bits
    runs = ir.reshape(
        ir.narrow(blocks, 1, at, count // planes), [rows, count // planes // run, 1, run]
    )
    shifts = ir.unsqueeze(ir.arange(planes, INT32) * bits, 1)
    return ir.reshape(
        ir.apply("shift_right", runs.cast(INT32), shifts) & (2**bits - 1), [rows, count]
    )


def _scaled(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Give each scale an equal share of a block's codes."""
    shares = ir.reshape(codes.cast(FLOAT32), [*scales.shape, codes.shape[1] // scales.shape[1]])
    values = shares * ir.unsqueeze(scales, 2)
    return ir.reshape(values + ir.unsqueeze(offsets, 2) if offsets else values, codes.shape)


def _through(table: Sequence[float], codes: Tensor) -> Tensor:
    return take(ir.constant(table, FLOAT32), 0, codes)


def _plain(b: Tensor, bits: int, affine: bool) -> Tensor:
    start = 4 if affine else 2
    codes = _fields(b, start + 4 * (bits == 5), 32, 4, 16)
    codes = codes + _fields(b, start, 32, 1, 1) * 16 if bits == 5 else codes
    if affine:
        return _scaled(codes, _float(b, 0), _float(b, 2))
    return _scaled(codes - 2 ** (bits - 1), _float(b, 0))


def _q2_k(b: Tensor) -> Tensor:
    scales, offsets = (ir.narrow(_fields(b, 0, 32, 4, 16), 1, n, 16).cast(FLOAT32) for n in (0, 16))
    return _scaled(_fields(b, 16, 256, 2, 32), scales * _float(b, 80), -(offsets * _float(b, 82)))


def _q3_k(b: Tensor) -> Tensor:
    scales = _fields(b, 96, 16, 4, 8) + _fields(b, 104, 16, 2, 4) * 16 - 32
    codes = _fields(b, 32, 256, 2, 32) + _fields(b, 0, 256, 1, 32) * 4 - 4
    return _scaled(codes, _scaled(scales, _float(b, 108)))


def _q4_or_5_k(b: Tensor, bits: int) -> Tensor:
    def six_bits(which: int) -> Tensor:
        """Four lie in a byte each. The other four have a nibble, and those bytes' top bits."""
        own = ir.narrow(b, 1, 4 + 4 * which, 4).cast(INT32)
        nibbles = ir.narrow(_fields(b, 12, 8, 4, 4), 1, 4 * which, 4)
        both = ir.concat([own & 63, nibbles + ir.apply("shift_right", own, 6) * 16], 1)
        return _scaled(both, _float(b, 2 * which))

    codes = _fields(b, 16 if bits == 4 else 48, 256, 4, 32)
    codes = codes + _fields(b, 16, 256, 1, 32) * 16 if bits == 5 else codes
    return _scaled(codes, six_bits(0), -six_bits(1))


def _q6_k(b: Tensor) -> Tensor:
    codes = _fields(b, 0, 256, 4, 64) + _fields(b, 128, 256, 2, 32) * 16 - 32
    return _scaled(codes, _scaled(_signed(b, 192, 16), _float(b, 208)))


def _iq4_xs(b: Tensor) -> Tensor:
    scales = _fields(b, 4, 8, 4, 1) + _fields(b, 2, 8, 2, 1) * 16 - 32
    return _scaled(_through(_NON_LINEAR, _fields(b, 8, 256, 4, 16)), _scaled(scales, _float(b, 0)))


def _mxfp4(b: Tensor) -> Tensor:
    # The exponent 255 is a number here, and not NaN: hence the halved scale and the doubled codes.
    exponent = ir.narrow(b, 1, 0, 1)
    power = ir.bitcast(ir.minimum(exponent, 254), BY_NAME["float8_e8m0fnu"]).cast(FLOAT32)
    halved = ir.where(exponent < 255, power / 2, power)
    return _scaled(_through(_E2M1, _fields(b, 1, 32, 4, 16)) * 2, halved)


# A block's elements and bytes, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[Tensor], Tensor]]] = {
    "q1_0": (128, 18, lambda b: _scaled(_fields(b, 2, 128, 1, 1) * 2 - 1, _float(b, 0))),
    "q2_0": (64, 18, lambda b: _scaled(_fields(b, 2, 64, 2, 1) - 1, _float(b, 0))),
    "q4_0": (32, 18, partial(_plain, bits=4, affine=False)),
    "q4_1": (32, 20, partial(_plain, bits=4, affine=True)),
    "q5_0": (32, 22, partial(_plain, bits=5, affine=False)),
    "q5_1": (32, 24, partial(_plain, bits=5, affine=True)),
    "q8_0": (32, 34, lambda b: _scaled(_signed(b, 2, 32), _float(b, 0))),
    "q8_1": (32, 36, lambda b: _scaled(_signed(b, 4, 32), _float(b, 0))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, partial(_q4_or_5_k, bits=4)),
    "q5_k": (256, 176, partial(_q4_or_5_k, bits=5)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _scaled(_signed(b, 4, 256), _float(b, 0, size=4))),
    "iq4_nl": (
        32,
        18,
        lambda b: _scaled(_through(_NON_LINEAR, _fields(b, 2, 32, 4, 16)), _float(b, 0)),
    ),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq2_0": (256, 66, lambda b: _scaled(_fields(b, 0, 256, 2, 32) - 1, _float(b, 64))),
    "mxfp4": (32, 17, _mxfp4),
}


@lowering("DequantizePacked")
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = FLOAT32.code
) -> Tensor:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in FORMATS:
        raise Unsupported(f"its format {format!r} is not supported")
    elements, size, decode = FORMATS[name]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise Invalid(f"the shape {list(shape)} is not made of blocks of {elements}")
    count = dims.product(shape) // elements
    if count == 0:
        return ir.full(shape, 0, dtype_of(output_dtype))
    blocks = ir.reshape(with_shape(x, [count * size], "input"), [count, size])
    return ir.reshape(decode(blocks), shape).cast(dtype_of(output_dtype))
