"""The target on which a search measures errors for one that this machine does not run."""

from graphkiln.pipeline.engines.cpu.kernels.bf16.call import computes_in_bf16
from graphkiln.pipeline.engines.cpu.targets import TARGETS, Target, find_target
from graphkiln.pipeline.graph.model import Arithmetic


def multiplies_bf16(target: Target) -> bool:
    """Whether bf16 rounds activations too. In all else, targets differ only as fp32 may."""
    return computes_in_bf16(Arithmetic.BF16, target)


def stand_in(target: Target, rounds_bf16: bool) -> Target:
    """Return the target if this machine runs it, or else the best here that rounds as it does."""
    if target.runs_here:
        return target
    host = find_target("host")
    if not (rounds_bf16 and multiplies_bf16(host)) or multiplies_bf16(target):
        return host
    alike = (each for each in TARGETS.values() if each.runs_here and not multiplies_bf16(each))
    return max(alike, key=lambda each: len(each.cpu_features), default=host)
