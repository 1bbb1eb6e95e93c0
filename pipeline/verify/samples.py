"""The user's arrays, given a built model's types and cut into batches that it takes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.pipeline.request.faults import suggest
from graphkiln.pipeline.verify import inputs
from graphkiln.runtime.arrays import find_dtype
from graphkiln.runtime.description import Gear, Port
from graphkiln.runtime.errors import RequestError
from graphkiln.runtime.signature import is_loose

# Where the batch is free, these bound the memory of one run.
_MOST_ROWS = 16
_MOST_ELEMENTS = 1 << 19
_TOO_LARGE_FOR_ONE_SAMPLE = 1 << 22


@dataclass(frozen=True)
class Batch:
    arrays: Arrays
    rows: tuple[int, ...] = ()  # The rows of the data along its axis 0, if the data has rows.


class Samples:
    """For a `calibrated` model axis 0 counts samples, even if the model would take it whole."""

    def __init__(self, data: Arrays, gears: Sequence[Gear], calibrated: bool = False) -> None:
        ports = {name: find_port(name, gears) for name in data}
        self._data = {port.name: _convert(port, data[name]) for name, port in ports.items()}
        self._given_as = {port.name: name for name, port in ports.items()}
        self._calibrated = calibrated
        takers = [gear for gear in gears if next(self._cut(gear), None)]
        # A loose gear takes only what no other does.
        self._takers = [gear for gear in takers if not is_loose(gear)] or takers
        if data and not takers:
            wanted = ", ".join(f"{port.name}={list(port.shape or ())}" for port in ports.values())
            raise RequestError(
                f"The data ({inputs.describe_briefly(self._data)}) fits no shape that the model "
                "was compiled for.",
                f"Give arrays such as {wanted}, with any number of rows, or compile for the "
                "data's shapes.",
            )

    def __bool__(self) -> bool:
        return bool(self._data)

    def batches(self, gear: Gear) -> Iterator[Batch]:
        """Yield every row in batches that the gear takes. The last is filled from the first."""
        return self._cut(gear) if any(gear is taker for taker in self._takers) else iter(())

    def layout(self) -> tuple[list[str], int, int]:
        """Return the arrays that have rows, how many rows, and how many make the smallest run."""
        batches = list(self._cut(self._takers[0])) if self._takers else []
        if not (batches and batches[0].rows):
            return [], 0, 1
        names = self._names_with_rows(self._takers[0])
        step = min(len(set(batch.rows)) for batch in batches if batch.rows[0] == 0)
        return [self._given_as[name] for name in names], len(self._data[names[0]]), step

    def _cut(self, gear: Gear) -> Iterator[Batch]:
        data, names = self._data, self._names_with_rows(gear)
        total = len(data[names[0]]) if names else 0

        def cut(start: int, size: int) -> Batch:
            rows = [(start + n) % total for n in range(size)]
            return Batch(data | {name: data[name][rows] for name in names}, tuple(rows))

        whole = bool(data) and _fits(data, gear)
        if whole and not (total > 1 and self._is_batch(gear, names)):
            has_rows = any(data[name].ndim > 1 for name in names)
            yield Batch(data, tuple(range(total)) if has_rows else ())
        elif total:
            for size in self._batch_sizes(gear, names):
                for start in range(0, total, size) if _fits(cut(0, size).arrays, gear) else ():
                    last = cut(start, min(size, total - start))
                    yield last if _fits(last.arrays, gear) else cut(start, size)

    def _names_with_rows(self, gear: Gear) -> list[str]:
        """Return the inputs whose axis 0 counts rows. The others go whole with each batch."""
        arrays = {name for name, x in self._data.items() if isinstance(x, np.ndarray) and x.ndim}
        ports = [port for port in gear.inputs if port.shape and port.name in arrays]
        if not ports:
            return []
        lead = min(ports, key=lambda p: (_first(p) == len(self._data[p.name]), _rank(p) < 2))
        total, is_free = len(self._data[lead.name]), isinstance(_first(lead), str)
        if _rank(lead) < 2 and not is_free and total % max(int(_first(lead)), 1):
            return []  # A vector of the wrong length is likelier a mistake than some rows.
        return [
            port.name
            for port in ports
            if len(self._data[port.name]) == total
            and (isinstance(_first(port), str) if is_free else _first(port) == _first(lead))
        ]

    def _is_batch(self, gear: Gear, names: Sequence[str]) -> bool:
        """Whether a free axis 0 may be cut. It might also be time, or a graph's nodes."""
        axes = [_first(port) for port in gear.inputs if port.name in names]
        return isinstance(axes[0], str) and (
            self._calibrated
            or any("batch" in str(axis).lower() for axis in axes)
            or (
                sum(self._data[name].size for name in names) > _TOO_LARGE_FOR_ONE_SAMPLE
                and all(port.shape and _first(port) in axes for port in gear.outputs)
            )
        )

    def _batch_sizes(self, gear: Gear, names: Sequence[str]) -> list[int]:
        axis = next(_first(port) for port in gear.inputs if port.name in names)
        if isinstance(axis, int):
            return [max(axis, 1)]
        free = next(dimension for dimension in gear.dimensions if dimension.name == axis)
        row = sum(self._data[name][:1].size for name in names)
        size = min(_MOST_ROWS, _MOST_ELEMENTS // max(row, 1), len(self._data[names[0]]))
        least = max(free.low, 1)
        most = max(min(size, free.high or size), least)
        # A row alone takes other kernels, and calibration's rounding magnifies their last bits.
        return [most, least] if self._calibrated and most > least else [most]


def _first(port: Port) -> int | str:
    return (port.shape or (1,))[0]


def _rank(port: Port) -> int:
    return len(port.shape or ())


def find_port(name: str, gears: Sequence[Gear]) -> Port:
    """Return the input that data of this name is for. TensorFlow's `x` stands for `x:0`."""
    ports = {port.name: port for port in gears[0].inputs}
    if (port := ports.get(name) or ports.get(f"{name}:0")) is None:
        raise RequestError(f"The data holds {name!r}, which is no input.", suggest(name, ports))
    return port


def _fits(arrays: Arrays, gear: Gear) -> bool:
    return inputs.sizes_from(gear, arrays) is not None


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
