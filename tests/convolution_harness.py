"""Calls the convolution kernels on guarded buffers, and computes what they should give."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_void_p
from dataclasses import astuple, dataclass

import numpy as np

from graphkiln.pipeline.engines.cpu.kernels.convolution.packing import pack_filters
from graphkiln.pipeline.engines.cpu.kernels.subnormals.lifting import find_tiny_weights
from graphkiln.pipeline.engines.cpu.kernels.tiles.epilogue import epilogue_fields
from graphkiln.pipeline.engines.cpu.kernels.winograd import packing as winograd
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from tests.kernel_harness import TARGET, build, context, guarded, pointer


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Window = structure(images=c_int64, image_pitch=c_int64, axes=c_int64 * 7 * 3, ring=c_int64)
_Epilogue = structure(
    bias=c_void_p,
    residual=c_void_p,
    residual_stride=c_int64,
    residual_is_late=c_int32,
    activation=c_int32,
    **dict.fromkeys(["alpha", "beta", "scale", "shift"], c_float),
)
_Arguments = structure(
    input=c_void_p,
    window=_Window,
    weights=c_void_p,
    tiny_weights=c_void_p,
    **dict.fromkeys(["groups", "channels", "filters"], c_int64),
    output=c_void_p,
    output_stride=c_int64,
    epilogue=_Epilogue,
    forms=c_int64 * 3 * 2,
    channel_sizes=c_void_p,
    least_support=c_float,
    winograd_cost=c_float,
    split_parts=c_int32,
    blocking=c_int32 * 3,
)
_Layer = structure(
    a=_Arguments,
    is_depthwise=c_int32,
    residual_distance=c_int32,
    scales=c_void_p,
    gate=c_void_p,
    narrow_flags=c_int32 * 2,
)
_Chain = structure(count=c_int64, layers=_Layer * 6)

_ACTIVATIONS = {
    Activation.IDENTITY: lambda x, _: x,
    Activation.RELU: lambda x, _: np.maximum(x, 0),
    Activation.CLIP: lambda x, epilogue: np.clip(x, epilogue.alpha, epilogue.beta),
    Activation.TANH: lambda x, _: np.tanh(x),
}


@dataclass(frozen=True)
class Axis:
    inputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def outputs(self):
        reach = (self.taps - 1) * self.dilation + 1
        return max(0, (self.inputs + self.before + self.after - reach) // self.stride + 1)


@dataclass
class Problem:
    axes: tuple[Axis, ...]
    channels: int  # Of one group, like the filters.
    filters: int
    groups: int = 1
    images: int = 1
    epilogue: Epilogue = Epilogue()  # noqa: RUF009
    has_bias: bool = False
    has_residual: bool = False
    gap: int = 0  # Floats between pixels, which belong to somebody else.

    def __post_init__(self):
        self.axes = (Axis(),) * (3 - len(self.axes)) + tuple(self.axes)
        inputs, taps, outputs = zip(
            *[(a.inputs, a.taps, a.outputs) for a in self.axes], strict=True
        )
        random = np.random.default_rng(0)

        def normal(*shape):
            return random.standard_normal(shape, np.float32)

        filters = self.groups * self.filters
        self.shape = (self.images, *outputs, filters)
        self.input = normal(self.images, *inputs, self.groups * self.channels)
        self.weights = normal(filters, self.channels, *taps)
        self.weights /= np.sqrt(self.weights[0].size)
        self.bias = normal(filters) if self.has_bias else None
        self.residual = normal(*self.shape) if self.has_residual else None

    def expected(self):
        pads = [(a.before, a.after + a.taps * a.dilation) for a in self.axes]
        padded = np.pad(self.input.astype(np.float64), [(0, 0), *pads, (0, 0)])
        weights = self.weights.reshape(self.groups, self.filters, *self.weights.shape[1:])
        sums = np.zeros(self.shape) + (self.bias if self.has_bias else 0)
        for tap in np.ndindex(self.weights.shape[2:]):
            cuts = [
                slice(t * a.dilation, t * a.dilation + a.outputs * a.stride, a.stride)
                for t, a in zip(tap, self.axes, strict=True)
            ]
            seen = padded[:, *cuts].reshape(-1, self.groups, self.channels)
            sums += np.einsum("pgc,gfc->pgf", seen, weights[..., *tap]).reshape(self.shape)
        residual = self.residual if self.has_residual else 0
        early, late = (0, residual) if self.epilogue.residual_is_late else (residual, 0)
        return _ACTIVATIONS[self.epilogue.activation](sums + early, self.epilogue) + late


class Call:
    """A kernel with its arguments. `forms` are for the kernel `winograd`."""

    def __init__(self, kernel, problem, forms=None, target=TARGET, front=False):
        self.kernel, self.target = kernel, target
        self.gap, self.front, self.buffers = problem.gap, front, []
        self.output = self._place(np.full(problem.shape, np.nan, np.float32), self.gap)
        source = self._place(problem.input, self.gap)
        groups, panel = (
            (1, target.lanes) if kernel == "depthwise" else (problem.groups, target.panel)
        )
        shape = problem.weights.reshape(
            groups, -1, problem.channels, problem.weights[0, 0].size
        ).shape
        weights = pack_filters(problem.weights, shape, panel)
        stride = problem.shape[-1] + self.gap
        self.arguments = _Arguments(
            pointer(source),
            self._window(problem),
            pointer(self._place(weights)),
            pointer(self._place(find_tiny_weights(weights).view(np.float32))),
            *(problem.groups, problem.channels, problem.filters),
            pointer(self.output),
            stride,
            _Epilogue(
                pointer(self._place(problem.bias)),
                pointer(self._place(problem.residual, self.gap)),
                stride,
                **epilogue_fields(problem.epilogue, ""),
            ),
        )
        if kernel == "winograd":
            sizes = winograd.channel_sizes(problem.weights, None, target.lanes)
            self.arguments.forms = tuple(map(astuple, forms))
            self.arguments.channel_sizes = pointer(self._place(sizes))
            self.arguments.least_support = winograd.least_support(forms)

    def run(self, threads=1):
        self.output[...] = 7
        before = self.buffers[0].copy()
        with context(threads) as kiln:
            function = getattr(build(self.kernel, target=self.target), f"kiln_{self.kernel}")
            assert function(kiln, ctypes.byref(self.arguments)) == 0
        result = self.output.copy()
        self.output[...] = 7
        np.testing.assert_array_equal(self.buffers[0], before, "It wrote between the pixels.")
        return result

    def _place(self, array, gap=0):
        if array is None:
            return None
        spread = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, gap)], constant_values=np.nan)
        memory = guarded(spread.reshape(-1)[: max(0, spread.size - gap)], front=self.front)
        self.buffers.append(memory)
        return np.lib.stride_tricks.as_strided(memory, array.shape, spread.strides)

    def _window(self, problem):
        pitch, axes = problem.input.shape[-1] + self.gap, []
        for a in reversed(problem.axes):
            axes.insert(0, (a.inputs, a.outputs, pitch, a.taps, a.stride, a.dilation, a.before))
            pitch *= a.inputs
        return _Window(problem.images, pitch, tuple(axes))


def chained(calls, residual_distances):
    """Turn the last of these calls into one of the kernel `chain`, and return it."""
    chain, last = _Chain(len(calls)), calls[-1]
    for layer, call, distance in zip(chain.layers, calls, residual_distances, strict=False):
        layer.a, layer.residual_distance = call.arguments, distance
        layer.is_depthwise = call.kernel == "depthwise"
        layer.a.input = layer.a.input if call is calls[0] else None
        layer.a.output = layer.a.output if call is last else None
        layer.a.epilogue.residual = None if distance else layer.a.epilogue.residual
    last.kernel, last.arguments = "chain", chain
    return last
