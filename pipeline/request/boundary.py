"""The options that change a model's inputs and outputs, resolved to the model's own names."""

from collections.abc import Iterator, Sequence

from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.request.faults import Fault, suggest
from graphkiln.pipeline.request.images import Image, Misfit, fit_image
from graphkiln.pipeline.request.names import chosen_outputs, find_input, find_tensor
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.shapes import GearShapes


def images_of(signature: Signature, options: Options) -> dict[str, Image]:
    return {find_input(signature, name) or name: image for name, image in options.images.items()}


def input_types_of(signature: Signature, options: Options) -> dict[str, str]:
    """`all` stands for the required float inputs that are not images."""
    named = {
        find_input(signature, name) or name: kind for name, kind in options.input_types.items()
    }
    rest = None if find_input(signature, "all") else named.pop("all", None)
    images = images_of(signature, options)
    floats = [port for port in signature.inputs if port.dtype.startswith(("float", "bfloat"))]
    usual = {p.name: rest for p in floats if rest and not p.optional and p.name not in images}
    return {**usual, **named}


def output_types_of(signature: Signature, options: Options) -> dict[str, str]:
    """`all` stands for the outputs that may be tensors of numbers."""
    named = {
        find_tensor(signature, name) or name: kind for name, kind in options.output_types.items()
    }
    rest = None if find_tensor(signature, "all") else named.pop("all", None)
    others = _not_numeric(signature)
    usual = {n: rest for n in _output_names(signature, options) if rest and n not in others}
    return {**usual, **named}


def boundary_faults(
    signature: Signature, options: Options, gears: Sequence[GearShapes]
) -> Iterator[Fault]:
    inputs = [port.name for port in signature.inputs]
    images, types = images_of(signature, options), input_types_of(signature, options)
    outputs, output_types = _output_names(signature, options), output_types_of(signature, options)
    for key, names, known, kind in [
        ("images", list(images), inputs, "input"),
        ("input_types", list(types), inputs, "input"),
        ("output_types", list(output_types), outputs, "output"),
    ]:
        for name in (name for name in names if name not in known):
            yield Fault(key, f"In {key}, the model has no {kind} {name!r}.", suggest(name, known))
    for name in sorted(output_types.keys() & _not_numeric(signature)):
        message = f"Output {name!r} is not a tensor of numbers, so it cannot be converted."
        yield Fault("output_types", message, "Leave it out of output_types.")
    for name in sorted(images.keys() & types.keys()):
        message = f"Input {name!r} is given both image preprocessing and the type {types[name]}."
        yield Fault("images", message, "Images are always uint8: drop the type.", "E10034")
    for name in images.keys() & set(inputs):
        yield from _image_faults(name, images[name], gears)


def _image_faults(name: str, image: Image, gears: Sequence[GearShapes]) -> Iterator[Fault]:
    try:
        sizes = {fit_image(image, gear.inputs.get(name)).window for gear in gears}
        if image.dynamic_bytes and len(sizes) > 1:
            raise Misfit("dynamic preprocessing needs one height and width in all gears")
    except Misfit as misfit:
        message = f"The image preprocessing of {name!r} does not fit it: {misfit}."
        yield Fault("images", message, "Check it against the input's shape and layout.", "E10052")


def _output_names(signature: Signature, options: Options) -> list[str]:
    return chosen_outputs(signature, options) or [port.name for port in signature.outputs]


def _not_numeric(signature: Signature) -> set[str]:
    return {port.name for port in signature.outputs if port.dtype == "string" or "(" in port.dtype}
