"""Checks a caller's arrays against a model's ports, and chooses the gear that they fit."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .arrays import Array, find_dtype
from .description import FreeDimension, Gear, Port, Size
from .errors import InputError

_LARGEST_SIZE = 2**31 - 1

Shape = tuple[int, ...] | None
"""The shape of an input as given: None if it was left out, or is not a tensor."""


def show_shape(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def is_optional(port: Port) -> bool:
    return port.default is not None or port.dtype.startswith("optional(")


def with_full_names(values: Mapping[str, Any], ports: Sequence[Port]) -> Mapping[str, Any]:
    """Accept TensorFlow's `x` for `x:0`."""
    if not isinstance(values, Mapping):
        return values
    names = {port.name for port in ports}
    short = {n.removesuffix(":0"): n for n in names if n not in values}
    return {n if n in names else short.get(n, n): value for n, value in values.items()}


def check_names(inputs: object, ports: Sequence[Port]) -> None:
    names = [port.name for port in ports]
    listed = ", ".join(repr(p.name) + " (optional)" * is_optional(p) for p in ports) or "none"
    hint = f"The model's inputs are: {listed}."
    if not isinstance(inputs, Mapping):
        raise InputError(
            f"The inputs must be a dict of arrays by name, not {type(inputs).__name__}.", hint
        )
    if unknown := [name for name in inputs if name not in names]:
        raise InputError(f"The model has no input {unknown[0]!r}.", hint)
    if missing := [p.name for p in ports if inputs.get(p.name) is None and not is_optional(p)]:
        raise InputError(f"Input {missing[0]!r} is missing.", hint)


def accept(port: Port, value: Any) -> Any:
    """Return an input in the form that the engines read, copying it only if need be."""
    if value is None:
        return None
    if "(" in port.dtype:  # A sequence, a map or an optional: the framework checks it.
        return value
    array = _as_strings(port, value) if port.dtype == "string" else _as_numbers(port, value)
    return np.require(array, requirements=("C", "A"))


def _as_numbers(port: Port, value: Any) -> Array:
    dtype = find_dtype(port.dtype)
    try:
        array = np.asarray(value)
        if type(value) in (bool, int, float, list, tuple) and _holds(dtype, array):
            return np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"Input {port.name!r} cannot be read as an array of {port.dtype}: {error}",
            hint="Give a NumPy array.",
        ) from None
    if array.dtype.newbyteorder("=") != dtype and array.dtype != dtype:
        raise InputError(
            f"Input {port.name!r} has dtype {array.dtype}, but the model takes {port.dtype}.",
            hint=f"Convert it with .astype({port.dtype!r}).",
        )
    return array.astype(dtype, copy=False)


def _holds(dtype: np.dtype[Any], numbers: Array) -> bool:
    """Python's numbers have no width, so only their kind has to fit."""
    kinds = {"b": "b", "i": "iufV", "u": "iufV", "f": "fV"}.get(numbers.dtype.kind, "")
    narrow_integer = dtype.kind == "V" and "int" in dtype.name  # These would wrap unnoticed.
    return numbers.size == 0 or (dtype.kind in kinds and not narrow_integer)


def _as_strings(port: Port, value: Any) -> Array:
    array = np.asarray(value, dtype=object)
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise InputError(
            f"Input {port.name!r} must hold strings, and nothing else.",
            hint="Give an array, or evenly nested lists, of str.",
        )
    try:
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    except UnicodeDecodeError:
        raise InputError(
            f"Input {port.name!r} holds bytes that are not UTF-8.", hint="Decode them to str."
        ) from None
    return np.array(texts, dtype=object).reshape(array.shape)


def repeated_name(name: str, use: int) -> str:
    """Name the dimension of a loose gear that stands for the source's name in a later use."""
    return f"{name}#{use}"


def source_name(name: str) -> str:
    return re.sub(r"#\d+$", "", name)


def is_loose(gear: Gear) -> bool:
    """Tell whether a gear repeats an earlier one, but lets axes of one name differ in size."""
    return any(source_name(free.name) != free.name for free in gear.dimensions)


def choose_gear(gears: Sequence[Gear], shapes: Sequence[Shape]) -> tuple[int, list[int]]:
    """Return the first gear that the shapes fit, and the sizes of its free dimensions."""
    asked_for = [gears[0], *(gear for gear in gears[1:] if not is_loose(gear))]
    for number, gear in enumerate(gears):
        try:
            return number, _bind_dimensions(gear, shapes)
        except InputError:
            if len(asked_for) == 1 and gear is gears[-1]:
                raise
    given = show_shapes(gears[0].inputs, shapes)
    raise InputError(
        f"No gear of the model takes these shapes: {given}.",
        hint="Pad the inputs to one of these, or compile with a range of sizes:\n  "
        + "\n  ".join(map(show_gear, asked_for)),
    )


def show_gear(gear: Gear) -> str:
    """Return the shapes that a gear takes."""
    limited = [free for free in gear.dimensions if free.low or not is_unbounded(free)]
    ranges = "".join(f", {free.name} {_show_range(free)}" for free in limited)
    return show_shapes(gear.inputs, [port.shape for port in gear.inputs]) + ranges


def is_unbounded(free: FreeDimension) -> bool:
    """Return whether a dimension has no limit but the one that the compiler sets for all."""
    return free.high is None or free.high >= _LARGEST_SIZE


def _show_range(free: FreeDimension) -> str:
    return f"{free.low} or more" if is_unbounded(free) else f"from {free.low} to {free.high}"


def show_shapes(ports: Sequence[Port], shapes: Sequence[Sequence[Size] | None]) -> str:
    pairs = zip(ports, shapes, strict=True)
    return ", ".join(f"{p.name} {show_shape(shape)}" for p, shape in pairs if shape is not None)


def _bind_dimensions(gear: Gear, shapes: Sequence[Shape]) -> list[int]:
    bound: dict[str, tuple[int, Port]] = {}
    for port, given in zip(gear.inputs, shapes, strict=True):
        shape = port.default.shape if given is None and port.default else given
        if shape is None or port.shape is None:
            continue
        if not fits(shape, port.shape):
            taken = (source_name(str(size)) for size in port.shape)
            raise InputError(
                f"Input {port.name!r} has shape {show_shape(shape)}, "
                f"but the model takes {show_shape(taken)}.",
                hint="Reshape the input, or compile the model for this shape.",
            )
        for size, name in zip(shape, port.shape, strict=True):
            if isinstance(name, str) and bound.setdefault(name, (size, port))[0] != size:
                raise InputError(
                    f"Dimension {name!r} is {bound[name][0]} in input {bound[name][1].name!r}, "
                    f"but {size} in input {port.name!r}.",
                    hint="Give it one size, or compile with a --shape that names these axes apart.",
                )
    return [
        _within_range(free, *bound[free.name]) if free.name in bound else free.low
        for free in gear.dimensions
    ]


def fits(shape: Sequence[int], declared: Sequence[Size]) -> bool:
    """Return whether a shape has the declared rank and constant sizes."""
    return len(shape) == len(declared) and all(
        isinstance(wanted, str) or size == wanted
        for size, wanted in zip(shape, declared, strict=True)
    )


def _within_range(free: FreeDimension, size: int, port: Port) -> int:
    if size < free.low or (free.high is not None and size > free.high):
        allowed = _show_range(free) if size < free.low else f"from {free.low} to {free.high}"
        raise InputError(
            f"Dimension {source_name(free.name)!r} of input {port.name!r} is {size}, "
            f"but the model takes {allowed}.",
            hint="Change the input's size, or compile the model with a wider range.",
        )
    return size


def check_buffers(out: Mapping[str, Array], ports: Sequence[Port], inputs: Sequence[Any]) -> None:
    """Check the caller's output buffers in all but their shapes."""
    by_name = {port.name: port for port in ports if not port.opaque}
    hint = f"Buffers can be given for: {', '.join(map(repr, by_name)) or 'no output'}."
    if not isinstance(out, Mapping):
        raise InputError(f"`out` must be a dict of arrays by name, not {type(out).__name__}.", hint)
    in_use = [array for array in inputs if isinstance(array, np.ndarray)]
    for name, buffer in out.items():
        if name not in by_name:
            raise InputError(f"The model has no output {name!r} that takes a buffer.", hint)
        dtype = find_dtype(by_name[name].dtype)
        if not isinstance(buffer, np.ndarray) or buffer.dtype != dtype or not buffer.flags.carray:
            raise InputError(
                f"The buffer for output {name!r} is not a writable, contiguous array of {dtype}.",
                hint=f"Make one with numpy.empty(shape, {dtype.name!r}).",
            )
        if any(np.may_share_memory(buffer, other) for other in in_use):
            raise InputError(
                f"The buffer for output {name!r} overlaps an input or another output.",
                hint="Give each output memory of its own.",
            )
        in_use.append(buffer)


def check_buffer_shape(name: str, buffer: Array, shape: tuple[int, ...]) -> Array:
    if buffer.shape != shape:
        raise InputError(
            f"The buffer for output {name!r} has shape {show_shape(buffer.shape)}, "
            f"but the output has {show_shape(shape)}.",
            hint="Give a buffer of that shape, or none.",
        )
    return buffer
