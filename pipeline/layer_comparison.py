"""Verification node by node, to find where a model first departs from its source."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from graphkiln.pipeline import stages
from graphkiln.pipeline.formats.conversions import convert, load_converted
from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.reference import TOLERANCES, Arrays, ReferenceFailure
from graphkiln.pipeline.formats.sources import find_source
from graphkiln.pipeline.formats.table import read_signature
from graphkiln.pipeline.graph.codec import load_program
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.request import Request
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.boundary import Counterpart
from graphkiln.pipeline.verify.compare import Difference, difference
from graphkiln.pipeline.verify.judge import Mismatch
from graphkiln.pipeline.verify.samples import Samples
from graphkiln.runtime import load, read_description
from graphkiln.runtime.errors import VerificationError
from graphkiln.store import Key, Store

_NOT_FOR_LAYERS = {"outputs", "output_types", "dump", "check_overflow", "max_memory", "target"}


@dataclass(frozen=True)
class Layer:
    node: str
    op: str
    tensor: str
    difference: Difference
    usual: float  # The tolerance for the arithmetic upstream of it.


def compare_layers(path: Path, against: Key, store: Store, data: Arrays) -> list[Layer]:
    """Build the model again with every node's results as outputs, and compare each of them."""
    description = read_description(path)
    recorded = Options.from_record(description.options)
    options = recorded.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_FOR_LAYERS)
    # Its plan is among its options already.
    options = {**options, "target": "host", "search": False}
    source = load_converted(against, store)
    own, _ = convert(find_source(description.source_sha256, source, store), store)
    request = Request(own, {**options, "outputs": recorded.outputs}, verify=False)
    program = load_program(stages.run_until("preprocess", request, store), store)
    results = [value for node in program.gears[0].graph.nodes for value in node.results]
    signature = read_signature(source, store, recorded)
    nodes = {tensor: node for node, tensors in signature.results.items() for tensor in tensors}
    options["outputs"] = [
        v.name for v in results if v.name in nodes and v.dtype and not v.is_weight
    ]
    built = stages.run_request(Request(own, options, verify=False), store).artefact
    got, expected, arithmetic = _run_both(
        store.path(built), source, Options.model_validate(options), store, data
    )
    return [
        Layer(
            nodes[name],
            signature.ops.get(nodes[name], ""),
            name,
            difference(got[name], expected[name]),
            TOLERANCES[arithmetic[name]],
        )
        for name in options["outputs"]
    ]


def blame(mismatch: Mismatch, layers: list[Layer]) -> VerificationError:
    """Add to a mismatch the first node that shows it."""
    for layer in layers:
        # What is coarser than the output at fault is not upstream of it.
        if layer.usual <= mismatch.usual and layer.difference.error > mismatch.tolerance:
            return VerificationError(
                f"{mismatch.message}\nThe first node that differs is {layer.op} {layer.node!r}: "
                f"its result {layer.tensor!r} {layer.difference.detail}.",
                f"If its weights are the source's, try --option node_precisions.{layer.node}=fp32 "
                f"or --option pin.{layer.node}=framework.",
            )
    return VerificationError(
        f"{mismatch.message}\nNo node differs when the model is built again without fusing them.",
        "Either the file comes from another source, or a fusion that `graphkiln inspect` lists is "
        "at fault: --option fusions.NAME=off switches one off.",
    )


def _run_both(
    path: Path, source: Source, options: Options, store: Store, data: Arrays
) -> tuple[Arrays, Arrays, Mapping[str, str]]:
    with load(path, threads=2, mapped=True) as model:
        gears = model.description.gears
        taken = {
            name for port in gears[0].inputs for name in (port.name, port.name.removesuffix(":0"))
        }
        samples = Samples({name: data[name] for name in data if name in taken}, gears)
        batches = ((gear, batch.arrays) for gear in gears for batch in samples.batches(gear))
        gear, data = next(batches, (gears[0], {}))
        failure = None
        try:
            reference = Counterpart(source, options, store)
        except ReferenceFailure as error:
            raise VerificationError(f"The layers cannot be compared. {error}.") from None
        for sizes in inputs.sizes_for(gear, data):
            feeds = reference.make_feeds(gear, sizes, "noise", data)
            try:
                expected = reference.run(feeds)
            except ReferenceFailure as error:
                failure = failure or error
            else:
                return model.run(feeds), expected, reference.survey.arithmetic
    raise VerificationError(f"The layers cannot be compared. {failure}.", "Give --data.")
