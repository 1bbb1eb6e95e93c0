"""Merges constants into the weights partition: aligned, and each distinct content once."""

from collections.abc import Hashable, Iterator, Sequence

from xxhash import xxh3_128_digest

from graphkiln.pipeline.build.memory import ALIGNMENT
from graphkiln.pipeline.build.plan import Plan
from graphkiln.pipeline.build.recipes import Recipe, Recipes
from graphkiln.pipeline.build.variants import LastVariant, Span
from graphkiln.pipeline.codegen.ir.packed import Packed
from graphkiln.pipeline.codegen.ir.tensor import Constant
from graphkiln.pipeline.graph.dtypes import raw_bytes
from graphkiln.pipeline.graph.weights import Weight


class WeightTable:
    """Its keys are the constants that tasks read, and the inputs that have defaults."""

    def __init__(self, plans: Sequence[Plan], last: LastVariant) -> None:
        self._constants = dict(_constants(plans))
        self._last = last
        self.numbers = {key: number for number, key in enumerate(self._constants)}
        # These are whole once `chunks` has run out.
        self.offsets: dict[Hashable, int] = {}
        self.packed: dict[Recipe, Span] = {}

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the partition, loading one constant at a time."""
        recipes = Recipes()
        spans: dict[Recipe, Span] = {}
        written: dict[tuple[bytes, int], Span] = {}
        end = 0
        for key, constant in self._constants.items():
            if (recipe := recipes.of(constant)) not in spans:
                if (data := self._last.find(recipe)) is None:
                    data = _load(constant)
                # SHA-256 of everything would cost as much as packing.
                if (content := (xxh3_128_digest(data), len(data))) not in written:
                    written[content] = end, len(data)
                    padding = -len(data) % ALIGNMENT
                    end += len(data) + padding
                    yield data
                    yield bytes(padding)
                spans[recipe] = written[content]
                if isinstance(constant, Packed):
                    self.packed[recipe] = spans[recipe]
            self.offsets[key] = spans[recipe][0]


def _load(constant: Constant | Weight) -> memoryview:
    return raw_bytes(constant.array() if isinstance(constant, Weight) else constant.load())


def _constants(plans: Sequence[Plan]) -> Iterator[tuple[Hashable, Constant | Weight]]:
    """Yield the constants in the order in which a run reads them."""
    for plan in plans:
        tensors = (buffer.tensor for task in plan.tasks for buffer in task.reads)
        yield from ((tensor, tensor) for tensor in tensors if isinstance(tensor, Constant))
        yield from ((value, value.default) for value in plan.gear.graph.inputs if value.default)
