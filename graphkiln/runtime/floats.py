"""The floating-point mode, for work outside a model's native code, which sets its own."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .native import libm

_ENVIRONMENT_BYTES = 64  # More than any supported system's fenv_t.


@contextmanager
def ieee_floats() -> Iterator[None]:
    """Round to nearest and keep subnormals, here and in the threads that are started meanwhile."""
    library, callers = libm(), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    library.fegetenv(callers)
    try:
        # This is FE_DFL_ENV of <fenv.h>.
        library.fesetenv(
            library["_FE_DFL_ENV"] if sys.platform == "darwin" else ctypes.c_void_p(-1)
        )
        yield
    finally:
        library.fesetenv(callers)
