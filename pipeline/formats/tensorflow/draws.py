"""The random numbers that loading a model would draw, drawn once and for all."""

import zlib

import numpy as np

from graphkiln.pipeline.formats.tensorflow.protos import Message, attribute
from graphkiln.pipeline.formats.tensorflow.tensors import dtype_of
from graphkiln.pipeline.graph import limits
from graphkiln.pipeline.graph.dtypes import Array
from graphkiln.pipeline.graph.weights import Weight

DRAWS = ("RandomUniform", "RandomStandardNormal", "TruncatedNormal")

_TRUNCATED_AT = 2


def draw(node: Message, sizes: Weight | None) -> Array | None:
    """Return a result that TensorFlow might give. With a seed only its own would do."""
    dtype = dtype_of(attribute(node, "dtype", 0))
    if sizes is None or dtype is None or attribute(node, "seed") or attribute(node, "seed2"):
        return None
    shape = [int(size) for size in sizes.array().flat]
    limits.check_tensor(node.name, len(shape), int(np.prod(shape, dtype=object)) * dtype.size)
    random = np.random.default_rng(zlib.crc32(node.name.encode()))
    if node.op == "RandomUniform":
        return random.random(shape).astype(dtype.numpy)
    numbers = random.standard_normal(shape)
    while node.op == "TruncatedNormal" and (far := abs(numbers) > _TRUNCATED_AT).any():
        numbers[far] = random.standard_normal(far.sum())
    return numbers.astype(dtype.numpy)
