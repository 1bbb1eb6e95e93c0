"""A reference with the same inputs and outputs as the built model: NumPy does the conversions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.frontends import read_signature
from graphkiln.pipeline.graph.signature import Declared, Signature
from graphkiln.pipeline.options import image_settings as at
from graphkiln.pipeline.options.boundary import images_of, input_types_of, output_types_of
from graphkiln.pipeline.options.images import FORMATS, Geometry, Image, fit_image, settings_name
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.options.shapes import resolve_gears
from graphkiln.pipeline.sources import Source
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.compare import TOLERANCES
from graphkiln.pipeline.verify.data import Arrays
from graphkiln.pipeline.verify.reference import Noise, open_reference
from graphkiln.runtime.arrays import find_dtype
from graphkiln.runtime.description import Gear, Port
from graphkiln.store import Store


class Boundary:
    def __init__(self, signature: Signature, options: Options) -> None:
        self._declared = {port.name: port.dtype for port in signature.inputs}
        self._images = images_of(signature, options)
        self._retyped = input_types_of(signature, options)
        self._output_types = output_types_of(signature, options)
        shapes = resolve_gears(signature, options)[0].inputs if self._images else {}
        self._geometry = {n: fit_image(image, shapes[n]) for n, image in self._images.items()}

    @property
    def arithmetic(self) -> str:
        """The coarsest that the conversions of the outputs add."""
        kinds = self._output_types.values()
        return "bf16" if "bfloat16" in kinds else "fp16" if "float16" in kinds else "fp32"

    def source_feeds(self, feeds: Arrays) -> Arrays:
        converted = dict(feeds)
        for name, image in self._images.items():
            rows = converted.pop(settings_name(name)) if image.dynamic_bytes else None
            dtype = find_dtype(self._declared[name])
            converted[name] = _preprocess(feeds[name], image, rows, self._geometry[name], dtype)
        for name in self._retyped.keys() & feeds.keys():
            converted[name] = feeds[name].astype(find_dtype(self._declared[name]))
        return converted

    def built_outputs(self, outputs: Arrays) -> Arrays:
        with np.errstate(all="ignore"):
            types = self._output_types.items()
            return outputs | {name: outputs[name].astype(find_dtype(kind)) for name, kind in types}

    def make_feeds(
        self,
        gear: Gear,
        sizes: inputs.Sizes,
        style: str,
        limits: Mapping[str, int],
        data: Arrays,
        seed: int = 0,
    ) -> Arrays:
        """Generate inputs. Dynamic image settings cannot be noise, so they are made here."""
        feeds = inputs.make_feeds(gear.inputs, sizes, style, limits, data, seed)
        given = {name for name in feeds if feeds[name] is data.get(name)}
        for name, image in self._images.items():
            if image.dynamic_bytes and name in feeds and not {name, settings_name(name)} <= given:
                _, height, width, channels = self._geometry[name].result
                kind = {1: "yuv400", 4: "xrgb8888"}.get(int(channels), "rgb888")
                rows = min(int(height), max(image.dynamic_bytes // int(width) // FORMATS[kind], 1))
                fields = {"format": kind, "size": (rows, width), "mean": 128, "scale": 1 / 64}
                fields["padding"] = (0, int(height) - rows, 0, 0)
                shape = len(feeds[name]), rows * int(width) * FORMATS[kind]
                feeds[name] = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
                feeds[settings_name(name)] = at.image_settings(*[fields] * shape[0])
        return feeds


class Counterpart:
    """A `Reference` that takes and gives what the built model does."""

    def __init__(self, source: Source, options: Options, store: Store) -> None:
        self._inner = open_reference(source, options, store)
        self._boundary = Boundary(read_signature(source, store, options), options)
        kinds = self._inner.arithmetic, self._boundary.arithmetic
        self.arithmetic = max(kinds, key=TOLERANCES.__getitem__)
        self.index_limits = self._inner.index_limits

    def make_feeds(
        self, gear: Gear, sizes: inputs.Sizes, style: str, data: Arrays, seed: int = 0
    ) -> Arrays:
        return self._boundary.make_feeds(gear, sizes, style, self.index_limits, data, seed)

    def run(self, feeds: Arrays) -> Arrays:
        return self._boundary.built_outputs(self._inner.run(self._boundary.source_feeds(feeds)))

    def run_differently(self, feeds: Arrays, weights: Noise | None) -> Arrays:
        outputs = self._inner.run_differently(self._boundary.source_feeds(feeds), weights)
        return self._boundary.built_outputs(outputs)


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


def _preprocess(
    images: NDArray[np.uint8], image: Image, rows: Any, geometry: Geometry, dtype: np.dtype[Any]
) -> NDArray[Any]:
    if rows is None:
        height = images.shape[1] * 2 // 3 if image.format == "yuv420sp" else images.shape[1]
        size = height, images.shape[2]
        row = at.settings_row(image, size, geometry.window if image.crop else size)
        rows = np.array([row] * len(images), np.float32)
    pairs = zip(images, rows, strict=True)
    result = np.stack([_one_image(data.ravel(), row, "float" in dtype.name) for data, row in pairs])
    result = result[..., : int(geometry.result[3])].astype(dtype)
    return result if geometry.channels_last else np.ascontiguousarray(result.transpose(0, 3, 1, 2))


def _one_image(data: NDArray[np.uint8], row: NDArray[np.float32], normalise: bool) -> NDArray[Any]:
    kind, height, width, top, left, tall, wide, *pads = map(int, row[: at.FILL])
    name, step = list(FORMATS.items())[kind]
    pixels = np.zeros((height, width, 4))
    pixels[..., : 4 if step == 1 else step] = data[: height * width * step].reshape(
        height, width, -1
    )
    if name == "yuv420sp":
        chroma = data[height * width :][: height * width // 2].reshape(height // 2, width // 2, 2)
        pixels[..., 1:3] = chroma.repeat(2, 0).repeat(2, 1)
    pixels = pixels[top : top + tall, left : left + wide]
    mapped = pixels @ row[at.MATRIX : at.OFFSET].reshape(4, 4).T + row[at.OFFSET : at.MEAN]
    values = np.clip(mapped // 256, 0, 255).astype(np.float32)
    if normalise:
        values = (values - row[at.MEAN : at.SCALE]) * row[at.SCALE :]
    return np.pad(values, [pads[::2], pads[1::2], [0, 0]], constant_values=row[at.FILL])
