import numpy as np
import pytest

from tests.support import check, kernels, normal, parse, random_feeds, refusals

CONSTANTS = {
    "split": [0, 0, 2, 8],
    "join": [0, 0, 16],
    "heads": [-1, 9, 8],
    "by_head": [-1, 2, 9, 9],
    "flat": [-1, 9, 9],
    "whole": [-1, 2, 9, 8],
    "root": np.float32(8**0.5),
    "zero": np.float32(0),
    "lowest": np.float32(-np.inf),
    "fill": np.float32(-1e4),
    "causal": np.tri(9, dtype=bool),
    "relative": normal(2, 9, 9),
}


def block(body, size="2,9", outputs=""):
    batch, length = size.split(",")
    text = f"""g (float[{size},16] x, float[{size},16] z, float[{batch},1,1,{length}] bias,
                  bool[{batch},1,{length},1] keep) => (float[{size},16] y {outputs}) {{
        xs = Reshape(x, split)
        zs = Reshape(z, split)
        q = Transpose<perm = [0, 2, 1, 3]>(xs)
        k = Transpose<perm = [0, 2, 3, 1]>(zs)
        v = Transpose<perm = [0, 2, 1, 3]>(zs)
        {body}
        t = Transpose<perm = [0, 2, 1, 3]>(o)
        y = Reshape(t, join)
    }}"""
    return parse(text, **CONSTANTS)


CLASSIC = "s = MatMul(q, k) d = Div(s, root) m = Add(d, bias) p = Softmax(m) o = MatMul(p, v)"
SPELLINGS = {
    "classic": CLASSIC,
    "scaled operands, and rows that see nothing": """
        qs = Mul(q, root) ks = Div(k, root) s = MatMul(qs, ks) m = Where(keep, s, lowest)
        p = Softmax(m) bad = IsNaN(p) w = Where(bad, zero, p) o = MatMul(w, v)""",
    "selected, then biased": """
        s = MatMul(q, k) c = Where(causal, s, fill) m = Add(bias, c) p = Softmax<axis = 3>(m)
        o = MatMul(p, v)""",
    "biased twice, then filled": """
        s = MatMul(q, k) r = Add(s, relative) b = Add(r, bias) m = Where(keep, fill, b)
        p = Softmax(m) o = MatMul(p, v)""",
    "heads folded into the batch": """
        q3 = Reshape(q, heads) v3 = Reshape(v, heads) k3 = Transpose<perm = [0, 2, 1]>(v3)
        s = MatMul(q3, k3) s4 = Reshape(s, by_head) m = Add(s4, bias) m3 = Reshape(m, flat)
        p = Softmax(m3) o3 = MatMul(p, v3) o = Reshape(o3, whole)""",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_is_one_kernel_in_any_spelling(spelling):
    found = kernels(check(block(SPELLINGS[spelling])))
    assert "attention" in found
    assert "matmul" not in found


def test_heads_are_split_and_joined_without_copies_at_any_size():
    model = block(CLASSIC, "n,length")
    feeds = [random_feeds(model, n=n, length=length) for n, length in [(1, 1), (3, 40)]]
    assert kernels(check(model, *feeds)) == ["attention"]


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        (CLASSIC.replace("Softmax", "Softmax<axis = 2>"), "", "not along the keys"),
        (CLASSIC, ", float[2,2,9,9] p", "needed elsewhere"),
        (CLASSIC.replace("Div(s, root)", "Mul(s, relative)"), "", "scaled by a tensor"),
        (CLASSIC.replace("Add(d, bias)", "Add(d, s)"), "", "combined with themselves"),
    ],
)
def test_what_only_looks_like_attention_is_refused(body, outputs, reason):
    gear = check(block(body, outputs=outputs))
    assert "attention" not in kernels(gear)
    assert reason in refusals(gear, "attention")[0]
