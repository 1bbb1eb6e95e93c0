"""Merges constants into the weights partition: aligned, and each distinct content once."""

import hashlib
from collections.abc import Hashable, Iterator, Sequence

from graphkiln.pipeline.build.memory import ALIGNMENT
from graphkiln.pipeline.build.plan import Plan
from graphkiln.pipeline.build.recipes import Recipe, Recipes
from graphkiln.pipeline.build.variants import LastVariant, Span
from graphkiln.pipeline.codegen.ir.packed import Packed
from graphkiln.pipeline.codegen.ir.tensor import Constant
from graphkiln.pipeline.graph.dtypes import raw_bytes
from graphkiln.pipeline.graph.weights import Weight

_SAMPLES = 512


class WeightTable:
    """Its keys are the constants that tasks read, and the inputs that have defaults."""

    def __init__(self, plans: Sequence[Plan], last: LastVariant) -> None:
        self._constants = dict(_constants(plans))
        self._last = last
        self._digests: dict[Recipe, bytes] = {}
        self._makers: dict[Recipe, Constant | Weight] = {}
        self.numbers = {key: number for number, key in enumerate(self._constants)}
        # These are whole once `chunks` has run out.
        self.offsets: dict[Hashable, int] = {}
        self._spans: dict[Recipe, Span] = {}

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the partition, loading one constant at a time."""
        recipes = Recipes()
        written: dict[bytes, list[Recipe]] = {}
        end = 0
        for key, constant in self._constants.items():
            if (recipe := recipes.of(constant)) not in self._makers:
                self._makers[recipe] = constant
                data = self._load(recipe)
                # Hashing everything would cost as much as packing, so only lookalikes are hashed.
                lookalikes = written.setdefault(_sample(data), [])
                if twin := self._twin(recipe, data, lookalikes):
                    self._spans[recipe] = self._spans[twin]
                else:
                    lookalikes.append(recipe)
                    self._spans[recipe] = end, len(data)
                    padding = -len(data) % ALIGNMENT
                    end += len(data) + padding
                    yield data
                    yield bytes(padding)
            self.offsets[key] = self._spans[recipe][0]

    def packed_spans(self) -> dict[Recipe, Span]:
        return {r: span for r, span in self._spans.items() if isinstance(self._makers[r], Packed)}

    def _load(self, recipe: Recipe) -> memoryview:
        if (data := self._last.find(recipe)) is not None:
            return data
        maker = self._makers[recipe]
        return raw_bytes(maker.array() if isinstance(maker, Weight) else maker.load())

    def _twin(self, recipe: Recipe, data: memoryview, others: Sequence[Recipe]) -> Recipe | None:
        """Return the one among the others whose bytes are these."""
        if others:
            self._digests[recipe] = hashlib.sha256(data).digest()
        for other in others:
            if other not in self._digests:
                self._digests[other] = hashlib.sha256(self._load(other)).digest()
            if self._digests[other] == self._digests[recipe]:
                return other
        return None


def _constants(plans: Sequence[Plan]) -> Iterator[tuple[Hashable, Constant | Weight]]:
    """Yield the constants in the order in which a run reads them."""
    for plan in plans:
        tensors = (buffer.tensor for task in plan.tasks for buffer in task.reads)
        yield from ((tensor, tensor) for tensor in tensors if isinstance(tensor, Constant))
        yield from ((value, value.default) for value in plan.gear.graph.inputs if value.default)


def _sample(data: memoryview) -> bytes:
    spread = data[:: len(data) // _SAMPLES | 1].tobytes()
    return hashlib.sha256(b"%d:" % len(data) + spread).digest()
