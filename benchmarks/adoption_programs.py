"""Programs that use other people's libraries. `benchmarks.adoption` runs each in a new process.

Usage: python adoption_programs.py PROGRAM FOLDER RUNTIME. It prints one line of JSON.
Nothing differs between the two runtimes but the call of `patch_onnxruntime`.
"""

import gc
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Work = Callable[[], Any]

EMBEDDER = "Xenova/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [  # Model-written.
    "The train left before we reached the platform.",
    "A warm, funny film that never wastes a minute.",
    "Invoice 2048 is due on the first of March.",
    "The soup was cold and the waiter did not care.",
    "Rain is expected in the hills by Thursday evening.",
    "I would gladly stay at this hotel again.",
    "Turn left at the bridge and follow the river.",
]
TEXTS = [" ".join((SENTENCES * 2)[n % 7 :][: 1 + n * n % 6]) for n in range(64)]


def prepare(folder: Path) -> Work:
    """Fetch and export the models, and draw the pages to read."""
    from huggingface_hub import snapshot_download
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from PIL import Image, ImageDraw, ImageFont
    from transformers import AutoTokenizer

    snapshot_download(
        EMBEDDER, local_dir=folder / "embedder", allow_patterns=["*.json", "onnx/model.onnx"]
    )
    classifier = ORTModelForSequenceClassification.from_pretrained(CLASSIFIER, export=True)
    classifier.save_pretrained(folder / "classifier")
    AutoTokenizer.from_pretrained(CLASSIFIER).save_pretrained(folder / "classifier")
    for number, (size, lines) in enumerate([(24, 7), (32, 3), (18, 5)]):
        page = Image.new("RGB", (30 * size, 2 * size * (lines + 4)), "white")
        text, font = "\n".join(SENTENCES[:lines]), ImageFont.load_default(size)
        ImageDraw.Draw(page).multiline_text((size, size), text, "black", font, spacing=size)
        page.save(folder / f"page{number}.png")
    return list


def fastembed(folder: Path) -> Work:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(EMBEDDER, PoolingType.MEAN, True, ModelSource(hf=EMBEDDER), 384)
    model = TextEmbedding(EMBEDDER, specific_model_path=str(folder / "embedder"))

    def work() -> list[Any]:
        queries = [next(iter(model.query_embed(sentence))) for sentence in SENTENCES]
        return [vector.tolist() for vector in (*model.embed(TEXTS), *queries)]

    return work


def rapidocr(folder: Path) -> Work:
    from rapidocr import RapidOCR

    reader = RapidOCR()
    return lambda: [reader(page).txts for page in sorted(folder.glob("page*.png"))]


def optimum(folder: Path) -> Work:
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import AutoTokenizer, pipeline

    model = ORTModelForSequenceClassification.from_pretrained(folder / "classifier")
    tokenizer = AutoTokenizer.from_pretrained(folder / "classifier")
    classify = pipeline("text-classification", model, tokenizer=tokenizer)
    return lambda: [
        answer["label"] for answer in (*classify(SENTENCES), *classify(TEXTS[:24], batch_size=8))
    ]


def magika(folder: Path) -> Work:
    from magika import Magika

    judge = Magika()
    files = [*sorted(folder.glob("page*.png")), *sorted(Path(json.__file__).parents[1].glob("*.*"))]
    return lambda: [str(answer.output.label) for answer in judge.identify_paths(files)]


def main(program: str, folder: str, runtime: str) -> None:
    start = time.perf_counter()
    if runtime == "graphkiln":
        import graphkiln

        graphkiln.patch_onnxruntime()
    programs = {each.__name__: each for each in (prepare, fastembed, rapidocr, optimum, magika)}
    work = programs[program](Path(folder))
    ready = time.perf_counter()
    result = work()
    times = {"start": ready - start, "work": time.perf_counter() - ready}

    from onnxruntime import InferenceSession

    sessions = [each for each in gc.get_objects() if issubclass(type(each), InferenceSession)]
    compiled = sum(getattr(session, "fallback_reason", "") is None for session in sessions)
    print(json.dumps({**times, "result": result, "compiled": compiled}))


if __name__ == "__main__":
    main(*sys.argv[1:])
