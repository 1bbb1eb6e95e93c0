"""Saves a program between stages as msgpack, without its large weights.

Only the compiler that wrote such an object reads it, as its code is part of every cache key.
Terms and values are shared, so each is written where it first occurs, and later by its number.
"""

from dataclasses import fields
from typing import Any

import msgpack

from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import BY_CODE, DType
from graphkiln.pipeline.graph.edit import link
from graphkiln.pipeline.graph.model import (
    Arithmetic,
    Check,
    GearGraph,
    Graph,
    Node,
    Program,
    RawAttribute,
    Value,
)
from graphkiln.pipeline.graph.terms import Term, walk
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.description import Fusion, Metadata, Placement, Property
from graphkiln.store import Entry, Key, Store

_TERMS = (dims.Sum, dims.Symbol, dims.FloorDiv, dims.Min, dims.Max, dims.Holds, dims.Broadcast)
_RECORDS = (
    *(Program, GearGraph, Graph, Node, Value, Weight, RawAttribute),
    *(Placement, Fusion, Metadata, Property),
)
_UNSAVED = ("producer", "readers", "is_output", "store")
_DEFAULTS = {
    kind: {field.name: field.default for field in fields(kind) if field.name not in _UNSAVED}
    for kind in _RECORDS
}

# What msgpack has no type for is a map whose key _TAG, which no name can be, says what it is.
# The tag of a record is its place in _RECORDS.
_TAG, _BODY = 0, 1
_TUPLE, _CHECK, _DTYPE, _TERM, _NEW_TERM, _LAST, _VALUE, _LONG, _ARITHMETIC = range(-9, 0)


def save_program(program: Program, store: Store) -> Entry:
    writer = _Writer()
    message = msgpack.packb(program, default=writer.describe, strict_types=True)
    return Entry(store.put(message), tuple(sorted(writer.needs)))


def load_program(key: Key, store: Store) -> Program:
    hook = _Reader(store).rebuild
    program: Program = msgpack.unpackb(store.map(key), object_hook=hook, strict_map_key=False)
    for gear in program.gears:
        link(gear.graph)
    return program


class _Writer:
    def __init__(self) -> None:
        self.needs: set[Key] = set()
        self._terms: dict[Term, int] = {}
        self._values: dict[Value, int] = {}

    def describe(self, item: Any) -> dict[Any, Any]:
        """Is called for each item in the order of the message, before the item's parts."""
        kind = type(item)
        if kind is tuple or kind is Check:
            return {_TAG: _TUPLE if kind is tuple else _CHECK, _BODY: list(item)}
        if kind is Value:
            if item in self._values:
                return {_TAG: _VALUE, _BODY: self._values[item]}
            self._values[item] = len(self._values)
        elif kind is DType:
            return {_TAG: _DTYPE, _BODY: item.code}
        elif kind is Arithmetic:
            return {_TAG: _ARITHMETIC, _BODY: item.value}
        elif kind is int:
            return {_TAG: _LONG, _BODY: str(item)}
        elif isinstance(item, Term):
            return self._term(item)
        elif kind is GearGraph:  # Gears may share constants, but each needs its own readers.
            self._values.clear()
        elif kind is Weight and item.key:
            self.needs.add(item.key)
        record: dict[Any, Any] = {_TAG: _RECORDS.index(kind)}
        for name, default in _DEFAULTS[kind].items():
            if (part := getattr(item, name)) is not default:
                record[name] = part
        return record

    def _term(self, root: Term) -> dict[int, Any]:
        """Write a term that is new with the new ones under it, side by side: they may lie deep."""
        if root in self._terms:
            return {_TAG: _TERM, _BODY: self._terms[root]}
        definitions = []
        for term in walk([root], stop=self._terms.__contains__):
            if term not in self._terms:
                self._terms[term] = len(self._terms)
                definitions.append({_TAG: _NEW_TERM, _BODY: [_TERMS.index(type(term)), *term.args]})
        return {_TAG: _LAST, _BODY: definitions}


class _Reader:
    def __init__(self, store: Store) -> None:
        self._terms: list[Term] = []
        self._values: list[Value] = []
        self._store = store

    def rebuild(self, item: dict[Any, Any]) -> Any:
        """Is called for each map in the order of the message, after the map's parts."""
        tag = item.pop(_TAG, None)
        if tag is None:
            return item
        if tag >= 0:
            return self._record(_RECORDS[tag], item)
        body = item[_BODY]
        if tag == _TUPLE:
            return tuple(body)
        if tag == _VALUE:
            return self._values[body]
        if tag == _DTYPE:
            return BY_CODE[body]
        if tag == _ARITHMETIC:
            return Arithmetic(body)
        if tag == _TERM:
            return self._terms[body]
        if tag == _NEW_TERM:
            self._terms.append(_TERMS[body[0]](*body[1:]))
            return self._terms[-1]
        return body[-1] if tag == _LAST else Check(*body) if tag == _CHECK else int(body)

    def _record(self, kind: Any, parts: dict[str, Any]) -> Any:
        record = Weight(**parts, store=self._store) if kind is Weight else kind(**parts)
        if isinstance(record, Value):
            self._values.append(record)
        elif kind is GearGraph:
            self._values.clear()
        return record
