import numpy as np
import pytest

from tests.contrib_harness import contrib_model
from tests.ops_harness import assert_fails, check_sizes
from tests.support import assert_same, build, normal, random_feeds, reference

VECTORS = {name: normal(24, seed=seed) for seed, name in enumerate(["gamma", "beta", "bias"])}


@pytest.mark.parametrize(("kind", "tolerance"), [("float", 2e-5), ("float16", 3e-3)])
def test_activations_and_normalisations(kind, tolerance):
    model = contrib_model(
        f"{kind}[n,s,24] x, {kind}[s,24] skip",
        """exact = ms.Gelu(x)
        biased = ms.BiasGelu(x, bias)
        fast = ms.FastGelu(x, bias)
        quick = ms.QuickGelu(x)
        normal, "", "", sum = ms.SkipLayerNormalization(x, skip, gamma, beta, bias)
        rms, "", "", plain_sum = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, gamma)
        simple = SimplifiedLayerNormalization(x, gamma)""",
        **{k: v.astype("f4" if kind == "float" else "f2") for k, v in VECTORS.items()},
    )
    check_sizes(model, {"n": 2, "s": 5}, {"n": 1, "s": 1}, tolerance=tolerance)


def test_embeddings():
    model = contrib_model(
        "int32[n,s] ids, int32[n,s] segments, int32[n,s] mask, int32[1,s] at",
        """y, lengths, sum = ms.EmbedLayerNormalization(ids, segments, w, p, t, gamma, beta, mask)
        placed, none = ms.EmbedLayerNormalization(ids, "", w, p, "", gamma, beta, "", at)""",
        w=normal(50, 24),
        p=normal(16, 24),
        t=normal(20, 24),
        **VECTORS,
    )
    feeds = random_feeds(model, n=3, s=7) | {"mask": np.tri(3, 7, 4, np.int32)}
    with build(model) as compiled:
        assert_same(compiled.run(feeds), reference(model, feeds))
        assert_fails(compiled, feeds | {"ids": -feeds["ids"]}, "outside a table of 50")
        assert_fails(compiled, random_feeds(model, n=1, s=17), "outside a table of 16")


def test_fused_matmul():
    model = contrib_model(
        "float[3,3,k,k] a, float[3,3,k,k] b, float[m,9] x",
        """plain = ms.FusedMatMul<alpha=0.5, transA=1>(a, b)
        batched = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(a, b)
        packed = ms.FusedMatMul<transB=1>(x, w)""",
        w=normal(20, 9),
    )
    check_sizes(model, {"k": 6, "m": 5})
