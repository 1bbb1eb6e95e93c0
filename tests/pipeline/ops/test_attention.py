import numpy as np

from tests.ops_harness import assert_fails, check_sizes, model_of
from tests.support import assert_same, build, check, kernels, normal, random_feeds, reference


def test_grouped_causal_attention_with_a_past_runs_in_the_kernel():
    model = model_of(
        "float[n,s,32] q, float[n,s,16] k, float[n,s,12] v, float[n,2,p,8] pk, float[n,2,p,6] pv",
        'y, ks, vs = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, k, v, "", pk, pv)',
        opset=23,
    )
    gear = check_sizes(
        model, {"n": 2, "s": 20, "p": 0}, {"n": 1, "s": 1, "p": 9}, {"n": 2, "s": 3, "p": 4}
    )
    assert "attention" in kernels(gear)
    assert "matmul" not in kernels(gear)


def test_masks_softcap_and_scores_with_free_head_sizes():
    model = model_of(
        "float[n,h,s,d] q, float[n,h,t,d] k, float[n,h,t,d] v, float[s,t] bias, bool[n,1,s,t] keep",
        """biased = Attention<scale=0.3>(q, k, v, bias)
        kept = Attention(q, k, v, keep)
        capped, "", "", weights = Attention<softcap=2.0, qk_matmul_output_mode=3>(q, k, v, bias)""",
        opset=23,
    )
    feeds = random_feeds(model, n=2, h=3, s=5, t=19, d=7)
    feeds["keep"][..., 0] = True
    check(model, feeds)


def test_a_query_that_sees_nothing_gives_zeros_but_nan_in_the_data_stays():
    model = model_of(
        "float[1,1,4,8] q, float[1,1,6,8] k, bool[4,m] keep", "y = Attention(q, k, k, keep)", 24
    )
    feeds = {"q": normal(1, 1, 4, 8), "k": normal(1, 1, 6, 8), "keep": np.tri(4, 3, -1, bool)}
    feeds["q"][..., 3, 0] = np.nan
    with build(model) as compiled:
        y = compiled.run(feeds)["y"][0, 0]
        assert_fails(compiled, feeds | {"keep": np.ones((4, 7), bool)}, "Attention")
    assert not y[0].any()
    np.testing.assert_allclose(y[1], feeds["k"][0, 0, 0], rtol=1e-6)
    assert np.isnan(y[3]).all()


def test_rotary_embedding():
    model = model_of(
        "float[n,3,s,8] x, float[n,s,24] flat, int64[n,s] at",
        """halves = RotaryEmbedding(x, cos, sin, at)
        part = RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=8>
            (flat, cos, sin, at)""",
        opset=23,
        cos=normal(30, 4),
        sin=normal(30, 4, seed=1),
    )
    feeds = random_feeds(model, n=2, s=5)
    with build(model) as compiled:
        assert_same(compiled.run(feeds), reference(model, feeds))
        assert_fails(compiled, feeds | {"at": feeds["at"] + 30}, "RotaryEmbedding.*index")
