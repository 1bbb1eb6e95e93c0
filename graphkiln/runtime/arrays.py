"""NumPy arrays as native code sees them."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import ModelError

Array = NDArray[Any]

_NUMPY_TYPES = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
_pointer_at = ctypes.c_void_p.from_address
_OBJECT_HEADER = object.__basicsize__
_MEMORY = ctypes.c_char * (1 << 48)  # One type for all sizes: ctypes would keep one for each.


def address(array: Array) -> int:
    """Return `array.ctypes.data` in a tenth of the time, which matters to small models.

    This is PyArray_DATA: NumPy's ABI puts the pointer right after the object's header.
    """
    return _pointer_at(id(array) + _OBJECT_HEADER).value or 0


def view(start: int | None, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Return an array over native memory, which it does not keep alive."""
    if not start:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, memoryview(_MEMORY.from_address(start)))


@cache
def find_dtype(name: str) -> np.dtype[Any]:
    if name in _NUMPY_TYPES:
        return _NUMPY_TYPES[name]
    try:
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    except (ImportError, AttributeError):
        raise ModelError(
            f"The model exchanges values of the type {name}, which NumPy lacks.",
            hint="Install it: pip install --upgrade ml_dtypes",
        ) from None
    return dtype
