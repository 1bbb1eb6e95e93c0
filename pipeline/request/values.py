"""The kinds of option value, each read from what people type and kept in one normal form."""

import json
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from os import PathLike, fspath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

MAX_SIZE = 2**31 - 1
_RANGE = re.compile(r"([0-9]*)\s*\.\.\s*([0-9]*)")
_INTEGER = re.compile(r"([+-]?[0-9]{1,30})(\.00?)?")  # 1.000 may be one or a thousand.


def bounds(text: str) -> tuple[int, int | None] | None:
    """Read a range such as "1..512" or "1.."; return None for any other text."""
    if match := _RANGE.fullmatch(text):
        return _size(match[1] or 0), _size(match[2]) if match[2] else None
    return None


def _integer(value: Any) -> int | None:
    if isinstance(value, str):
        return int(match[1]) if (match := _INTEGER.fullmatch(value.strip())) else None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None


def _size(value: Any) -> int:
    size = _integer(value)
    if size is None or not 0 <= size <= MAX_SIZE:
        raise ValueError(f"{value!r} is not a size: a whole number from 0 to {MAX_SIZE}")
    return size


def _range(text: str) -> int | str | None:
    match bounds(text.strip()):
        case (low, None):
            return f"{low}.."
        case (low, int(high)) if low > high:
            raise ValueError(f"the range {text!r} is empty: write the lower bound first")
        case (low, high):
            return low if low == high else f"{low}..{high}"
    return None


def _items(value: Any) -> list[Any]:
    """Read a list from any sequence, from text with commas, or from a single value."""
    if isinstance(value, str):
        text = value.strip().strip("[]()").strip().removesuffix(",")
        return [item.strip() for item in text.split(",")] if text else []
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return list(value)
    return [value]


def _dimension(value: Any) -> int | str:
    # Keras prints a free size as None. Taken for a name, it would tie all such sizes together.
    if _integer(value) == -1 or str(value) in ("None", "null", "?"):
        return -1
    if isinstance(value, str) and re.fullmatch(r"[^\W\d].*", value):
        return value
    return _span(value)


def _shape(value: Any) -> list[int | str]:
    if isinstance(value, str) and re.fullmatch(r"[-0-9.?xX\u00d7 ]*[0-9.?]\s*", value):
        value = re.sub("[xX\u00d7]", ",", value)
    return [_dimension(item) for item in _items(value)]


def _sizes(value: Any) -> int | list[int] | str:
    if value is None:  # YAML reads {batch: 1,2} as a size for `batch`, and none for `2`.
        raise ValueError("no size is given (in YAML, write gears in brackets: [1, 2])")
    if isinstance(value, str) and (span := _range(value)) is not None:
        return span
    sizes = [_size(item) for item in _items(value)]
    if not sizes:
        raise ValueError("no size is given")
    if len(set(sizes)) < len(sizes):
        raise ValueError(f"{sizes} holds a gear twice")
    return sizes if len(sizes) > 1 else sizes[0]


def _span(value: Any) -> int | str:
    span = _range(value) if isinstance(value, str) else None
    return _size(value) if span is None else span


def _file_name(name: str) -> str:
    if re.search(r"^\.|[/\\]", name):
        raise ValueError(f"{name!r} must be a file's name, with no folder and no leading dot")
    return name


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{text!r} starts as JSON but is not valid JSON") from None


def _names(value: Any) -> Any:
    if isinstance(value, str) and re.match(r'\s*\[\s*["{]', value):
        return _json(value)
    return [fspath(item) if isinstance(item, PathLike) else item for item in _items(value)]


def read_pairs(value: Any) -> Any:
    """Read a mapping from JSON or from "name:value,name:value", and sort it by name."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _json(value)
    elif isinstance(value, str):
        if "://" in value:  # Split at its colons, a URL's secrets could no longer be told apart.
            raise ValueError("a URL cannot be written as NAME:VALUE, so give a mapping or JSON")
        pairs = [item.rpartition(":") for item in re.split("[,;]", value) if item.strip()]
        if not all(name.strip() for name, _, _ in pairs):
            raise ValueError(f"{value!r} is not of the form NAME:VALUE,NAME:VALUE")
        value = {name.strip(): item.strip() for name, _, item in pairs}
    if isinstance(value, Mapping):
        # YAML reads a name such as 0 as a number.
        return {str(name): value[name] for name in sorted(value, key=str)}
    return value


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of options. Those that are mappings merge by name."""
    merged = {**under, **over}
    for name in under.keys() & over.keys():
        if isinstance(under[name], dict) and isinstance(over[name], dict):
            merged[name] = {**under[name], **over[name]}
    return merged


FileName = Annotated[str, AfterValidator(_file_name)]
Size = Annotated[int, BeforeValidator(_size)]
Sizes = Annotated[int | list[int] | str, BeforeValidator(_sizes)]
Span = Annotated[int | str, BeforeValidator(_span)]
Shape = Annotated[list[int | str], BeforeValidator(_shape)]
Names = BeforeValidator(_names)
"""Marks a list that may also be given as one value, or as text."""
Pairs = BeforeValidator(read_pairs)
"""Marks a mapping that may also be given as text."""
