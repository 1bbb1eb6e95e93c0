import numpy as np
import pytest

from tests.kernel_harness import SIXTEEN_LANES, TARGET, guarded
from tests.matmul_harness import assert_close, call, normal, strides

LOWEST = float(np.finfo(np.float32).min)


def attend(q, k, v, *, keep=None, bias=None, fill=0.0, nan_weighs_nothing=False, **options):
    """Run the kernel and NumPy on `[batch, head, row, column]` arrays, and compare them."""
    parts = options.pop("split_parts", 0)
    (batches, heads, queries, depth), (_, shared, keys, value_depth) = q.shape, v.shape
    output = np.full((batches, heads, queries, value_depth), np.nan, np.float32)
    arrays = {"query": q, "key": k, "value": v, "output": output}
    arrays = {name: guarded(x.swapaxes(1, 2)).swapaxes(1, 2) for name, x in arrays.items()}
    for name, mask in {"keep": keep, "bias": bias}.items():
        if mask is not None:
            arrays[name] = np.broadcast_to(guarded(mask), (batches, heads, queries, keys))
    fields = {"batches": batches, "heads": heads, "queries": queries, "keys": keys, "depth": depth}
    fields |= {"value_depth": value_depth, "group": heads // shared, "scale": 0.25, "fill": fill}
    fields |= {f"{name}_strides": strides(x) for name, x in arrays.items()}
    fields["split_parts"] = parts
    call("attention", fields | arrays | {"nan_weighs_nothing": nan_weighs_nothing}, **options)

    k, v = (x.repeat(heads // shared, axis=1) for x in (k, v))
    with np.errstate(all="ignore"):
        scores = np.einsum("bhqd,bhkd->bhqk", q, k) * np.float32(0.25)
        scores = scores if keep is None else np.where(keep, scores, np.float32(fill))
        scores = scores if bias is None else scores + bias
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf), dtype=float)
        weights /= weights.sum(-1, keepdims=True)
        weights = np.nan_to_num(weights) if nan_weighs_nothing else weights
        assert_close(arrays["output"], np.einsum("bhqk,bhkd->bhqd", weights, v))
    return arrays["output"]


def operands(queries, keys, depth=16, value_depth=16, shared=2):
    sizes = [(2, queries, depth), (shared, keys, depth), (shared, keys, value_depth)]
    return [normal(2, *size, seed=seed) for seed, size in enumerate(sizes)]


@pytest.mark.parametrize("target", [TARGET, SIXTEEN_LANES], ids=["host", "sixteen-lanes"])
def test_any_shapes_and_masks_are_right_and_do_not_depend_on_the_threads(target):
    random = np.random.default_rng(0)
    for _ in range(60):
        queries, keys = map(int, random.choice([0, 1, 2, 7, 33, 150, 281], 2))
        depths = map(int, random.choice([1, 5, 16, 70], 2))
        arrays = operands(queries, keys, *depths, shared=int(random.integers(1, 3)))
        shapes = [[int(random.choice([1, n])) for n in (2, 2, queries, keys)] for _ in range(2)]
        options = {"target": target, "fill": LOWEST}
        options["keep"] = normal(*shapes[0]) > -1 if random.integers(2) else None
        options["bias"] = normal(*shapes[1]) if random.integers(2) else None
        first, second = (attend(*arrays, threads=threads, **options) for threads in (1, 3))
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -1e4])
@pytest.mark.parametrize("nan_weighs_nothing", [False, True])
def test_a_query_that_sees_no_key_gets_what_plain_arithmetic_gives(fill, nan_weighs_nothing):
    causal = np.tri(150, k=-3, dtype=bool)
    attend(*operands(150, 150), keep=causal, fill=fill, nan_weighs_nothing=nan_weighs_nothing)


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e36])
def test_a_hidden_key_is_not_skipped_when_it_would_matter(operand, value):
    arrays = operands(150, 150)
    arrays[operand][0, 1, 140, 3] = value
    attend(*arrays, bias=np.where(np.tri(150), 0, -2e30).astype(np.float32))


@pytest.mark.parametrize("shape", [(2, 1, 1, 21), (2, 1, 19, 21), (1, 2, 19, 21), (2, 1, 19, 1)])
def test_a_mask_of_zeros_is_dropped_only_if_it_is_all_zeros(shape):
    bias = np.zeros(shape, np.float32)
    for last in 0, -3, np.nan:
        bias.flat[-1] = last
        attend(*operands(19, 21), bias=bias)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("keys", [9, 300])
def test_huge_values_do_not_overflow_before_their_weights_are_divided(queries, keys):
    q, k, v = operands(queries, keys)
    assert np.isfinite(attend(q / 100, k, np.full_like(v, 2e38))).all()
