"""What a debugging build adds to a swept graph: overflow checks, and tensors to dump."""

from collections.abc import Iterator

from graphkiln.pipeline.graph.model import OWN_DOMAIN, GearGraph, Graph, Node, Value
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.dumps import dump_name


def check_overflow(root: Graph) -> None:
    """Follow each source node's float results with a check, which has yet to be inferred."""
    for graph in root.all_graphs():
        graph.nodes = [new for node in graph.nodes for new in [node, *_checks(node)]]


def _checks(node: Node) -> Iterator[Node]:
    operands: list[Value | None] = [value for value in node.reads if _may_be_infinite(value)]
    # A float16 model overflows in the Cast that rounds a result, which is no source node.
    for position, result in enumerate(node.outputs if node.sources or node.op == "Cast" else ()):
        if result and _may_be_infinite(result) and not result.is_weight:
            raw = Value(f"{result.name}~unchecked", result.dtype, result.shape, result.declared)
            node.outputs[position] = raw
            # Messages show the name, and each node needs its own.
            name = (node.sources or [node.name])[0] + "'" * position
            yield Node(
                "OverflowCheck", [raw, *operands], [result], {"op": node.op}, name, OWN_DOMAIN
            )


def _may_be_infinite(value: Value) -> bool:
    if value.dtype is None or not value.dtype.is_float:
        return False
    return value.constant is None or not (abs(value.constant.array()) < float("inf")).all()


def expose_dumps(gear: GearGraph, options: Options) -> list[str]:
    """Make the tensors to dump outputs, which no fusion can hide. Return notes for the user."""
    exposed: dict[str, Value] = {}
    found = set()
    for node in gear.graph.nodes:
        sides = {"input": node.inputs, "output": node.outputs}
        for source in node.sources:
            if options.dump_nodes and source not in options.dump_nodes:
                continue
            for side in sides if options.dump_side == "all" else [options.dump_side]:
                for position, value in enumerate(sides[side]):
                    if value and value.dtype and not value.is_weight:
                        exposed[dump_name(source, side, position)] = value
                        found.add(source)
    gear.output_names += exposed
    gear.graph.outputs += exposed.values()
    absent = [name for name in options.dump_nodes if name not in found]
    return [f"Node {name!r} is not dumped: it is folded, or in a subgraph." for name in absent]
