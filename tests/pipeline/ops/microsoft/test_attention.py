import numpy as np
import pytest

from tests.contrib_harness import contrib_model
from tests.ops_harness import assert_fails
from tests.support import assert_same, build, check, normal, random_feeds, reference

TABLES = {"cos": normal(40, 8), "sin": normal(40, 8, seed=1)}


def test_attention_with_every_form_of_mask():
    model = contrib_model(
        "float[n,s,10] x, int32[n,s] flags, int32[n,s,s] square, int32[m] bounds, float[1,2,s,s] b",
        """flagged = ms.Attention<num_heads=2, qkv_hidden_sizes=[8,8,20]>(x, w, bias, flags)
        squared = ms.Attention<num_heads=2, scale=0.1>(x, w, bias, square, "", b)
        bounded = ms.Attention<num_heads=3, mask_filter_value=-3.0>(x, w, bias, bounds)""",
        w=normal(10, 36) / 3,
        bias=normal(36),
    )
    feeds = random_feeds(model, n=2, s=6, m=2)
    feeds |= {"flags": np.tri(2, 6, 3, np.int32), "square": np.int32([np.tri(6), np.tri(6).T])}
    check(model, *(feeds | {"bounds": np.int32(bounds)} for bounds in ([6, 3], [6, 5, 2, 0])))


def test_causal_attention_with_a_past():
    model = contrib_model(
        """float[n,s,12] x, float[2,n,2,p,6] past, int32[n,t] mask,
        float[n,2,p,6] pk, float[n,2,p,6] pv""",
        """y, present = ms.Attention<num_heads=2, unidirectional=1>(x, w, bias, mask, past)
        z, k, v = ms.MultiHeadAttention<num_heads=2, unidirectional=1>
            (x, x, x, bias, mask, "", pk, pv)""",
        w=normal(12, 36) / 3,
        bias=normal(36),
    )
    steps = [(5, 0), (1, 5), (4, 6)]
    check(model, *(random_feeds(model, n=2, s=s, p=p, t=s + p) for s, p in steps))


def test_cross_attention():
    model = contrib_model(
        "float[n,s,12] q, float[n,t,12] k, float[n,t,8] v, float[n,2,t,6] cached, int32[n] ends",
        """y = ms.MultiHeadAttention<num_heads=2>(q, k, v, bias, ends)
        causal = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v)
        z = ms.MultiHeadAttention<num_heads=2>(q, cached, cached, long_bias)""",
        bias=normal(32),
        long_bias=normal(36),
    )
    check(model, *(random_feeds(model, n=2, s=s, t=9) | {"ends": np.int32([9, 4])} for s in (1, 4)))


@pytest.mark.parametrize(
    ("attributes", "operands"),
    [
        ("do_rotary=1", "q, k, v"),
        ("do_rotary=1, rotary_interleaved=1, local_window_size=3, softcap=5.0", 'packed, "", ""'),
    ],
)
def test_group_query_attention_through_a_prompt_and_its_tokens(attributes, operands):
    model = contrib_model(
        """float[n,s,64] q, float[n,s,32] k, float[n,s,32] v, float[n,s,128] packed,
        float[n,2,p,16] pk, float[n,2,p,16] pv, int32[n] last, int32 total""",
        f"""y, keys, values = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, {attributes}>
            ({operands}, pk, pv, last, total, cos, sin)""",
        **TABLES,
    )
    steps = [(6, 0, [6, 6]), (1, 6, [7, 4]), (3, 7, [10]), (1, 20, [5, 9])]
    with build(model) as compiled:
        for s, p, ends in steps:
            feeds = random_feeds(model, n=len(ends), s=s, p=p)
            feeds |= {"last": np.int32(ends) - 1, "total": np.array(max(ends), np.int32)}
            assert_same(compiled.run(feeds), reference(model, feeds))
        assert_fails(compiled, feeds | {"last": np.int32([5, 30])}, "seqlens_k")


def test_rotary_embedding():
    model = contrib_model(
        "float[n,s,48] x, float[n,2,s,20] heads, int64[n,s] at, int64[1] first",
        """y = ms.RotaryEmbedding(x, at, cos, sin)
        z = ms.RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=16>
            (heads, first, cos, sin)""",
        **TABLES,
    )
    check(model, random_feeds(model, n=2, s=5))
