"""Finds a GroupNormalization that an exporter has written out."""

from graphkiln.pipeline.engines.cpu.fused.plain import GroupNormalization
from graphkiln.pipeline.engines.rule import Fuse, Refuse, fusion, only_reader, producer
from graphkiln.pipeline.graph.model import Node


@fusion("InstanceNormalization")
def group_normalization(node: Node) -> Fuse | Refuse | None:
    """Make an InstanceNormalization between two reshapes one GroupNormalization.

    Written out, each group is one flat row, which channels-last images would have to be copied to.
    """
    before, after = producer(node.inputs[0], "Reshape"), only_reader(node.output, "Reshape")
    if not (before and after):
        return None
    x, (batch, groups, *_) = before.input(0), node.output.shape
    if x.rank < 3 or x.shape[0] != batch or not isinstance(groups, int) or x.shape[1] % groups != 0:
        return Refuse("its rows are not groups of whole channels")
    scale, bias, epsilon = node.input(1), node.input(2), node.attributes.get("epsilon", 1e-5)
    return Fuse(GroupNormalization(x, scale, bias, groups, epsilon), [before, node, after])
