"""Constants that are computed from weights when the model is written.

Nothing is computed while lowering, and then only a few constants at a time, so a large model is
never in memory. A packing is a named function and its arguments, which say all about its result: a
build can take the bytes from another gear or variant that made the same call.
"""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from typing import Any

from graphkiln.pipeline.codegen.ir.evaluate import evaluate
from graphkiln.pipeline.codegen.ir.tensor import Constant, Given, Stored, Tensor, reads_in
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import Array, DType
from graphkiln.pipeline.graph.weights import Weight


class Packing:
    """A call that makes an array, or arrays by name."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        # A closure or a method could see more than its arguments.
        assert getattr(sys.modules[function.__module__], function.__name__, None) is function
        self.function, self.arguments = function, arguments
        self.nbytes = 0  # Of all its arrays.
        self._begun: Future[Any] | None = None
        self._made: dict[str, Array] = {}
        self._largest = ""

    def begin(self, name: str, threads: Executor) -> None:
        """Have an array made before it is taken. The threads see arrays, and nothing of the IR."""
        if not (self._begun or name in self._made):
            self._begun = threads.submit(self.function, *map(_evaluated, self.arguments))

    def take(self, name: str) -> Array:
        """Return one of the arrays. The largest is forgotten once it is taken."""
        if name not in self._made:
            begun, self._begun = self._begun, None
            made = begun.result() if begun else self.function(*map(_evaluated, self.arguments))
            self._made = dict(made) if name else {"": made}
            self._largest = max(self._made, key=lambda key: getattr(self._made[key], "nbytes", 0))
        return self._made.pop(name) if name == self._largest else self._made[name]


class Packed(Constant):
    """One of a packing's arrays. It cannot be loaded before the lowering that made it has ended."""

    def __init__(self, dtype: DType, shape: Iterable[int], packing: Packing, name: str) -> None:
        super().__init__(dtype, shape)
        self.packing, self.name = packing, name
        packing.nbytes += dtype.size * math.prod(map(dims.typical, self.shape))

    def load(self) -> Array:
        array = self.packing.take(self.name)
        assert array.dtype == self.dtype.numpy, f"{self.packing.function} made {array.dtype}"
        return array if self.name else array.reshape(self.shape)  # type: ignore[arg-type]


def is_weight(tensor: Tensor) -> bool:
    """Tell whether a node's input can be packed at compile time."""
    return isinstance(tensor, Constant) or (isinstance(tensor, Given) and tensor.is_weight)


def weights_of(tensor: Tensor) -> frozenset[Weight]:
    """Return the weights from which a tensor that can be packed is computed."""
    found, waiting = {tensor}, [tensor]
    while waiting:
        each = waiting.pop()
        sources = {read.tensor for read in reads_in(each.expressions())}
        if isinstance(each, Given) and each.source:
            sources.add(each.source)
        waiting += sources - found
        found |= sources
    return frozenset(each.weight for each in found if isinstance(each, Stored))


def packed(
    dtype: DType, shape: Iterable[int], pack: Callable[..., Array], *arguments: Any
) -> Tensor:
    """Return the constant `pack(*arguments)`. `pack` must be defined at a module's top level.

    An argument is a tensor computed from inputs that pass `is_weight`, which arrives as an array;
    a number, text, None or frozen dataclass of those; or a list or tuple of arguments.
    """
    return Packed(dtype, shape, Packing(pack, arguments), "")


def packed_together(
    types: Mapping[str, tuple[DType, tuple[int, ...]]],
    pack: Callable[..., Mapping[str, Any]],
    *arguments: Any,
) -> dict[str, Tensor]:
    """Like `packed`, for arrays that one function makes by name."""
    packing = Packing(pack, arguments)
    return {name: Packed(dtype, shape, packing, name) for name, (dtype, shape) in types.items()}


def _evaluated(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_evaluated(item) for item in argument]
    return evaluate(argument) if isinstance(argument, Tensor) else argument
