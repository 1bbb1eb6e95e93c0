"""If, Loop and Scan, which run in the native driver."""

from collections.abc import Callable, Sequence

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor, Unsupported
from graphkiln.pipeline.codegen.ir.control import Append, Cell, Clear, Put, fetch, repeat, when
from graphkiln.pipeline.codegen.ir.trace import current_trace
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import BOOL, INT64
from graphkiln.pipeline.ops.operands import slice_at
from graphkiln.pipeline.ops.registry import SizesVary, Subgraph, lowering

_FOREVER = 2**63 - 1


@lowering("If", widen=False)
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    (flag,) = ir.read_ints(ir.reshape(condition, []), 0, 1)
    if isinstance(flag, int) and current_trace().node.op != "If":  # Inside a function body.
        return (then_branch if flag else else_branch).run([])
    with when(flag - 1):
        yes = then_branch.run([])
        cells = [Cell(x.dtype, x.rank) for x in yes]
        _put_all(cells, yes)
    with when(-flag):
        no = else_branch.run([])
        _put_all(cells, no)
    return [
        fetch(cell, [a if a == b else None for a, b in zip(x.shape, y.shape, strict=True)])
        for cell, x, y in zip(cells, yes, no, strict=True)
    ]


@lowering("Loop", widen=False)
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor, body: Subgraph
) -> list[Tensor]:
    limit = ir.read_ints(ir.reshape(trips, []))[0] if trips else _FOREVER
    going = ir.reshape(condition, []) if condition else ir.full([], True, BOOL)

    def iteration(counter: Dim, state: list[Tensor]) -> list[Tensor]:
        results = body.run([ir.full([], counter, INT64), *state])
        return [ir.reshape(results[0], []), *results[1:]]

    return _iterate(limit, [going, *initial], iteration, body, stops=True)[1:]


@lowering("Scan", since=9, widen=False)
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    initial, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for n, axis in enumerate(scan_input_axes):
        scanned[n] = ir.move_axis(scanned[n], axis, 0)
    for n, backwards in enumerate(scan_input_directions):
        scanned[n] = ir.flip(scanned[n], 0) if backwards else scanned[n]
    length = scanned[0].shape[0]
    for x in scanned[1:]:
        length = ir.require_equal(length, x.shape[0], "the lengths of its scan inputs")

    def iteration(counter: Dim, state: list[Tensor]) -> list[Tensor]:
        rows = [slice_at(x, 0, counter) for x in scanned]
        return body.run([*state, *rows])

    results = _iterate(length, initial, iteration, body, stops=False)
    stacks = results[len(initial) :]
    for n, backwards in enumerate(scan_output_directions):
        stacks[n] = ir.flip(stacks[n], 0) if backwards else stacks[n]
    for n, axis in enumerate(scan_output_axes):
        stacks[n] = ir.move_axis(stacks[n], 0, axis)
    return [*results[: len(initial)], *stacks]


def _iterate(
    limit: Dim,
    initial: Sequence[Tensor],
    iteration: Callable[[Dim, list[Tensor]], list[Tensor]],
    body: Subgraph,
    *,
    stops: bool,
) -> list[Tensor]:
    """Return the final state, then the stacks of whatever else `iteration` returns.

    With `stops`, the first of the state is the condition to go on.
    """
    cells = [Cell(x.dtype, x.rank) for x in initial]
    shapes = [
        [None if (n, axis) in body.varying else size for axis, size in enumerate(x.shape)]
        for n, x in enumerate(initial)
    ]
    _put_all(cells, initial)
    stacks: list[Cell] = []
    Clear(stacks)
    outside = len(current_trace().binds)
    with repeat(limit, cells[0] if stops else None) as counter:
        results = iteration(counter, list(map(fetch, cells, shapes)))
        state, rows = results[: len(cells)], results[len(cells) :]
        _put_all(cells, state)
        stacks += [Append(Cell(row.dtype, row.rank + 1), row).cell for row in rows]
    if changed := {
        (n, axis)
        for n, (shape, x) in enumerate(zip(shapes, state, strict=True))
        for axis, size in enumerate(shape)
        if size is not None and size != x.shape[axis]
    }:
        raise SizesVary(changed)
    inner = set(current_trace().binds[outside:]).union(*(n.binds for n in body.graph.all_nodes()))
    shapes += [
        [
            None if stops else limit,
            *(n if inner.isdisjoint(dims.symbols_in([n])) else None for n in row.shape),
        ]
        for row in rows
    ]
    return [fetch(cell, shape) for cell, shape in zip([*cells, *stacks], shapes, strict=True)]


def _put_all(cells: Sequence[Cell], tensors: Sequence[Tensor]) -> None:
    if len(cells) != len(tensors):
        raise Invalid(f"a subgraph has {len(tensors)} outputs where {len(cells)} are needed")
    for cell, tensor in zip(cells, tensors, strict=True):
        if tensor.dtype is not cell.dtype:
            raise Invalid(f"one of its results is both {cell.dtype} and {tensor.dtype}")
        if tensor.rank != cell.rank:
            raise Unsupported("the rank of one of its results is not known at compile time")
        Put(cell, tensor)
