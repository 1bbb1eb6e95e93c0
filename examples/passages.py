"""Write real inputs for MiniLM: `python passages.py FOLDER`.

They are passages of Python's manual, cut to 64 tokens. seen.npz is for the compiler to search on,
and unseen.npz holds other passages, to judge the result by.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

ROWS, TOKENS = 64, 64

vocabulary = hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
tokenizer, cut = Tokenizer.from_file(vocabulary).compile(), Truncation(TOKENS)

blocks = (block for text in topics.values() for block in text.split("\n\n"))
prose = sorted({" ".join(b.split()) for b in blocks if b[:1].isupper() and b.endswith(".")})
encoded = [tokenizer.encode(passage, padding=None, truncation=cut).ids for passage in prose]
ids = np.random.default_rng(0).permutation([row for row in encoded if len(row) == TOKENS])

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for name, rows in {"seen": ids[0::2][:ROWS], "unseen": ids[1::2][:ROWS]}.items():
    mask, types = np.ones_like(rows), np.zeros_like(rows)
    np.savez(folder / name, input_ids=rows, attention_mask=mask, token_type_ids=types)
    print(f"Wrote {len(rows)} passages to {folder / name}.npz.")
