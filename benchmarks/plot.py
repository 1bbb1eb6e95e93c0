"""The speed-ups as a picture."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

COLOURS = ("#c2410c", "#1d4e89", "#6b7280")


def plot_speedups(speedups: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """Draw a bar for each model in each series."""
    models = list(next(iter(speedups.values())))
    figure = Figure(figsize=(7.5, 1.2 + 0.42 * len(models)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(speedups)
    for number, (series, ratios) in enumerate(speedups.items()):
        places = np.arange(len(models)) - 0.4 + (number + 0.5) * height
        colour = COLOURS[number % len(COLOURS)]
        bars = axes.barh(places, list(ratios.values()), height, label=series, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(models)), models)
    axes.set_ylim(len(models) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.set_xlabel("GraphKiln's speed-up over the fastest peer (1 is a tie)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(speedups), frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "graphkiln"}):
        figure.savefig(path, metadata={"Date": None})
