"""Attention rounds its operands and its weights to bfloat16, and nothing else."""

import numpy as np
import pytest

from tests.bf16_harness import assert_rounds_to, each_unit, needs_bf16, rounded, stored
from tests.kernel_harness import guarded
from tests.matmul_harness import call, normal, strides

pytestmark = needs_bf16

LOWEST = float(np.finfo(np.float32).min)


def attend(q, k, v, *, keep=None, bias=None, fill=LOWEST, narrow=(False,) * 4, **options):
    (batches, heads, queries, depth), (_, shared, keys, value_depth) = q.shape, v.shape
    inverted, zeroes_nan = options.pop("inverted", False), options.pop("zeroes_nan", False)
    output = np.full((batches, heads, queries, value_depth), np.nan, np.float32)
    fields = {"batches": batches, "heads": heads, "queries": queries, "keys": keys, "depth": depth}
    fields |= {"value_depth": value_depth, "group": heads // shared, "scale": 0.25, "fill": fill}
    fields |= {"keep_is_inverted": inverted, "nan_weighs_nothing": zeroes_nan}
    arrays = {"query": q, "key": k, "value": v, "output": output}
    for (name, x), is_narrow in zip(arrays.items(), narrow, strict=True):
        arrays[name] = guarded(stored(x, is_narrow).swapaxes(1, 2)).swapaxes(1, 2)
        fields[f"{name}_is_narrow"] = is_narrow
    for name, mask in {"keep": keep if keep is None else keep ^ inverted, "bias": bias}.items():
        if mask is not None:
            arrays[name] = np.broadcast_to(guarded(mask), (batches, heads, queries, keys))
    fields |= {f"{name}_strides": strides(x) for name, x in arrays.items()}
    call("bf16_attention", fields | arrays, **options)

    k, v = (rounded(x).repeat(heads // shared, axis=1) for x in (k, v))
    with np.errstate(all="ignore"):
        scores = np.einsum("bhqd,bhkd->bhqk", rounded(q), k) * np.float32(0.25)
        scores = scores if keep is None else np.where(keep, scores, np.float32(fill))
        scores = scores if bias is None else scores + bias
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf), dtype=float)
        # A weight that lies midway between two bfloat16 numbers may go either way.
        total = weights.sum(-1, keepdims=True)
        low, high = (rounded(weights * (1 + off)) / total for off in (-2e-5, 2e-5))
        low = np.nan_to_num(low) if zeroes_nan else low
        slack = np.nan_to_num(np.einsum("bhqk,bhkd->bhqd", high - low, abs(v)))
        assert_rounds_to(arrays["output"], np.einsum("bhqk,bhkd->bhqd", low, v), slack)
    return arrays["output"].astype(np.float32)


def operands(queries, keys, depth=16, value_depth=16, shared=2):
    sizes = [(2, queries, depth), (shared, keys, depth), (shared, keys, value_depth)]
    return [normal(2, *size, seed=seed) for seed, size in enumerate(sizes)]


@each_unit
def test_any_shapes_types_and_masks_are_right_and_do_not_depend_on_the_threads(target):
    random = np.random.default_rng(0)
    for _ in range(40):
        queries, keys = map(int, random.choice([0, 1, 2, 7, 33, 64, 150], 2))
        depths = map(int, random.choice([1, 5, 32, 70], 2))
        arrays = operands(queries, keys, *depths, shared=int(random.integers(1, 3)))
        shapes = [[*(int(random.choice([1, n])) for n in (2, 2, queries)), keys] for _ in range(2)]
        options = {"target": target, "narrow": tuple(map(bool, random.integers(2, size=4)))}
        options["keep"] = normal(*shapes[0]) > -1 if random.integers(2) else None
        options["bias"] = normal(*shapes[1]) if random.integers(2) else None
        options["inverted"] = bool(random.integers(2))
        first, second = (attend(*arrays, threads=threads, **options) for threads in (1, 5))
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -1e4])
@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_a_query_that_sees_no_key_gets_what_plain_arithmetic_gives(fill, zeroes_nan):
    q, k, v = operands(150, 150)
    attend(q, k, v, keep=np.tri(150, k=-3, dtype=bool), fill=fill, zeroes_nan=zeroes_nan)


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e36])
def test_a_hidden_key_is_not_skipped_when_it_would_matter(operand, value):
    arrays = operands(150, 150)
    arrays[operand][0, 1, 140 if operand else 10, 3] = value
    attend(*arrays, bias=np.where(np.tri(150), 0, -2e30).astype(np.float32))
