"""`graphkiln.patch_onnxruntime`."""

from typing import Any

from graphkiln.runtime.frameworks.onnx_runtime import ort
from graphkiln.session.inference import InferenceSession, python_api


def patch_onnxruntime() -> None:
    """Make every `onnxruntime.InferenceSession` that is opened from now on one of ours.

    A library may have imported the class by name already, or derived from it. So the class itself
    is changed, to make ours, and ours is put between it and its subclasses.
    """
    original = python_api.InferenceSession

    def make(cls: Any, *arguments: Any, **keywords: Any) -> Any:
        return object.__new__(InferenceSession if cls is original else cls)

    def adopt(cls: Any) -> None:
        if not (issubclass(cls, InferenceSession) or hasattr(cls, "never_patched")):
            cls.__bases__ = tuple(InferenceSession if b is original else b for b in cls.__bases__)

    original.__new__ = staticmethod(make)
    original.__init_subclass__ = classmethod(adopt)
    for subclass in original.__subclasses__():
        adopt(subclass)
    ort.InferenceSession = InferenceSession
