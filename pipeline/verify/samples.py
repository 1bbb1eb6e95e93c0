"""The user's arrays, checked against a built model and given its types."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.options.faults import suggest
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.data import Arrays
from graphkiln.pipeline.verify.trial import describe
from graphkiln.runtime.arrays import find_dtype
from graphkiln.runtime.description import Gear, Port
from graphkiln.runtime.errors import RequestError


def fit_samples(data: Arrays, gears: Sequence[Gear], several: bool = False) -> list[Arrays]:
    """Return the data as one sample or, with `several`, cut along axis 0 into batches that fit."""
    ports = {name: find_port(name, gears) for name in data}
    data = {port.name: _convert(port, data[name]) for name, port in ports.items()}
    lengths = {len(array) if np.ndim(array) else 0 for array in data.values()} if several else ()
    total = min(lengths) if len(lengths) == 1 else 0
    for step in range(1, total):
        starts = range(0, total - step + 1, step)
        if _fits({name: array[:step] for name, array in data.items()}, gears):
            return [{name: array[n : n + step] for name, array in data.items()} for n in starts]
    if _fits(data, gears):
        return [data]
    wanted = ", ".join(f"{port.name}={list(port.shape or ())}" for port in ports.values())
    raise RequestError(
        f"The data ({describe(data)}) fits no shape that the model was compiled for.",
        f"Give arrays such as {wanted}, or compile for the data's shapes.",
    )


def find_port(name: str, gears: Sequence[Gear]) -> Port:
    """Return the input that data of this name is for. TensorFlow's `x` stands for `x:0`."""
    ports = {port.name: port for port in gears[0].inputs}
    if (port := ports.get(name) or ports.get(f"{name}:0")) is None:
        raise RequestError(f"The data holds {name!r}, which is no input.", suggest(name, ports))
    return port


def _fits(sample: Arrays, gears: Sequence[Gear]) -> bool:
    return any(inputs.sizes_from(gear, sample) is not None for gear in gears)


def _convert(port: Port, value: Any) -> Any:
    if "(" in port.dtype:
        return value
    array = np.asarray(value)
    if port.dtype == "string":
        return _as_text(port, array)
    dtype = find_dtype(port.dtype)
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if "float" in dtype.name or np.array_equal(converted, array):
            return converted
    raise RequestError(
        f"The data's {port.name!r} is {array.dtype}, with values that are not {dtype}.",
        f"Save it as {dtype}.",
    )


def _as_text(port: Port, array: NDArray[Any]) -> NDArray[np.object_]:
    if array.dtype.kind not in "OSU":
        message = f"The data's {port.name!r} is {array.dtype}, but that input takes strings."
        raise RequestError(message, "Save it as an array of str.")
    if array.dtype.kind == "S":
        with suppress(UnicodeDecodeError):  # TensorFlow's strings may be any bytes.
            array = np.asarray(np.strings.decode(array))
    return array.astype(object)
