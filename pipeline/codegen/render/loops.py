"""Writes a loop task as a C function, in a form that clang's loop vectoriser takes.

Each term is computed in the outermost loop that it can be, which is what lets a row's reductions
share a function with the loop over that row. Equal tasks give equal text, and share it.
"""

from dataclasses import dataclass, field
from typing import Any

from graphkiln.pipeline.codegen.ir.primitives import PRIMITIVES
from graphkiln.pipeline.codegen.ir.scalars import Apply, Literal, Reduce, Scalar, identity
from graphkiln.pipeline.codegen.render.expressions import (
    c_integer,
    c_literal,
    c_primitive,
    c_term,
    c_type,
)
from graphkiln.pipeline.codegen.schedule.tasks import Buffer, Load, LoopTask
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Atom, Dim, Variable
from graphkiln.pipeline.graph.dtypes import FLOAT32, FLOAT64, DType
from graphkiln.pipeline.graph.terms import Term, walk

_ENOUGH_SHARES = 64  # Outer iterations, for threads to share out evenly.
_COLUMNS = 64  # Accumulators in a columnwise reduction: eight AVX2 registers.
_LONGEST_FLOAT_SUM = 1 << 16  # Beyond this, rounding in a float32 sum passes 1e-5.


@dataclass(frozen=True)
class LoopFunction:
    """`text` defines a `kiln_loop` named NAME, whose iterations `count` may run in any order."""

    text: str
    buffers: list[Buffer]
    sizes: list[Dim]
    count: Dim
    work: Dim


@dataclass
class _Scope:
    header: str
    loops: tuple[Variable, ...]
    lines: list[str] = field(default_factory=list)


def render_loop(task: LoopTask) -> LoopFunction:
    return _Renderer(task).render()


class _Renderer:
    def __init__(self, task: LoopTask) -> None:
        self._task = task
        self._buffers = {task.buffer.home: "p0"}
        self._sizes: dict[Dim, str] = {}
        self._names: dict[Term, str] = {}
        self._scopes = [_Scope("", ())]
        # What reads the task's own result may change at every store, so it is never hoisted.
        self._volatile: set[Term] = set()
        for term in walk([task.value, task.address]) if task.ordered else ():
            own = isinstance(term, Load) and term.buffer is task.buffer
            if own or not self._volatile.isdisjoint(term.children):
                self._volatile.add(term)
        self._temporaries = self._innermost = 0

    def render(self) -> LoopFunction:
        count = self._columnwise() if self._task.reduced else self._elementwise()
        while len(self._scopes) > 1:
            self._close()
        pointers = [
            f"{'const ' * (name != 'p0')}{c_type(buffer.dtype)} *restrict {name}"
            for buffer, name in self._buffers.items()
        ]
        parameters = [*pointers, *(f"int64_t {name}" for name in self._sizes.values())]
        arguments = [f"p[{n}]" for n in range(len(pointers))]
        arguments += [f"d[{n}]" for n in range(len(self._sizes))]
        text = [
            f"static inline void NAME_body({', '.join(parameters)}, int64_t begin, int64_t end) {{",
            *(f"    {line}" for line in self._scopes[0].lines),
            "}",
            "void NAME(void *const *p, const int64_t *d, int64_t begin, int64_t end) {",
            f"    NAME_body({', '.join(arguments)}, begin, end);",
            "}",
        ]
        work = work_of(self._task)
        return LoopFunction("\n".join(text), list(self._buffers), list(self._sizes), count, work)

    def _elementwise(self) -> Dim:
        task = self._task
        shared = () if task.ordered else task.loops[: _shareable(task)]
        self._open_shared(shared)
        for loop in task.loops[len(shared) :]:
            self._open(loop)
        self._innermost = len(self._scopes) - 1
        value, place = self._value(task.value), f"p0[{self._value(task.address)}]"
        if task.combine:
            value = c_primitive(task.combine, task.value.dtype, [place, value])
        self._write(f"{place} = {self._stored(value)};")
        return dims.product(loop.extent for loop in shared)

    def _columnwise(self) -> Dim:
        """Reduce a block of neighbouring results at a time, each in an accumulator of its own."""
        task = self._task
        assert task.combine
        *outer, column = task.loops
        columns = _block_width(column.extent)
        block = Variable(-1, dims.ceil_div(column.extent, columns))
        self._open_shared((*outer, block))
        width = self._value(dims.minimum(column.extent - block * columns, columns))
        dtype = _accumulator(task.combine, task.value.dtype, task.reduced)
        start = c_literal(identity(task.combine, dtype))
        across = f"for (int64_t c = 0; c < {width}; c++)"
        self._write(f"{c_type(dtype)} sums[{columns}];", f"{across} sums[c] = {start};")
        self._names[column] = f"({self._names[block]} * {columns} + c)"
        for loop in task.reduced:
            self._open(loop)
        self._scopes.append(_Scope(across, (column,)))
        value = c_primitive(task.combine, dtype, ["sums[c]", self._value(task.value)])
        self._write(f"sums[c] = {value};")
        for _ in range(len(task.reduced) + 1):
            self._close()
        self._scopes.append(_Scope(across, (column,)))
        self._names = {
            t: n for t, n in self._names.items() if t is column or column not in t.variables
        }
        self._write(f"p0[{self._value(task.address)}] = {self._stored('sums[c]')};")
        return dims.product(loop.extent for loop in (*outer, block))

    def _stored(self, value: str) -> str:
        return f"kiln_round_operand({value})" if self._task.buffer.is_narrow else value

    def _open_shared(self, loops: tuple[Variable, ...]) -> None:
        if not loops:
            return
        extents = [self._value(loop.extent) for loop in loops]
        scope = _Scope("for (int64_t n = begin; n < end; n++)", loops)
        rest = "(uint64_t)n" if len(loops) > 1 else "n"
        for number, loop in reversed(list(enumerate(loops))):
            self._names[loop] = f"i{number}"
            scope.lines.append(
                f"int64_t i{number} = {rest}{f' % {extents[number]}' * (number > 0)};"
            )
            rest += f" / {extents[number]}"
        self._scopes.append(scope)

    def _open(self, loop: Variable) -> None:
        extent = self._value(loop.extent)
        self._names[loop] = name = self._new_name("j")
        self._scopes.append(
            _Scope(f"for (int64_t {name} = 0; {name} < {extent}; {name}++)", (loop,))
        )

    def _close(self) -> None:
        scope = self._scopes.pop()
        self._write(f"{scope.header} {{", *(f"    {line}" for line in scope.lines), "}")

    def _write(self, *lines: str) -> None:
        self._scopes[-1].lines += lines

    def _new_name(self, prefix: str) -> str:
        self._temporaries += 1
        return f"{prefix}{self._temporaries}"

    def _value(self, root: Any) -> str:
        """Emit whatever a term needs, and return its name."""
        if isinstance(root, int):
            return c_integer(root)
        if root not in self._names:
            for term in walk([root], stop=self._is_leaf):
                if term not in self._names:
                    self._names[term] = self._emit(term)
        return self._names[root]

    def _is_leaf(self, term: Term) -> bool:
        return term in self._names or isinstance(term, Reduce) or _is_size(term)

    def _emit(self, term: Term) -> str:
        if isinstance(term, Literal):
            return c_literal(term)
        if isinstance(term, Atom) and _is_size(term):
            return self._sizes.setdefault(term, f"d{len(self._sizes)}")
        if isinstance(term, Reduce):
            return self._reduce(term)
        if isinstance(term, Load):
            pointer = self._buffers.setdefault(term.buffer.home, f"p{len(self._buffers)}")
            text = f"{pointer}[{self._value(term.address)}]"
        else:
            text = c_term(term, self._value)
        name = self._new_name("t")
        kind = c_type(term.dtype) if isinstance(term, Scalar) else "int64_t"
        self._scopes[self._depth(term)].lines.append(f"{kind} {name} = {text};")
        return name

    def _depth(self, term: Term) -> int:
        depths = [n for n, s in enumerate(self._scopes) if not term.variables.isdisjoint(s.loops)]
        return max([*depths, self._innermost if term in self._volatile else 0])

    def _reduce(self, term: Reduce) -> str:
        depth, op = self._depth(term), term.op
        suspended, self._scopes = self._scopes[depth + 1 :], self._scopes[: depth + 1]
        dtype, total = _accumulator(op, term.dtype, term.loops), self._new_name("total")
        self._write(f"{c_type(dtype)} {total} = {c_literal(identity(op, dtype))};")
        for loop in term.loops:
            self._open(loop)
        self._write(_accumulation(op, dtype, total, self._value(term.body)))
        for _ in term.loops:
            self._close()
        name = self._new_name("t")
        self._write(f"{c_type(term.dtype)} {name} = {total};")
        self._scopes += suspended
        return name


def _is_size(term: Term) -> bool:
    """Such terms are the driver's to compute, and arrive as arguments."""
    return isinstance(term, Atom) and not (term.variables or term.loads)


def _block_width(extent: Dim) -> int:
    """Prefer blocks that are all alike, since their accumulators then stay in registers."""
    widths = range(_COLUMNS, _COLUMNS // 2 - 1, -8)
    return next((width for width in widths if extent % width == 0), _COLUMNS)


def _accumulator(op: str, dtype: DType, loops: tuple[Variable, ...]) -> DType:
    longest = dims.high(dims.product(loop.extent for loop in loops))
    return FLOAT64 if op == "add" and dtype is FLOAT32 and longest > _LONGEST_FLOAT_SUM else dtype


def _accumulation(op: str, dtype: DType, total: str, value: str) -> str:
    if dtype.is_float and op in ("maximum", "minimum"):
        return f"{total} = __builtin_elementwise_{op}({total}, {value});"
    update = f"{total} = {c_primitive(op, dtype, [total, value])};"
    return f"{{ KILN_ANY_ORDER {update} }}" if dtype.is_float else update


def _shareable(task: LoopTask) -> int:
    """Return how many outer loops to flatten and share among threads."""
    limit = max(len(task.loops) - 1, 1)
    for term in walk([task.value]):
        if isinstance(term, Reduce) and term.variables.issubset(task.loops):
            depths = [n + 1 for n, loop in enumerate(task.loops) if loop in term.variables]
            limit = min(limit, max(depths, default=limit))
    shares = 1
    for count, loop in enumerate(task.loops[:limit], 1):
        shares *= max(dims.low(loop.extent), 1)
        if shares >= _ENOUGH_SHARES:
            return count
    return limit


def work_of(task: LoopTask) -> Dim:
    """Return roughly the scalar operations in a task: 0 only if it has nothing to do."""
    terms = list(walk([task.value], stop=_is_size))
    cost: Dim = 1 + sum(PRIMITIVES[t.op].cost for t in terms if isinstance(t, Apply))
    cost += sum(isinstance(term, Load) for term in terms)
    innermost = set(task.loops[-1:])
    inner = [t.loops for t in terms if isinstance(t, Reduce) and innermost <= t.variables]
    for loops in [task.reduced, *inner[:1]]:
        cost *= dims.maximum(dims.product(loop.extent for loop in loops), 1)
    return cost * dims.product(loop.extent for loop in task.loops)
