"""The driver's statements and its registers: sizes in `f->d`, addresses in `f->p`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphkiln.pipeline.codegen.ir.calls import Input
from graphkiln.pipeline.codegen.ir.control import Borrowed, Cell
from graphkiln.pipeline.codegen.ir.tensor import Constant
from graphkiln.pipeline.codegen.render.expressions import c_integer, c_term
from graphkiln.pipeline.codegen.schedule.tasks import Buffer, Place
from graphkiln.pipeline.graph.dims import Dim, Symbol
from graphkiln.pipeline.graph.terms import walk

_STATEMENTS_PER_FUNCTION = 200  # Clang's time grows faster than a function's length.


@dataclass
class _Region:
    header: str
    statements: list[str] = field(default_factory=list)
    computed: list[Hashable] = field(default_factory=list)


class Frame:
    """One entry point as it is written. `weights` numbers the constants."""

    def __init__(self, name: str, weights: Mapping[Hashable, int]) -> None:
        self.name, self._weights = name, weights
        self.addresses: dict[Buffer, str] = {}
        self.cells: dict[Cell | Borrowed, int] = {}
        self.functions: list[str] = []
        self.size_count = self.pointer_count = 0
        self._regions = [_Region("")]
        self._loops: dict[str, str] = {}  # Their names, by text.
        self._sizes: dict[Hashable, int] = {}

    def emit(self, statement: str) -> None:
        if statement:
            self._regions[-1].statements.append(statement)

    def begin(self, header: str) -> None:
        self._regions.append(_Region(header))

    def end(self) -> None:
        region = self._regions.pop()
        for key in region.computed:  # The region may not have run.
            del self._sizes[key]
        self.emit(f"{region.header} {{ {self.outline(region.statements)} }}")

    def finish(self) -> str:
        return self.outline(self._regions.pop().statements)

    def outline(self, statements: Sequence[str]) -> str:
        """Move statements into functions, and return the calls that run them."""
        calls = []
        for start in range(0, len(statements), _STATEMENTS_PER_FUNCTION):
            part = statements[start : start + _STATEMENTS_PER_FUNCTION]
            calls.append(f"KILN_TRY({self.define(part)}(f));")
        return " ".join(calls)

    def define(self, statements: Sequence[str]) -> str:
        name = f"{self.name}_{len(self.functions)}"
        body = "".join(f"    {statement}\n" for statement in [*statements, "return KILN_OK;"])
        self.functions.append(f"static kiln_status {name}(const kiln_frame *f) {{\n{body}}}")
        return name

    def define_loop(self, text: str) -> str:
        if text not in self._loops:
            self._loops[text] = f"{self.name}_{len(self.functions)}"
            self.functions.append(text.replace("NAME", self._loops[text]))
        return self._loops[text]

    def new_pointer(self) -> int:
        self.pointer_count += 1
        return self.pointer_count - 1

    def register(self, key: Hashable, value: str) -> int:
        """Return the size register that holds `key`, setting it to `value` if there is none."""
        if key not in self._sizes:
            self._sizes[key] = self.size_count
            self._regions[-1].computed.append(key)
            self.size_count += 1
            self.emit(f"f->d[{self._sizes[key]}] = {value};")
        return self._sizes[key]

    def size(self, dim: Any) -> str:
        """Return C for a Dim, first emitting the arithmetic that it needs."""
        if isinstance(dim, int):
            return c_integer(dim)
        for term in walk([dim], stop=self._sizes.__contains__):
            if term not in self._sizes:
                assert not isinstance(term, Symbol), f"{term} is used before it is known"
                self.register(term, c_term(term, self.size))
        return f"f->d[{self._sizes[dim]}]"

    def sizes(self, shape: Sequence[Dim]) -> str:
        return f"(int64_t[]){{{', '.join(map(self.size, shape))}}}" if shape else "0"

    def addresses_of(self, buffers: Sequence[Buffer]) -> str:
        return f"(void *[]){{{', '.join(map(self.address, buffers))}}}"

    def address(self, buffer: Buffer) -> str:
        tensor = buffer.tensor
        if isinstance(tensor, Constant):
            return f"(char *)(f->weights + weight_offsets[{self._weights[tensor]}])"
        if isinstance(tensor, Input):
            return f"(char *)f->inputs[{tensor.number}]"
        return self.addresses[buffer.home]

    def pointer(self, place: Place) -> str:
        offset = place.offset * place.buffer.dtype.size
        return f"({self.address(place.buffer)} + {self.size(offset)})"

    def cell(self, cell: Cell | Borrowed) -> str:
        return f"f->cells[{self.cells.setdefault(cell, len(self.cells))}]"
