"""Fourier transforms and mel filters. A complex number is a last axis of two."""

from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Scalar, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import FLOAT32, FLOAT64
from graphkiln.pipeline.ops.casts import dtype_of
from graphkiln.pipeline.ops.registry import lowering


@dataclass(frozen=True)
class Fourier(ir.Problem):
    signal: Tensor  # Float64 [..., length, parts], with one part if it is real.
    bins: Dim  # The lowest so many frequencies are wanted.

    def results(self) -> list[ir.TensorType]:
        return [(FLOAT64, (*self.signal.shape[:-2], self.bins, 2))]


@lowering("DFT")
def dft_by_attribute(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis = ir.normal_axis(axis, x.rank)
    if axis == x.rank - 1:
        raise Invalid("its last axis holds the parts of a number, and cannot be transformed")
    rows, held = ir.move_axis(x, axis, -2), x.shape[axis]
    to_real = bool(inverse and onesided)
    size = _positive(_read(length) if length else 2 * held - 2 if to_real else held, "its length")
    if inverse:
        y = _inverse(_resized(rows, size // 2 + 1 if to_real else size), size, to_real)
    else:
        y = _spectrum(_resized(rows, size), bool(onesided))
    return ir.move_axis(y.cast(x.dtype), -2, axis)


@lowering("DFT", since=20)
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    (chosen,) = ir.constant_ints(axis, "axis") if axis else [-2]
    return dft_by_attribute(x, length, axis=chosen, inverse=inverse, onesided=onesided)


@lowering("STFT")
def stft(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    batch, samples, parts = ir.unsqueeze(x, 2).shape if x.rank == 2 else x.shape
    signal = ir.reshape(x, [batch, samples, parts])
    hop = _positive(_read(step), "its frame step")
    size = _read(length) if length else window.size if window else samples
    if window:
        size = ir.require_equal(size, window.size, "its frame's and window's lengths")
    size = _positive(size, "its frame length")
    ir.require(samples - size, "its signal is shorter than a frame")
    shape = (batch, dims.maximum(samples - size, 0) // hop + 1, size, parts)
    frames: Tensor = ir.Map(shape, lambda n, frame, i, part: signal[n, frame * hop + i, part])
    frames = frames * ir.reshape(window, [size, 1]) if window else frames
    return _spectrum(frames, bool(onesided)).cast(x.dtype)


def _spectrum(rows: Tensor, onesided: bool) -> Tensor:
    length, parts = rows.shape[-2:]
    ir.require(dims.minimum(parts - 1, 2 - parts), "its last axis is neither 1 nor 2 long")
    return ir.solve(Fourier(rows.cast(FLOAT64), length // 2 + 1 if onesided else length))


def _inverse(bins: Tensor, size: Dim, to_real: bool) -> Tensor:
    """The inverse is the forward transform of the frequencies taken backwards."""

    def backwards(*index: Dim) -> Scalar:
        *outer, k, part = index
        if not to_real:
            return bins[(*outer, (size - k) * dims.holds(k - 1), part)]
        # The frequencies that are left out are the conjugates of those given.
        value = bins[(*outer, dims.minimum(k, size - k), part)]
        return ir.where(ir.within(k, bins.shape[-2]) & ~ir.within(part, 1), -value, value)

    y = _spectrum(ir.Map(ir.replaced(bins.shape, bins.rank - 2, size), backwards), False) / size
    return ir.narrow(y, -1, 0, 1) if to_real else y


def _resized(rows: Tensor, size: Dim) -> Tensor:
    """Cut the last axis but one to a size, or pad it with zeros."""
    kept = ir.narrow(rows, -2, 0, dims.minimum(rows.shape[-2], size))
    return ir.pad(kept, [0] * rows.rank, [*[0] * (rows.rank - 2), size - kept.shape[-2], 0], 0)


def _read(number: Tensor) -> Dim:
    return ir.read_ints(ir.reshape(number, []))[0]


def _positive(number: Dim, what: str) -> Dim:
    ir.require(number - 1, f"{what} is not positive")
    return dims.maximum(number, 1)


@lowering("MelWeightMatrix")
def mel_weight_matrix(
    bands: Tensor,
    length: Tensor,
    sample_rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = FLOAT32.code,
) -> Tensor:
    count = _positive(_read(bands), "its number of bands")
    size = _positive(_read(length), "its DFT length")
    rate, low, high = (ir.reshape(x, []).cast(FLOAT64) for x in (sample_rate, lowest, highest))

    def bin_of(hertz: Tensor) -> Tensor:
        return ir.floor(hertz * (size + 1) / rate)

    fits = (low >= 0) & (low <= high) & (bin_of(high) <= size // 2)
    ir.require_all(fits, "its edges are not in order between 0 and half the sample rate")
    # The edges are evenly spaced in mels, which grow as log(1 + hertz / 700).
    start, end = (ir.apply("log1p", hertz / 700) for hertz in (low, high))
    mels = start + ir.arange(count + 2, FLOAT64) * ((end - start) / (count + 2))
    edges = bin_of(ir.apply("expm1", mels) * 700)
    left, peak, right = (ir.narrow(edges, 0, n, count) for n in range(3))
    k = ir.unsqueeze(ir.arange(size // 2 + 1, FLOAT64), 1)
    slope = ir.where(k < peak, (k - left) / (peak - left), (right - k) / (right - peak))
    weights = ir.where(ir.equal(k, peak), 1, ir.where((k > left) & (k < right), slope, 0))
    return weights.cast(dtype_of(output_datatype))
