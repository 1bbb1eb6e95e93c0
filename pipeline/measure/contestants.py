"""The two sides of `graphkiln bench`, and what each costs to start."""

import os
import re
import resource
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from graphkiln.runtime.errors import GraphKilnError, RequestError

if TYPE_CHECKING:
    from graphkiln.pipeline.formats.tensorflow.original import Original

Feeds = Mapping[str, Any]
Run = Callable[[Feeds], object]

_RUN = "run the source on the compiled model's inputs"


class Contestant(Protocol):
    name: ClassVar[str]

    def load(self) -> Run:
        """Import the runtime, and load the model."""


@dataclass(frozen=True)
class Compiled:
    name: ClassVar[str] = "GraphKiln"
    path: Path
    threads: int

    def load(self) -> Run:
        from graphkiln.runtime import load

        return load(self.path, threads=self.threads).run


@dataclass(frozen=True)
class OnnxRuntime:
    """With all its optimisations, as its users run it."""

    name: ClassVar[str] = "ONNX Runtime"
    model: Path | bytes
    threads: int
    libraries: tuple[str, ...] = ()
    settings: tuple[tuple[str, str], ...] = ()  # Entries of the session's configuration.

    def load(self) -> Run:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4
        for key, value in self.settings:
            options.add_session_config_entry(key, value)
        try:
            for library in self.libraries:
                options.register_custom_ops_library(library)
            session = onnxruntime.InferenceSession(
                self.model, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # Its errors share no base class.
            raise _failure(self, "load the source", error) from None

        def run(feeds: Feeds) -> object:
            try:
                return session.run(None, feeds)
            except Exception as error:
                raise _failure(self, _RUN, error) from None

        return run


@dataclass(frozen=True)
class TensorFlow:
    """In a session, with its graph optimisations."""

    name: ClassVar[str] = "TensorFlow"
    original: "Original"
    threads: int

    def load(self) -> Run:
        from graphkiln.pipeline.formats.tensorflow.original import Loaded

        try:
            loaded = Loaded(self.original, self.threads, optimise=True)
        except GraphKilnError:
            raise
        except Exception as error:  # Its errors share no base class.
            raise _failure(self, "load the source", error) from None

        def run(feeds: Feeds) -> object:
            try:
                return loaded.run(feeds)
            except Exception as error:
                raise _failure(self, _RUN, error) from None

        return run


def _failure(rival: Contestant, action: str, error: Exception) -> RequestError:
    return RequestError(
        f"{rival.name} cannot {action}: {error}",
        hint="Check that it is this model's source, or leave out --against.",
    )


@dataclass(frozen=True)
class Start:
    load_seconds: float  # With the runtime's imports.
    first_run_seconds: float
    peak_bytes: int  # Resident, beyond the interpreter, NumPy and the inputs.


def measure_start(contestant: Contestant, feeds: Feeds) -> Start:
    """Load and run once in a new process, where nothing is imported or allocated yet."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(_start, contestant, feeds).result()
        except BrokenProcessPool:
            raise GraphKilnError(
                f"The process died while {contestant.name} loaded and first ran the model.",
                hint="It crashed, or was killed for lack of memory. Try smaller shapes.",
            ) from None


def _start(contestant: Contestant, feeds: Feeds) -> Start:
    memory, began = _peak_resident_bytes(), time.perf_counter()
    run = contestant.load()
    loaded = time.perf_counter()
    run(feeds)
    return Start(loaded - began, time.perf_counter() - loaded, _peak_resident_bytes() - memory)


def _peak_resident_bytes() -> int:
    # On Linux, getrusage's figure starts at the parent's. macOS has no /proc, and counts in bytes.
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
