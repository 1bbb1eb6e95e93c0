"""Framework functions in TensorFlow: graphs in which Placeholders feed one call of a function."""

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..description import FrameworkFunction
from ..errors import ModelError
from ..interrupts import interruptibly
from . import CALL_NODE, FILE_CONTENT, SETUP_NODE

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Errors come back as exceptions.
# Otherwise the first session of a process sets the number of threads for all.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry
from tensorflow.python.saved_model import loader_impl

__all__ = ["Session", "tf"]

_LOOPS = frozenset(["While", "StatelessWhile", "NextIteration"])


class Session:
    def __init__(self, function: FrameworkFunction, graph: bytes, threads: int) -> None:
        load_libraries(function.libraries)
        if missing := [op for op in function.op_types if find_operator(op) is None]:
            raise ModelError(
                f"The model needs operators that TensorFlow {tf.__version__} does not have: "
                f"{', '.join(missing)}.",
                hint="Install the release of TensorFlow that the compiler had, or a later one.",
            )
        self._function, self._graph, self._threads = function, graph, threads
        self._has_loops = not _LOOPS.isdisjoint(function.op_types)
        self._failure = ""
        self._open()

    def run(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        if self._failure:
            raise RuntimeError(f"an earlier run was aborted, so load it again ({self._failure})")
        call = partial(self._call, *(inputs[port.name] for port in self._function.inputs))
        try:
            results = interruptibly(call, stop=self._restart) if self._has_loops else call()
        except tf.errors.OpError as error:
            # Where an iterator stands after a failure is not defined.
            self._failure = gist(error) if self._function.aborts else ""
            raise RuntimeError(gist(error)) from None
        return [as_array(result) for result in results]

    def _open(self) -> None:
        definition = tf.compat.v1.GraphDef.FromString(self._graph)
        self._write_files(definition)
        self._session = session = open_session(self._threads, optimise=False)
        with session.graph.as_default():
            tf.graph_util.import_graph_def(definition, name="")
        session.run([n.name for n in definition.node if n.name.startswith(SETUP_NODE)])
        self._call = session.make_callable(
            [f"{CALL_NODE}:{n}" for n in range(len(self._function.outputs))],
            [f"input_{n}:0" for n in range(len(self._function.inputs))],
        )

    def _restart(self) -> None:
        """TensorFlow can cancel only all of a session's runs, by closing it. Its state is lost."""
        self._session.close()
        self._failure = "it was interrupted" if self._function.aborts else ""
        self._open()

    def _write_files(self, definition: Any) -> None:
        """Put each asset in a file, whose name then takes its place."""
        nodes = (node for function in definition.library.function for node in function.node_def)
        for tensor in (node.attr["value"].tensor for node in nodes if node.op == "Const"):
            if tensor.version_number == FILE_CONTENT:
                file = Path(tempfile.mkdtemp(prefix="graphkiln-"), "asset")
                weakref.finalize(self, _remove, file.parent, os.getpid())
                file.write_bytes(tensor.string_val[0])
                tensor.version_number, tensor.string_val[0] = 0, bytes(file)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def open_session(threads: int, optimise: bool) -> Any:
    settings = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    settings.intra_op_parallelism_threads = threads
    settings.inter_op_parallelism_threads, settings.use_per_session_threads = 1, True
    settings.isolate_session_state = True
    if not optimise:  # Its rewrites change results.
        settings.graph_options.rewrite_options.disable_meta_optimizer = True
        settings.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return tf.compat.v1.Session(graph=tf.Graph(), config=settings)


def load_graph(graph: bytes) -> None:
    tf.graph_util.import_graph_def(tf.compat.v1.GraphDef.FromString(graph), name="")


def load_saved_model(session: Any, tags: Sequence[str], folder: Path) -> None:
    loader_impl.SavedModelLoader(str(folder)).load(session, tags)


def as_array(result: Any) -> Any:
    """Strings become str, as they are from ONNX models, unless they are not UTF-8."""
    array = np.asarray(result, object if isinstance(result, bytes) else None)
    if array.dtype != object:
        return array
    try:
        return np.array([item.decode() for item in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError:
        return array


def find_operator(op: str) -> Any:
    return op_def_registry.get(op)


@cache
def has_kernel(op: str) -> bool:
    found = kernels.get_registered_kernels_for_op(op).kernel
    return any(kernel.device_type in ("CPU", "DEFAULT") for kernel in found)


def load_libraries(libraries: Sequence[str]) -> None:
    for library in libraries:
        try:
            tf.load_op_library(library)
        except tf.errors.OpError as error:
            raise ModelError(
                f"TensorFlow cannot load the custom-op library {library}: {gist(error)}",
                hint="Put a library built for this release of TensorFlow at that path.",
            ) from None


def gist(error: Exception) -> str:
    """Drop the traces and the markup from TensorFlow's message."""
    text = str(getattr(error, "message", error)).rpartition("Node: ")[2]
    lines = [line.strip() for line in re.sub(r"\{\{.*?\}\}|\[\[.*", "", text).splitlines()]
    told = (line for line in lines if line and not re.match(r"'[^ ]*'$|\d+ root|Graph exec", line))
    return next(told, type(error).__name__)[:300].rstrip(". ")
