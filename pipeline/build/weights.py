"""Merges constants into the weights partition: aligned, and each distinct content once."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from xxhash import xxh3_128_digest

from graphkiln.pipeline.build.memory import ALIGNMENT
from graphkiln.pipeline.build.plan import Plan
from graphkiln.pipeline.build.recipes import Recipe, Recipes
from graphkiln.pipeline.build.variants import LastVariant, Span
from graphkiln.pipeline.codegen.ir.packed import Packed, Packing
from graphkiln.pipeline.codegen.ir.tensor import Constant
from graphkiln.pipeline.graph.dtypes import raw_bytes
from graphkiln.pipeline.graph.weights import Weight
from graphkiln.runtime.cpu import usable_cores

_MOST_THREADS = 4  # More would wait for the one that hashes.
_MOST_AHEAD = 32  # Each may hold a file open.
_MOST_BYTES_AHEAD = 32 << 20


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
        """Yield the partition, loading a few constants at a time."""
        recipes = Recipes()
        distinct: dict[Recipe, Constant | Weight] = {}
        by_key = {key: recipes.of(constant) for key, constant in self._constants.items()}
        for key, recipe in by_key.items():
            distinct.setdefault(recipe, self._constants[key])
        spans: dict[Recipe, Span] = {}
        written: dict[tuple[bytes, int], Span] = {}
        end = 0
        for recipe in self._packing_ahead(distinct):
            if (data := self._last.find(recipe)) is None:
                data = _load(distinct[recipe])
            # SHA-256 of everything would cost as much as packing.
            if (content := (xxh3_128_digest(data), len(data))) not in written:
                written[content] = end, len(data)
                padding = -len(data) % ALIGNMENT
                end += len(data) + padding
                yield data
                yield bytes(padding)
            spans[recipe] = written[content]
            if isinstance(distinct[recipe], Packed):
                self.packed[recipe] = spans[recipe]
        self.offsets.update((key, spans[recipe][0]) for key, recipe in by_key.items())

    def _packing_ahead(self, constants: Mapping[Recipe, Constant | Weight]) -> Iterator[Recipe]:
        """Yield the recipes in order, while threads pack those that come next."""
        ahead: dict[Recipe, Packing | None] = {}
        threads = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
        try:
            for recipe, constant in constants.items():
                new = (
                    constant if isinstance(constant, Packed) and recipe not in self._last else None
                )
                ahead[recipe] = new.packing if new else None
                while len(ahead) > 1 and _is_too_much(ahead.values()):
                    yield (first := next(iter(ahead)))
                    del ahead[first]
                if new:
                    new.packing.begin(new.name, threads)
            yield from ahead
        finally:
            threads.shutdown(cancel_futures=True)


def _is_too_much(ahead: Collection[Packing | None]) -> bool:
    size = sum(packing.nbytes for packing in set(ahead) if packing)
    return len(ahead) > _MOST_AHEAD or size > _MOST_BYTES_AHEAD


def _load(constant: Constant | Weight) -> memoryview:
    return raw_bytes(constant.array() if isinstance(constant, Weight) else constant.load())


def _constants(plans: Sequence[Plan]) -> Iterator[tuple[Hashable, Constant | Weight]]:
    """Yield the constants in the order in which a run reads them."""
    for plan in plans:
        tensors = (buffer.tensor for task in plan.tasks for buffer in task.reads)
        yield from ((tensor, tensor) for tensor in tensors if isinstance(tensor, Constant))
        yield from ((value, value.default) for value in plan.gear.graph.inputs if value.default)
