"""Finding the positions of a model's outputs that belong to padding, which nobody reads.

A mask's name and shape only suggest them. The model itself has to confirm it: with other tokens
in the padding, those positions move and the real ones stay.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.formats.reference import Arrays, ReferenceFailure
from graphkiln.pipeline.verify.compare import gaps
from graphkiln.pipeline.verify.inputs import is_mask
from graphkiln.runtime.errors import InputError

Flags = NDArray[np.bool_]

_LEAK = 1 / 4  # Padding does move real tokens a little, where it shares a quantization range.


class _TokenAxis(NamedTuple):
    output: str
    axis: int
    inverted: bool  # The mask marks the padding, as PyTorch's key_padding_mask does.


class Padding:
    def __init__(self, run: Callable[[Arrays], Arrays]) -> None:
        self._run = run
        self._axes: dict[object, list[_TokenAxis]] = {}  # By mask and shapes.

    def real_positions(self, feeds: Arrays, outputs: Arrays) -> dict[str, Flags]:
        """Return, for each output that holds padding, which elements are not, to be broadcast."""
        real: dict[str, Flags] = {}
        shapes = tuple(getattr(value, "shape", ()) for value in feeds.values())
        for name, marked in _masks(feeds):
            if not self._axes.get((name, shapes)):
                self._axes[name, shapes] = list(self._find_axes(name, marked, feeds, outputs))
            for output, axis, inverted in self._axes[name, shapes]:
                if axis in _candidate_axes(outputs[output], marked, feeds):
                    flags = _along(marked != inverted, outputs[output], axis)
                    real[output] = real.get(output, True) & flags
        return real

    def _find_axes(
        self, mask: str, marked: Flags, feeds: Arrays, outputs: Arrays
    ) -> Iterator[_TokenAxis]:
        axes = {name: _candidate_axes(value, marked, feeds) for name, value in outputs.items()}
        if not any(axes.values()):
            return
        try:
            probes = [self._run(_with_other_tokens(feeds, where)) for where in (marked, ~marked)]
        except (ReferenceFailure, InputError):
            return
        for name, value in outputs.items():
            if not axes[name] or any(probe[name].shape != value.shape for probe in probes):
                continue
            moves = [gaps(probe[name], value) for probe in probes]
            for axis in axes[name]:
                flags = _along(marked, value, axis)
                if _is_padding(~flags, *moves):
                    yield _TokenAxis(name, axis, inverted=False)
                elif "pad" in mask.lower() and _is_padding(flags, *moves[::-1]):
                    yield _TokenAxis(name, axis, inverted=True)


def _is_padding(padded: Flags, by_real: NDArray[Any], by_padding: NDArray[Any]) -> bool:
    """Whether each side follows its own tokens, and the real side ignores the other's."""
    own, leak = (by_padding.max(where=side, initial=0) for side in (padded, ~padded))
    reach, alive = (by_real.max(where=side, initial=0) for side in (padded, ~padded))
    return bool(own > 0 and alive > 0 and leak < _LEAK * own and leak <= _LEAK * reach)


def _masks(feeds: Arrays) -> Iterator[tuple[str, Flags]]:
    """Yield where each mask of [rows, tokens] has the greater of its two values."""
    for name, value in feeds.items():
        if is_mask(name) and isinstance(value, np.ndarray) and value.ndim > 1 and value.size:
            table = value.reshape(len(value), -1)
            is_numeric = value.dtype.kind in "biuf"
            if is_numeric and table.shape[1] in value.shape[1:] and len(np.unique(table)) == 2:
                yield name, table == table.max()


def _token_inputs(feeds: Arrays, mask: Flags) -> Arrays:
    """Return the inputs that a mask covers. A decoder's mask covers its past before them."""
    rows, length = mask.shape
    arrays = {
        name: value
        for name, value in feeds.items()
        if isinstance(value, np.ndarray) and not is_mask(name) and value.ndim > 1
        if len(value) == rows
    }
    whole = {name: value for name, value in arrays.items() if value.shape[1] == length}
    return whole or {n: v for n, v in arrays.items() if v.ndim == 2 and 0 < v.shape[1] < length}


def _candidate_axes(output: Any, mask: Flags, feeds: Arrays) -> list[int]:
    if not isinstance(output, np.ndarray) or output.shape[:1] != mask.shape[:1]:
        return []
    lengths = {mask.shape[1], *(value.shape[1] for value in _token_inputs(feeds, mask).values())}
    return [axis for axis in range(1, output.ndim) if output.shape[axis] in lengths]


def _along(mask: Flags, tensor: NDArray[Any], axis: int) -> Flags:
    """Lay the last columns of a mask along one axis of a tensor."""
    others = [n for n in range(1, tensor.ndim) if n != axis]
    return np.expand_dims(mask[:, -tensor.shape[axis] :], others)


def _with_other_tokens(feeds: Arrays, where: Flags) -> Arrays:
    """Put other tokens of the same row, which are sure to be valid, in these places."""
    changed = dict(feeds)
    for name, value in _token_inputs(feeds, where).items():
        length = value.shape[1]
        # Half a row away, padding meets real tokens.
        others = np.roll(value, max(length // 2, 1), axis=1)
        changed[name] = np.where(_along(where, value, 1), others, value)
    return changed
