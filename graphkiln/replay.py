"""What a compiled model records of its build, from which the same bytes can be built again."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from graphkiln.pipeline.request.metrics import accepted_error
from graphkiln.runtime import read_description
from graphkiln.runtime.errors import RequestError


@dataclass(frozen=True)
class Replay:
    options: dict[str, Any] = field(default_factory=dict)
    tolerance: float | None = None
    metric: str | None = None
    source_sha256: str | None = None

    @classmethod
    def read(cls, path: Path | None) -> Self:
        """Read a .kiln file, or a .json file that holds what `inspect --json` printed of one."""
        if path is None:
            return cls()
        if path.suffix.lower() == ".json":
            options, tolerance, metric, source = _from_json(path)
        else:
            found = read_description(path)
            options, tolerance, metric = json.loads(found.options), found.tolerance, found.metric
            source = found.source_sha256
        options.pop("file_digests", None)  # They are taken again.
        return cls(options | {"search": False}, tolerance, metric, source)

    def check_precision(self, options: Mapping[str, Any]) -> None:
        """Refuse another precision, which the recorded ones of the nodes would override."""
        own, asked = (each.get("precision", "fp32") for each in (self.options, options))
        if asked != own and self.options.get("node_precisions"):
            raise RequestError(
                f"The precision is {asked}, but the replayed file has a plan for {own}.",
                "Leave out either the precision or the replay.",
            )

    def keywords(self, tolerance: float | None, metric: str | None) -> dict[str, Any]:
        """Return the keywords of a build. Those that are given replace the recorded ones."""
        tolerance, metric = accepted_error((self.tolerance, self.metric), tolerance, metric)
        return {"tolerance": tolerance, "metric": metric, "replayed": self.source_sha256}


def _from_json(path: Path) -> tuple[dict[str, Any], Any, Any, Any]:
    try:
        document = json.loads(path.read_bytes())
        options, tolerance = {**document["options"]}, document["tolerance"]
        return options, tolerance, document.get("metric"), document.get("source_sha256")
    except OSError as error:
        raise RequestError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise RequestError(
            f"{path} does not describe a compiled model.",
            "Give a .kiln file, or what `graphkiln inspect --json` prints of one.",
        ) from None
