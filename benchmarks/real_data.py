"""Real inputs for the corpus: paragraphs of Python's manual, and scikit-image's photographs.

Each kind comes in two parts that share no paragraph and no photograph. Calibration and searches
get the first, and errors are measured on the second, the unseen one.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import skimage
from PIL import Image
from transformers import AutoTokenizer

from benchmarks.corpus import Model

Rows = dict[str, Any]
Maker = Callable[[Model, bool], Rows]
"""Makes a model's rows, or with True the unseen ones."""

_PARAGRAPHS, _CROPS = 128, 64
_PHOTOGRAPHS = (
    ("astronaut.png", "coffee.png", "rocket.jpg", "camera.png", "ihc.png", "grass.png"),
    ("chelsea.png", "motorcycle_left.png", "coins.png", "retina.jpg", "brick.png"),
)
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # The means and the deviations.
_CENTRED = 0.5, 0.5


def paragraphs(model: Model, unseen: bool) -> Rows:
    """Tokenise prose, and pad it to the model's length."""
    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    prose = sorted({" ".join(b.split()) for b in blocks if b[:1].isupper() and b.endswith(".")})
    order = np.random.default_rng(0).permutation(len(prose))[int(unseen) :: 2][:_PARAGRAPHS]
    tokenizer = AutoTokenizer.from_pretrained(model.origin)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = tokenizer(
        [prose[number] for number in order],
        padding="max_length",
        truncation=True,
        max_length=model.inputs[0].shape[1],
        return_token_type_ids=True,
    )
    return {port.name: np.array(rows[port.name], port.dtype) for port in model.inputs}


def photographs(*, imagenet: bool) -> Maker:
    """Crop photographs at random, and normalise them as for ImageNet or else to -1..1."""

    def make(model: Model, unseen: bool) -> Rows:
        crops = islice(_crops(_PHOTOGRAPHS[unseen], least=0.4), _CROPS)
        return _as_input(model, list(crops), *(_IMAGENET if imagenet else _CENTRED))

    return make


def pages(model: Model, unseen: bool) -> Rows:
    """Paste parts of a scanned page into photographs, for a model that finds text."""
    pictures = list(islice(_crops(_PHOTOGRAPHS[unseen], least=0.7), _CROPS // 8))
    for picture, text in zip(pictures, _crops(["page.png"], least=0.6), strict=False):
        picture.paste(text.resize((picture.width, picture.height // 2)))
    return _as_input(model, pictures, *_CENTRED)


def lines(model: Model, unseen: bool) -> Rows:
    """Cut the lines of a scanned page, for a model that reads text."""
    page, (height, width) = _open("page.png"), model.inputs[0].shape[2:]
    tops, tall = (46, 64, 82, 99, 116)[unseen::2], 22
    wide = tall * width // height
    lefts = range(0, page.width - wide, 24)
    cuts = [page.crop((left, top, left + wide, top + tall)) for left in lefts for top in tops]
    return _as_input(model, cuts, *_CENTRED)


def _open(name: str) -> Image.Image:
    return Image.open(Path(skimage.data_dir) / name).convert("RGB")


def _crops(names: Sequence[str], least: float) -> Iterator[Image.Image]:
    random = np.random.default_rng(0)
    for picture in cycle(map(_open, names)):
        share = random.uniform(least, 1)
        corner = random.uniform(0, 1 - share, 2)
        yield picture.crop(tuple(np.concatenate([corner, corner + share]) * (picture.size * 2)))


def _as_input(model: Model, pictures: Sequence[Image.Image], mean: Any, deviation: Any) -> Rows:
    (port,) = model.inputs
    pixels = np.stack([picture.resize(port.shape[:1:-1]) for picture in pictures]) / 255
    channels_first = ((pixels - mean) / deviation).transpose(0, 3, 1, 2)
    return {port.name: np.ascontiguousarray(channels_first, port.dtype)}
