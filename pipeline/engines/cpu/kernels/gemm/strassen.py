"""What strassen_guard.h needs to know of a matrix, and which may not take part at all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.engines.cpu.kernels.candidates import Tuning, blockings
from graphkiln.pipeline.engines.cpu.kernels.tiles.round_weights import has_round_column
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph.dtypes import Array

DEPTH_UNIT = 2 * c_constant("strassen_bands.h", "STEP")  # Paired steps lie one STEP apart.
WEIGHTS_PER_BOUND = c_constant("gemm.h", "KILN_WEIGHTS_PER_BOUND")
# Below these, packing the other operand costs more than the method saves. Wider vectors multiply
# faster but pack no faster: with 16 lanes on Zen 5, 128 columns lost 14%, and 192 gained nothing.
_LEAST_SIDE, _LEAST_VECTORS = 128, 16
_FEWEST_ROWS = c_constant("strassen.c", "FEWEST_PAIRED_ROWS")
_MOST_EXCESS = 128  # Of paired steps, over a typical result.
_LEADING = 32  # Entries that, with its norm, tell a column from any other.
CHUNK = 128  # Columns, so that NumPy's passes over them stay in the cache.

Floats = NDArray[np.float32]


class Survey(NamedTuple):
    norms: Floats  # A power of two near each column's norm, or 0.
    least_weights: Floats  # As in `kiln_gemm_arguments`.

    @property
    def divisors(self) -> Floats:
        return np.where(self.norms > 0, self.norms, np.float32(1))


def fits(depth: int) -> bool:
    return depth > 0 and depth % DEPTH_UNIT == 0


def pays(depth: int, columns: int, target: Target) -> bool:
    return min(depth, columns) >= max(_LEAST_SIDE, _LEAST_VECTORS * target.lanes)


def tunings(most_rows: int, depth: int, target: Target) -> list[Tuning]:
    """Return the variants that have been seen to win, for some sizes and on some CPU."""
    if most_rows < _FEWEST_ROWS:
        return []
    unpaired: list[Tuning] = [{"unpaired": 1}] if target.may_have("spare_adders") else []
    depths = blockings("depth", (96, 192), depth // 2)
    return [*blockings("rows", (128,), most_rows), *depths, *unpaired]


def bounds(depth: int) -> int:
    """Return the length of `least_weights`."""
    return depth // WEIGHTS_PER_BOUND + 1


def survey(matrix: Array, scales: Floats | None, target: Target) -> Survey:
    """Measure a `[depth, columns]` matrix.

    It keeps plain arithmetic if it is not finite, if its sums could be exact, or if two of its
    columns are equal, which the method would round differently.
    """
    depth, columns = matrix.shape
    plain = Survey(np.ones(columns, np.float32), np.full(bounds(depth), -1, np.float32))
    norms, squares = np.zeros((2, columns), np.float32)
    means = np.ones(columns, np.float32)  # Of the magnitudes, over the norm.
    least = np.full(bounds(depth) - 1, np.inf, np.float32)
    peaks = np.zeros((columns, DEPTH_UNIT), np.float32)  # By the entry's place in its unit.
    for start in range(0, columns, CHUNK):
        part = slice(start, start + CHUNK)
        sizes = np.abs(matrix[:, part].T, dtype=np.float32, order="C")
        if target.may_have("spare_adders"):
            peaks[part] = sizes.reshape(len(sizes), -1, DEPTH_UNIT).max(axis=1)
        sizes.view(np.int32).sort()  # Sizes are ordered like their bits, which sort faster.
        if not (sizes[:, -1] < 2.0**100).all():
            return plain
        norms[part], squares[part] = _norms(sizes)
        live = norms[part] > 0
        steps = sizes[live, ::WEIGHTS_PER_BOUND] / norms[part][live, None]
        means[part][live] = steps.mean(axis=1)
        least = np.minimum(least, steps.cumsum(axis=1).min(axis=0, initial=np.inf))
    found = Survey(norms, np.pad(least * np.float32(WEIGHTS_PER_BOUND), (1, 0)))
    if not norms.any() or has_round_column(matrix, scales) or _has_equal_columns(matrix, squares):
        return plain
    swamps = peaks.any() and _swamps_pairs(peaks.T / found.divisors, means, target.panel)
    return plain if swamps else found


def _norms(sizes: Floats) -> tuple[Floats, Floats]:
    """Return a power of two near the norm of each sorted row, and the sum that it came from."""
    # Squares neither overflow nor all vanish once the largest entry is near 1.
    exponents = np.maximum(np.frexp(sizes[:, -1])[1], -120)
    scaled = sizes * np.ldexp(np.float32(1), -exponents)[:, None]
    squares = np.square(scaled, out=scaled).sum(axis=1)
    roots = np.frexp(squares)[1] // 2
    return np.ldexp((squares > 0).astype(np.float32), np.maximum(exponents + roots, -126)), squares


def _has_equal_columns(matrix: Array, squares: Floats) -> bool:
    marks = np.column_stack([matrix[:_LEADING].T.astype(np.float32), squares])[squares > 0]
    return len({mark.tobytes() for mark in marks + np.float32(0)}) < len(marks)  # -0 + 0 is 0.


def _swamps_pairs(peaks: Floats, means: Floats, panel: int) -> bool:
    """Tell whether paired steps could carry a product of two weights that dwarfs their sum.

    Paired rows are half a unit apart, and Strassen's method mixes columns that are a panel apart.
    """
    padding = (0, -len(means) % (2 * panel))
    halves = np.pad(peaks, ((0, 0), padding)).reshape(2, DEPTH_UNIT // 2, -1, 2, panel).max(axis=3)
    least_means = np.pad(means, padding, constant_values=1).reshape(-1, 2, panel).min(axis=1)
    return bool((halves[0] * halves[1] > _MOST_EXCESS * least_means).any())
