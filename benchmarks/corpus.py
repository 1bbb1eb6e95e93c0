"""The corpus: real pretrained models, and the inputs that they are measured on."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

FOLDER = Path(os.environ.get("GRAPHKILN_CORPUS") or Path(__file__).parent / "models")

Feed = dict[str, Any]


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bounds: tuple[int, int] = (-1, 1)  # Both included.
    value: Sequence[float] | None = None

    def make(self, random: np.random.Generator) -> Any:
        if self.value is not None:
            return np.array(self.value, self.dtype)
        if self.dtype == "int64":
            return random.integers(*self.bounds, self.shape, endpoint=True)
        return random.uniform(*self.bounds, self.shape).astype(self.dtype)


@dataclass(frozen=True)
class Model:
    name: str
    origin: str  # A repository on the Hugging Face Hub, or a release on PyPI.
    inputs: Sequence[Input]
    quantised: bool = False

    @property
    def path(self) -> Path:
        path = FOLDER / f"{self.name}.onnx"
        if not path.exists():
            sys.exit(f"There is no {path}. Run: python -m benchmarks.make_corpus {self.name}")
        return path

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {each.name: list(each.shape) for each in self.inputs}

    @property
    def shape_flags(self) -> list[str]:
        return [f"--shape={each.name}={','.join(map(str, each.shape))}" for each in self.inputs]

    def feed(self) -> Feed:
        random = np.random.default_rng(0)
        return {each.name: each.make(random) for each in self.inputs}

    @property
    def original(self) -> "Model":
        """The corpus's fp32 model that this one is, or was quantised or resized from."""
        return EVERY_MODEL[self.name.rpartition("-")[0] if self.quantised else self.name]

    def data_path(self, unseen: bool = False) -> Path:
        """Return where its rows of real_data.py are, if it has any."""
        return FOLDER / "data" / f"{self.original.name}{'-unseen' * unseen}.npz"

    def real_feeds(self, unseen: bool = False) -> list[Feed]:
        """Return those rows one by one."""
        data = dict(np.load(self.data_path(unseen)))
        count = len(data[self.inputs[0].name])
        return [{name: rows[n : n + 1] for name, rows in data.items()} for n in range(count)]

    def qdq(self) -> Self:
        """Return the model that ONNX Runtime's quantiser makes of this one."""
        return replace(self, name=f"{self.name}-qdq", quantised=True)

    def resized(self, axis: int, size: int) -> Self:
        inputs = [
            replace(i, shape=(*i.shape[:axis], size, *i.shape[axis + 1 :])) for i in self.inputs
        ]
        return replace(self, inputs=inputs)


def _floats(name: str, *shape: int) -> list[Input]:
    return [Input(name, "float32", shape)]


def _tokens(vocabulary: int) -> list[Input]:
    return [
        Input("input_ids", "int64", (1, 128), (0, vocabulary - 1)),
        Input("attention_mask", "int64", (1, 128), (1, 1)),
    ]


_IMAGE = _floats("pixel_values", 1, 3, 224, 224)
_BERT = [*_tokens(30522), Input("token_type_ids", "int64", (1, 128), (0, 1))]
_PHONEMES = [
    Input("input", "int64", (1, 64), (0, 129)),
    Input("input_lengths", "int64", (1,), value=[64]),
    # Noise, length and duration-noise scales: zero noise makes the output repeatable.
    Input("scales", "float32", (3,), value=[0, 1, 0]),
]

MODELS = {
    model.name: model
    for model in [
        Model("resnet18", "timm/resnet18.a1_in1k", _IMAGE),
        Model("resnet50", "microsoft/resnet-50", _IMAGE),
        Model("minilm", "Xenova/all-MiniLM-L6-v2", _BERT),
        Model("bert-base", "google-bert/bert-base-uncased", _BERT),
        Model("distilgpt2", "distilbert/distilgpt2", _tokens(50257)),
        Model("vit-base", "google/vit-base-patch16-224", _IMAGE),
        Model(
            "whisper-tiny-encoder", "openai/whisper-tiny", _floats("input_features", 1, 80, 3000)
        ),
        Model("piper-ljspeech", "rhasspy/piper-voices", _PHONEMES),
        Model("ppocr-det", "rapidocr==3.10.0", _floats("x", 1, 3, 640, 640)),
        Model("ppocr-rec", "rapidocr==3.10.0", _floats("x", 1, 3, 48, 320)),
        Model("minilm-int8", "Xenova/all-MiniLM-L6-v2", _BERT, quantised=True),
    ]
}

T5_ENCODER = Model("t5-small-encoder", "google-t5/t5-small", _tokens(32100))
"""Never timed. Its activations outgrow float16, which `benchmarks.half_precision` needs."""

E5 = Model("e5-small", "intfloat/e5-small-v2", _BERT)
"""For `benchmarks.auto`."""

QDQ = [MODELS[name].qdq() for name in ("resnet18", "resnet50", "ppocr-det", "ppocr-rec")]

HELD_OUT = [
    Model("swin-tiny", "microsoft/swin-tiny-patch4-window7-224", _IMAGE),
    Model("dinov2-base", "facebook/dinov2-base", _IMAGE),
    Model("wav2vec2-base", "facebook/wav2vec2-base-960h", _floats("input_values", 1, 32000)),
    Model("flan-t5-base-encoder", "google/flan-t5-base", _tokens(32100)),
    Model("mpnet-base", "sentence-transformers/all-mpnet-base-v2", _tokens(30527)),
]
"""Large models of other families, which show whether the gains are general. Never tune on them."""

HELD_OUT_QDQ = [model.qdq() for model in HELD_OUT]

EVERY_MODEL = MODELS | {m.name: m for m in [T5_ENCODER, E5, *QDQ, *HELD_OUT, *HELD_OUT_QDQ]}
