"""Whether a model has a use for the instructions that a target adds to its base.

They all multiply narrow types. A file that needs none should load on every CPU of the base.
"""

from collections.abc import Iterator
from dataclasses import replace

from graphkiln.pipeline.engines.cpu.kernels.amx.splitting import takes_three_products
from graphkiln.pipeline.engines.cpu.kernels.bf16.call import computes_in_bf16
from graphkiln.pipeline.engines.cpu.targets import TARGETS, Target
from graphkiln.pipeline.graph.model import Arithmetic, Node, Program
from graphkiln.pipeline.request.options import Options


def least_target(program: Program, target: Target) -> Target:
    """Return the target, or its base with the same tuning if that serves the model as well."""
    if target.base is None or any(_may_gain(node, target) for node in _nodes(program)):
        return target
    return replace(target.base, flags=target.flags)


def bf16x3_notes(program: Program, target: Target, options: Options) -> Iterator[str]:
    if not any(node.arithmetic is Arithmetic.BF16X3 for node in _nodes(program)):
        return
    if not takes_three_products(target):
        able = " or ".join(name for name, each in TARGETS.items() if takes_three_products(each))
        yield f"bf16x3 is plain fp32 on {target.name}. It has an effect on {able}."
    elif options.plain_arithmetic:
        yield "bf16x3 is plain fp32 with plain_arithmetic."


def bf16_notes(program: Program, target: Target) -> Iterator[str]:
    asked = any(node.arithmetic is Arithmetic.BF16 for node in _nodes(program))
    if asked and not computes_in_bf16(Arithmetic.BF16, target):
        yield f"bf16 narrows only the weights on {target.name}, which multiplies in fp32."


def _may_gain(node: Node, target: Target) -> bool:
    if node.arithmetic is Arithmetic.BF16X3:
        return takes_three_products(target)
    types = (value.dtype for value in node.reads)
    reads_bytes = any(dtype and dtype.is_integer and dtype.bits <= 8 for dtype in types)
    return reads_bytes or node.arithmetic is Arithmetic.BF16


def _nodes(program: Program) -> Iterator[Node]:
    return (node for gear in program.gears for node in gear.graph.all_nodes())
