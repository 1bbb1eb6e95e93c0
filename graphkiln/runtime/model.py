"""Loading and running a .kiln file."""

import operator
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from . import native, schema
from .arrays import Array
from .container import PROVENANCE, Container, FilePath, Kind
from .cpu import usable_cores
from .description import Description, Gear
from .dumps import Dumper
from .errors import RequestError
from .program import Program
from .variants import check_cpu, choose_variant
from .weights import Weights, open_weights


class Model:
    """A loaded model. Any number of threads may run it at once, also after a fork."""

    def __init__(self, container: Container, weights: Weights, threads: int) -> None:
        self.path = container.path
        self.threads = threads
        self._encoded_description = container.read(Kind.DESCRIPTION)
        outline = schema.decode(self._encoded_description, skip=PROVENANCE)
        check_cpu(self.path, outline)
        self.dumper = Dumper.asked_for(outline.options)
        self._program: Program | None = Program(container, weights, outline, threads)

    @cached_property
    def description(self) -> Description:
        return schema.decode(self._encoded_description)

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Array] | None = None
    ) -> dict[str, Any]:
        """Return the outputs by name, in the source model's order.

        They are new arrays, except those for which `out` gives a buffer to fill.
        """
        program = self._program or self._refuse_closed()
        call, values = program.prepare(inputs)
        outputs = program.run(call, values, out)
        return self.dumper.take(outputs) if self.dumper else outputs

    def profile(self, inputs: Mapping[str, Any]) -> tuple[Gear, Array]:
        """Run once. Return the gear used, and a start and an end in nanoseconds for each task.

        Both are 0 for a task that did not run.
        """
        program = self._program or self._refuse_closed()
        call, values = program.prepare(inputs)
        gear = self.description.gears[call.number]
        times = np.zeros((len(gear.tasks), 2), np.int64)
        program.run(call, values, profile=times)
        return gear, times

    def close(self) -> None:
        """Free the model's memory, code and threads, as soon as the runs in progress end."""
        self._program = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"threads={self.threads}" if self._program else "closed"
        return f"<Model {str(self.path)!r} {state}>"

    def _refuse_closed(self) -> Program:
        raise RequestError(f"The model {self.path} has been closed.", hint="Load it again.")


def load(path: FilePath, threads: int | None = None, sha256: str | None = None) -> Model:
    """Load a .kiln file, or from a model's folder the best variant for this CPU.

    `threads` is how many each run may use; the default is every core that the process may use.
    `sha256` is the file's digest, which is then checked before any of its code is loaded.
    """
    count = _count_threads(threads)
    with Container(choose_variant(Path(path)) if Path(path).is_dir() else path) as container:
        if sha256 is not None:
            container.check_digest(sha256)
        with open_weights(container, check_digest=sha256 is not None) as weights:
            return Model(container, weights, count)


def _count_threads(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), native.MAX_THREADS)
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= native.MAX_THREADS:
        raise RequestError(
            f"The number of threads cannot be {threads!r}.",
            hint=f"Give a whole number from 1 to {native.MAX_THREADS}, or none to use every core.",
        )
    return operator.index(threads)
