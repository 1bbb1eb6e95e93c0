import itertools

import numpy as np
import pytest

from tests.ops_harness import assert_fails, check_sizes, lines, model_of
from tests.support import assert_same, build, check, normal, reference

INDEXED = {
    "Gather": "Gather<axis=1>(x, Gather_i)",
    "GatherElements": "GatherElements<axis=1>(x, GatherElements_i)",
    "GatherND": "GatherND(x, GatherND_i)",
    "ScatterElements": 'ScatterElements<axis=1, reduction="add">(x, ScatterElements_i, u)',
    "ScatterND": 'ScatterND<reduction="max">(x, ScatterND_i, v)',
}


@pytest.fixture(scope="module")
def indexed():
    inputs = ", ".join(f"int64[k,2] {op}_i" for op in INDEXED)
    body = "\n".join(f"[{op}_node] {op}_y = {node}" for op, node in INDEXED.items())
    model = model_of(f"float[n,m] x, float[k,2] u, float[k] v, {inputs}", body)
    with build(model) as compiled:
        yield model, compiled


def indexed_feeds(indices, shape=(3, 3)):
    indices = np.array(indices, np.int64).reshape(-1, 2)
    feeds = {"x": normal(*shape), "u": normal(*indices.shape), "v": normal(len(indices))}
    return feeds | {f"{op}_i": indices for op in INDEXED}


@pytest.mark.parametrize("indices", [[[0, -1], [2, 2], [0, -1]], [[-3, 1]], []])
def test_indices_may_be_negative_repeated_or_none(indexed, indices):
    model, compiled = indexed
    feeds = indexed_feeds(indices)
    assert_same(compiled.run(feeds), reference(model, feeds))


@pytest.mark.parametrize("op", INDEXED)
@pytest.mark.parametrize("bad", [3, -4, 2**62, -(2**63)])
def test_an_index_out_of_range_names_the_node(indexed, op, bad):
    feeds = indexed_feeds([[0, 1]]) | {f"{op}_i": np.array([[0, bad]])}
    assert_fails(indexed[1], feeds, f"'{op}_node'.*outside an axis")


def test_nothing_is_read_from_an_empty_tensor_or_beyond_a_short_one(indexed):
    assert_fails(indexed[1], indexed_feeds([[0, 0]], (3, 0)), "outside an axis")
    assert_fails(indexed[1], indexed_feeds([[0, 0]] * 4), "longer than its data")


def test_sizes_that_depend_on_the_data():
    body = """positive = Greater(x, 0.0)
        where = NonZero(positive)
        rows = Transpose(where)
        picked = GatherND(x, rows)
        flat = Reshape(positive, [-1])
        kept = Compress(x, flat)
        columns = Compress<axis=1>(x, mask)"""
    model = model_of("float[n,5] x, bool[3] mask", body)
    tensors = normal(7, 5), -abs(normal(2, 5)), abs(normal(1, 5)), normal(0, 5)
    check(model, *({"x": x, "mask": np.array([True, False, True])} for x in tensors))


def test_slices_with_bounds_given_at_run_time():
    model = model_of("float[n] x, int64[1] a, int64[1] b, int64[1] c", "y = Slice(x, a, b, [0], c)")
    ends = [-(2**63), -9, -2, 0, 3, 9, 2**62]
    with build(model) as compiled:
        for n, a, b, c in itertools.product([0, 5], ends, ends, [-(2**63), -2, 1, 3, 2**63 - 1]):
            x = np.arange(n, dtype=np.float32)
            got = compiled.run({"x": x, "a": [a], "b": [b], "c": [c]})["y"]
            # Unlike Python, ONNX moves a start before the first element onto it.
            assert list(got) == list(x[max(a, -n) : b : c]), (n, a, b, c)


def test_generators_at_free_sizes():
    body = """hot = OneHot<axis=0>(i, 4, [0.5, 2.0])
        eye = EyeLike<k=-1, dtype=7>(x)
        count = Size(x)
        down = Range(count, -1, -3)
        real = Cast<to=1>(count)
        up = Range(0.5, real, 0.75)"""
    check_sizes(model_of("float[n,m] x, int64[n] i", body), {"n": 5, "m": 3}, {"n": 0, "m": 2})


def test_old_forms_of_slice_scatter_and_split():
    body = lines("Slice<starts=[{}], ends=[{}], axes=[1]>(x)", [(1, -1), (-9, 99)])
    body += """s = Scatter<axis=1>(x, places, updates)
        a, b = Split<axis=1, split=[1, 3]>(x)
        u = Unsqueeze<axes=[0, 3]>(x)
        q = Squeeze<axes=[3]>(u)"""
    model = model_of("float[n,4] x", body, 9, places=[[3, 0]], updates=np.float32([[7, 8]]))
    check_sizes(model, {"n": 1}, {"n": 3})
