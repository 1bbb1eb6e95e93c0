import pytest
from onnx import TensorProto, helper

from graphkiln.pipeline.engines.host.engine import HostEngine
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.graph.dtypes import INT64
from graphkiln.pipeline.graph.model import Graph, Node, Value
from graphkiln.pipeline.request.options import Options


def opaque(name):
    return helper.make_value_info("", helper.TypeProto(opaque_type={"name": name})).type


TENSOR = helper.make_tensor_type_proto(TensorProto.INT64, [2])
BARRED = {
    "string": helper.make_tensor_type_proto(TensorProto.STRING, [2]),
    "sequence": helper.make_sequence_type_proto(TENSOR),
    "optional": helper.make_optional_type_proto(TENSOR),
    "variant": opaque("variant"),
    "resource": opaque("resource"),
}


def spread(kind, side):
    """Run the host pass on a node that reads a small input and has one port of the given type."""
    small, ports = Value("small", INT64, (2,)), [Value(name, INT64, (2,)) for name in "ab"]
    if kind is not None:
        ports[side] = Value("odd", declared=kind.SerializeToString())
    inputs, outputs = [small, ports[0]], [ports[1]]
    node = Node("Gather", [*inputs], [*outputs], engine="framework")
    edit.link(graph := Graph(inputs, outputs, [node]))
    asked = []
    host = HostEngine(None, Options(), None)
    host.lacks_kernel = asked.append
    host.attract(graph)
    return node.engine, small.host_only, len(asked)


@pytest.mark.parametrize("side", [0, 1], ids=["input", "output"])
@pytest.mark.parametrize("kind", BARRED)
def test_barred_types_stay_off_the_host_without_a_kernel_being_looked_for(kind, side):
    assert spread(BARRED[kind], side) == ("framework", False, 0)
    assert spread(None, side) == ("host", True, 1)
