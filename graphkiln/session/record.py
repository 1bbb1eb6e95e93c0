"""What the compiling process is asked, and what it answers."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from graphkiln.runtime.atomic import PUBLIC
from graphkiln.store import Key

Argument = tuple[str, str, list[int | str | None]]
"""The name, type and shape of an input or an output, as ONNX Runtime gives them."""


class Job(NamedTuple):
    model: Path
    store: Path
    feeds: dict[str, Any] | None  # Real inputs, if generated ones could not verify it.


@dataclass(frozen=True)
class Record:
    """All that is known of one model's content. The cache keeps it."""

    refusal: str = ""  # Why the model is left to ONNX Runtime.
    artefact: Key = ""
    verified: bool = False
    inputs: list[Argument] = field(default_factory=list)
    outputs: list[Argument] = field(default_factory=list)
    overridable: list[Argument] = field(default_factory=list)
    initializers: list[str] = field(default_factory=list)
    probe: str = ""  # In hexadecimal, a tiny model with all the `dimensions`. See `options`.
    problems: list[str] = field(default_factory=list)  # Those for which the build chose a kernel,
    tuning: Key = ""  # and a digest of what the bank held for them.
    # The content that this is about. A file of external data that is missing has no digest.
    model: Key | None = None
    files: dict[str, Key | None] = field(default_factory=dict)
    mode: int = PUBLIC

    @property
    def dimensions(self) -> list[str]:
        """The names of the inputs' free dimensions."""
        return sorted({n for _, _, shape in self.inputs for n in shape if isinstance(n, str)})

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(**json.loads(data))
