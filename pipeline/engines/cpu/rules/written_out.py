"""Finds the operators that an exporter has written out as several nodes."""

from graphkiln.pipeline.engines.cpu.fused.plain import GroupNormalization, LogSoftmax
from graphkiln.pipeline.engines.rule import (
    Fuse,
    Refuse,
    fusion,
    has_one_reader,
    only_reader,
    producer,
)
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


@fusion("Sub")
def log_softmax(result: Node) -> Fuse | Refuse | None:
    """Make (x - max) - log(sum(exp(x - max))) one LogSoftmax, which is accurate near 0.

    Written out, the sum rounds to 1 for a confident prediction, and its logarithm to 0.
    """
    shift, log = producer(result.inputs[0], "Sub"), producer(result.inputs[1], "Log")
    peak = shift and producer(shift.inputs[1], "ReduceMax")
    total = log and producer(log.inputs[0], "ReduceSum")
    exp = total and producer(total.inputs[0], "Exp")
    if not (shift and log and peak and total and exp):
        return None
    if exp.inputs[0] is not shift.output or peak.inputs[0] is not shift.inputs[0]:
        return None
    axis = _kept_axis(peak)
    if axis is None or axis != _kept_axis(total):
        return Refuse("the maximum and the sum are not over one and the same axis, kept")
    if not all(has_one_reader(node.output) for node in (exp, total, log)):
        return Refuse("the exponentials or their sum are needed elsewhere")
    return Fuse(LogSoftmax(peak.input(0), axis), [peak, shift, exp, total, log, result])


def _kept_axis(reduction: Node) -> int | None:
    given = reduction.optional_input(1)
    axes = given.constant.array().flat if given and given.constant else ()
    listed = [int(axis) for axis in reduction.attributes.get("axes", axes)]
    one = len(listed) == 1 and reduction.attributes.get("keepdims", 1)
    return listed[0] % reduction.input(0).rank if one else None
