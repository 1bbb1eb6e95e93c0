import numpy as np
import pytest

from tests.ops_harness import assert_fails, check_sizes, model_of
from tests.support import assert_same, build, check, normal, random_feeds, reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN = 9


def weights(op, passes):
    width = GATES[op] * HIDDEN
    shapes = {"w": (width, 5), "r": (width, HIDDEN), "b": (2 * width,), "p": (3 * HIDDEN,)}
    return {name: normal(passes, *shape) / 2 for name, shape in shapes.items()}


def layer(op, attributes, operands="x, w, r, b", inputs="float[t,n,5] x", passes=1):
    results = "y, last, memory" if op == "LSTM" else "y, last"
    node = f"{results} = {op}<hidden_size={HIDDEN}, {attributes}>({operands})"
    return model_of(inputs, node, **weights(op, passes))


@pytest.mark.parametrize("op", GATES)
def test_both_directions_with_lengths_and_initial_states(op):
    operands = "x, w, r, b, lengths, h" + ", c, p" * (op == "LSTM")
    inputs = "float[t,n,5] x, int32[n] lengths, float[2,n,9] h, float[2,n,9] c"
    model = layer(op, 'direction="bidirectional"', operands, inputs, passes=2)
    feeds = [
        random_feeds(model, t=max(lengths) + spare, n=len(lengths)) | {"lengths": np.int32(lengths)}
        for lengths, spare in [([1], 0), ([7, 2, 0, 5], 0), ([30, 31], 2)]
    ]
    with build(model) as compiled:
        for each in feeds:
            assert_same(compiled.run(each), reference(model, each))
        assert_fails(compiled, feeds[0] | {"lengths": np.int32([2])}, "sequence length")


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", 'linear_before_reset=1, direction="reverse", clip=0.7'),
        ("LSTM", "input_forget=1, clip=0.7"),
        ("RNN", 'activations=["Relu"]'),
        (
            "LSTM",
            'activations=["HardSigmoid", "Softsign", "ScaledTanh"], '
            "activation_alpha=[0.3, 0.9], activation_beta=[0.4, 1.2]",
        ),
    ],
)
def test_attributes(op, attributes):
    check_sizes(layer(op, attributes), {"t": 6, "n": 3}, {"t": 1, "n": 1})


def test_batch_first_layout_is_the_transpose():
    x = normal(4, 3, 5)
    plain, batch_first = (layer("GRU", f"layout={n}", "x, w, r") for n in range(2))
    y, last = reference(plain, {"x": x}).values()
    with build(batch_first) as compiled:
        got = compiled.run({"x": x.swapaxes(0, 1)})
    assert_same(got, {"y": y.transpose(2, 0, 1, 3), "last": last.swapaxes(0, 1)})


def test_weights_may_be_inputs():
    node = "y = LSTM<hidden_size=4>(x, w, r)"
    check(model_of("float[6,2,3] x, float[1,16,3] w, float[1,16,4] r", node))
