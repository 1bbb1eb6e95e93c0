import numpy as np
import pytest

from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from tests.convolution_harness import Axis, Call, Problem, chained
from tests.kernel_harness import SIXTEEN_LANES, TARGET

EPILOGUES = [
    Epilogue(),
    Epilogue(Activation.RELU),
    Epilogue(Activation.CLIP, -0.5, 1.0),
    Epilogue(Activation.TANH),
    Epilogue(Activation.RELU, residual_is_late=True),
]


def random_axis(random, inputs):
    taps, stride, dilation = (
        int(random.choice(c)) for c in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    reach = (taps - 1) * dilation + 1
    before, after = map(int, random.integers(reach + 1, size=2))
    return Axis(inputs, taps, stride, dilation, before, max(after, reach - inputs - before))


def random_layers(random):
    """Yield each layer with its kernel and its residual distance."""
    images, height, width, channels = (int(random.integers(1, n)) for n in (4, 40, 130, 20))
    results, pointwise_run = [], 0
    for _ in range(random.integers(2, 7)):
        kind = random.choice(["pointwise", "pointwise", "depthwise", "direct"])
        pointwise_run = pointwise_run + 1 if kind == "pointwise" else 0
        axes = [Axis(n) if pointwise_run else random_axis(random, n) for n in (height, width)]
        distance = int(random.integers(min(pointwise_run, len(results)) + 1))
        filters = results[-distance].shape[-1] if distance else int(random.integers(1, 41))
        sizes = (1, 1, channels) if kind == "depthwise" else (channels, filters, 1)
        layer = Problem(
            axes,
            *sizes,
            images,
            epilogue=EPILOGUES[random.integers(len(EPILOGUES))],
            has_bias=random.random() < 0.7,
            has_residual=bool(distance) or random.random() < 0.3,
            gap=int(random.choice([0, 3])),
        )
        if results:
            layer.input = results[-1]
        if distance:
            layer.residual = results[-distance]
        results.append(layer.expected().astype(np.float32))
        _, _, height, width, channels = layer.shape
        yield layer, "depthwise" if kind == "depthwise" else "convolution", distance


@pytest.mark.parametrize("target", [TARGET, SIXTEEN_LANES], ids=["host", "sixteen-lanes"])
def test_any_chain_is_right_and_does_not_depend_on_the_threads(target):
    random = np.random.default_rng(0)
    for number in range(60):
        layers, names, distances = zip(*random_layers(random), strict=True)
        pairs = zip(names, layers, strict=True)
        calls = [Call(name, layer, target=target, front=number % 2) for name, layer in pairs]
        chain = chained(calls, distances)
        result = chain.run()
        np.testing.assert_allclose(result, layers[-1].expected(), rtol=1e-5, atol=2e-5)
        np.testing.assert_array_equal(chain.run(threads=3), result)
