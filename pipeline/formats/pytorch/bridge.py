"""From PyTorch to NumPy and to ONNX files, for both of its formats."""

import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

OPSET = 20


@contextmanager
def inference(threads: int) -> Iterator[None]:
    """The process may be the user's, so its count of threads is put back."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters print their progress, and warn of their own insides, which no user can mend."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def as_tensor(array: Any) -> Any:
    """Make a copy, since a model may write to its inputs."""
    array = np.array(array, order="C")
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(value: Any) -> Any:
    tensor = torch.as_tensor(value).detach()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def save_onnx(model: Any, axes: Mapping[str, Mapping[int, str]], folder: Path) -> Path:
    """Save an exporter's model. `axes` has names for the inputs' free dimensions."""
    import onnx_ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)  # They hold this machine's paths.
    _name_dimensions(model, axes)
    onnx_ir.save(model, path := folder / "model.onnx", external_data="model.data")
    return path


def _name_dimensions(model: Any, axes: Mapping[str, Mapping[int, str]]) -> None:
    """The exporter's own symbols are such as s77. Each is named after its first use."""
    import onnx_ir

    names: dict[str, str] = {}
    for port in model.graph.inputs:
        for axis, size in enumerate(port.shape or ()):
            if not isinstance(size, int) and str(size).isidentifier():
                names.setdefault(
                    str(size), axes.get(port.name, {}).get(axis, f"{port.name}_{axis}")
                )

    def renamed(size: Any) -> Any:
        is_named = not isinstance(size, int) and size.value
        return re.sub(r"\w+", lambda m: names.get(m[0], m[0]), size.value) if is_named else size

    results = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *results):
        if value.shape is not None:
            value.shape = onnx_ir.Shape(map(renamed, value.shape))
