"""The option check: the options against the model's signature, before any weight is read."""

from collections.abc import Collection, Iterable, Iterator
from pkgutil import resolve_name

from graphkiln.pipeline.frontends import read_signature
from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.options.faults import Fault, refuse, suggest
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.options.shapes import try_gears
from graphkiln.pipeline.sources import load_source
from graphkiln.store import Entry, Key, Store


def check(source: Key, options: Options, store: Store) -> Entry:
    record = load_source(source, store)
    refuse(find_faults(read_signature(record, store), options))
    return Entry(source, (record.model, *record.files.values()))


def find_faults(signature: Signature, options: Options) -> list[Fault]:
    faults = try_gears(signature, options)[1]
    faults += _unknown("outputs", options.outputs, signature.tensors, "The model has no tensor")
    faults += _unknown("pin", options.pin, signature.nodes, "The model has no node")
    if options.fusions:
        rules = ["all", *resolve_name("graphkiln.pipeline.fusion.rules:RULES")]
        faults += _unknown("fusions", options.fusions, rules, "There is no fusion rule")
    return faults


def _unknown(key: str, names: Iterable[str], known: Collection[str], lack: str) -> Iterator[Fault]:
    for name in names:
        if name not in known:
            some = ", ".join(sorted(known)[:5])
            yield Fault(key, f"{lack} {name!r}.", suggest(name, known, f"Names look like: {some}."))
