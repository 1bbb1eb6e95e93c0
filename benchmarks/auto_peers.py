"""The other ways to an int8 model within a budget, each as its manual advises."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import quantization

from benchmarks import peers
from benchmarks.comparison import real_outputs
from benchmarks.corpus import Model
from benchmarks.quantizer import quantize
from graphkiln.pipeline.engines.cpu.kernels.integers.packing import has_dots
from graphkiln.pipeline.engines.cpu.targets import find_target

TOLERANCE = 0.005

_RANKING_ROWS = 4


class Rows:
    """Real inputs, and ONNX Runtime's fp32 outputs for them, which are worked out once."""

    def __init__(self, model: Model, unseen: bool = False) -> None:
        self.feeds, self._model = model.real_feeds(unseen), model
        self._exact: dict[int, Sequence[Any]] = {}

    def errors(self, run: peers.Run, numbers: Sequence[int] = ()) -> Iterator[float]:
        """Yield one minus the least cosine for these rows, or else for all."""
        for number in numbers or range(len(self.feeds)):
            feed = self.feeds[number]
            if number not in self._exact:
                self._exact[number] = real_outputs(self._reference, feed)
            yield max(map(_cosine_error, real_outputs(run, feed), self._exact[number]))

    @cached_property
    def _reference(self) -> peers.Run:
        return peers.prepare("onnxruntime", self._model.path, self.feeds[0], 2, fp32=True)


def _cosine_error(got: Any, exact: Any) -> float:
    got, exact = np.asarray(got, float), np.asarray(exact, float)
    lengths = np.linalg.norm(got, axis=-1) * np.linalg.norm(exact, axis=-1)
    return float(1 - ((got * exact).sum(-1) / lengths).min())


def by_onnxruntime(model: Model, path: Path) -> None:
    """Dynamic for transformers and static for CNNs, with 7-bit weights where sums saturate."""
    host = find_target("host")
    reduce_range = host.architecture == "x86_64" and not has_dots(host)
    if _is_transformer(model):
        quantization.quantize_dynamic(
            model.path, path, ["MatMul"], per_channel=True, reduce_range=reduce_range
        )
    else:
        quantize(model.path, path, model.real_feeds(), reduce_range=reduce_range)


def by_nncf(model: Model, path: Path) -> None:
    import nncf

    _with_nncf(model, path, lambda source, data, **more: nncf.quantize(source, data, **more))


def by_nncf_with_accuracy_control(model: Model, path: Path) -> None:
    import nncf

    rows = Rows(model)

    def validate(compiled: Any, numbers: Any) -> tuple[float, list[float]]:
        errors = rows.errors(lambda feed: compiled(feed).to_tuple(), list(numbers))
        cosines = [1 - error for error in errors]
        return min(cosines), cosines

    def control(source: Any, data: Any, **more: Any) -> Any:
        ranking = nncf.AdvancedAccuracyRestorerParameters(ranking_subset_size=_RANKING_ROWS)
        more |= {"max_drop": TOLERANCE, "advanced_accuracy_restorer_parameters": ranking}
        return nncf.quantize_with_accuracy_control(source, data, data, validate, **more)

    _with_nncf(model, path, control)


def _with_nncf(model: Model, path: Path, method: Callable[..., Any]) -> None:
    import nncf
    import openvino

    nncf.disable_logging()
    source, feeds = openvino.Core().read_model(model.path), model.real_feeds()
    source.reshape(model.shapes)
    data = nncf.Dataset(range(len(feeds)), feeds.__getitem__)
    kind = nncf.ModelType.TRANSFORMER if _is_transformer(model) else None
    made = method(source, data, subset_size=len(feeds), model_type=kind)
    openvino.save_model(made, path, compress_to_fp16=False)


def _is_transformer(model: Model) -> bool:
    return not model.name.startswith(("resnet", "ppocr"))
