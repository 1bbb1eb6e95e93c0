"""The user's data: every row on its own, without padding, and decisive for a narrow precision."""

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.pipeline.verify.padding import Padding
from tests.commands import command, save_model
from tests.support import normal, reference


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


LOOKUP = "g (int64[{0},3] ids) => (float[{0},3,4] y) {{ y = Gather(table, ids) }}"


@pytest.mark.parametrize("batch", ["1", "4", "batch", "n", "32"])
@pytest.mark.parametrize("row", [0, 11, 18])
def test_a_small_wrong_row_is_found_among_large_ones(batch, row):
    table = 1000 * normal(5000, 4)
    table[77] = 0.001
    graphkiln.compile(save_model(LOOKUP.format(batch), table=table), verify=False)
    table[77] *= 1.01
    save_model(LOOKUP.format(batch), "other.onnx", table=table)
    ids = 100 + np.arange(19 * 3).reshape(19, 3)
    np.savez("good.npz", ids=ids)
    ids[row] = 77
    np.savez("bad.npz", ids=ids)
    verify = "verify", "m.kiln", "--against", "other.onnx", "--data"
    assert command(*verify, "good.npz", "--json").json["measured_on"].startswith("19 rows of")
    refusal = command(*verify, "bad.npz", status=1).err
    assert f"on row {row} of the data" in refusal
    assert f"is off by 0.0099: at [{row}, " in refusal


def test_an_input_without_rows_goes_whole_with_each_batch():
    save_model("g (float[2,4] x, float[4] gain) => (float[2,4] y) { y = Mul(x, gain) }")
    np.savez("in.npz", x=normal(7, 4), gain=normal(4))
    assert "verified on 7 rows of the data: " in command("compile", "m.onnx", "--data=in.npz").out


def test_a_row_whose_terms_cancel_is_not_held_against_the_model():
    x, w = normal(2000, 64), normal(64, 1)
    x[::100, 0] -= (x[::100] @ w)[:, 0] / w[0, 0]
    save_model("g (float[n,64] x) => (float[n,1] y) { y = MatMul(x, w) }", w=w)
    np.savez("in.npz", x=x)
    built = command("compile", "m.onnx", "--data=in.npz", "--json").json
    assert built["verified"]
    assert "2000 rows of the data" in built["measured_on"]


TEXT = """g (int64[batch,12] input_ids, int64[batch,12] attention_mask) => (float[batch,12,32] y) {
    tokens = Gather(table, input_ids)
    flags = Cast<to=1>(attention_mask)
    real = Unsqueeze(flags, last)
    kept = Mul(tokens, real)
    context = ReduceMean<axes=[1]>(kept)
    padded = Sub(one, real)
    barred = Mul(padded, lowest)
    open = Exp(barred)
    logit = Mul(context, open)
    gate = Exp(logit)
    mixed = Mul(tokens, gate)
    product = MatMul(mixed, w)
    y = LayerNormalization<epsilon=1e-12>(product, gain)
}"""


def save_text_model():
    """Token 0, which pads, is so faint that it vanishes when activations are quantized."""
    table = normal(50, 32)
    table[0] /= 1000
    numbers = {"one": np.float32(1), "lowest": np.finfo(np.float32).min, "last": np.array([2])}
    save_model(TEXT, table=table, w=normal(32, 32), gain=np.ones(32, "f"), **numbers)
    lengths = 6 + np.arange(16)[:, None] % 6
    mask = (np.arange(12) < lengths).astype(np.int64)
    return np.random.default_rng(0).integers(1, 50, (16, 12)) * mask, mask


@pytest.mark.parametrize("dims", [[], ["--dim", "batch=1"]])
def test_a_calibrated_model_is_judged_on_real_tokens_and_not_on_padding(dims):
    ids, mask = save_text_model()
    np.savez("padded.npz", input_ids=ids, attention_mask=mask)
    compile_ = "compile", "m.onnx", "--precision=int8", "--option=calibrate=on", *dims
    built = command(*compile_, "--data=padded.npz", "--json").json
    assert (built["verified"], built["measured_on"]) == (True, "16 rows of the data")

    feeds = [{"input_ids": ids[[n]], "attention_mask": mask[[n]]} for n in range(16)]
    source = onnx.load("m.onnx")
    with graphkiln.load("m.kiln") as model:
        got = np.concatenate([model.run(row)["y"] for row in feeds])
    wanted = np.concatenate([reference(source, row)["y"] for row in feeds])
    real = mask[..., None]
    errors = np.abs(got - wanted) / np.abs(wanted * real).max((1, 2), keepdims=True)
    assert built["difference"] == pytest.approx((errors * real).max(), rel=0.01)
    assert errors.max() > built["tolerance"]

    mask[11, np.argmin(mask[11])] = 1  # One token of the padding becomes real.
    np.savez("one.npz", input_ids=ids, attention_mask=mask)
    refusal = command("verify", "m.kiln", "--against=m.onnx", "--data=one.npz", status=1).err
    assert "on row 11 of the data" in refusal
    assert "Kept in fp32: product." in command(*compile_, "--data=one.npz").err


def test_the_search_for_a_tolerance_covers_every_row_and_no_padding():
    ids, mask = save_text_model()
    np.savez("padded.npz", input_ids=ids, attention_mask=mask)
    mask[11, np.argmin(mask[11])] = 1
    np.savez("one.npz", input_ids=ids, attention_mask=mask)

    def kept_in_fp32(data):
        flags = "--precision=int8", "--option=calibrate=on", "--tolerance=0.15", "--dim=batch=1"
        command("compile", "m.onnx", *flags, "--data", data)
        return command("inspect", "m.kiln", "--json").json["options"].get("node_precisions", {})

    assert kept_in_fp32("padded.npz") == {}
    assert kept_in_fp32("one.npz") == {"product": "fp32"}


def test_data_decides_a_narrow_precision_and_a_refusal_says_that_inputs_were_generated():
    w = normal(32, 8)
    w[0], w[1] = 900, -900  # Noise does not cancel these, and int8 loses all the others.
    text = "g (float[n,32] x) => (float[n,8] y) { p = MatMul(x, w)  y = Sin(p) }"
    save_model(text, w=w * np.float32(np.arange(1, 9)))
    refusal = command("compile", "m.onnx", "--precision=int8", "--option=search=off", status=1).err
    assert "on generated inputs (x=" in refusal
    assert "--data" in refusal
    x = np.zeros((3, 32), np.float32)
    x[:, 0] = 1e-4
    np.savez("in.npz", x=x)
    compile_ = "compile", "m.onnx", "--precision=int8", "--data=in.npz", "--json"
    assert command(*compile_).json["measured_on"] == "3 rows of the data"
    with_gears = command(*compile_, "--dim=n=1,2").json
    assert with_gears["cases"] == ["x=1x32", "x=2x32"]


def test_a_prompt_gets_an_empty_cache_and_a_refusal_names_few_inputs():
    caches = ", ".join(f"float[b,past,4] past{n}" for n in range(30))
    text = f"""g (int64[b,new] ids, int64[b,total] mask, {caches}) => (float[b,total,4] y) {{
        tokens = Gather(table, ids)
        y = Concat<axis=1>(past0, tokens)
    }}"""
    save_model(text, table=normal(9, 4))
    np.savez("in.npz", ids=np.ones((1, 5), np.int64), mask=np.ones((1, 5), np.int64))
    built = command("compile", "m.onnx", "--data=in.npz", "--json").json
    assert built["cases"][0].startswith("ids=1x5, mask=1x5, past0=1x0x4")
    assert "inputs that the data lacks were generated" in built["measured_on"]
    save_model(text, "other.onnx", table=2 * normal(9, 4))
    refusal = command("verify", "m.kiln", "--against=other.onnx", status=1).err
    assert "and 29 more" in refusal


def test_a_file_remembers_its_tolerance():
    text = "g (float[8] x) => (float[8] y) { y = Mul(x, k) }"
    command("compile", save_model(text, k=np.float32(1)), "--tolerance=0.01")
    assert command("inspect", "m.kiln", "--json").json["tolerance"] == 0.01
    verify = "verify", "m.kiln", "--against", save_model(text, "other.onnx", k=np.float32(1.005))
    assert command(*verify, "--json").json["tolerance"] == 0.01
    command(*verify, "--tolerance=0.001", status=1)
    command("compile", "m.onnx")
    command(*verify, status=1)


MASK = np.array([[1, 1, 1, 0], [1, 1, 0, 0]])


def attend(x, real):
    return x + (x * real[..., None]).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "model", "real"),
    [
        ("mask", lambda x, m: attend(x, m), MASK[..., None]),
        ("mask", lambda x, m: attend(x, m).swapaxes(1, 2), MASK[:, None]),
        ("padding_mask", lambda x, m: attend(x, 1 - m), 1 - MASK[..., None]),
        ("mask", lambda x, m: attend(x, 1 - m), None),
        ("mask", lambda x, m: x * (1 - m[..., None]), None),
        ("mask", lambda x, m: (x * m[..., None]).sum(1), None),
        ("mask", lambda x, m: x + x.sum(1, keepdims=True), None),
        ("weights", lambda x, m: attend(x, m), None),
    ],
    ids=["tokens", "last", "inverted", "unnamed", "zeroed", "pooled", "unmasked", "no mask"],
)
def test_only_positions_that_the_model_treats_as_padding_are_left_out(name, model, real):
    def run(feeds):
        return {"y": model(feeds["x"], feeds[name])}

    feeds = {"x": normal(2, 4, 4), name: MASK}
    found = Padding(run).real_positions(feeds, run(feeds))
    np.testing.assert_equal(found, {} if real is None else {"y": real})


def test_python_logs_the_verdict(caplog):
    save_model("g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }")
    with caplog.at_level("INFO", "graphkiln"):
        graphkiln.compile("m.onnx", data={"x": normal(3, 4)})
    assert "m.kiln is verified on 3 rows of the data: error 0" in caplog.text
