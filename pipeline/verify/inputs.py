"""Inputs to verify with: shapes that a model is likely to accept, and valid values."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the names of the narrow types)
import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.formats.reference import Arrays, Column, Survey
from graphkiln.runtime.description import Gear, Port
from graphkiln.runtime.signature import source_name

Sizes = dict[str, int]

STYLES = ("noise", "positive", "patches", "ones")
"""Kinds of values, in the order that they are tried."""

_MOST_ELEMENTS = 1 << 24
_MOST_NAMED = 3
_WORDS = ("the", "kiln", "Fires", "clay at", "1200", "degrés")


class _Guess(NamedTuple):
    batch: int
    size: int
    spread: int = 0  # Between one free dimension and the next.
    channels: int | None = None
    cache: bool = True  # Whether a decoder's past is as long as the rest, or empty.


# Round sizes suit networks that halve and join; odd ones reach the kernels' edge tiles.
_GUESSES = (
    _Guess(1, 64),
    _Guess(2, 37, spread=6),
    _Guess(2, 37),
    _Guess(2, 96, spread=32),
    _Guess(1, 64, channels=3),
    _Guess(2, 96, channels=3),
    _Guess(1, 16, cache=False),
    _Guess(2, 7, cache=False),
    _Guess(1, 37),
    _Guess(1, 224, channels=3),
    _Guess(2, 224, channels=3),
    _Guess(1, 64, channels=1),
    _Guess(2, 28, channels=1),
    _Guess(1, 256),
    _Guess(1, 640, channels=3),
    _Guess(1, 16000),
    _Guess(2, 8000),
    *(_Guess(size, size) for size in (4, 3, 2, 1)),
)


def sizes_for(gear: Gear, data: Arrays) -> Iterator[Sizes]:
    """Yield the sizes of data that fits the gear, with guesses for those that it leaves open."""
    known = sizes_from(gear, data) or {}
    # A prompt is real, but a cache made of noise is not: it is best left empty.
    guesses = [_Guess(1, 64, cache=False), *_GUESSES] if data else _GUESSES
    seen: list[Sizes] = []
    for guess in guesses:
        sizes = _apply(guess, gear, known)
        elements = sum(math.prod(shape_of(p, sizes)) for p in gear.inputs if p.name not in data)
        if sizes not in seen and (elements <= _MOST_ELEMENTS or guess is _GUESSES[-1]):
            seen.append(sizes)
            yield sizes


def guess_sizes(gear: Gear) -> Iterator[Sizes]:
    """Yield distinct sizes for a gear's free dimensions, the likeliest first."""
    return sizes_for(gear, {})


def loose_sizes(gear: Gear) -> Iterator[Sizes]:
    """Yield sizes that differ under one name, as those of a run that takes a loose gear do."""
    for sizes in islice(guess_sizes(gear), 4):
        for varied in (sizes, {n: size if n == source_name(n) else 1 for n, size in sizes.items()}):
            named = {(source_name(name), size) for name, size in varied.items()}
            if len(named) > len(dict(named)):
                yield varied


def _apply(guess: _Guess, gear: Gear, known: Sizes) -> Sizes:
    shapes = [port.shape for port in gear.inputs if port.shape]
    batches = {shape[0] for shape in shapes if len(shape) > 1}
    channels = {shape[1] for shape in shapes if len(shape) > 3} if guess.channels else set()
    rows = next((size for name, size in known.items() if name in batches), guess.batch)
    total = next((size for name, size in known.items() if _is_total(name)), None)
    sizes: Sizes = {}
    lengths: dict[bool, int] = {}  # A decoder's mask covers its past and its new tokens.
    for dimension in sorted(gear.dimensions, key=lambda d: _is_total(d.name)):
        name, is_past = dimension.name, "past" in dimension.name.lower()
        new_tokens = lengths.get(False, _fixed_length(gear))
        if name in known:
            size = known[name]
        elif _is_total(name) and True in lengths:
            size = lengths[True] + new_tokens
        elif name in batches or "batch" in name.lower():
            size = rows
        elif is_past and total is not None:
            size = total - new_tokens
        elif name in channels and not is_past:
            size = guess.channels or 1
        else:
            size = 0 if is_past and not guess.cache else guess.size + guess.spread * len(lengths)
        highest = size if dimension.high is None else dimension.high
        sizes[name] = max(dimension.low, min(size, highest))
        if name not in batches:
            lengths.setdefault(is_past, sizes[name])
    return sizes


def _is_total(name: str) -> bool:
    return "+" in name or "total" in name.lower()


def _fixed_length(gear: Gear) -> int:
    length = (gear.inputs[0].shape or (1,))[-1]
    return length if isinstance(length, int) else 1


def shape_of(port: Port, sizes: Sizes) -> tuple[int, ...]:
    if port.shape is None:
        return (2, 3)
    return tuple(sizes.get(size, 2) if isinstance(size, str) else size for size in port.shape)


def sizes_from(gear: Gear, data: Arrays) -> Sizes | None:
    """Return the sizes that the arrays give a gear's dimensions, or None if they do not fit it."""
    sizes: Sizes = {}
    for port in gear.inputs:
        if port.name not in data or port.shape is None:
            continue
        shape = np.shape(data[port.name])
        if len(shape) != len(port.shape):
            return None
        for wanted, size in zip(port.shape, shape, strict=True):
            if size != (sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted):
                return None
    for free in gear.dimensions:
        size = sizes.get(free.name, free.low)
        if size < free.low or (free.high is not None and size > free.high):
            return None
    return sizes


def make_feeds(
    ports: Sequence[Port], sizes: Sizes, style: str, survey: Survey, data: Arrays, seed: int = 0
) -> Arrays:
    """Take each input from `data` where its shape fits, and generate the others."""
    rng = np.random.default_rng([seed, STYLES.index(style), *sizes.values()])
    shapes = {port.name: shape_of(port, sizes) for port in ports}
    length = next((shape[1] for shape in shapes.values() if len(shape) > 1), 1)
    given = {
        port.name
        for port in ports
        if port.name in data
        and (port.shape is None or np.shape(data[port.name]) == shapes[port.name])
    }
    feeds: Arrays = {}
    for port in ports:
        name, shape = port.name, shapes[port.name]
        if name in given:
            feeds[name] = data[name]
        elif port.default is not None:
            continue
        elif "(" in port.dtype:
            feeds[name] = _container(port.dtype, rng, survey.categories.get(Column(name), ()))
        else:
            if port.dtype == "string":
                values = np.array(rng.choice(_WORDS, shape), object)
            elif is_mask(name) and any(len(shapes[other]) > 1 for other in given):
                values = np.ones(shape, port.dtype)  # It must hide none of the user's tokens.
            else:
                values = _values(port, shape, style, rng, survey.index_limits.get(name), length)
                values = np.asarray(values).astype(port.dtype)
            feeds[name] = with_choices(name, values, survey.categories, rng)
    return feeds


def with_choices(
    name: str,
    values: NDArray[Any],
    choices: Mapping[Column, Sequence[Any]],
    rng: np.random.Generator,
) -> NDArray[Any]:
    """Draw anew those columns of an input for which there are choices of its kind."""
    values = values.copy()
    for column, listed in choices.items():
        if column.input != name or (column.position or 0) >= (values.shape or (1,))[-1]:
            continue
        if usable := [x for x in listed if isinstance(x, str) == (values.dtype == object)]:
            part = values if column.position is None else values[..., column.position]
            part[...] = rng.choice(np.array(usable).astype(values.dtype), part.shape)
    return values


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def describe(feeds: Arrays) -> str:
    return ", ".join(
        f"{name}={'x'.join(map(str, value.shape)) or 'scalar'}"
        if isinstance(value, np.ndarray)
        else name
        for name, value in feeds.items()
    )


def describe_briefly(feeds: Arrays) -> str:
    """A decoder has dozens of inputs, which would bury a message."""
    if len(feeds) <= _MOST_NAMED + 1:
        return describe(feeds)
    return (
        f"{describe(dict(islice(feeds.items(), _MOST_NAMED)))} and {len(feeds) - _MOST_NAMED} more"
    )


def _values(
    port: Port,
    shape: tuple[int, ...],
    style: str,
    rng: np.random.Generator,
    limit: int | None,
    length: int,
) -> Any:
    name = port.name.lower()
    if limit is not None:
        return rng.integers(0, limit if style != "ones" else 1, shape)
    if style == "ones":
        return np.ones(shape)
    if is_mask(name) and shape:
        return _padded_mask(shape, rng) if style == "noise" else np.ones(shape)
    if port.dtype == "bool":
        return rng.integers(0, 2, shape)
    if "float" in port.dtype or "complex" in port.dtype:
        if style == "patches":
            return _patches(shape, rng)
        return rng.uniform(0.05, 1, shape) if style == "positive" else rng.standard_normal(shape)
    if style == "patches":
        return rng.integers(0, 2, shape)
    if re.search(r"len(s|gths?)?$", name) and len(shape) <= 1:
        return np.full(shape, length)
    if port.dtype in ("uint8", "int8") and style == "noise":
        return rng.integers(1, 256, shape)
    return rng.integers(1, 8 if style == "noise" else 3, shape)  # Never 0: it may be a divisor.


def _padded_mask(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.bool_]:
    """Each row is ones, then up to a half of zeros."""
    lengths = rng.integers((shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1))
    return np.arange(shape[-1]) < lengths


def _patches(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float64]:
    """Rows of dark marks on a light ground. Detectors answer to these, and not to noise."""
    if len(shape) < 3:
        return rng.uniform(-1, 1, shape)
    rows, columns = np.arange(shape[-2])[:, None], np.arange(shape[-1])
    marks = rng.integers(0, 2, (shape[-2] // 4 + 1, shape[-1] // 2 + 1))[rows // 4, columns // 2]
    return 1 - 2 * marks * (rows % 32 // 16) + rng.uniform(-0.05, 0.05, shape)


def _container(kind: str, rng: np.random.Generator, listed: Sequence[Any] = ()) -> Any:
    """Make a sequence, map or optional from its ONNX type, such as "seq(tensor(float))"."""
    outer, _, inner = kind.removesuffix(")").partition("(")
    if outer == "seq":
        return [_container(inner, rng) for _ in range(3)]
    if outer == "optional":
        return _container(inner, rng)
    if outer == "map":
        keys = listed or (_WORDS if inner.startswith("string") else range(len(_WORDS)))
        return {key: float(rng.random()) for key in keys}
    if inner == "string":
        return np.array(_WORDS, object)
    return rng.uniform(1, 8, (2, 3)).astype({"float": "float32"}.get(inner, inner))
