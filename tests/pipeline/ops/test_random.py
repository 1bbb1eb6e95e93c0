import math

import numpy as np
import pytest

from graphkiln import GraphKilnError
from tests.support import build, check, normal, parse

COUNT = 100_000


def assert_distributed(sample, cumulative):
    """The Kolmogorov-Smirnov test, at a level that a sound generator fails once in 10^8 times."""
    expected = cumulative(np.sort(sample.astype(np.float64).ravel()))
    assert abs(expected - np.arange(sample.size) / sample.size).max() < 3.1 / sample.size**0.5


def test_draws_follow_their_distributions_and_differ_between_nodes_and_runs():
    model = parse("""g (float[n] x) => (float[n] a, float[n] b, double[n] u, float16[2,3] h) {
        a = RandomNormalLike<mean=3.0, scale=2.0>(x)
        b = RandomNormalLike<mean=3.0, scale=2.0>(x)
        u = RandomUniformLike<low=-1.0, high=3.0, dtype=11>(x)
        h = RandomUniform<shape=[2,3], dtype=10>()
    }""")
    with build(model) as compiled:
        first, second = (compiled.run({"x": normal(COUNT)}) for _ in range(2))
    assert_distributed(first["a"], np.vectorize(lambda x: (1 + math.erf((x - 3) / 8**0.5)) / 2))
    assert_distributed(first["u"], lambda x: (x + 1) / 4)
    for other in first["b"], second["a"], np.roll(first["a"], 1):
        assert abs(np.corrcoef(first["a"], other)[0, 1]) < 0.02
    assert first["h"].dtype == np.float16
    assert not np.array_equal(first["h"], second["h"])


def test_a_seed_gives_the_same_numbers_on_any_count_of_threads():
    model = parse(f"""g () => (float[{COUNT}] a, float[{COUNT}] b) {{
        a = RandomNormal<shape=[{COUNT}], seed=1.0>()
        b = RandomNormal<shape=[{COUNT}], seed=2.0>()
    }}""")
    with build(model, threads=1) as one, build(model, threads=2) as two:
        drawn = one.run({})
        np.testing.assert_array_equal(drawn["a"], two.run({})["a"])
    assert abs(np.corrcoef(drawn["a"], drawn["b"])[0, 1]) < 0.02


def test_bernoulli_and_multinomial_draw_with_the_given_chances():
    model = parse(f"""g (float[n] p, float[2,k] logits) => (bool[n] hits, int64[2,{COUNT}] picks) {{
        hits = Bernoulli<dtype=9>(p)
        picks = Multinomial<sample_size={COUNT}, dtype=7>(logits)
    }}""")
    chances = np.float32([[0.1, 0, 0.6, 0.3], [0, 0.5, 0.5, 0]])
    with build(model) as compiled, np.errstate(divide="ignore"):
        drawn = compiled.run({"p": np.full(COUNT, 0.2, np.float32), "logits": np.log(chances) + 99})
    assert drawn["hits"].mean() == pytest.approx(0.2, abs=0.01)
    shares = np.array([np.bincount(row, minlength=4) / COUNT for row in drawn["picks"]])
    np.testing.assert_allclose(shares, chances, atol=0.01)
    assert not shares[chances == 0].any()


def test_dropout_drops_only_in_training():
    model = parse("""g (float[n] x, float ratio, bool training) => (float[n] y, bool[n] mask) {
        y, mask = Dropout(x, ratio, training)
    }""")
    feeds = {"x": normal(COUNT), "ratio": np.array(0.25, np.float32), "training": np.array(True)}
    check(model, feeds | {"training": np.array(False)})
    with build(model) as compiled:
        y, mask = compiled.run(feeds).values()
        with pytest.raises(GraphKilnError, match="ratio"):
            compiled.run(feeds | {"ratio": np.array(1, np.float32)})
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(y, feeds["x"] * mask / 0.75, rtol=1e-6)


@pytest.mark.parametrize("opset", [7, 10, 13])
def test_dropout_in_inference_costs_nothing(opset):
    model = parse("g (float[9] x) => (float[9] y) { t = Dropout(x) y = Relu(t) }", opset)
    assert len(check(model).tasks) == 1


def test_each_iteration_of_a_loop_draws_anew_even_with_a_seed():
    model = parse(
        """g (int64 n) => (float[n,4] rows) {
        rows = Loop(n, yes) <body = b (int64 i, bool going) => (bool still, float[4] row) {
            still = Identity(going)
            row = RandomUniform<shape=[4], seed=1.0>()
        }>
    }""",
        yes=True,
    )
    with build(model) as compiled:
        assert len(np.unique(compiled.run({"n": np.array(5)})["rows"])) == 20


@pytest.mark.parametrize("engine", ["native", "framework"])
@pytest.mark.parametrize(
    "node",
    [
        "RandomNormal<shape=[1, 64], seed=7.0>()",
        "RandomUniformLike<seed=7.0>(x)",
        "Bernoulli<seed=7.0>(x)",
        "Dropout<seed=7>(x, half, yes)",
    ],
)
def test_a_seeded_operator_goes_on_through_its_sequence_until_it_is_loaded_again(node, engine):
    model = parse(
        f"g (float[1,64] x) => (float[1,64] y) {{ y = {node} }}", half=np.float32(0.5), yes=True
    )
    feeds = {"x": np.full((1, 64), 0.5, np.float32)}
    keywords = {"fallback": True, "options": {"pin": {"y": engine}}}
    with build(model, **keywords) as one, build(model, **keywords) as two:
        first, second = ([m.run(feeds)["y"].tobytes() for _ in range(3)] for m in (one, two))
    assert len(set(first)) == 3
    assert first == second
