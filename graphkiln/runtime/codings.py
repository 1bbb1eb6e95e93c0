"""Converts the strings and maps at a model's ports to and from the numbers that its code uses."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import repeat
from operator import setitem
from typing import Any

import numpy as np

from .arrays import Array
from .description import Gear, Port
from .signature import accept

_UNKNOWN = -1
_INT64 = np.dtype(np.int64)
_FEW_ROWS = 8  # Below this maps are quicker made by row, and above it by column, on Zen 5.


def native_gear(gear: Gear) -> Gear:
    """Return a gear with the ports that its code has."""

    def native(port: Port) -> Port:
        if port.coding is None:
            return port
        return Port(port.name, port.coding.dtype, port.coding.shape, offered=port.offered)

    return replace(
        gear, inputs=tuple(map(native, gear.inputs)), outputs=tuple(map(native, gear.outputs))
    )


class Coder:
    """The conversions of one gear. Those of the inputs are the same in every gear."""

    def __init__(self, gear: Gear) -> None:
        self._code = _Codes({text: code for code, text in enumerate(gear.strings)}).__getitem__
        strings = np.array(gear.strings, object)
        self._decoders = [
            (port.name, _decoder(port, strings))
            for port in {port.name: port for port in gear.outputs}.values()
            if port.coding
        ]

    def accept(self, port: Port, value: Any) -> Any:
        """Return an input in the form that the engines read."""
        if port.coding is None:
            return accept(port, value)
        try:
            codes = np.fromiter(map(self._code, value.ravel().tolist()), _INT64, value.size)
        except (AttributeError, TypeError):  # It is a list, or holds something other than str.
            return self.accept(port, accept(port, value))
        return codes.reshape(value.shape)

    def decode(self, outputs: dict[str, Any]) -> dict[str, Any]:
        for name, decode in self._decoders:
            outputs[name] = decode(outputs[name])
        return outputs


class _Codes(dict[str, int]):
    def __missing__(self, text: object) -> int:
        if not isinstance(text, str):
            raise TypeError
        return _UNKNOWN


def _decoder(port: Port, strings: Array) -> Callable[[Array], Any]:
    assert port.coding is not None
    if keys := port.coding.keys:
        return _map_maker([strings[key] for key in keys] if "string" in port.dtype else keys)
    return lambda codes: strings[codes] if codes.ndim else np.array(strings[codes], object)


def _map_maker(keys: Sequence[Any]) -> Callable[[Array], list[dict[Any, float]]]:
    blank = dict.fromkeys(sorted(keys), 0.0)  # In ONNX Runtime's order.
    is_sorted = [*blank] == [*keys]

    def make_maps(table: Array) -> list[dict[Any, float]]:
        if is_sorted and len(table) < _FEW_ROWS:
            return [dict(zip(keys, row)) for row in table.tolist()]  # noqa: B905 (it is slow)
        maps = list(map(dict.copy, repeat(blank, len(table))))
        for key, column in zip(keys, table.T.tolist(), strict=True):
            deque(map(setitem, maps, repeat(key), column), maxlen=0)
        return maps

    return make_maps
