"""Where the classical models lie, and the made-up table that they are trained and timed on."""

from typing import Any

import numpy as np

from benchmarks.corpus import FOLDER

NAMES = ("sklearn-linear", "sklearn-forest", "lightgbm-2-classes", "lightgbm-3-classes")
CLASSICAL = {name: FOLDER / "classical" / f"{name}.onnx" for name in NAMES}
FEATURES, TOWNS = 12, 20


def make_rows(count: int, seed: int) -> tuple[dict[str, Any], Any]:
    """Return the inputs, and a noisy score for each row."""
    random = np.random.default_rng(seed)
    numbers = random.normal(size=(count, FEATURES)).astype(np.float32)
    towns = random.integers(TOWNS, size=(count, 1))
    scores = numbers[:, 0] * numbers[:, 1] + numbers[:, 2] + np.cos(towns[:, 0])
    names = np.array([f"town {number}" for number in range(TOWNS)], object)
    return {"numbers": numbers, "town": names[towns]}, scores + random.normal(size=count)
