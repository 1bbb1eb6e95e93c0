"""One pass from the last step to the first, so that all of a tensor's uses are known when it
comes up. It is then dropped, inlined into the one nest that reads it, or given memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from graphkiln.pipeline.codegen.ir.calls import Call, Copy, Input, Opaque, Operand, Output, Result
from graphkiln.pipeline.codegen.ir.control import Append, Begin, End, Fetch, Put
from graphkiln.pipeline.codegen.ir.primitives import PRIMITIVES
from graphkiln.pipeline.codegen.ir.scalars import Apply, Reduce
from graphkiln.pipeline.codegen.ir.tensor import (
    Assembly,
    Constant,
    Map,
    Read,
    Reduction,
    Tensor,
    reads_in,
    variables_of,
)
from graphkiln.pipeline.codegen.ir.trace import Step
from graphkiln.pipeline.codegen.schedule.layout import Layouts, affine_strides, conform, strided
from graphkiln.pipeline.codegen.schedule.nests import Nest
from graphkiln.pipeline.codegen.schedule.tasks import Buffer, Place, StepTask, Task
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Symbol, Variable
from graphkiln.pipeline.graph.terms import Term, substitute, walk

_MAX_INLINED = 64  # Clang's time per operation grows in longer loop bodies.
_SPARE_WORK = 3  # Storing an element and loading it again costs about this many instructions.
_WIDENING_WORK = 6  # Enough to dequantize.
_LOOK_UP_COST = 24  # Two loads and a store for each of eight lanes.
_MIN_COLUMNS = 4


def schedule(steps: Sequence[Step], given: Sequence[Symbol]) -> list[Task]:
    """Turn steps, in the order they were made, into tasks. `given` are the free dimensions."""
    _see_through_views(steps)
    return _Scheduler(steps, given).run()


def _see_through_views(steps: Sequence[Step]) -> None:
    """Join the nodes' lowerings up, so that every read is of a tensor that is no view."""
    done: dict[Term, Any] = {}

    def direct(term: Any) -> Any:
        if not isinstance(term, Term) or not term.loads:
            return term
        if term not in done:
            if isinstance(term, Read):
                done[term] = term.tensor.at(tuple(map(direct, term.index)))
            else:
                done[term] = term.rebuild(direct)
        return done[term]

    for step in steps:
        if isinstance(step, Tensor):
            step.rewrite(direct)


class _Scheduler:
    def __init__(self, steps: Sequence[Step], given: Sequence[Symbol]) -> None:
        self._steps = steps
        self._given = set(given)
        self._regions = dict(_regions(steps))
        self._layouts = Layouts(step for step in steps if isinstance(step, Tensor))
        self._uses: dict[Tensor, dict[tuple[Nest, Read], None]] = defaultdict(dict)
        self._aliases: dict[Tensor, list[Operand]] = defaultdict(list)  # Operands that point in.
        self._copied: set[Tensor] = set()  # Operands' views that must be stored.
        self._places: dict[Tensor, Place] = {}
        self._fleeting: set[Tensor] = set()

    def run(self) -> list[Task]:
        work: list[Nest | Step] = []
        for step in reversed(self._steps):
            if isinstance(step, Tensor):
                work += self._visit(step)[::-1]
                if isinstance(step, Output | Put):
                    work.append(step)  # It needs its memory even if nothing is written there.
            elif not isinstance(step, Call) or any(map(self._is_used, step.results)):
                self._demand_operands(step)
                work.append(step)
        return [
            item.finish(self._place) if isinstance(item, Nest) else self._step_task(item)
            for item in reversed(work)
            if not (isinstance(item, Nest) and item.dropped)
        ]

    def _is_used(self, tensor: Tensor) -> bool:
        return tensor in self._uses or tensor in self._aliases

    def _visit(self, tensor: Tensor) -> list[Nest]:
        forced = isinstance(tensor, Copy) or tensor in self._copied
        if not (forced or self._is_used(tensor)):
            return []
        if not forced and self._should_inline(tensor):
            for nest, read in self._uses[tensor]:
                self._note_reads(nest, [nest.inline(read, self._inner_order(tensor))])
            return []
        if not forced:
            self._move_into_reader(tensor)
        self._place(tensor).buffer.rewritten |= _is_overwritten(tensor)
        nests = self._nests_of(tensor)
        for nest in nests:
            self._note_reads(nest, [nest.value, *nest.target])
        return nests

    def _note_reads(self, nest: Nest, terms: Sequence[object]) -> None:
        for read in reads_in(terms):
            self._uses[read.tensor][nest, read] = None

    def _demand_operands(self, step: Step) -> None:
        for operand in step.operands if isinstance(step, Opaque) else ():
            read = operand.view.body
            if isinstance(read, Read) and strided(
                operand.view, self._dense(read.tensor), operand.strides
            ):
                self._aliases[read.tensor].append(operand)
            else:
                operand.drop_broadcasts()
                self._copied.add(operand.view)

    def _should_inline(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, Map | Reduction) or tensor in self._aliases:
            return False
        uses = self._uses[tensor]
        nests = {nest for nest, _ in uses}
        if len(nests) > 1 and not _widens_bytes(tensor):
            return False
        for nest in nests:
            if len(nest.inlined) + len(uses) > _MAX_INLINED or not self._joins(tensor, nest):
                return False
        around = [nest.around(read) for nest, read in uses]
        computed = sum(dims.typical_size(loop.extent for loop in loops) for loops in around)
        repeats = computed / max(dims.typical_size(tensor.shape), 1) / len(nests)
        if isinstance(tensor, Reduction):
            # Outside every loop, each thread would compute it again.
            return repeats <= 1 and all(around) and not self._is_columnwise(tensor)
        return repeats <= 1 or (repeats - 1) * _cost(tensor) <= _SPARE_WORK

    def _joins(self, tensor: Tensor, nest: Nest) -> bool:
        """Tell whether the fusion stage and the control flow let a tensor move into a nest."""
        if self._regions[tensor] is not self._regions[nest.owner]:
            return False
        group = tensor.node.group
        shared = any(
            n is tensor.node or (group is not None and n.group == group) for n in nest.nodes
        )
        return shared or nest.is_copy

    def _inner_order(self, tensor: Tensor) -> list[Variable]:
        if not isinstance(tensor, Reduction):
            return []
        return self._layouts.loop_order(variables_of(tensor.inner), tensor.body)

    def _is_columnwise(self, tensor: Reduction) -> bool:
        """Tell whether the contiguous axis is one that stays, so that vectors run along it."""
        kept = variables_of(tensor.index)
        last = self._layouts.loop_order([*kept, *variables_of(tensor.inner)], tensor.body)[-1]
        return last in kept and dims.typical(last.extent) >= _MIN_COLUMNS

    def _nests_of(self, tensor: Tensor) -> list[Nest]:
        if 0 in tensor.shape:
            return []
        if isinstance(tensor, Assembly):
            nests = []
            for write in tensor.writes:
                loops = list(variables_of(write.index))
                if not write.ordered:
                    stored = self._layouts.order_of(loops, tensor, write.target)
                    loops = [loop for loop in loops if loop not in stored] + stored
                if all(loop.extent != 0 for loop in loops):
                    nest = Nest(tensor, loops, write.target, write.value, write.combine)
                    nest.ordered, nest.first = write.ordered, write is tensor.writes[0]
                    nests.append(nest)
            return nests
        if not isinstance(tensor, Map | Reduction):
            return []
        loops = self._layouts.order_of(variables_of(tensor.index), tensor, tensor.index)
        if isinstance(tensor, Map):
            return [Nest(tensor, loops, tensor.index, tensor.body)]
        inner = self._inner_order(tensor)
        if self._is_columnwise(tensor):
            return [Nest(tensor, loops, tensor.index, tensor.body, tensor.op, inner)]
        value = Reduce(tensor.dtype, tensor.op, tensor.body, *inner)
        return [Nest(tensor, loops, tensor.index, value)]

    def _move_into_reader(self, tensor: Tensor) -> None:
        """Compute a tensor where a copy would put it: in an output, or in a concatenation."""
        borrowed = isinstance(tensor, Result) and isinstance(tensor.maker, Fetch)
        if borrowed or isinstance(tensor, Constant | Input):
            return
        for nest, _ in self._uses.get(tensor, ()):
            if self._can_drop(nest, tensor) and (place := self._window(nest, tensor)):
                self._places[tensor], nest.dropped = place, True
                if self._is_fleeting(nest.owner):
                    self._fleeting.add(tensor)
                return

    def _can_drop(self, nest: Nest, tensor: Tensor) -> bool:
        owner = nest.owner
        if not nest.is_copy or owner is tensor or isinstance(owner, Append):
            return False
        # The destination must have a size by the time that the tensor is computed.
        known = {*self._given, *dims.symbols_in(tensor.shape)}
        place = self._place(owner)
        needed = dims.symbols_in([*place.buffer.tensor.shape, place.address(nest.target)])
        if self._regions[owner] is not self._regions[tensor] or not known.issuperset(needed):
            return False
        if isinstance(owner, Assembly) and _is_overwritten(owner) and not nest.first:
            return False
        readers = {reader for reader, _ in self._uses[tensor] if reader.owner is not tensor}
        return not self._is_fleeting(owner) or (readers == {nest} and tensor not in self._aliases)

    def _is_fleeting(self, tensor: Tensor) -> bool:
        """Tell whether what is written into a tensor may be overwritten while others need it."""
        return tensor in self._fleeting or isinstance(tensor, Put) or _is_overwritten(tensor)

    def _window(self, nest: Nest, tensor: Tensor) -> Place | None:
        """Return the part of a copy's destination that is all of `tensor`, if there is one."""
        read, destination = nest.value, self._place(nest.owner)
        address = destination.address(nest.target)
        assert isinstance(read, Read)
        if read.tensor is not tensor or dims.product(n.extent for n in nest.loops) != tensor.size:
            return None
        dense = self._dense(tensor)
        shift = address - dense.address(read.index)
        if isinstance(shift, int) or not (shift.variables or shift.loads):
            return Place(destination.buffer, shift, dense.strides)
        if set(variables_of(read.index)) != set(nest.loops):
            return None
        strides = affine_strides(address, read.index)
        moving = [axis for axis in self._layouts.order(tensor) if tensor.shape[axis] != 1]
        if strides is None or not moving or strides[moving[-1]] != 1:
            return None
        if isinstance(tensor, Result):
            strides = conform(tensor.shape, strides, tensor.strides)
        if strides is None:
            return None
        offset = substitute(address, dict.fromkeys(nest.loops, 0))
        place = Place(destination.buffer, offset, strides)
        fits = all(strided(o.view, place, o.strides) for o in self._aliases.get(tensor, ()))
        return place if fits else None

    def _dense(self, tensor: Tensor) -> Place:
        return Place(Buffer(tensor), 0, self._layouts.dense_strides(tensor))

    def _place(self, tensor: Tensor) -> Place:
        if tensor not in self._places:
            self._places[tensor] = self._dense(tensor)
        return self._places[tensor]

    def _step_task(self, step: Step) -> StepTask:
        if not isinstance(step, Opaque):
            return StepTask(step, [], [self._place(step)] if isinstance(step, Tensor) else [])
        operands = []
        for operand in step.operands:
            view = operand.view
            if view in self._copied:
                copy, repeated = self._place(view), operand.broadcast_axes
                strides = (0 if a in repeated else step for a, step in enumerate(copy.strides))
                operands.append(Place(copy.buffer, copy.offset, tuple(strides)))
            else:
                assert isinstance(view.body, Read)
                place = strided(view, self._place(view.body.tensor), operand.strides)
                assert place is not None
                operands.append(place)
        return StepTask(step, operands, [self._place(result) for result in step.results])


def _regions(steps: Sequence[Step]) -> Iterator[tuple[Step, Begin | None]]:
    opened: list[Begin | None] = [None]
    for step in steps:
        yield step, opened[-1]
        if isinstance(step, Begin):
            opened.append(step)
        elif isinstance(step, End):
            opened.pop()


def _cost(tensor: Map) -> int:
    terms = list(walk([tensor.body], stop=lambda term: not term.variables))
    work = sum(PRIMITIVES[term.op].cost for term in terms if isinstance(term, Apply))
    return max(work + _LOOK_UP_COST * tensor.is_table_look_up, 1)


def _widens_bytes(tensor: Tensor) -> bool:
    """Tell whether each reader had better compute a tensor from bytes than load it."""
    work = 0
    while tensor.dtype.size > 1 and isinstance(tensor, Map) and work <= _WIDENING_WORK:
        sources = [read.tensor for read in reads_in([tensor.body]) if read.variables]
        sources = [source for source in sources if source.rank > 1]
        if len(sources) != 1:
            return False
        work, tensor = work + _cost(tensor), sources[0]
    return tensor.dtype.size == 1 and 0 < work <= _WIDENING_WORK


def _is_overwritten(tensor: Tensor) -> bool:
    """Tell whether an assembly writes some element twice."""
    if not isinstance(tensor, Assembly):
        return False
    counts = [dims.product(loop.extent for loop in variables_of(w.index)) for w in tensor.writes]
    return any(write.ordered for write in tensor.writes) or dims.total(counts) != tensor.size
