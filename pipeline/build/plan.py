"""A gear's plan: its tasks in order, its streams and its memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.pipeline.build.lifetimes import find_lifetimes, overwrite_in_place
from graphkiln.pipeline.build.lower import lower_graph
from graphkiln.pipeline.build.memory import Arena, plan_memory
from graphkiln.pipeline.build.ordering import ORDERS, reorder
from graphkiln.pipeline.build.phases import hoist_guards
from graphkiln.pipeline.build.streams import Fork, assign_streams
from graphkiln.pipeline.codegen.schedule.narrow_buffers import narrow_buffers
from graphkiln.pipeline.codegen.schedule.scheduler import schedule
from graphkiln.pipeline.codegen.schedule.tasks import Task
from graphkiln.pipeline.engines.cpu.chooser import Chooser
from graphkiln.pipeline.engines.table import Engines
from graphkiln.pipeline.graph.model import GearGraph
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.errors import BuildError


@dataclass
class Plan:
    gear: GearGraph
    tasks: list[Task]
    forks: list[Fork]
    arenas: list[Arena]


def plan_gear(gear: GearGraph, engines: Engines, options: Options, chooser: Chooser) -> Plan:
    steps = lower_graph(gear.graph, engines, chooser)
    scheduled = hoist_guards(narrow_buffers(schedule(steps, gear.dimensions)))
    most_streams = 1 if options.memory_priority else options.max_streams

    def in_order(order: str) -> Plan:
        tasks, forks = assign_streams(reorder(scheduled, order), most_streams, engines)
        lifetimes = find_lifetimes(tasks, [fork.span for fork in forks])
        if options.reuse_memory:
            overwrite_in_place(tasks, lifetimes)
        return Plan(gear, tasks, forks, plan_memory(tasks, lifetimes, options.reuse_memory))

    order: str = "stable" if options.sort_order == "auto" else options.sort_order
    if options.memory_priority and options.sort_order == "auto":
        order = min(ORDERS, key=lambda name: sum(arena.size for arena in in_order(name).arenas))
    plan = in_order(order)
    if options.max_memory is not None:
        _check_memory(plan, options.max_memory)
    return plan


def stream_notes(plans: Sequence[Plan], options: Options) -> list[str]:
    """Say so if streams were asked for and no gear got any. memory_priority has its own note."""
    asked = options.max_streams not in (1, Options.model_fields["max_streams"].default)
    if not asked or options.memory_priority or any(plan.forks for plan in plans):
        return []
    note = "max_streams has no effect: streams need independent branches of small, bounded sizes."
    if free := ", ".join(symbol.name for symbol in plans[0].gear.dimensions):
        note += f" Try fixed sizes or narrow ranges for {free}, with --dim."
    return [note]


def _check_memory(plan: Plan, limit: int) -> None:
    needed = sum(arena.most_bytes() for arena in plan.arenas)
    if needed <= limit:
        return
    blocks = sorted((b for arena in plan.arenas for b in arena.blocks), key=lambda b: -b.most_bytes)
    tensors = [block.buffer.tensor for block in blocks[:3]]
    largest = ", ".join(f"{t.dtype}{list(t.shape)} of {t.node.label}" for t in tensors)
    static = all(arena.is_static for arena in plan.arenas)
    amount = f"takes {needed:,} bytes" if static else "can, at the largest shapes, take more"
    raise BuildError(
        f"max_memory is {limit:,} bytes, but the memory plan {amount}. "
        f"Its largest tensors are {largest}.",
        hint="Try --option memory_priority=on, smaller shapes, or a range for each free dimension.",
    )
