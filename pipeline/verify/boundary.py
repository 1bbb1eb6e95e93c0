"""A reference with the same inputs and outputs as the built model: NumPy does the conversions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.reference import (
    NARROW_ARITHMETIC,
    Arrays,
    Noise,
    Reference,
    ReferenceFailure,
    Survey,
    coarsest,
)
from graphkiln.pipeline.formats.table import find_format, read_signature
from graphkiln.pipeline.graph.signature import Declared, Signature
from graphkiln.pipeline.request.boundary import (
    boundary_faults,
    images_of,
    input_types_of,
    output_types_of,
)
from graphkiln.pipeline.request.images import fit_image, settings_name
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.shapes import try_gears
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.images import make_dynamic_images, preprocess
from graphkiln.runtime.arrays import find_dtype
from graphkiln.runtime.description import Gear, Port
from graphkiln.store import Store


class Boundary:
    """The conversions that options put around a model: of images, and of types."""

    def __init__(self, signature: Signature, options: Options, survey: Survey) -> None:
        gears, faults = try_gears(signature, options) if options.images else ([], [])
        if faults := [*faults, *boundary_faults(signature, options, gears)]:
            cause = faults[0].message.rstrip(".")  # The model was built from another source.
            raise ReferenceFailure(f"the source does not fit the model's options. {cause}")
        self._declared = {port.name: port.dtype for port in signature.inputs}
        self._images = images_of(signature, options)
        self._retyped = input_types_of(signature, options)
        self._output_types = output_types_of(signature, options)
        self._geometry = {
            name: fit_image(image, gears[0].inputs[name]) for name, image in self._images.items()
        }
        added = {name: NARROW_ARITHMETIC.get(t, "fp32") for name, t in self._output_types.items()}
        # An image's pixels are not the source's values, and its settings decide sizes.
        self.survey = replace(
            survey,
            arithmetic={n: coarsest([a, added.get(n, a)]) for n, a in survey.arithmetic.items()},
            steering={*survey.steering, *map(settings_name, self._images)},
            thresholds={c: t for c, t in survey.thresholds.items() if c.input not in self._images},
        )

    def source_feeds(self, feeds: Arrays) -> Arrays:
        converted = dict(feeds)
        for name, image in self._images.items():
            rows = converted.pop(settings_name(name)) if image.dynamic_bytes else None
            dtype = find_dtype(self._declared[name])
            converted[name] = preprocess(feeds[name], image, rows, self._geometry[name], dtype)
        for name in self._retyped.keys() & feeds.keys():
            converted[name] = feeds[name].astype(find_dtype(self._declared[name]))
        return converted

    def make_feeds(
        self, gear: Gear, sizes: inputs.Sizes, style: str, data: Arrays, seed: int = 0
    ) -> Arrays:
        """Generate inputs. Dynamic image settings cannot be noise, so they are made here."""
        feeds = inputs.make_feeds(gear.inputs, sizes, style, self.survey, data, seed)
        given = {name for name in feeds if feeds[name] is data.get(name)}
        for name, image in self._images.items():
            if image.dynamic_bytes and name in feeds and not {name, settings_name(name)} <= given:
                feeds[name], feeds[settings_name(name)] = make_dynamic_images(
                    len(feeds[name]), image, self._geometry[name]
                )
        return feeds


class Counterpart(Boundary, Reference):
    """A `Reference` that takes and gives what the built model does."""

    def __init__(self, source: Source, options: Options, store: Store) -> None:
        self._inner = find_format(source.format).open_reference(source, store, options)
        super().__init__(read_signature(source, store, options), options, self._inner.survey)

    def run(self, feeds: Arrays) -> Arrays:
        return self._built_outputs(self._inner.run(self.source_feeds(feeds)))

    def run_differently(self, feeds: Arrays, weights: Noise | None) -> Arrays:
        return self._built_outputs(self._inner.run_differently(self.source_feeds(feeds), weights))

    def run_exactly(self, feeds: Arrays) -> Arrays:
        return self._built_outputs(self._inner.run_exactly(self.source_feeds(feeds)))

    def run_rounded(self, feeds: Arrays, noise: Noise, checked: bool) -> Arrays:
        outputs = self._inner.run_rounded(self.source_feeds(feeds), noise, checked)
        return self._built_outputs(outputs)

    def _built_outputs(self, outputs: Arrays) -> Arrays:
        with np.errstate(all="ignore"):
            types = self._output_types.items()
            return outputs | {name: outputs[name].astype(find_dtype(kind)) for name, kind in types}


def input_differences(gears: Sequence[Gear], source: Signature, options: Options) -> Iterator[str]:
    """Say how the inputs of a model differ from those of what is taken for its source."""
    declared = {port.name: port for port in source.inputs}
    images = images_of(source, options)
    converted = {*images, *map(settings_name, images), *input_types_of(source, options)}
    for port in (port for gear in gears for port in gear.inputs if port.name not in converted):
        if port.name not in declared:
            yield f"the source has no input {port.name!r}; it takes {list(declared)}"
        elif not _fits(port, declared[port.name], any_size=options.override_shapes):
            ours, theirs = _type_of(port), _type_of(declared[port.name])
            yield f"input {port.name!r} is {ours} in the model, but {theirs} in the source"
    taken = {port.name for port in gears[0].inputs}
    for name, wanted in declared.items():
        if not (name in taken or wanted.optional or options.outputs):
            yield f"the source needs an input {name!r}, which the model does not have"


def _fits(port: Port, declared: Declared, any_size: bool) -> bool:
    if port.shape is None or declared.shape is None:
        return port.dtype == declared.dtype
    if (port.dtype, len(port.shape)) != (declared.dtype, len(declared.shape)):
        return False
    sizes = zip(port.shape, declared.shape, strict=True)
    return any_size or not any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes
    )


def _type_of(port: Port | Declared) -> str:
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in port.shape or ())
    return port.dtype if port.shape is None else f"{port.dtype}[{sizes}]"
