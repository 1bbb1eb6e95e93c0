"""The nodes that a precision can change."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from graphkiln.pipeline.formats.sources import load_source
from graphkiln.pipeline.formats.table import read_signature
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.codec import load_program
from graphkiln.pipeline.graph.dims import typical_size
from graphkiln.pipeline.graph.model import Graph
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.preprocess import precision
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.request import RunUntil
from graphkiln.pipeline.search.variants import Json, request_of
from graphkiln.store import Store


@dataclass(frozen=True)
class Narrowable:
    name: str
    op: str
    precision: str  # The one that the request's own options give it.
    is_pinned: bool  # They give it by the node's name or operator.
    weights: int  # How many can be narrowed.
    products: int  # Roughly, in a run of typical sizes. A table has none.

    def is_changed_by(self, kind: str) -> bool:
        return kind in precision.ARITHMETIC if not self.weights else kind != "fp32"


def list_nodes(store: Store, run_until: RunUntil, wide: Json, asked: Json) -> list[Json]:
    """A trial, which returns a `Narrowable` for each source node that has any."""
    request, options = request_of(wide, store), parse_options(asked)
    signature = read_signature(load_source(request.source, store), store, options)
    nameable, found = signature.nodes | signature.ops.keys(), dict[str, Json]()
    for gear in load_program(run_until("preprocess", request, store), store).gears:
        for node in _narrowable(gear.graph, options):
            if node.name in nameable:
                found.setdefault(node.name, asdict(node))
    return list(found.values())


def _narrowable(root: Graph, options: Options) -> Iterator[Narrowable]:
    edit.link(root)
    precision.mark_arithmetic(plan := precision.plan_precisions(root, options))
    uses = {use.node: use for graph in root.all_graphs() for use in precision.weight_uses(graph)}
    spared = set(precision.framework_nodes(root, options))
    for node, kind in plan.items():
        use, multiplies = uses.get(node), node.arithmetic is not None
        if not (use or multiplies) or not node.sources or node in spared or node.unsupported:
            continue
        row = node.input(0).shape[-1:]
        depth = use.stored.size // use.stored.shape[use.axis] if use else typical_size(row)
        results = sum(typical_size(value.shape) for value in node.results)
        is_named = not options.node_precisions.keys().isdisjoint(node.sources)
        yield Narrowable(
            node.sources[0],
            node.op,
            kind,
            is_pinned=is_named or node.op in options.op_precisions,
            weights=use.stored.size if use else 0,
            products=max(results * depth, 1) if multiplies else 0,
        )
