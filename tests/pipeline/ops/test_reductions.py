import itertools

import numpy as np
import pytest

from tests.ops_harness import assert_fails, check_sizes, lines, model_of
from tests.support import build, check

NAMES = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]
SIZES = [{"n": 3, "m": 37}, {"n": 1, "m": 1}]


def test_reductions_of_old_opsets_along_and_across_rows():
    body = lines("Reduce{}<axes=[{}], keepdims=0>(x)", zip(NAMES, itertools.cycle([0, -1])))
    body += lines("{}(x)", ["Softmax", "LogSoftmax<axis=0>", "Hardmax", "ArgMin<axis=2>"])
    check_sizes(model_of("float[n,2,m] x", body, opset=11), *SIZES)


def test_reductions_of_integers_and_of_nothing():
    body = lines("Reduce{}(x, [1])", ["Sum", "Mean", "Max", "L1", "L2"])
    body += lines("Reduce{}(e, [0])", ["Sum", "Prod", "Max", "L2", "LogSumExp"])
    check_sizes(model_of("int32[n,m] x, float[k,3] e", body), *(s | {"k": 0} for s in SIZES))


def test_the_mean_of_large_integers_does_not_overflow():
    with build(model_of("int32[4] x", "y = ReduceMean(x)")) as compiled:
        assert compiled.run({"x": np.full(4, 2**30, np.int32)})["y"] == 2**30


def test_ties_go_to_the_first_or_the_last():
    cases = itertools.product(["Max", "Min"], [0, 1], [0, 1])
    model = model_of("int32[n,m] x", lines("Arg{}<axis={}, select_last_index={}>(x)", cases))
    check_sizes(model, {"n": 20, "m": 45}, {"n": 1, "m": 1})


def test_arg_max_takes_nan_as_numpy_does_and_refuses_an_empty_axis():
    x = np.float32([[1, np.nan, 3, np.nan], [-np.inf] * 4])
    with build(model_of("float[n,m] x", "y = ArgMax<axis=1, keepdims=0>(x)")) as compiled:
        assert list(compiled.run({"x": x})["y"]) == list(x.argmax(1))
        assert_fails(compiled, {"x": x[:, :0]}, "ArgMax.*axis is empty")


def test_running_sums_in_every_direction():
    cases = itertools.product([0, 1], [0, 1], [0, -1])
    model = model_of("float[n,m] x", lines("CumSum<exclusive={}, reverse={}>(x, {})", cases))
    check_sizes(model, *SIZES, {"n": 0, "m": 2})


@pytest.mark.parametrize("opset", [7, 23])
def test_normalisations_hold_up_far_from_zero(opset):
    if opset == 7:
        body = """i = InstanceNormalization(x, s, b)
            v = Abs(s)
            bn = BatchNormalization(x, s, b, b, v)
            l = LpNormalization<axis=1, p=1>(x)
            r = LRN<size=3>(x)
            q = LRN<size=5, beta=0.6, alpha=0.01>(x)"""
    else:
        body = """g = GroupNormalization<num_groups=2>(x, s, b)
            l = LayerNormalization<axis=2>(x, [2.0], [1.0])
            r = RMSNormalization(x, [2.0])"""
    model = model_of("float[n,6,h,w] x, float[6] s, float[6] b", body, opset)
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal(6, np.float32) for name in "sb"}
    check(model, feeds | {"x": rng.standard_normal((2, 6, 5, 9), np.float32)})
    x = rng.standard_normal((1, 6, 3, 20), np.float32) + 1000
    with build(model) as compiled:
        got = next(iter(compiled.run(feeds | {"x": x}).values()))
    groups = x.astype(np.float64).reshape(6 if opset == 7 else 2, -1)
    unit = (groups - groups.mean(1, keepdims=True)) / groups.std(1, keepdims=True)
    want = unit.reshape(6, -1) * feeds["s"][:, None] + feeds["b"][:, None]
    np.testing.assert_allclose(got.reshape(6, -1), want, atol=1e-3)
