"""Fills in what a .kiln file says about each gear."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate

import onnx

from graphkiln.pipeline.build.driver import is_listed
from graphkiln.pipeline.build.memory import Arena
from graphkiln.pipeline.build.plan import Plan
from graphkiln.pipeline.build.units import EntryPoint
from graphkiln.pipeline.codegen.ir.calls import Call
from graphkiln.pipeline.codegen.schedule.tasks import LoopTask, Task, step_of
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.model import Value
from graphkiln.pipeline.graph.onnx.names import type_name
from graphkiln.runtime import description as d


def describe_gear(plan: Plan, entry: EntryPoint, weights: Mapping[Hashable, int]) -> d.Gear:
    gear, graph, tasks = plan.gear, plan.gear.graph, plan.tasks
    defaults = {v: d.Default(weights[v], v.default.shape) for v in graph.inputs if v.default}
    return d.Gear(
        entry=entry.name,
        inputs=tuple(describe_port(v, v.name, defaults.get(v)) for v in graph.inputs),
        outputs=tuple(map(describe_port, graph.outputs, gear.output_names)),
        dimensions=tuple(d.FreeDimension(s.name, s.low, s.high) for s in gear.dimensions),
        faults=entry.faults,
        tasks=tuple(_describe_task(task) for task in tasks if is_listed(task)),
        blocks=tuple(_describe_blocks(tasks, plan.arenas)),
        placements=tuple(gear.placements),
        fusions=tuple(gear.fusions),
    )


def describe_port(value: Value, name: str, default: d.Default | None = None) -> d.Port:
    if value.dtype is not None:
        shape = tuple(n if isinstance(n, int) else dims.describe(n) for n in value.shape)
        return d.Port(name, value.dtype.name, shape, default=default, host_only=value.host_only)
    declared = onnx.TypeProto.FromString(value.declared)
    sizes = tuple(
        size.dim_value if size.HasField("dim_value") else size.dim_param or "?"
        for size in declared.tensor_type.shape.dim
    )
    ranked = declared.tensor_type.HasField("shape")
    return d.Port(name, type_name(declared), sizes if ranked else None, opaque=True)


def _describe_task(task: Task) -> d.Task:
    sources = tuple(dict.fromkeys(name for node in task.nodes for name in node.sources))
    engine = task.nodes[0].engine
    if isinstance(step := step_of(task), Call):
        return d.Task(
            step.kernel, engine, sources, task.stream, (dims.static([step.flops]) or [0])[0]
        )
    if isinstance(task, LoopTask):
        ops = dict.fromkeys(node.op for node in task.nodes if node.sources)
        return d.Task(f"loop({', '.join(ops) or 'copy'})", engine, sources, task.stream)
    return d.Task("framework", engine, sources)


def _describe_blocks(tasks: Sequence[Task], arenas: Sequence[Arena]) -> Iterable[d.Block]:
    listed = list(accumulate(map(is_listed, tasks), initial=0))
    for number, arena in enumerate(arenas):
        for block in arena.blocks:
            node = block.buffer.tensor.node
            first, last = listed[block.life.first], listed[block.life.last + 1] - 1
            name = (node.sources or [node.name])[-1]
            yield d.Block(name, number, block.offset, block.size, first, max(first, last))
