"""Static int8 models, made as ONNX Runtime's manual says."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization

from benchmarks.corpus import Feed

_PER_CHANNEL_OPSET = 13


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantize(source: Path, path: Path, feeds: Iterable[Feed], **settings: Any) -> None:
    """Write a QDQ model with uint8 activations, which x86 runs fastest, and a scale per filter.

    `settings` go to `quantize_static`.
    """
    model = onnx.load(source)
    if any(not opset.domain and opset.version < _PER_CHANNEL_OPSET for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        onnx.save(model, prepared)
        quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            path,
            _Reader(feeds),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            **settings,
        )
