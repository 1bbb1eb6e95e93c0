import ml_dtypes
import numpy as np
import pytest

from graphkiln.runtime.errors import ModelError
from tests.contrib_harness import assert_nearly_same_codes, codes, contrib_model
from tests.support import build, check, kernels, normal

SCALES = {"s": np.float32(0.031), "t": np.float32(0.047), "u": np.float32(0.071)}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_operators_on_codes(dtype):
    kind, zero = dtype.__name__, dtype(np.iinfo(dtype).min + 120)
    model = contrib_model(
        f"{kind}[n,4,h,6] a, {kind}[n,4,h,6] b, bool[6] pick",
        """sum = ms.QLinearAdd(a, s, z, b, t, z, u, z)
        product = ms.QLinearMul(a, s, z, b, t, z, u, z)
        chosen = ms.QLinearWhere(pick, a, s, z, b, t, z, u, z)
        joined = ms.QLinearConcat<axis=2>(u, z, a, s, z, b, u, z)
        sigmoid = ms.QLinearSigmoid(a, s, z, fine, z)
        leaky = ms.QLinearLeakyRelu<alpha=0.3>(a, s, z, t, z)
        softmax = ms.QLinearSoftmax<opset=13, axis=1>(a, s, z, byte, least)
        trailing = ms.QLinearSoftmax<opset=11, axis=2>(a, s, z, byte, least)
        mean = ms.QLinearGlobalAveragePool<channels_last=1>(a, s, z, fine, z)
        pooled = ms.QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a, s, z, t, z)""",
        z=zero,
        least=dtype(np.iinfo(dtype).min),
        fine=np.float32(0.0123),
        byte=np.float32(1 / 256),
        **SCALES,
    )
    a, b = codes(dtype, 2, 2, 4, 15, 6)
    assert_nearly_same_codes(model, {"a": a, "b": b, "pick": normal(6) > 0})


def test_products_use_the_integer_kernel_and_take_run_time_weights_too():
    model = contrib_model(
        "float[m,40] x, uint8[m,40] a, int8[40,24] given",
        """dynamic = ms.DynamicQuantizeMatMul(x, w, each, "", bias)
        late = ms.DynamicQuantizeMatMul(x, given, s, wz)
        scaled = ms.MatMulIntegerToFloat(a, w, s, each, z, wz, bias)
        real = ms.QGemm<transB=1, alpha=0.5>(a, s, z, flipped, t, wz, offsets)
        bytes = ms.QGemm(a, s, z, w, t, wz, offsets, coarse, z)""",
        w=codes(np.int8, 40, 24) // 2,  # ONNX Runtime saturates on larger weights, with AVX2.
        flipped=codes(np.int8, 24, 40) // 2,
        each=abs(normal(24)),
        bias=normal(24),
        offsets=codes(np.int16, 24).astype(np.int32),
        z=np.uint8(100),
        wz=np.int8(3),
        coarse=np.float32(0.7),
        **SCALES,
    )
    feeds = {"x": normal(7, 40), "a": codes(np.uint8, 7, 40), "given": codes(np.int8, 40, 24) // 2}
    assert kernels(check(model, feeds)).count("integer_gemm") == 4


@pytest.mark.parametrize(("bits", "block", "depth"), [(4, 32, 608), (8, 16, 41), (2, 64, 192)])
def test_matmul_n_bits(bits, block, depth):
    blocks, node = (
        -(-depth // block),
        f"MatMulNBits<K={depth}, N=37, bits={bits}, block_size={block}>",
    )
    model = contrib_model(
        f"float[n,m,{depth}] a, float[37,{blocks}] given",
        f"""symmetric = ms.{node}(a, b, scales)
        shifted = ms.{node}(a, b, scales, zeros, "", bias)
        late = ms.{node}(a, b, given, zeros)""",
        b=codes(np.uint8, 37, blocks, block * bits // 8),
        scales=normal(37, blocks),
        zeros=codes(np.uint8, 37, -(-blocks * bits // 8)),
        bias=normal(37),
    )
    rows = [(1, 1), (2, 7), (1, 2)]
    gear = check(model, *({"a": normal(*n, depth), "given": normal(37, blocks)} for n in rows))
    assert kernels(gear).count("block_gemm") == 2


@pytest.mark.parametrize(("block", "depth"), [(32, 96), (128, 288)])
def test_activations_are_rounded_to_bytes_where_the_node_allows_it(block, depth):
    blocks = -(-depth // block)
    node = f"MatMulNBits<K={depth}, N=37, bits=4, block_size={block}, accuracy_level=4>"
    model = contrib_model(
        f"float[m,{depth}] a",
        f"""symmetric = ms.{node}(a, b, scales)
        shifted = ms.{node}(a, b, scales, zeros, "", bias)""",
        b=codes(np.uint8, 37, blocks, block // 2) | np.uint8([[[255]]] + [[[0]]] * 36),
        scales=normal(37, blocks),
        zeros=codes(np.uint8, 37, -(-blocks // 2)),
        bias=normal(37),
    )
    extremes = np.float32([[1], [-1], [0]]).repeat(depth, 1)
    feeds = [{"a": a} for a in (normal(1, depth), normal(71, depth), extremes)]
    assert set(kernels(check(model, *feeds, tolerance=1e-3))) == {"nibble_gemm"}
    with build(model, options={"plain_arithmetic": True}) as plain, build(model) as rounded:
        assert set(kernels(plain.description.gears[0])) == {"block_gemm"}
        extremes[0, 40], extremes[1, 0] = np.nan, np.inf
        assert np.isnan(rounded.run({"a": extremes})["symmetric"][:2]).all()


@pytest.mark.parametrize("per_column", [False, True])
def test_a_dynamically_quantized_lstm(per_column):
    shape = (2, 80) if per_column else (2,)
    model = contrib_model(
        "float[t,n,12] x",
        """y, h, c = ms.DynamicQuantizeLSTM<hidden_size=20, direction="bidirectional">"""
        """(x, w, r, bias, "", "", "", "", scales, zeros, scales, zeros)""",
        w=codes(np.int8, 2, 12, 80) // 2,  # ONNX Runtime's own sums of larger ones may saturate.
        r=codes(np.int8, 2, 20, 80) // 2,
        bias=normal(2, 160),
        scales=(abs(normal(*shape)) + 1) / 400,
        zeros=np.zeros(shape, np.int8),
    )
    gear = check(model, {"x": normal(5, 1, 12)}, {"x": normal(2, 3, 12)}, tolerance=2e-3)
    assert kernels(gear).count("integer_gemm") == 4


def test_quantized_attention():
    model = contrib_model(
        "uint8[n,t,16] x, int32[n] ends",
        "y = ms.QAttention<num_heads=2>(x, w, bias, 0.01, scales, ends, z, zeros)",
        w=codes(np.uint8, 16, 48),
        bias=normal(48),
        scales=abs(normal(48)) / 100,
        z=np.uint8(120),
        zeros=np.arange(100, 148, dtype=np.uint8),
    )
    gear = check(model, {"x": codes(np.uint8, 2, 7, 16), "ends": np.int32([7, 3])})
    assert {"integer_gemm", "attention"} <= set(kernels(gear))


def test_quantized_embeddings():
    model = contrib_model(
        "int32[n,t] ids, int32[n,t] segments, int32[n,t] mask",
        "y, ends = ms.QEmbedLayerNormalization<epsilon=0.01>(ids, segments, words, places, kinds,"
        " gain, shift, mask, 0.1, 0.2, 0.3, 0.02, 0.01, z, other, z, other, z)",
        words=codes(np.uint8, 30, 12),
        places=codes(np.uint8, 9, 12),
        kinds=codes(np.uint8, 2, 12),
        gain=codes(np.uint8, 12),
        shift=codes(np.uint8, 12)[::-1],
        z=np.uint8(120),
        other=np.uint8(9),
    )
    ids, flags = np.int32([[3, 29, 0], [7, 7, 1]]), np.int32([[1, 1, 0], [1, 0, 0]])
    check(model, {"ids": ids, "segments": 1 - flags, "mask": flags})


def test_gather_of_blocks():
    model = contrib_model(
        "int64[n,2] ids",
        """nibbles = ms.GatherBlockQuantized<block_size=16>(signed, ids, scales, zeros)
        across = ms.GatherBlockQuantized<block_size=16, gather_axis=1>(signed, ids, scales)
        bytes = ms.GatherBlockQuantized<block_size=16>(packed, ids, scales, packed_zeros)
        middle = ms.GatherBlockQuantized<block_size=16>(packed, ids, scales)""",
        signed=codes(ml_dtypes.int4, 9, 48),
        zeros=codes(ml_dtypes.int4, 9, 3),
        packed=codes(np.uint8, 9, 24),
        packed_zeros=codes(np.uint8, 9, 2),
        scales=normal(9, 3),
    )
    check(model, {"ids": np.array([[0, 8], [-1, 3], [5, 100]])})


@pytest.mark.parametrize(
    ("kind", "biases", "reason"), [("uint8", 5, "does not broadcast"), ("int32", 8, "Type Error")]
)
def test_an_invalid_packed_product_is_refused_before_the_build(kind, biases, reason):
    body = "y = ms.MatMulIntegerToFloat(a, w, s, t, , , b)"
    constants = {"w": np.ones((16, 8), np.int8), "b": normal(biases), **SCALES}
    with pytest.raises(ModelError, match=f"cannot run: .*{reason}"):
        build(contrib_model(f"{kind}[3,16] a", body, **constants))
