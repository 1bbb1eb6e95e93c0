"""Files that are no source, each with what turns it into one."""

import shlex
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple

from graphkiln.pipeline.formats.archives import ZIP_MAGIC, member_names
from graphkiln.runtime.container import MAGIC
from graphkiln.runtime.errors import ModelError


class Foreign(NamedTuple):
    kind: str
    remedy: str | Callable[[PurePosixPath], str]

    def error(self, name: str) -> ModelError:
        # No converter reads a URL, so its command is for a copy in the present folder.
        path = PurePosixPath(PurePosixPath(name).name if "://" in name else name)
        remedy = self.remedy if isinstance(self.remedy, str) else self.remedy(path)
        return ModelError(f"{name} is {self.kind}.", remedy)


def _command(packages: str, *words: object) -> str:
    return f"Convert it: pip install {packages} && {shlex.join(map(str, words))}"


def _from_tflite(path: PurePosixPath) -> str:
    words = "python", "-m", "tf2onnx.convert", "--tflite", path, "--output", _onnx(path)
    return (
        f"Give the SavedModel that it was made from. Or: {_command('tensorflow tf2onnx', *words)}"
    )


def _from_caffe(path: PurePosixPath) -> str:
    graph, weights = path.with_suffix(".prototxt"), path.with_suffix(".caffemodel")
    flags = "--prototxt", graph, "--caffemodel", weights, "--onnx", _onnx(path)
    return _command("caffe2onnx", "python", "-m", "caffe2onnx.convert", *flags)


def _from_paddle(path: PurePosixPath) -> str:
    graph = path.name if path.suffix == ".pdmodel" else f"{path.stem}.json"  # As of Paddle 3.
    files = "--model_filename", graph, "--params_filename", f"{path.stem}.pdiparams"
    flags = "--model_dir", path.parent, *files, "--save_file", _onnx(path)
    return _command("paddlepaddle paddle2onnx", "paddle2onnx", *flags)


def _from_core_ml(path: PurePosixPath) -> str:
    script = (
        "import sys, coremltools, onnx, onnxmltools; onnx.save("
        "onnxmltools.convert_coreml(coremltools.utils.load_spec(sys.argv[1])), sys.argv[2])"
    )
    return _command("coremltools onnxmltools", "python", "-c", script, path, _onnx(path))


def _from_pickle(path: PurePosixPath) -> str:
    return _export(f"model.load_state_dict(torch.load({str(path)!r}, weights_only=True))", path)


def _from_safetensors(path: PurePosixPath) -> str:
    export = _export(f"safetensors.torch.load_model(model, {str(path)!r})", path)
    return f"If transformers saved it, give its folder, which has config.json. Or: {export}"


def _from_torchscript(path: PurePosixPath) -> str:
    return (
        f"If you trust it, run: torch.onnx.export(torch.jit.load({str(path)!r}), example_inputs, "
        f"{_onnx(path)!r}, dynamo=False)"
    )


def _export(load: str, path: PurePosixPath) -> str:
    return (
        f"Make the model in Python, and run: {load}; torch.export.save("
        f"torch.export.export(model.eval(), example_inputs), {f'{path.stem}.pt2'!r})"
    )


def _onnx(path: PurePosixPath) -> str:
    return str(path.with_suffix(".onnx"))


_PICKLE = Foreign("a Python pickle, which could run code, so it is not opened", _from_pickle)
_LFS_POINTER = Foreign(
    "a Git LFS pointer, not the file itself", "Run `git lfs pull` in its repository."
)
_BY_SUFFIX = {
    **dict.fromkeys([".caffemodel", ".prototxt"], Foreign("a Caffe model", _from_caffe)),
    **dict.fromkeys([".pdmodel", ".pdiparams"], Foreign("a Paddle model", _from_paddle)),
    ".mlmodel": Foreign("a Core ML model", _from_core_ml),
    ".mlpackage": Foreign(
        "a Core ML package, which no tool turns into ONNX",
        "Give the .pt2, .keras or SavedModel of the model that coremltools converted.",
    ),
}
_BY_BYTES = {
    **{(0, bytes([0x80, protocol])): _PICKLE for protocol in range(2, 6)},
    (0, b"\x93NUMPY"): Foreign("a NumPy array, not a model", "Give the model's file."),
    (0, b"\x1f\x8b"): Foreign("a gzip archive", "Unpack it first."),
    (0, MAGIC): Foreign("a .kiln file, which is compiled already", "Give its source model."),
    (0, b"GGUF"): Foreign("a GGUF file", "Use the model's ONNX export, or its Hub repository."),
    (0, b"<"): Foreign("a web page or XML", "Download the raw file, not the page that shows it."),
    (0, b'{"base_code"'): Foreign("a Paddle model", _from_paddle),
    (4, b"TFL3"): Foreign("a TensorFlow Lite model", _from_tflite),
    (4, b"ORTM"): Foreign("an ONNX Runtime .ort file", "Use the .onnx file that it was made from."),
    (8, b'{"'): Foreign("a safetensors file, which holds weights but no graph", _from_safetensors),
}


def refuse_by_name(name: str) -> None:
    """These are protocol buffers, as ONNX files are, or folders."""
    if found := _BY_SUFFIX.get(PurePosixPath(name).suffix):
        raise found.error(name)


def refuse_pointer(head: bytes, name: str) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise _LFS_POINTER.error(name)


def refuse_by_head(head: bytes, name: str) -> None:
    refuse_pointer(head, name)
    for (offset, magic), found in _BY_BYTES.items():
        if head.startswith(magic, offset):
            raise found.error(name)


def refuse_archive(data: memoryview, name: str) -> None:
    """Explain a zip archive that no format has recognised."""
    if data[:4] != ZIP_MAGIC:
        return
    members = {PurePosixPath(member).name for member in member_names(data)}
    if "constants.pkl" in members:
        raise Foreign("a TorchScript archive, which holds code", _from_torchscript).error(name)
    if "data.pkl" in members:
        raise _PICKLE.error(name)
    kind = "a zip archive, but not a whole .pt2 or .keras file"
    raise Foreign(kind, "Unpack it, or download the model again.").error(name)
