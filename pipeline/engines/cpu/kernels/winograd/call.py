"""The call of winograd.h."""

from collections.abc import Iterator
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Operand, Tensor
from graphkiln.pipeline.engines.cpu.kernels.amx.splitting import split_fields
from graphkiln.pipeline.engines.cpu.kernels.candidates import (
    USUAL,
    Accuracy,
    Candidate,
    Choice,
    Settings,
    Tuning,
    blockings,
)
from graphkiln.pipeline.engines.cpu.kernels.convolution import arguments
from graphkiln.pipeline.engines.cpu.kernels.winograd.forms import MARGIN, Extent, Form, rate_forms
from graphkiln.pipeline.engines.cpu.kernels.winograd.packing import channel_sizes, least_support
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.ops.convolution import Convolution

_MOST_FORMS = 3  # The estimates are good enough to rule out the rest.


def winograd(c: Convolution, settings: Settings) -> Iterator[Candidate]:
    if settings.options.plain_arithmetic or c.filters.groups != 1 or len(c.axes) > 2:
        return
    # The guard needs to know the weights, and rates a pixel without its largest channel.
    if not c.filters.constant or c.filters.channels == 1:
        return
    # A longer guess at a free length would take 8 points, which doubled Piper's error.
    height, width = (
        Extent(arguments.likely_side(a.outputs), dims.typical(a.taps), a.stride, a.dilation)
        for a in arguments.three_axes(c)[1:]
    )
    images = max(dims.low(c.x.shape[0]), 1)
    channels, filters = dims.typical(c.filters.channels), dims.typical(c.filters.count)
    costs = rate_forms(images, height, width, channels, filters, settings.target.lanes)
    for rank, forms in enumerate(sorted(costs, key=costs.__getitem__)[:_MOST_FORMS]):
        cost, patches = costs[forms], images * height.patches(forms[0]) * width.patches(forms[1])
        tunings = blockings("rows", (16, 48), patches) if rank == 0 and cost < USUAL else []
        for tuning in ({}, *tunings):
            choice = Choice.of("winograd", **_form_fields(forms), **tuning)
            yield Candidate(
                choice,
                partial(_call, c, forms, cost, settings, tuning),
                cost,
                accuracy=Accuracy.GUARDED,
            )


def _call(
    c: Convolution, forms: tuple[Form, Form], cost: float, settings: Settings, tuning: Tuning
) -> Tensor:
    target = settings.target
    given = arguments.layer(c, target) | arguments.image(c, merge_taps=False)
    weights, channels = c.filters.weights, dims.typical(c.filters.channels)
    sources = ir.reshape(weights, weights.shape[1:]), c.filters.scales, target.lanes
    sizes = ir.packed(FLOAT32, [channels + -channels % target.lanes], channel_sizes, *sources)
    given.operands.append(Operand("channel_sizes", sizes))
    given.fields |= {"least_support": least_support(forms), **_form_fields(forms), **tuning}
    given.fields |= {"winograd_cost": cost * MARGIN, **split_fields(c, settings)}
    return arguments.call("winograd", c, given)


def _form_fields(forms: tuple[Form, Form]) -> dict[str, int]:
    named = zip(("height_form", "width_form"), forms, strict=True)
    return {f"{name}.{key}": value for name, form in named for key, value in vars(form).items()}
