"""Whole models in bfloat16 arithmetic, and the tensors that are stored narrow between layers."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.pipeline.build import plan
from tests.bf16_harness import WITH_BF16, needs_bf16, rounded
from tests.kernel_harness import TARGET
from tests.support import (
    assert_same,
    check,
    kernels,
    normal,
    parse,
    random_feeds,
    reference,
    running,
)


@pytest.fixture(params=sorted({TARGET.name, "graviton3"} & {*WITH_BF16}))
def target(request):
    """Arm's kernels run under qemu-user, so some bfloat16 arithmetic is tested on any machine."""
    return request.param


BLOCK = """g (float[b,n,64] x, float[b,1,1,n] mask) => (float[b,n,64] y) <
    int64[4] heads = {0, 0, 2, 32}, int64[3] joined = {0, 0, 64}, float scale = {0.2}> {
    h = LayerNormalization(x, gain)
    q = MatMul(h, wq)  q4 = Reshape(q, heads)  qt = Transpose<perm=[0,2,1,3]>(q4)
    k = MatMul(h, wk)  k4 = Reshape(k, heads)  kt = Transpose<perm=[0,2,3,1]>(k4)
    v = MatMul(h, wv)  v4 = Reshape(v, heads)  vt = Transpose<perm=[0,2,1,3]>(v4)
    [scores] s = MatMul(qt, kt)  scaled = Mul(s, scale)  masked = Add(scaled, mask)
    p = Softmax(masked)
    o = MatMul(p, vt)  ot = Transpose<perm=[0,2,1,3]>(o)  o3 = Reshape(ot, joined)
    [up] u = MatMul(o3, wu)  g = Gelu(u)
    d = MatMul(g, wd)  y = Add(d, x)
}"""
BLOCK_WEIGHTS = {"gain": normal(64), "wu": normal(64, 100) / 8, "wd": normal(100, 64) / 10}
BLOCK_WEIGHTS |= {f"w{name}": normal(64, 64, seed=seed) / 8 for seed, name in enumerate("qkv")}


def block_sizes(gear):
    """Return the bytes of the largest tensor that each node stores."""
    return {block.name: block.size for block in sorted(gear.blocks, key=lambda block: block.size)}


def test_a_transformer_block_of_free_sizes(target):
    model = parse(BLOCK, **BLOCK_WEIGHTS)
    feeds = [random_feeds(model, b=b, n=n) for b, n in [(1, 1), (3, 37), (1, 130)]]
    gear = check(model, *feeds, precision="bf16", target=target, tolerance=1e-2)
    called = [name for name in kernels(gear) if not name.startswith("loop")]
    assert called == ["bf16_gemm", "bf16_attention", "bf16_gemm", "bf16_gemm"]


@needs_bf16
def test_nodes_that_are_kept_in_fp32_get_fp32_kernels():
    model, kept = parse(BLOCK, **BLOCK_WEIGHTS), {"scores": "fp32", "up": "fp32"}
    settings = {"precision": "mixed_bf16", "options": {"node_precisions": kept}}
    gear = check(model, random_feeds(model, b=2, n=9), tolerance=1e-2, **settings)
    called = [name for name in kernels(gear) if not name.startswith("loop")]
    assert called == ["bf16_gemm", "attention", "gemm", "bf16_gemm"]


@needs_bf16
def test_a_source_s_own_bf16_weights_round_nothing_else():
    text = "g (float[9,64] x) => (float[9,64] y) { wide = Cast<to=1>(w)  y = MatMul(x, wide) }"
    weights = normal(64, 64).astype(onnx.helper.tensor_dtype_to_np_dtype(16))
    assert kernels(check(parse(text, w=weights))) == ["gemm"]


def test_a_tied_embedding_is_stored_once(target, tmp_path):
    text = """g (int64[n] ids) => (float[n,3001] y) {
        e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }"""
    table, feeds = normal(3001, 126), {"ids": np.array([3, 3000, -1, 0])}
    with running(parse(text, table=table), target, precision="bf16") as compiled:
        assert_same(compiled.run(feeds), reference(parse(text, table=rounded(table)), feeds))
    onnx.save(parse(text, table=table), source := tmp_path / "m.onnx")
    settings = {"precision": "bf16", "target": target, "verify": False}
    path = graphkiln.compile(source, tmp_path / "m.kiln", **settings)
    assert path.stat().st_size < 0.75 * table.nbytes


@pytest.mark.parametrize(
    ("x", "w", "node"),
    [
        ("2,3,h,19", (20, 3, 5, 5), "Conv<strides=[2,2], pads=[2,1,2,1]>"),
        ("1,32,h", (24, 32, 7), "Conv<dilations=[3], pads=[9,9]>"),
        ("1,32,h,6", (48, 16, 3, 3), "Conv<group=2>"),
        ("1,24,h,7", (24, 10, 4, 4), "ConvTranspose<strides=[2,2], pads=[1,1,1,1]>"),
    ],
)
def test_convolutions_round_their_operands_and_nothing_else(target, x, w, node):
    text = f"g (float[{x}] x) => (y) {{ y = {node}(x, w) }}"
    feeds = random_feeds(model := parse(text, w=normal(*w)), h=11)
    with running(model, target, precision="bf16") as compiled:
        wanted = reference(parse(text, w=rounded(normal(*w))), {"x": rounded(feeds["x"])})
        assert_same(compiled.run(feeds), wanted)
        assert "bf16_gemm" in kernels(compiled.description.gears[0])


def test_products_of_run_time_operands_in_either_layout(target):
    text = """g (float[2,3,m,k] a, float[3,k,n] b, float[2,1,n,k] c) => (y, z) {
        y = MatMul(a, b)  turned = Transpose<perm=[0,1,3,2]>(c)  z = MatMul(a, turned) }"""
    with running(model := parse(text), target, precision="bf16") as compiled:
        assert kernels(compiled.description.gears[0]) == ["bf16_matmul"] * 2
        for m, k, n in [(8, 1, 1), (70, 33, 17), (9, 3100, 130), (20, 5, 0), (2, 40, 40)]:
            feeds = random_feeds(model, m=m, k=k, n=n)
            seen = {name: rounded(x) if m >= 8 else x for name, x in feeds.items()}
            assert_same(compiled.run(feeds), reference(model, seen))


def test_a_chain_of_light_layers_and_winograd_s_method(target):
    text = """g (float[1,3,h,130] x) => (y) {
        a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, stem)  r = Relu(a)
        b = Conv(r, up)  half = Mul(b, scales)  s = Sigmoid(half)  silu = Mul(half, s)
        c = Conv(silu, down)  d = Add(c, r)
        e = Conv<group=64, pads=[1,1,1,1]>(d, depthwise)
        y = Conv<pads=[1,1,1,1]>(e, last) }"""
    shapes = {"stem": (64, 3, 3, 3), "up": (90, 64, 1, 1), "down": (64, 90, 1, 1)}
    shapes |= {"depthwise": (64, 1, 3, 3), "last": (64, 64, 3, 3), "scales": (90, 1, 1)}
    model = parse(text, **{name: normal(*shape) / 4 for name, shape in shapes.items()})
    gear = check(model, random_feeds(model, h=23), precision="bf16", target=target, tolerance=1e-2)
    called = [name for name in kernels(gear) if not name.startswith("loop")]
    last = "bf16_winograd" if target == "x86-64-v4-bf16" else "bf16_gemm"
    assert called == ["bf16_chain", last]


def test_winograd_s_method_pays_on_arm_for_wide_layers():
    text = "g (float[1,156,16,16] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    model = parse(text, w=normal(160, 156, 3, 3))
    gear = check(model, precision="bf16", target="graviton3", tolerance=1e-2)
    assert "bf16_winograd" in kernels(gear)


def test_operands_from_the_host_and_around_a_loop(target):
    text = """g (float[n,64] x) => (y, z) <int64 trips = {3}, bool go = {1}> {
        size = Shape(x)  floats = Cast<to=1>(size)  y = MatMul(floats, thin)
        h = MatMul(x, w)
        z = Loop<body = b (int64 i, bool on, float[n,64] state) => (bool still, float[n,64] next) {
            still = Identity(on)  a = MatMul(state, w)  r = Relu(a)  c = MatMul(r, w)
            d = MatMul(h, w)  next = Add(c, d) }>(trips, go, x) }"""
    model = parse(text, thin=normal(2, 64), w=normal(64, 64) / 8)
    check(model, random_feeds(model, n=5), precision="bf16", target=target, tolerance=1e-2)


POOLED = """g (float[1,16,{side},{side}] x) => (y) {{
    [first] a = Conv(x, w1)
    [pool] p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)
    [second] b = Conv<strides=[1,1], pads=[1,1,1,1]>(x, w2)
    [between] c = {between}(b)
    [joined] j = Concat<axis=1>(p, c)
    y = Conv<strides=[4,4]>(j, w3)
}}"""
POOLED_WEIGHTS = {"w1": normal(32, 16, 1, 1), "w2": normal(32, 16, 3, 3) / 9}
POOLED_WEIGHTS |= {"w3": normal(16, 64, 1, 1)}


@pytest.mark.parametrize("between", ["Relu", "Sin", "Softmax<axis=1>"])
def test_storing_small_tensors_narrow_changes_no_bit(target, between, monkeypatch):
    text, options = POOLED.format(side=12, between=between), {"plain_arithmetic": True}
    model = parse(text, **POOLED_WEIGHTS)
    feeds, outputs, sizes = random_feeds(model), [], []
    for streams in (1, 2):  # Only so that the second build is not found in the cache.
        with running(
            model, target, precision="bf16", options=options | {"max_streams": streams}
        ) as compiled:
            outputs.append(compiled.run(feeds)["y"])
            sizes.append(block_sizes(compiled.description.gears[0]))
        monkeypatch.setattr(plan, "narrow_buffers", list)
    np.testing.assert_array_equal(*outputs)
    halved = {name for name, size in sizes[0].items() if 2 * size == sizes[1][name]}
    assert halved >= {"first", "joined"} and "second" not in halved


@pytest.mark.parametrize(("side", "size"), [(16, 4), (64, 2)])
def test_only_a_large_residual_is_rounded(target, side, size):
    text = f"""g (float[1,16,{side},{side}] x) => (y) {{
        [kept] a = Conv(x, w1)  b = Conv<pads=[1,1,1,1]>(a, w2)  y = Add(a, b) }}"""
    model = parse(text, w1=normal(32, 16, 1, 1), w2=normal(32, 32, 3, 3) / 17)
    gear = check(
        model, precision="bf16", options={"plain_arithmetic": True}, target=target, tolerance=1e-2
    )
    assert block_sizes(gear)["kept"] == 32 * side * side * size
