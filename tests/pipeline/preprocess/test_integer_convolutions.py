import numpy as np
import pytest

from graphkiln.pipeline.preprocess.ranges import Range, rounded_factors
from tests.support import assert_same, build, kernels, normal, parse, reference

NET = """g (float[n,8,12,12] x) => (float[n,16,6,6] y) {
    stem = Conv<pads=[1,1,1,1]>(x, w0)
    normed = BatchNormalization(stem, gamma, beta, mean, variance)
    a = Relu(normed)
    pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
    depthwise = Conv<group=16, pads=[1,1,1,1]>(pooled, w1, beta)
    b = Relu(depthwise)
    grouped = Conv<group=2>(b, w2)
    shifted = Add(grouped, shift)
    sum = Add(shifted, pooled)
    c = Relu(sum)
    side = Conv(c, w3)
    both = Concat<axis=1>(side, c)
    y = Conv(both, w4)
}"""
WEIGHTS = {
    "w0": normal(16, 8, 3, 3) / 8,
    "w1": normal(16, 1, 3, 3) / 3,
    "w2": normal(16, 8, 1, 1) / 3,
    "w3": normal(8, 16, 1, 1) / 4,
    "w4": normal(16, 24, 1, 1) / 5,
    "gamma": normal(16, seed=1),
    "beta": normal(16, seed=2),
    "mean": normal(16, seed=3),
    "variance": abs(normal(16, seed=4)) + 0.5,
    "shift": normal(16, 1, 1),
}
INPUTS = {"stem": "x", "depthwise": "pooled", "grouped": "b", "side": "c", "y": "both"}
FEEDS = {"x": normal(2, 8, 12, 12)}


def entry_for(x):
    """Give every channel the same size."""
    factors = rounded_factors(1 / (abs(x).max(axis=(0, 2, 3)) + 0.1))
    x = x * factors[:, None, None]
    return Range(min(float(x.min()), 0), float(x.max()), factors, x.mean(axis=(0, 2, 3))).entry()


@pytest.fixture(scope="module")
def ranges():
    exposed = NET.replace("(float[n,16,6,6] y)", "(pooled, b, c, both)")
    images = reference(parse(exposed, **WEIGHTS), FEEDS) | FEEDS
    return {conv: entry_for(images[name]) for conv, name in INPUTS.items()}


@pytest.mark.parametrize(
    ("narrow", "opset"),
    [(list(INPUTS), 11), (["stem", "grouped", "y"], 20), (["depthwise", "side"], 20)],
)
def test_any_of_the_convolutions_compute_in_integers(ranges, narrow, opset):
    model = parse(NET, opset, **WEIGHTS)
    options = {"activation_ranges": ranges, "node_precisions": dict.fromkeys(narrow, "int8")}
    compiled = build(model, options=options)
    assert_same(compiled.run(FEEDS), reference(model, FEEDS), 0.02)
    tasks = kernels(compiled.description.gears[0])
    assert sum(kernel.startswith("integer_") for kernel in tasks) == len(narrow)
    assert not any("BatchNormalization" in kernel for kernel in tasks)


def test_an_image_that_is_also_an_output_is_not_rounded(ranges):
    text = NET.replace("(float[n,16,6,6] y)", "(y, pooled)")
    model = parse(text, **WEIGHTS)
    options = {"activation_ranges": ranges, "node_precisions": {"depthwise": "int8"}}
    got, wanted = build(model, options=options).run(FEEDS), reference(model, FEEDS)
    assert_same({"pooled": got["pooled"]}, {"pooled": wanted["pooled"]})


def test_the_bias_makes_up_for_the_rounding_of_the_weights():
    text = "g (float[1,32,4,4] x) => (float[1,8,2,2] y) { y = Conv(x, w) }"
    model, feeds = parse(text, w=normal(8, 32, 3, 3)), {"x": np.ones((1, 32, 4, 4), "f")}
    entry = Range(0, 1, np.ones(32), np.ones(32)).entry()
    compiled = build(model, precision="int8", options={"activation_ranges": {"y": entry}})
    assert_same(compiled.run(feeds), reference(model, feeds), 1e-5)


def random_network(random):
    """Return nodes that each read any earlier images, their weights, and each Conv's input."""
    channels, nodes, weights, inputs = {"x": 8}, [], {}, {}
    for name in (f"v{number}" for number in range(14)):
        a, b = (str(x) for x in random.choice(list(channels)[-3:], 2))
        channels[name] = channels[a]
        match random.integers(7):
            case 0:
                node = f"MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({a})"
            case 1:
                node, channels[name] = f"Concat<axis=1>({a}, {b})", channels[a] + channels[b]
            case 2 | 3:
                node = f"Add({a}, {b})" if channels[a] == channels[b] else f"Relu({a})"
            case _:
                shape = 8, channels[a], 3, 3
                weights[f"w{name}"] = random.normal(0, channels[a] ** -0.5 / 3, shape).astype("f")
                node, channels[name], inputs[name] = f"Conv<pads=[1,1,1,1]>({a}, w{name})", 8, a
        nodes.append(f"{name} = {node}")
    return "  ".join(nodes), weights, inputs


@pytest.mark.parametrize("seed", range(3))
def test_random_networks_stay_close_to_their_floats(seed):
    random = np.random.default_rng(seed)
    nodes, weights, inputs = random_network(random)

    def returning(names):
        return parse(f"g (float[2,8,12,12] x) => ({', '.join(names)}) {{ {nodes} }}", **weights)

    images = reference(returning([f"v{number}" for number in range(14)]), FEEDS) | FEEDS
    ranges = {conv: entry_for(images[x]) for conv, x in inputs.items() if random.random() < 0.8}
    options = {"activation_ranges": ranges, "node_precisions": dict.fromkeys(ranges, "int8")}
    got = build(returning(["v11", "v12", "v13"]), options=options).run(FEEDS)
    assert_same(got, {name: images[name] for name in got}, 0.04)
