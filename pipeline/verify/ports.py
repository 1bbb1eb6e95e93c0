"""Whether a built model takes the inputs of what is given as its source."""

from collections.abc import Iterator, Sequence

from graphkiln.pipeline.graph.signature import Declared, Signature
from graphkiln.pipeline.request.boundary import images_of, input_types_of
from graphkiln.pipeline.request.images import settings_name
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.description import Gear, Port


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
