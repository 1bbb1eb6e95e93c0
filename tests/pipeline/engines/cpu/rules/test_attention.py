import numpy as np
import pytest

from tests.ops_harness import check_sizes, model_of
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


def test_a_mask_may_name_its_sizes_apart_from_the_cache_of_keys():
    model = parse("""g (float[n,2,new,8] q, float[n,2,new,8] k, float[n,2,past,8] cache,
                        float[items,1,rows,total] mask) => (float[n,2,new,8] y) {
        v = Concat<axis = 2>(cache, k)
        t = Transpose<perm = [0, 1, 3, 2]>(v)
        s = MatMul(q, t)
        m = Add(s, mask)
        p = Softmax(m)
        y = MatMul(p, v)
    }""")
    feeds = [
        random_feeds(model, n=2, new=5, past=0, items=1, rows=5, total=5),
        random_feeds(model, n=1, new=1, past=20, items=3, rows=4, total=21),
        random_feeds(model, n=2, new=4, past=3, items=2, rows=1, total=1),
    ]
    found = kernels(check(model, *feeds))
    assert [kernel for kernel in found if "Concat" not in kernel] == ["attention"]


@pytest.mark.parametrize(
    ("key_axis", "value_axis", "copies"),
    [(2, 2, False), (1, 1, True), (2, 1, True)],
    ids=["consecutive heads share", "alternate heads share", "keys and values differ"],
)
def test_repeated_heads_are_read_where_they_lie(key_axis, value_axis, copies):
    spread = {1: [1, 3, 1, 1, 1], 2: [1, 1, 3, 1, 1]}
    model = model_of(
        "float[n,6,5,8] q, float[n,2,7,8] k, float[n,2,7,8] v",
        f"""tall_k = Unsqueeze(k, [{key_axis}])
        ks = Expand(tall_k, {spread[key_axis]})
        keys = Reshape(ks, [0, 6, 7, 8])
        tall_v = Unsqueeze(v, [{value_axis}])
        vs = Tile(tall_v, {spread[value_axis]})
        values = Reshape(vs, [0, 6, 7, 8])
        t = Transpose<perm=[0,1,3,2]>(keys)
        s = MatMul(q, t)
        p = Softmax(s)
        y = MatMul(p, values)""",
    )
    found = kernels(check_sizes(model, {"n": 2}))
    assert "attention" in found
    assert (found[0] != "attention") == copies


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


@pytest.mark.parametrize("queries", [1, 20])
def test_scores_that_the_model_scales_first_do_not_overflow(queries):
    model = parse(
        f"""g (float[1,2,{queries},16] q, float[1,2,16,20] k, float[1,2,20,16] v)
            => (float[1,2,{queries},16] y) {{
            scaled = Mul(q, factor)
            scores = MatMul(scaled, k)
            weights = Softmax(scores)
            y = MatMul(weights, v)
        }}""",
        factor=np.float32(2**-10),
    )
    feeds = {"q": normal(1, 2, queries, 16) * 2e19, "k": normal(1, 2, 16, 20) * 2e19}
    assert "attention" in kernels(check(model, feeds | {"v": normal(1, 2, 20, 16)}))


@pytest.mark.parametrize("masking", ["m = Add(s, b)", "both = Add(b, mask)\nm = Add(s, both)"])
def test_a_bias_from_a_table_is_not_copied_for_each_batch_item(masking):
    body = f"""rows = Gather(table, distances)
        b = Transpose <perm = [2, 0, 1]> (rows)
        s = MatMul(q, k)
        {masking}
        p = Softmax(m)
        y = MatMul(p, v)"""
    inputs = "float[50,3,9,8] q, float[50,3,8,9] k, float[50,3,9,8] v, float[9] mask"
    distances = np.subtract.outer(np.arange(9), np.arange(9)) + 8
    model = model_of(inputs, body, table=normal(17, 3), distances=distances)
    gear = check(model, options={"constant_folding": False})
    assert "attention" in kernels(gear)
    sizes = [block.size for block in gear.blocks]
    assert sizes
    assert max(sizes) < 50 * 3 * 9 * 9 * 4  # A float for each score.
