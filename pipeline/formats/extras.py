"""The optional extras that convert sources, and what this machine has of them."""

from contextlib import suppress
from functools import cache
from importlib.util import find_spec

EXTRAS = {"tensorflow": ("tensorflow", "keras"), "torch": ("torch", "onnxscript", "transformers")}
"""By extra, the modules that decide what a conversion gives.

An extra is named after its framework's module. Each adds a set of queues to a farm.
"""

RUN_FALLBACK = ("tensorflow",)
"""These also run the nodes that are not compiled, so any stage may need them."""


def installed_extras() -> dict[str, str]:
    """Return the versions of each extra that is whole. None of its modules is imported."""
    return {name: versions_of(name) for name in EXTRAS if all(map(find_spec, EXTRAS[name]))}


def versions_of(extra: str) -> str:
    """Name the extra's modules that are installed, as in "torch 2.13.0, onnxscript 0.7.2"."""
    return ", ".join(f"{name} {version_of(name)}" for name in filter(find_spec, EXTRAS[extra]))


@cache
def version_of(module: str) -> str:
    """Return a module's version without importing it, or nothing if it is not installed."""
    from importlib import metadata  # It is slow to import.

    others = ("tensorflow-cpu", "tf-nightly", "tf-nightly-cpu") if module == "tensorflow" else ()
    for distribution in (module, *others):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return ""


def how_to_install(extra: str) -> str:
    return f"pip install 'graphkiln[{extra}]'"
