"""The .kiln format and its loader. Needs only NumPy and xxhash. Imports are relative."""

from typing import TYPE_CHECKING, Any

from .errors import GraphKilnError

if TYPE_CHECKING:
    from .container import read_description
    from .model import Model, load

__all__ = ["GraphKilnError", "Model", "load", "read_description"]


def __getattr__(name: str) -> Any:
    # Every command imports the errors from this package, and most of them need no NumPy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    module = ".container" if name == "read_description" else ".model"
    return getattr(import_module(module, __name__), name)
