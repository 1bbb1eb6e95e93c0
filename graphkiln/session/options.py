"""Reading ONNX Runtime's SessionOptions and providers."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from graphkiln.runtime.errors import RequestError
from graphkiln.runtime.frameworks.onnx_runtime import ort
from graphkiln.runtime.native import MAX_THREADS
from graphkiln.session.notices import say_once
from graphkiln.session.record import Record

CPU = "CPUExecutionProvider"
_IDLE_PROVIDERS = ("AzureExecutionProvider",)  # Every wheel lists it. It runs no standard operator.

# Only ONNX Runtime can honour these, and ignoring one would lose a file or change a result.
_NEEDED_FIELDS = ("enable_profiling", "optimized_model_filepath")
_NEEDED_ENTRIES = ("ep.context_enable", "session.model_external_initializers_file_folder_path")

# These say how ONNX Runtime is to go about its work.
_IDLE_FIELDS = (
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "execution_mode"),
    *("execution_order", "graph_optimization_level", "use_per_session_threads"),
)
_IDLE_ENTRIES = (
    *("session.disable_prepacking", "session.intra_op.allow_spinning"),
    *("session.intra_op_thread_affinities", "session.set_denormal_as_zero"),
    *("session.use_env_allocators", "session.x64quantprecision"),
    *("optimization.disable_specified_optimizers", "optimization.enable_gelu_approximation"),
)


def count_threads(options: Any) -> int | None:
    return (
        min(options.intra_op_num_threads, MAX_THREADS) if options.intra_op_num_threads > 0 else None
    )


def needing_onnxruntime(options: Any, providers: Sequence[str]) -> list[str]:
    """Name what is asked for that only ONNX Runtime can give."""
    return [
        *(name for name in providers if name not in (CPU, *_IDLE_PROVIDERS)),
        *["a provider in its options"] * options.has_providers(),
        *_changed(options, _NEEDED_FIELDS, _NEEDED_ENTRIES),
    ]


def report_idle(options: Any, others: Sequence[str]) -> None:
    if names := [*others, *_changed(options, _IDLE_FIELDS, _IDLE_ENTRIES)]:
        say_once(f"these have no effect on a compiled model: {', '.join(names)}")


def probe(options: Any, record: Record) -> dict[str, int]:
    """Return the sizes that the options give to free dimensions. Refuse any that replace weights.

    Neither has a getter. So a tiny model is opened with them, which gives a copy to try things on.
    """
    zero = ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    session = ort.capi._pybind_state.InferenceSession(
        options, bytes.fromhex(record.probe), False, False
    )
    copy = session.session_options
    try:  # Each of these fails if its name is taken.
        for name in record.initializers:
            copy.add_initializer(name, zero)
        for name in record.files:
            copy.add_external_initializers_from_files_in_memory([name], [b"0"], [1])
        session.initialize_session([CPU], [{}], set())  # And this, for any external initializer.
    except Exception:  # Its errors share no base class.
        raise RequestError("its options replace some of its weights") from None
    sizes = zip(record.dimensions, session.inputs_meta[0].shape, strict=True)
    return {name: size for name, size in sizes if isinstance(size, int)}


def _changed(options: Any, fields: Sequence[str], entries: Sequence[str]) -> list[str]:
    defaults = ort.SessionOptions()
    names = [name for name in fields if getattr(options, name) != getattr(defaults, name)]
    for name in entries:
        with suppress(RuntimeError):  # It is not set.
            options.get_session_config_entry(name)
            names.append(name)
    return names
