"""Loading and running a .kiln file."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np

from . import native, schema
from .arrays import Array
from .atomic import mode_from
from .container import PROVENANCE, Container, FilePath, Kind
from .cpu import usable_cores
from .description import Description, Gear, Metadata, Port
from .dumps import Dumper, is_dump
from .errors import RequestError
from .program import Program
from .resident import ResidentWeights
from .variants import check_cpu, with_chosen_file

_DIGEST = re.compile("[0-9a-fA-F]{64}")


class Model:
    """A loaded model. Any number of threads may run it at once, also after a fork."""

    def __init__(
        self, container: Container, threads: int, mapped: bool, digests: Collection[str] | None
    ) -> None:
        self.path = container.path
        self.threads = threads
        self._encoded_description = container.read(Kind.DESCRIPTION)
        outline = schema.decode(self._encoded_description, skip=PROVENANCE)
        check_cpu(self.path, outline)
        weights = ResidentWeights(container, mapped, digests)
        self._first_gear = outline.gears[0]
        self.metadata = outline.metadata or Metadata()
        mode = mode_from(os.fstat(container.file.fileno()))
        self._dumper = Dumper.asked_for(outline.options, mode)
        self._program: Program | None = Program(container, weights, outline, threads)

    @cached_property
    def description(self) -> Description:
        return schema.decode(self._encoded_description)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """Each input's name, dtype and shape. With gears, the shapes are those of the first."""
        return self._first_gear.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(port for port in self._first_gear.outputs if not is_dump(port.name))

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Array] | None = None
    ) -> dict[str, Any]:
        """Return the outputs by name, in the source model's order.

        They are new arrays, except those for which `out` gives a buffer to fill.
        In the main thread, signal handlers run between tasks, so Ctrl-C ends a long run.
        """
        program = self._program or self._refuse_closed()
        call, values = program.prepare(inputs)
        outputs = program.run(call, values, out)
        return self._dumper.take(outputs) if self._dumper else outputs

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

    def __reduce__(self) -> NoReturn:
        raise TypeError("A loaded model cannot be pickled or copied. Load its path again instead.")

    def _refuse_closed(self) -> Program:
        raise RequestError(f"The model {self.path} has been closed.", hint="Load it again.")


def load(
    path: FilePath,
    threads: int | None = None,
    *,
    sha256: str | Iterable[str] | None = None,
    mapped: bool = False,
) -> Model:
    """Load a .kiln file, or from a model's folder the best variant for this CPU.

    `threads` is how many each run may use; the default is every core that the process may use.
    `sha256` is one digest or several. Only a file that has one of them is loaded, and it is
    checked before any of its code is.
    The weights are checked, and read into this process's memory. With `mapped`, processes share
    the file's pages instead, and the file must not be written to while the model is loaded.
    """
    count = _count_threads(threads)
    if not isinstance(path, str | os.PathLike):
        raise RequestError(f"The model is a {type(path).__name__}.", "Give a .kiln file's path.")
    if not isinstance(mapped, bool | np.bool_):
        raise RequestError(f"mapped cannot be {mapped!r}.", "Give True or False.")
    digests = None if sha256 is None else _read_digests(sha256)

    def read(file: Path) -> Model:
        with Container(file) as container:
            return Model(container, count, mapped, digests)

    return with_chosen_file(path, digests, read)


# These are for GraphKiln's own tools, and so are kept out of the released class.


def time_tasks(model: Model, inputs: Mapping[str, Any]) -> tuple[Gear, Array]:
    """Run once. Return the gear used, and a row for each task.

    It holds the task's first start and its total time, in nanoseconds, and how often it ran.
    """
    program = model._program or model._refuse_closed()
    call, values = program.prepare(inputs)
    gear = model.description.gears[call.number]
    tallies = np.zeros((len(gear.tasks), 3), np.int64)
    program.run(call, values, tallies=tallies)
    return gear, tallies


def run_polling(
    model: Model, inputs: Mapping[str, Any], poll: Callable[[], None]
) -> dict[str, Any]:
    """Run, calling `poll` between tasks about ten times a second. It may raise to end the run."""
    program = model._program or model._refuse_closed()
    outputs = program.run(*program.prepare(inputs), poll=poll)
    return model._dumper.take(outputs) if model._dumper else outputs


def keep_dumps_as_outputs(model: Model) -> None:
    """Make a debugging build return its dumps, and write no files."""
    model._dumper = None


def _read_digests(sha256: Any) -> frozenset[str]:
    several = isinstance(sha256, Iterable) and not isinstance(sha256, str | bytes)
    given = list(sha256) if several else [sha256]
    for digest in given or [sha256]:
        if not (isinstance(digest, str) and _DIGEST.fullmatch(digest)):
            hint = "Give the 64 hexadecimal digits of a job's `sha256` in report.json, or a list."
            raise RequestError(f"sha256 cannot be {digest!r}.", hint)
    return frozenset(digest.lower() for digest in given)


def _count_threads(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), native.MAX_THREADS)
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= native.MAX_THREADS:
        raise RequestError(
            f"The number of threads cannot be {threads!r}.",
            hint=f"Give a whole number from 1 to {native.MAX_THREADS}, or none to use every core.",
        )
    return int(threads)
