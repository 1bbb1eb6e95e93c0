"""A model that transformers has saved, loaded with one of transformers' own classes."""

import inspect
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from graphkiln.pipeline.formats.original import Export, Original
from graphkiln.pipeline.formats.pytorch import bridge, repository
from graphkiln.pipeline.formats.rival import Feeds
from graphkiln.runtime.errors import ModelError

_EXPORT = "Export it yourself with torch.export or to ONNX, and give that file."

# The sizes at which a model is traced. The tracer takes 0 and 1 for constants.
_EXAMPLE_SIZES = {
    "batch": 2,
    "images": 3,
    "sequence": 11,
    "decoder_sequence": 7,
    "height": 224,
    "width": 256,
    "samples": 16_000,
}


class _Input(NamedTuple):
    dtype: Any
    shape: tuple[int | str, ...]


class Pretrained(Original):
    @bridge.quietly()
    def __init__(self, path: Path) -> None:
        settings = repository.read_config(path.read_bytes(), "The model")
        with _self_contained():
            self._model, report = _class_of(settings).from_pretrained(
                path.parent,
                dtype=torch.float32,
                local_files_only=True,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise ModelError(
                f"The model's files lack {len(missing)} of its weights, such as {missing[0]}, "
                "which transformers would make up at random.",
                f"Correct `architectures` in {repository.CONFIG}, or save the trained model again.",
            )
        for config in (getattr(part, "config", None) for part in self._model.modules()):
            if hasattr(config, "use_cache"):
                config.use_cache = False  # type: ignore[union-attr]
        preprocessor = path.with_name(repository.PREPROCESSOR)
        self._preprocessor = json.loads(preprocessor.read_bytes()) if preprocessor.exists() else {}

    def run(self, feeds: Feeds, threads: int) -> dict[str, Any]:
        from transformers.exporters.utils import get_leaf_tensors

        with bridge.inference(threads), _self_contained():
            results = self._model(**{name: bridge.as_tensor(x) for name, x in feeds.items()})
        return {name: bridge.as_array(x) for name, x in get_leaf_tensors(results).items()}

    @bridge.quietly()
    def export(self, folder: Path) -> Export:
        from transformers.exporters import OnnxConfig, OnnxExporter

        examples, axes = {}, {}
        for name, (dtype, shape) in self._inputs().items():
            sizes = [_EXAMPLE_SIZES[size] if isinstance(size, str) else size for size in shape]
            examples[name] = torch.ones(sizes, dtype=dtype)
            axes[name] = {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        free = {name: dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in axes}
        config = OnnxConfig(dynamic_shapes=free, opset_version=bridge.OPSET)
        with _self_contained():
            model = OnnxExporter().export(self._model, examples, config).program
        return Export(bridge.save_onnx(model, axes, folder))

    def _inputs(self) -> dict[str, _Input]:
        """Return what the model's tokenizer or processor would give it."""
        model, config = self._model, self._model.config
        tokens = _Input(torch.int64, ("batch", "sequence"))
        match model.main_input_name:
            case "input_ids":
                inputs = {"input_ids": tokens, "attention_mask": tokens}
                if getattr(config, "type_vocab_size", 0) > 1:
                    inputs["token_type_ids"] = tokens
                if hasattr(config, "vision_config") and not model.can_generate():
                    inputs["pixel_values"] = self._images("images", config.vision_config)
            case "pixel_values":
                inputs = {"pixel_values": self._images("batch", getattr(config, "encoder", config))}
            case "input_values":
                inputs = {"input_values": _Input(torch.float32, ("batch", "samples"))}
            case "input_features" if hasattr(config, "num_mel_bins"):
                shape = "batch", config.num_mel_bins, 2 * config.max_source_positions
                inputs = {"input_features": _Input(torch.float32, shape)}
            case other:
                raise ModelError(f"The shape of the model's input {other!r} is not known.", _EXPORT)
        if config.is_encoder_decoder and (model.can_generate() or model.base_model is model):
            inputs["decoder_input_ids"] = _Input(torch.int64, ("batch", "decoder_sequence"))
        taken = inspect.signature(model.forward).parameters
        return {name: each for name, each in inputs.items() if name in taken}

    def _images(self, batch: str, config: Any) -> _Input:
        """A model that states its images' size is traced at it, as it may branch on the size."""
        size, crop = getattr(config, "image_size", None), self._preprocessor.get("crop_size")
        if size and crop and self._preprocessor.get("do_center_crop", True):
            size = (crop["height"], crop["width"]) if isinstance(crop, dict) else crop
        sides = (size, size) if isinstance(size, int) else size or ("height", "width")
        return _Input(torch.float32, (batch, getattr(config, "num_channels", 3), *sides))


def _class_of(settings: dict[str, Any]) -> Any:
    if not settings.get("architectures"):
        return transformers.AutoModel
    name = str(settings["architectures"][0])
    found = getattr(transformers, name, None) if name[:1].isupper() else None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ModelError(
            f"transformers {transformers.__version__} has no model class {name!r:.80}.",
            f"Upgrade transformers. Or: {_EXPORT}",
        )
    return found


@contextmanager
def _self_contained() -> Iterator[None]:
    """Keep transformers from fetching kernels from the Hub, as some of its models do unasked."""
    before, os.environ["USE_HUB_KERNELS"] = os.environ.get("USE_HUB_KERNELS"), "0"
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        del os.environ["USE_HUB_KERNELS"]
        os.environ.update({} if before is None else {"USE_HUB_KERNELS": before})
        if had_bars:
            transformers.logging.enable_progress_bar()
