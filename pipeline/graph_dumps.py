"""The graph as each stage leaves it, in ONNX files that Netron opens."""

from collections.abc import Iterator

from graphkiln.pipeline import stages
from graphkiln.pipeline.formats.conversions import load_converted
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.graph.codec import load_program
from graphkiln.pipeline.graph.model import OWN_DOMAIN, Graph
from graphkiln.pipeline.graph.onnx.export import export_model, value_info
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.request.request import Request
from graphkiln.store import Store


def graph_files(request: Request, store: Store) -> Iterator[tuple[str, bytes]]:
    """The graphs come from the stages' stored results, so a cache hit dumps them too."""
    source, options = load_converted(request.source, store), parse_options(request.options)
    imported = find_format(source.format).import_graph(source, store, options)
    yield "1-imported.onnx", _for_viewing(imported)
    for number, stage in enumerate(["preprocess", "placement", "fusion"], 2):
        gears = load_program(stages.run_until(stage, request, store), store).gears
        for index, gear in enumerate(gears):
            suffix = f"-gear{index}" if gears[1:] else ""
            yield f"{number}-{stage}{suffix}.onnx", _for_viewing(gear.graph)


def _for_viewing(graph: Graph) -> bytes:
    for node in graph.all_nodes():
        if node.domain == OWN_DOMAIN:  # Its attributes may be symbolic, or whole functions.
            node.attributes = {
                name: f"{item.nbytes} bytes" if isinstance(item, Weight) else str(item)
                for name, item in node.attributes.items()
            }
    model = export_model(graph, weights=False)
    inner = (value for node in graph.nodes for value in node.results if value not in graph.outputs)
    model.graph.value_info.extend(value_info(value) for value in inner if value.dtype)
    for node, proto in zip(graph.nodes, model.graph.node, strict=True):
        engine = f"Runs on the {node.engine} engine. " if node.engine else ""
        proto.doc_string = f"{engine}Source nodes: {', '.join(node.sources) or 'none'}."
    return model.SerializeToString()
