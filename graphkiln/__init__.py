"""GraphKiln compiles neural networks into verified native models for CPUs."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphkiln import backend as backend
    from graphkiln.api import compile as compile
    from graphkiln.farm.batch import submit as submit
    from graphkiln.pipeline.request.image_settings import image_settings as image_settings
    from graphkiln.runtime import load as load
    from graphkiln.runtime.errors import GraphKilnError as GraphKilnError
    from graphkiln.session.inference import InferenceSession as InferenceSession
    from graphkiln.session.patch import patch_onnxruntime as patch_onnxruntime

__version__ = "0.2.0"

# Imported on first use, so that running a model or asking for a status never loads the compiler.
_EXPORTS = {
    "GraphKilnError": "graphkiln.runtime.errors:GraphKilnError",
    "InferenceSession": "graphkiln.session.inference:InferenceSession",
    "backend": "graphkiln.backend",
    "compile": "graphkiln.api:compile",
    "image_settings": "graphkiln.pipeline.request.image_settings:image_settings",
    "load": "graphkiln.runtime:load",
    "patch_onnxruntime": "graphkiln.session.patch:patch_onnxruntime",
    "submit": "graphkiln.farm.batch:submit",
}

__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'graphkiln' has no attribute {name!r}")
    return resolve_name(_EXPORTS[name])


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
