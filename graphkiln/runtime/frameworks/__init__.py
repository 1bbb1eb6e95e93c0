"""Runs the parts of a model that were left to its source framework.

A framework is a module of this package that defines `Session`.
"""

import ctypes
import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, Protocol

from ..description import FrameworkFunction
from ..errors import InputError, ModelError
from ..floats import ieee_floats

# By the name of the package that each needs.
_FRAMEWORKS = {"onnxruntime": ".onnx_runtime", "tensorflow": ".tensorflow"}

# In a TensorFlow function's graph: the node that calls it, how the names begin of those to run once
# on loading, and the `version_number` of a string tensor that holds a file and stands for its path.
CALL_NODE, SETUP_NODE, FILE_CONTENT = "call", "setup", -1

# Each session keeps threads of its own, so a model with many functions gives each fewer.
_MAX_THREADS_PER_MODEL = 256


class Session(Protocol):
    def __init__(self, function: FrameworkFunction, graph: bytes, threads: int) -> None: ...

    def run(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        """Return a value for each of the function's outputs. Several threads may call at once."""


class Function:
    """A framework function, ready to call."""

    def __init__(self, description: FrameworkFunction, graph: bytes, threads: int) -> None:
        self.description = description
        self._graph = graph
        self._threads = threads
        self._open()

    def __call__(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        if self._process != os.getpid():
            self._abandon_session()
            self._open()
        try:
            return self._session.run(inputs)
        except MemoryError:
            raise
        except Exception as error:  # The frameworks' errors have no common root.
            raise InputError(
                f"{self.description.framework} failed on {self.label}: {error}",
                hint="Check the inputs' shapes and values against what the source model expects.",
            ) from None

    def __del__(self) -> None:
        if hasattr(self, "_session") and self._process != os.getpid():
            self._abandon_session()

    @property
    def label(self) -> str:
        first, *others = self.description.sources or ("",)
        return f"node {first!r}" + (f" and {len(others)} more" if others else "")

    def _open(self) -> None:
        session_type = _find_framework(self.description.framework)
        try:
            with ieee_floats():  # Its threads inherit the mode.
                self._session = session_type(self.description, self._graph, self._threads)
        except (MemoryError, ModelError):
            raise
        except Exception as error:
            raise ModelError(
                f"{self.description.framework} cannot load {self.label}: {error}",
                hint=f"Install the release of {self.description.framework} that the compiler had.",
            ) from None
        self._process = os.getpid()

    def _abandon_session(self) -> None:
        """Leak a session from before a fork: its destructor would wait for the lost threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))


def open_functions(
    functions: Sequence[FrameworkFunction], partition: bytes, threads: int
) -> list[Function]:
    threads = min(threads, 1 + _MAX_THREADS_PER_MODEL // max(len(functions), 1))
    return [Function(f, partition[f.offset : f.offset + f.size], threads) for f in functions]


def _find_framework(name: str) -> type[Session]:
    if name not in _FRAMEWORKS:
        raise ModelError(
            f"The model needs the framework {name!r}, which this release does not know.",
            hint="Upgrade GraphKiln.",
        )
    try:
        session_type: type[Session] = import_module(_FRAMEWORKS[name], __name__).Session
    except ImportError as error:
        raise ModelError(
            f"Some nodes of the model run in {name}, which cannot be imported: {error}.",
            hint=f"Install it: pip install {name}",
        ) from None
    return session_type
