"""Tensor dumps. A model built with them has further outputs, which go to files."""

import csv
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote
from zlib import crc32

import numpy as np

from .arrays import Array
from .errors import RequestError
from .text import csv_text

_PREFIX = "(dump) "
_LONGEST_STEM = 200


def dump_name(node: str, side: str, position: int) -> str:
    """Name the output that carries one input or output of a source node."""
    return f"{_PREFIX}{node}.{side}{position}"


def is_dump(output: str) -> bool:
    return output.startswith(_PREFIX)


def without_dumps(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in outputs.items() if not is_dump(name)}


class Dumper:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._folder = Path(options["dump"])
        self._statistics = options.get("dump_statistics", False)
        self._spans = [str(span).partition("..") for span in options.get("dump_runs") or ["0.."]]
        self._runs = itertools.count()

    @classmethod
    def asked_for(cls, options: str) -> "Dumper | None":
        """Return a dumper if a model's options, as JSON, ask for one."""
        parsed = json.loads(options) if '"dump"' in options else {}
        return cls(parsed) if parsed.get("dump") else None

    def take(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Write one run's dumps, and return the model's own outputs."""
        run, own = next(self._runs), without_dumps(outputs)
        if any(
            int(low) <= run <= int(high or (run if dots else low))
            for low, dots, high in self._spans
        ):
            dumps = {
                name.removeprefix(_PREFIX): _plain(outputs[name])
                for name in outputs
                if name not in own
            }
            folder = self._folder / str(run)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                (_write_statistics if self._statistics else _write_tensors)(folder, dumps)
            except OSError as error:
                raise RequestError(
                    f"The dumps cannot be written to {folder}: {error.strerror}.",
                    hint="Make room there, or compile with another folder for `dump`.",
                ) from None
        return own


def _plain(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array  # bfloat16 and kin.


def _write_tensors(folder: Path, dumps: Mapping[str, Array]) -> None:
    for name, array in dumps.items():
        stem = quote(name, safe="")
        if len(stem) > _LONGEST_STEM:
            stem = f"{crc32(name.encode()):08x}~{stem[-_LONGEST_STEM:]}"
        np.save(folder / f"{stem}.npy", array)


def _write_statistics(folder: Path, dumps: Mapping[str, Array]) -> None:
    with (folder / "statistics.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["tensor", "dtype", "shape", "min", "max", "mean", "not_finite"])
        for name, array in dumps.items():
            finite = array[np.isfinite(array)].astype(np.float64)
            figures = [finite.min(), finite.max(), finite.mean()] if finite.size else [""] * 3
            shape = "x".join(map(str, array.shape))
            not_finite = array.size - finite.size
            table.writerow([csv_text(name), array.dtype, shape, *figures, not_finite])
