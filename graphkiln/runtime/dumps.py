"""Tensor dumps. A model built with them has further outputs, which go to files."""

import csv
import io
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote
from zlib import crc32

import numpy as np

from .arrays import Array
from .atomic import Drafts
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
    def __init__(self, options: Mapping[str, Any], mode: int) -> None:
        self._folder, self._mode = Path(options["dump"]), mode
        self._statistics = options.get("dump_statistics", False)
        self._spans = [str(span).partition("..") for span in options.get("dump_runs") or ["0.."]]
        self._runs = itertools.count()

    @classmethod
    def asked_for(cls, options: str, mode: int) -> "Dumper | None":
        """Return a dumper if a model's options, as JSON, ask for one.

        Dumps show a model's weights, so they allow no more than its file's `mode`.
        """
        parsed = json.loads(options) if '"dump"' in options else {}
        return cls(parsed, mode) if parsed.get("dump") else None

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
                with Drafts(self._mode) as drafts:
                    for name, content in (_statistics if self._statistics else _tensors)(dumps):
                        drafts.write(folder / name, [content])
            except OSError as error:
                raise RequestError(
                    f"The dumps cannot be written to {folder}: {error.strerror}.",
                    hint="Make room there, or compile with another folder for `dump`.",
                ) from None
        return own


def _plain(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array  # bfloat16 and kin.


def _tensors(dumps: Mapping[str, Array]) -> Iterator[tuple[str, bytes]]:
    for name, array in dumps.items():
        stem = quote(name, safe="")
        if len(stem) > _LONGEST_STEM:
            stem = f"{crc32(name.encode()):08x}~{stem[-_LONGEST_STEM:]}"
        np.save(file := io.BytesIO(), array)
        yield f"{stem}.npy", file.getvalue()


def _statistics(dumps: Mapping[str, Array]) -> Iterator[tuple[str, bytes]]:
    table = csv.writer(file := io.StringIO())
    table.writerow(["tensor", "dtype", "shape", "min", "max", "mean", "not_finite"])
    for name, array in dumps.items():
        finite = array[np.isfinite(array)].astype(np.float64)
        figures = [finite.min(), finite.max(), finite.mean()] if finite.size else [""] * 3
        shape = "x".join(map(str, array.shape))
        table.writerow([csv_text(name), array.dtype, shape, *figures, array.size - finite.size])
    yield "statistics.csv", file.getvalue().encode()
