"""Joins light convolutions, whose time would otherwise go into writing and reading images."""

import math
from dataclasses import dataclass, replace

from graphkiln.pipeline.engines.cpu.fused.convolution import ConvChain, FusedConv, Layer, Link
from graphkiln.pipeline.engines.cpu.kernel_files import c_constant
from graphkiln.pipeline.engines.cpu.kernels.convolution.arguments import FEW_CHANNELS, likely_side
from graphkiln.pipeline.engines.cpu.rules.convolution import layer_of
from graphkiln.pipeline.engines.rule import Fuse, Refuse, data_readers, fusion, is_op
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import FLOAT32
from graphkiln.pipeline.graph.model import Node, Value

_ROOTS = ("Conv", FusedConv.op)
_MOST_LAYERS = c_constant("chain.h", "KILN_MOST_LAYERS")
# From profiles of MobileNetV2 and PP-OCR on Zen 3, whose second-level cache has 512 KB.
_LEAST_IMAGE_FLOATS = 256 * 1024  # A smaller one gains nothing.
_MOST_HELD_FLOATS = 96 * 1024  # Weights and rings.
_LEAST_SIDE = 40  # Shorter lines spend too long starting and ending.


@dataclass(frozen=True)
class _LightLayer:
    node: Node
    fused: Layer[Value]
    weights: tuple[int, ...]  # Their shape.

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of its result comes from the same pixel of its input alone."""
        plain = set(self.fused.geometry.strides) <= {1} and not any(self.fused.geometry.pads)
        return plain and self.weights[2:] == (1, 1)

    @property
    def is_depthwise(self) -> bool:
        return self.weights[:2] == (self.fused.geometry.group, 1)

    @property
    def ring_floats(self) -> int:
        """How much of its input a chain holds at a time."""
        _, channels, _, width = self.node.input(0).shape
        lines = (self.weights[2] - 1) * (self.fused.geometry.dilations or [1])[0] + 1
        return lines * likely_side(width) * dims.typical(channels)


@fusion(*_ROOTS)
def convolution_chains(conv: Node) -> Fuse | Refuse | None:
    """Run depthwise and pointwise convolutions together, so that their images stay in the cache."""
    layers = _follow(conv)
    if len(layers) < 2:
        return None
    chain = next((layers[:n] for n in range(len(layers), 1, -1) if _is_closed(layers[:n])), None)
    if chain is None:
        return Refuse("the images between the convolutions are needed elsewhere")
    if max(_image_floats(layer.node.output) for layer in chain[:-1]) < _LEAST_IMAGE_FLOATS:
        return None
    results, links = [layer.node.output for layer in chain], []
    for number, fused in enumerate(layer.fused for layer in chain):
        distance = number - results.index(fused.residual) if fused.residual in results else 0
        links.append(Link(replace(fused, residual=None) if distance else fused, distance))
    return Fuse(ConvChain(conv.input(0), links), [layer.node for layer in chain])


def _follow(conv: Node) -> list[_LightLayer]:
    """Return the light layers that follow one another from here, as far as the cache holds them."""
    layers: list[_LightLayer] = []
    layer, held = _light_layer(conv, first=True), 0
    while layer and layer.node.arithmetic is conv.arithmetic:
        held += math.prod(layer.weights) + (layer.ring_floats if layers else 0)
        if held > _MOST_HELD_FLOATS or len(layers) == _MOST_LAYERS:
            # An image is best stored where it is narrow.
            widens = layers and layers[-1].weights[0] > layers[-1].weights[1] > 1
            return layers[:-1] if widens else layers
        layers.append(layer)
        result = layer.node.output
        readers = (node for node in data_readers(result) if node.inputs[0] is result)
        layer = next(filter(None, map(_light_layer, readers)), None)
    return layers


def _light_layer(node: Node, first: bool = False) -> _LightLayer | None:
    """Describe a convolution on which neither Winograd's nor Strassen's method would gain much."""
    if not is_op(node, *_ROOTS) or (fused := layer_of(node)).transposed:
        return None
    y, shape = node.output, dims.static(fused.weights.shape)
    if y.dtype is not FLOAT32 or y.rank != 4 or not (shape and all(shape)):
        return None
    if min(map(likely_side, y.shape[2:])) < _LEAST_SIDE:
        return None
    layer = _LightLayer(node, fused, shape)
    stem = first and shape[1] < FEW_CHANNELS and max(shape[2:]) <= 3
    return layer if layer.is_pointwise or layer.is_depthwise or stem else None


def _is_closed(chain: list[_LightLayer]) -> bool:
    """Tell whether the inner images are read only while the chain still holds them."""
    for number, layer in enumerate(chain[:-1], 1):
        image = layer.node.output
        reads = [chain[number].node]
        for later in chain[number:]:
            if not later.is_pointwise:
                break
            if later.fused.residual is image and later.node.output.shape == image.shape:
                reads.append(later.node)
        if image.is_output or len(image.readers) != len(reads):
            return False
    return True


def _image_floats(image: Value) -> int:
    return dims.typical(image.shape[1]) * math.prod(map(likely_side, image.shape[2:]))
