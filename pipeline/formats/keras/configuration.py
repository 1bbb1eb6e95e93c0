"""Refusing a Keras configuration that names anything but Keras's own layers and their parts.

Keras makes an object of whatever a configuration names. Its safe mode lists what is forbidden, and
the process may have switched it off. This lists what is allowed.
"""

import json
import mmap
import re
from pathlib import Path
from typing import Any

from graphkiln.pipeline.formats.archives import (
    objects_in,
    open_archive,
    read_json,
    reading,
    refusal_of_code,
)
from graphkiln.runtime.errors import ModelError

CONFIG = "config.json"

_WEIGHTS = "model.weights.h5"
_MODULES = re.compile(
    r"keras(\.(layers|models|activations|initializers|regularizers|constraints|dtype_policies"
    r"|quantizers|losses|metrics|optimizers(\.schedules)?|ops(\.(nn|numpy|image|linalg))?))?"
    r"|keras\.src\.(models\.(functional|sequential)|ops\.[a-z]+|layers\.[a-z_.]+|legacy\.layers)"
    r"|keras\.src\.applications\.(convnext|inception_resnet_v2)"  # They define layers.
)
_FUNCTION = re.compile(  # Keras looks one of "builtins" up among its activations and the like.
    r"(builtins|keras\.(activations|losses|metrics|ops(\.(nn|numpy))?))"
    r":(?!(get|(de)?serialize)$)[a-z]\w*"
)
_VALUES = re.compile("__(keras_tensor|tensor|numpy|bytes|ellipsis|slice|tuple)__")
_WRAPPERS = re.compile("TFSMLayer|TorchModuleWrapper|JaxLayer|FlaxLayer|TypeSpec")
_REMEDY = (
    "Use Keras's own layers and keras.ops instead. Or, if you trust the file, load it yourself, "
    "and give the folder that model.export writes."
)


def check_file(path: Path) -> None:
    if path.suffix == ".keras":
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        check_archive(memoryview(data), "The model")
        return
    import h5py

    with h5py.File(path) as file, reading("The model"):
        if "model_config" not in file.attrs:
            raise ModelError(
                "The HDF5 file holds no Keras model, though it may hold the weights of one.",
                "Make the model in Keras, call load_weights, and then model.save('model.keras').",
            )
        _check(json.loads(file.attrs["model_config"]), "The model", has_modules=False)


def check_archive(data: memoryview, name: str) -> None:
    with open_archive(data, name) as archive:
        if _WEIGHTS not in archive.namelist():
            what = f"weights other than {_WEIGHTS}, which may be a pickle"
            raise refusal_of_code(name, what, "Save it again with model.save('model.keras').")
        # The model is not compiled as it is loaded, so its loss and its optimiser are never made.
        _check(read_json(archive, CONFIG) | {"compile_config": None}, name, has_modules=True)


def _check(config: Any, name: str, has_modules: bool) -> None:
    for each in objects_in(config):
        if isinstance(each.get("vocabulary"), str):
            raise ModelError(
                f"{name} reads a vocabulary from a file outside it.",
                "Give the layer its vocabulary as a list, and save the model again.",
            )
        if "class_name" in each and (what := _code_in(each, has_modules)):
            raise refusal_of_code(name, what, _REMEDY)


def _code_in(entry: dict[str, Any], has_modules: bool) -> str | None:
    kind, module = entry["class_name"], entry.get("module")
    if "lambda" in kind.lower():
        return "a Lambda layer or a Python lambda"
    if _VALUES.fullmatch(kind):
        return None
    if kind == "function":
        function = str(entry["config"])
        is_plain = _FUNCTION.fullmatch(f"{module}:{function}")
        return None if is_plain else f"the function {function!r:.80} of {module!r:.80}"
    is_own = _MODULES.fullmatch(module) if module else not has_modules
    if is_own and re.fullmatch(r"[A-Z]\w*", kind) and not _WRAPPERS.fullmatch(kind):
        return None
    return f"an object of the class {kind!r:.80}"
