"""Judging a model. A second source, run by ONNX Runtime, stands for a right or wrong build."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphkiln
from graphkiln.pipeline.formats.onnx.reference.survey import arithmetic_of, index_limits
from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.compare import difference
from graphkiln.pipeline.verify.data import capture_data, encode_arrays, read_data
from graphkiln.pipeline.verify.judge import Judge, Nondeterministic, Unsteady
from graphkiln.runtime.description import FreeDimension, Gear, Port
from graphkiln.runtime.errors import RequestError, VerificationError
from graphkiln.store import open_store
from tests.commands import command, save_model
from tests.support import build, normal, parse


def f32(*values):
    return np.array(values, np.float32)


@pytest.fixture
def reference(tmp_path):
    store = open_store(str(tmp_path / "store"))

    def make(text, options=None, **weights):
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]> {text}'
        )
        model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
        onnx.save(model, tmp_path / "m.onnx")
        source = load_source(capture(str(tmp_path / "m.onnx"), store).key, store)
        return find_format(source.format).open_reference(source, store, options or Options())

    return make


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        (f32(100, 1.5), f32(100, 1), 0.005),
        (f32(np.inf, np.nan, 3), f32(np.inf, np.nan, 2), 0.5),
        (f32(1, 0), f32(1, np.nan), np.inf),
        (f32(-np.inf), f32(np.inf), np.inf),
        (f32(1), np.ones(1), np.inf),
        (f32(1, 1), f32(1), np.inf),
        (np.array([2**60 + 1]), np.array([2**60]), np.inf),
        (f32(), f32(), 0),
        ([{"a": 1.0}], [{"a": 2.0}], 0.5),
        (np.array(["a"], object), np.array(["b"], object), np.inf),
    ],
)
def test_the_error_is_relative_to_the_largest_finite_magnitude(got, expected, error):
    assert difference(got, expected).error == pytest.approx(error)


SCALE = "g (float[n] x) => (float[n] y) { y = Mul(x, k) }"
ARGMAX = "g (float[n,2] x) => (int64[n,1] y) { a = Mul(x, k)  y = ArgMax<axis=1>(a) }"


def test_an_error_past_the_tolerance_names_the_output_and_the_place(reference):
    source, feeds = reference(SCALE, k=f32(1)), {"x": f32(1, 2)}
    close = Judge(reference(SCALE, k=f32(1.0001)), source, {"y": 2e-4}, "").compare(feeds)
    assert close.error == pytest.approx(1e-4, rel=0.01)
    with pytest.raises(VerificationError, match=r"'y' is off by 0.0003: at \[1\]"):
        Judge(reference(SCALE, k=f32(1.0003)), source, {"y": 2e-4}, "").compare(feeds)


def test_a_tight_tolerance_is_not_waived_as_unsteadiness(reference):
    judge = Judge(reference(SCALE, k=f32(1.000001)), reference(SCALE, k=f32(1)), {"y": 1e-9}, "")
    with pytest.raises(VerificationError):
        judge.compare({"x": f32(1, 2)})


def test_argmax_may_differ_on_a_near_tie_and_nowhere_else(reference):
    source, rows = reference(ARGMAX, k=f32(1, 1)), [[1.0000002, 1], [1.01, 1], [0, 5]]
    feeds = {"x": np.array(rows, np.float32)}
    assert (
        Judge(reference(ARGMAX, k=f32(1, 1.000001)), source, {"y": 2e-4}, "").compare(feeds).error
        == 0
    )
    with pytest.raises(VerificationError, match="differs in 2 of 3"):
        Judge(reference(ARGMAX, k=f32(1, 1.02)), source, {"y": 2e-4}, "").compare(feeds)


def test_a_near_tie_behind_integer_inputs_is_found_by_shaking_the_weights(reference):
    text = "g (int64[n] i) => (int64[n,1] y) { a = Gather(k, i)  y = ArgMax<axis=1>(a) }"
    table = np.tile(f32(1.0000002, 1), (200, 1))
    judge = Judge(
        reference(text, k=table[:, ::-1].copy()), reference(text, k=table), {"y": 2e-4}, ""
    )
    assert judge.compare({"i": np.array([0])}).error == 0


def test_cancellation_is_unsteady_but_excuses_no_gross_error(reference):
    text = "g (float[n] x) => (float[n] y) { y = Sub(x, k) }"
    source, feeds = reference(text, k=f32(1)), {"x": f32(1.0001, 1.0002)}
    with pytest.raises(Unsteady):
        Judge(reference(text, k=f32(1.0000002)), source, {"y": 2e-4}, "").compare(feeds)
    with pytest.raises(VerificationError):
        Judge(reference(text, k=f32(1.001)), source, {"y": 2e-4}, "").compare(feeds)


def test_a_random_source_cannot_be_compared(reference):
    source = reference("g (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }")
    with pytest.raises(Nondeterministic):
        Judge(reference(SCALE, k=f32(1)), source, {"y": 2e-4}, "").compare({"x": f32(1, 2)})


def test_the_reference_is_cut_where_the_build_is(reference):
    text = "g (float[1] x, float[1] z) => (float[1] y) { a = Neg(x)  y = Add(a, z) }"
    assert reference(text, Options(outputs=["a"])).run({"x": f32(2)}) == {"a": f32(-2)}


def gear(**ports):
    declared = tuple(Port(name, dtype, shape) for name, (dtype, shape) in ports.items())
    names = dict.fromkeys(s for port in declared for s in port.shape if isinstance(s, str))
    return Gear("", declared, (), tuple(map(FreeDimension, names)), (), (), (), (), ())


def test_generated_ids_lie_in_their_table_and_masks_are_padded(reference):
    source = reference(
        """g (int32[b,n] ids) => (float[b,n,1] y) {
            wide = Cast<to=7>(ids)
            y = Gather(table, wide)
        }""",
        table=np.zeros((5, 1), np.float32),
    )
    ports = gear(ids=("int32", ("b", "n")), attention_mask=("int64", ("b", "n"))).inputs
    feeds = inputs.make_feeds(ports, {"b": 9, "n": 20}, "noise", source.survey, {})
    assert set(feeds["ids"].flat) == {0, 1, 2, 3, 4}
    assert set(feeds["attention_mask"].flat) == {0, 1}
    assert feeds["attention_mask"][:, 0].all()
    assert (np.diff(feeds["attention_mask"]) <= 0).all()


@pytest.mark.parametrize("op", ["EmbedLayerNormalization", "QEmbedLayerNormalization"])
def test_a_fused_embedding_limits_its_ids_and_segments(op):
    model = parse(
        f"""g (int32[1,4] ids, int32[1,4] segments) => (float[1,4,8] y) {{
            y = com.microsoft.{op}(ids, segments, words, places, kinds)
        }}""",
        domains=["com.microsoft"],
        words=np.zeros((30, 8)),
        places=np.zeros((9, 8)),
        kinds=np.zeros((2, 8)),
    )
    assert index_limits(model.graph) == {"ids": 30, "segments": 2}


def test_a_decoder_s_mask_covers_its_past_and_its_new_tokens():
    decoder = gear(
        ids=("int64", ("batch", "length")),
        mask=("int64", ("batch", "past_length + 1")),
        key=("float32", ("batch", 2, "past_length", 4)),
    )
    for sizes in inputs.guess_sizes(decoder):
        assert sizes["past_length + 1"] == sizes["past_length"] + sizes["length"]


def test_data_is_stored_by_its_contents_under_any_name(tmp_path):
    store, arrays = open_store(str(tmp_path)), {"file": f32(1), "a/b:0": np.array(["é"], object)}
    (tmp_path / "d.npz").write_bytes(encode_arrays(arrays))
    assert read_data(tmp_path / "d.npz") == arrays
    assert capture_data(tmp_path / "d.npz", store) == capture_data(arrays, store)


def test_data_that_is_no_plain_npz_is_refused(tmp_path):
    np.save(tmp_path / "one.npy", f32(1))
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    for name, cause in {"one.npy": "one array", "objects.npz": "objects", "no": "exist"}.items():
        with pytest.raises(RequestError, match=cause):
            read_data(tmp_path / name)


def test_a_quantized_model_fails_only_if_it_differs_on_every_input(tmp_path):
    text = """g (float[64] x) => (float[64] y) {
        q, s, z = DynamicQuantizeLinear(x)  d = DequantizeLinear(q, s, z)  y = Mul(d, k)
    }"""
    gains = np.full(64, 1.0, np.float32)
    graphkiln.compile(save_model(text, tmp_path / "m.onnx", k=gains), tmp_path / "m.kiln")
    gains[:2] = 1.1  # It shows only where one of these two elements is large.
    save_model(text, tmp_path / "sometimes.onnx", k=gains)
    save_model(text, tmp_path / "always.onnx", k=gains * 1.05)
    command("verify", tmp_path / "m.kiln", "--against", tmp_path / "sometimes.onnx")
    command("verify", tmp_path / "m.kiln", "--against", tmp_path / "always.onnx", status=1)


def test_a_product_that_the_reference_may_quantize_counts_as_quantized(reference):
    text = """g (float[1,32] a) => (float[1,1] y) {{
        y = com.microsoft.MatMulNBits<K=32, N=1, bits=4, block_size=32, accuracy_level={}>(a, b, s)
    }}"""
    weights = {"b": np.zeros((1, 1, 16), np.uint8), "s": f32(1)}
    kinds = [reference(text.format(level), **weights).survey.arithmetic["y"] for level in (0, 4)]
    assert kinds == ["fp32", "quantized"]


def test_inputs_that_are_joined_before_a_lookup_all_get_its_limit(reference):
    source = reference(
        """g (int64[n] a, int64[n] b) => (float[m] y) {
            ids = Concat<axis = 0>(a, b)
            y = Gather(table, ids)
        }""",
        table=f32(1, 2, 3),
    )
    assert source.survey.index_limits == {"a": 3, "b": 3}


def test_images_that_do_not_fit_their_settings_leave_a_model_unverified(tmp_path):
    text = "g (float[1,3,2,2] x) => (float[1,3,2,2] y) { y = Relu(x) }"
    onnx.save(parse(text), tmp_path / "m.onnx")
    data = {
        "x": np.zeros((1, 12), np.uint8),
        "x_settings": graphkiln.image_settings({"size": (9, 9)}),
    }
    options = {"images": {"x": {"dynamic_bytes": 12}}}
    with pytest.warns(UserWarning, match="do not fit their settings"):
        graphkiln.compile(tmp_path / "m.onnx", tmp_path / "m.kiln", options=options, data=data)


TEXT_AND_NUMBERS = """g (string[n] s, float[n] x) => (string[n] t, float[n] y) {
    t = Identity(s)
    y = Relu(x)
}"""


def test_strings_are_no_numbers_in_data_or_in_output_types():
    model = parse(TEXT_AND_NUMBERS)
    keywords = {"fallback": True, "verify": True, "options": {"output_types": "all:float16"}}
    with build(model, data={"s": np.array([b"kiln"])}, **keywords) as built:
        assert [port.dtype for port in built.outputs] == ["string", "float16"]
    with pytest.raises(RequestError, match="takes strings"):
        build(model, data={"s": np.arange(2)}, **keywords)
    with pytest.raises(RequestError, match="'t' is not a tensor of numbers"):
        build(model, options={"output_types": "t:int8"})


def test_a_model_of_small_images_is_verified_but_not_against_another_source(tmp_path):
    source, other = tmp_path / "m.onnx", tmp_path / "other.onnx"
    onnx.save(parse("g (float[1,3,4,8] im) => (float[1,3,4,8] y) { y = Relu(im) }"), source)
    onnx.save(parse(TEXT_AND_NUMBERS), other)
    path = tmp_path / "m.kiln"
    command("compile", source, "-o", path, "--option", "images.im=dynamic_bytes:10")
    assert "does not fit" in command("verify", path, "--against", other, status=1).out


@pytest.mark.parametrize("x", [np.zeros((0, 16)), np.full((1, 16), np.nan)], ids=["empty", "nan"])
def test_calibration_refuses_data_that_shows_no_range(x):
    model = parse("g (float[n,16] x) => (float[n,8] y) { y = MatMul(x, w) }", w=normal(16, 8))
    with pytest.raises(RequestError, match="no product gets a finite input"):
        build(model, precision="int8", data={"x": x}, options={"calibrate": True})


@pytest.mark.parametrize(
    ("side", "options"),
    [
        ("h = Cast<to=10>(x)  z = Cast<to=1>(h)", []),
        ("q, s, o = DynamicQuantizeLinear(x)  z = DequantizeLinear(q, s, o)", []),
        ("z = Neg(x)", ["--option", "output_types=z:float16"]),
    ],
)
def test_a_coarse_output_loosens_no_other(tmp_path, side, options):
    text = f"g (float[8] x) => (float[8] z, float[8] y) {{ {side}  y = Mul(x, k) }}"
    source, built = save_model(text, tmp_path / "m.onnx", k=f32(1)), tmp_path / "m.kiln"
    assert command("compile", source, "-o", built, "--json", *options).json["tolerance"] >= 0.01
    other = save_model(text, tmp_path / "other.onnx", k=f32(1.002))
    refusal = command("verify", built, "--against", other, status=1).err
    assert "Output 'y' is off by 0.002" in refusal
    assert "The tolerance is 0.0002." in refusal
    assert "hint: Try --option plain_arithmetic=on" in refusal
    command("verify", built, "--against", other, "--tolerance=0.003")


def test_a_doubt_about_one_output_excuses_no_other(reference):
    text = """g (float[2] x) => (float[2] z, float[2] y) {
        q, s, o = DynamicQuantizeLinear(x)  d = DequantizeLinear(q, s, o)
        z = Mul(d, k)  y = Mul(x, k)
    }"""
    judge = Judge(
        reference(text, k=f32(1.1)), reference(text, k=f32(1)), {"z": 0.03, "y": 2e-4}, ""
    )
    with pytest.raises(VerificationError, match="Output 'y'"):
        judge.compare({"x": f32(1, 2)})


def test_arithmetic_follows_values_through_subgraphs_and_functions_but_not_shapes():
    model = parse(
        """g (float[2] x, bool c) => (float[2] branch, float[2] call, float[2] shaped) {
            h = Cast<to=10>(x)
            wide = Cast<to=1>(h)
            branch = If(c) <
                then_branch = t () => (float[2] a) { a = Neg(wide) },
                else_branch = e () => (float[2] b) { b = Neg(x) }>
            call = own.Round(x)
            size = Shape(h)
            shaped = Reshape(x, size)
        }
        <domain: "own", opset_import: ["": 20]>
        Round (p) => (r) { q = Cast<to=16>(p)  r = Cast<to=1>(q) }""",
        domains=["own"],
    )
    assert arithmetic_of(model) == {"branch": "fp16", "call": "bf16", "shaped": "fp32"}
