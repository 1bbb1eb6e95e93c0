"""The option check: the options against the model's signature, before any weight is read."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from graphkiln.pipeline.formats.sources import load_source
from graphkiln.pipeline.formats.table import find_format, read_signature
from graphkiln.pipeline.graph.randomness import ALWAYS_RANDOM_OPS
from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.request.boundary import boundary_faults
from graphkiln.pipeline.request.faults import Fault, refuse, suggest
from graphkiln.pipeline.request.names import find_tensor
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.shapes import try_gears
from graphkiln.store import Entry, Key, Store


def check(source: Key, options: Options, store: Store) -> Entry:
    record = load_source(source, store)
    faults = find_faults(read_signature(record, store, options), options)
    found = find_format(record.format).family
    if options.source_format not in ("auto", found):
        message = f"The model's format is {found}, not {options.source_format}."
        faults.append(
            Fault("source_format", message, "Framework 5 is ONNX, 3 TensorFlow.", "E10041")
        )
    refuse(faults)
    return Entry(source, record.keys)


def find_faults(signature: Signature, options: Options) -> list[Fault]:
    gears, faults = try_gears(signature, options)
    faults += boundary_faults(signature, options, gears)
    faults += _absent_outputs(signature, options.outputs)
    faults += _unknown("pin", options.pin, signature.nodes, "The model has no node")
    nodes = signature.nodes | signature.ops.keys()
    for key in ("node_precisions", "activation_ranges", "dump_nodes"):
        named = getattr(options, key)
        faults += _unknown(key, named, nodes, "The model has no node")
        nodes |= set(named)  # A plan names a node in several options, and once is enough to say.
    if options.fusions:
        from graphkiln.pipeline.engines.table import FUSION_NAMES  # It loads the whole compiler.

        rules = ["all", *FUSION_NAMES]
        faults += _unknown("fusions", options.fusions, rules, "There is no fusion rule")
    if options.deterministic:  # Preprocessing judges a Dropout, once its mode is known.
        faults += random_faults(n for n, op in signature.ops.items() if op in ALWAYS_RANDOM_OPS)
    return faults


def random_faults(nodes: Iterable[str]) -> list[Fault]:
    """Return what `deterministic` has against the first of the nodes that draw random numbers."""
    hint = "Export the model for inference, or make the numbers one of its inputs."
    return [
        Fault(
            "deterministic", f"Node {node!r} draws random numbers, but deterministic is on.", hint
        )
        for node in islice(nodes, 1)
    ]


def _absent_outputs(signature: Signature, outputs: Iterable[str]) -> Iterator[Fault]:
    for name in (name for name in outputs if find_tensor(signature, name) is None):
        if results := [result for result in signature.results.get(name, ()) if result]:
            hint = f"Give its result: {' or '.join(results)}."
            yield Fault("outputs", f"{name!r} is a node, not a tensor.", hint)
        else:
            yield from _unknown("outputs", [name], signature.tensors, "The model has no tensor")


def _unknown(key: str, names: Iterable[str], known: Collection[str], lack: str) -> Iterator[Fault]:
    for name in names:
        if name not in known:
            some = ", ".join(sorted(known)[:5])
            yield Fault(key, f"{lack} {name!r}.", suggest(name, known, f"Names look like: {some}."))
