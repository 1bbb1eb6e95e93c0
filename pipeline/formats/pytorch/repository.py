"""The files of a model that transformers has saved, in a folder or on the Hub."""

import json
import re
from typing import Any

from graphkiln.pipeline.formats.archives import objects_in, reading, refusal_of_code
from graphkiln.pipeline.formats.format import PutBeside
from graphkiln.runtime.errors import ModelError
from graphkiln.store import Key, Store

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"

_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
_ROLE = "The model's file"
_EXPORT = "If you trust it, export it yourself with torch.export or to ONNX, and give that file."
_REMOVE = f"Remove that key from a copy of {CONFIG}, if transformers has the model's class itself."

_CHOOSES_KERNEL = re.compile("_?(attn|experts)_implementation(_internal)?")
# Even flash_attention_2 is fetched from the Hub, where its package is not installed.
_OWN_KERNELS = (None, "eager", "sdpa", "batched_mm", "grouped_mm")
_LOADS_MORE = {
    "auto_map": ("remote code", f"{_REMOVE} {_EXPORT}"),
    "quantization_config": (
        "weights that another library's code must unpack",
        "Give the model that was quantised, with --precision int8.",
    ),
    "transformers_weights": ("the name of other weights, which may be a pickle", _REMOVE),
    "configuration_files": ("the names of other configurations", _REMOVE),
}


def capture_files(config: Key, name: str, put_beside: PutBeside, store: Store) -> dict[str, Key]:
    """Check the configuration, and store what is loaded with it. No pickle is even fetched."""
    settings = read_config(store.get(config), name)
    files = put_beside([_WEIGHTS], _ROLE, optional=True) or put_beside(
        [_INDEX], _ROLE, optional=True
    )
    if not files:
        raise ModelError(
            f"{name} has no {_WEIGHTS} beside it. Weights such as pytorch_model.bin are a pickle, "
            "which could run code, so they are not opened.",
            "If it has an ONNX file, name that. If you trust it, load it with from_pretrained, and "
            "give the folder that save_pretrained writes.",
        )
    if _INDEX in files:
        files |= put_beside(_shards(store.get(files[_INDEX]), name), _ROLE)
    if any("image_size" in each for each in objects_in(settings)):
        files |= put_beside([PREPROCESSOR], _ROLE, optional=True)
    return files


def read_config(content: bytes, name: str) -> dict[str, Any]:
    """Refuse whatever would make transformers fetch or import something."""
    with reading(name):
        settings = dict(json.loads(content))
    for each in objects_in(settings):
        for key, value in each.items():
            if key in _LOADS_MORE and value:
                what, remedy = _LOADS_MORE[key]
                raise refusal_of_code(name, f"{what} ({key})", remedy)
            if _CHOOSES_KERNEL.fullmatch(key) and value not in _OWN_KERNELS:
                what = f"a {key} that may load a kernel from the Hub"
                raise refusal_of_code(name, what, _REMOVE)
        is_timm = str(each.get("model_type")).startswith("timm")
        if is_timm or (isinstance(each.get("backbone"), str) and not each.get("backbone_config")):
            raise refusal_of_code(name, "the name of a backbone to load from elsewhere", _EXPORT)
    if "model_type" not in settings:
        raise ModelError(f"{name} has no model_type, so transformers did not save it.", _EXPORT)
    return settings


def _shards(index: bytes, name: str) -> list[str]:
    with reading(f"The {_INDEX} beside {name}"):
        shards = sorted({*json.loads(index)["weight_map"].values()})
        for shard in shards:
            if not re.fullmatch(r"[\w.-]+\.safetensors", shard):
                what = f"an index that names {shard!r:.80}, which may be a pickle"
                raise refusal_of_code(name, what, "Save the model again with save_pretrained.")
    return shards
