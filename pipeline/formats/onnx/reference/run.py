"""Runs an ONNX Runtime session, also on bfloat16 and the 8-bit floats, which NumPy lacks."""

import ctypes
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.runtime.interrupts import interruptibly

_FOREIGN_TYPES = ("tensor(bfloat16", "tensor(float8")


def run_session(session: Any, feeds: Arrays) -> list[Any]:
    """Run so that Ctrl-C ends even a long Loop."""
    import onnxruntime  # The session has imported it.

    options = onnxruntime.RunOptions()
    ports = [*session.get_inputs(), *session.get_outputs()]
    if any(port.type.startswith(_FOREIGN_TYPES) for port in ports):
        run = partial(_run_on_bytes, session, feeds, options)
    else:
        run = partial(session.run, None, feeds, options)
    results: list[Any] = interruptibly(run, stop=lambda: setattr(options, "terminate", True))
    return results


def _run_on_bytes(session: Any, feeds: Arrays, options: Any) -> list[Any]:
    from onnxruntime import OrtValue

    given = {
        name: OrtValue.ortvalue_from_numpy_with_onnx_type(
            np.asarray(x, order="C").view(f"u{x.itemsize}"),
            helper.np_dtype_to_tensor_dtype(x.dtype),
        )
        for name, x in feeds.items()
    }
    return [_as_array(value) for value in session.run_with_ort_values(None, given, options)]


def _as_array(value: Any) -> Any:
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type())
    if dtype.isbuiltin == 1:
        return value.numpy()
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(content, dtype).reshape(value.shape())
