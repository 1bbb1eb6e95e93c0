"""Saves a program between stages as msgpack, without its large weights.

Only the compiler that wrote such an object reads it, as its code is part of every cache key.
Terms and values are shared, so they are written once each, in tables, and referred to by number.
"""

from dataclasses import fields
from typing import Any

import msgpack

from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import BY_CODE, DType
from graphkiln.pipeline.graph.edit import link
from graphkiln.pipeline.graph.model import (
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
from graphkiln.runtime.description import Fusion, Placement
from graphkiln.store import Entry, Key, Store

_TERMS = (dims.Sum, dims.Symbol, dims.FloorDiv, dims.Min, dims.Max, dims.Holds, dims.Broadcast)
_RECORDS = (Program, GearGraph, Graph, Node, Value, Weight, RawAttribute, Placement, Fusion)
_UNSAVED = ("producer", "readers", "is_output", "store")
_FIELDS = {kind: [f.name for f in fields(kind) if f.name not in _UNSAVED] for kind in _RECORDS}
_PLAIN = frozenset([type(None), bool, float, str, bytes])

# Each list in the message starts with a tag; that of a record is its place in _RECORDS.
_LIST, _TUPLE, _CHECK, _DTYPE, _TERM, _VALUE, _LONG = range(-7, 0)


def save_program(program: Program, store: Store) -> Entry:
    writer = _Writer()
    body = writer.write(program)
    message = msgpack.packb([writer.terms, writer.values, body])
    return Entry(store.put(message), tuple(sorted(writer.needs)))


def load_program(key: Key, store: Store) -> Program:
    terms, values, body = msgpack.unpackb(store.get(key))
    reader = _Reader(store)
    for kind, args in terms:
        reader.terms.append(_TERMS[kind](*reader.read(args)))
    reader.values = [reader.read(value) for value in values]
    program: Program = reader.read(body)
    for gear in program.gears:
        link(gear.graph)
    return program


class _Writer:
    def __init__(self) -> None:
        self.terms: list[Any] = []
        self.values: list[Any] = []
        self.needs: set[Key] = set()
        self._numbers: dict[Term, int] = {}
        self._value_numbers: dict[Value, int] = {}

    def write(self, item: Any) -> Any:
        kind = type(item)
        if kind in _PLAIN:
            return item
        if kind is int:
            return item if abs(item) < 2**63 else [_LONG, str(item)]
        if kind in (list, tuple, Check):
            tag = _LIST if kind is list else _TUPLE if kind is tuple else _CHECK
            return [tag, *map(self.write, item)]
        if kind is dict:
            return {name: self.write(value) for name, value in item.items()}
        if kind is DType:
            return [_DTYPE, item.code]
        if kind is Value:
            return [_VALUE, self._number_value(item)]
        if isinstance(item, Term):
            return [_TERM, self._number_term(item)]
        if kind is GearGraph:  # Gears may share constants, but each needs its own readers.
            self._value_numbers.clear()
        if kind is Weight and item.key:
            self.needs.add(item.key)
        return self._record(item)

    def _record(self, item: Any) -> list[Any]:
        parts = [self.write(getattr(item, name)) for name in _FIELDS[type(item)]]
        return [_RECORDS.index(type(item)), *parts]

    def _number_value(self, value: Value) -> int:
        if value not in self._value_numbers:
            self._value_numbers[value] = len(self.values)
            self.values.append(self._record(value))
        return self._value_numbers[value]

    def _number_term(self, root: Term) -> int:
        for term in walk([root], stop=self._numbers.__contains__):
            if term not in self._numbers:
                self.terms.append([_TERMS.index(type(term)), self.write(term.args)])
                self._numbers[term] = len(self.terms) - 1
        return self._numbers[root]


class _Reader:
    def __init__(self, store: Store) -> None:
        self.terms: list[Term] = []
        self.values: list[Value] = []
        self._store = store

    def read(self, item: Any) -> Any:
        if type(item) is dict:
            return {name: self.read(value) for name, value in item.items()}
        if type(item) is not list:
            return item
        tag = item[0]
        if tag == _VALUE:
            return self.values[item[1]]
        if tag == _TERM:
            return self.terms[item[1]]
        if tag == _DTYPE:
            return BY_CODE[item[1]]
        if tag == _LONG:
            return int(item[1])
        parts = [self.read(part) for part in item[1:]]
        if tag < 0:
            return parts if tag == _LIST else tuple(parts) if tag == _TUPLE else Check(*parts)
        kind: Any = _RECORDS[tag]
        return kind(*parts, self._store) if _RECORDS[tag] is Weight else kind(*parts)
