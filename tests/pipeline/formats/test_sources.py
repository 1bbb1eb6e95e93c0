import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from graphkiln import GraphKilnError
from graphkiln.pipeline.formats.onnx.files import external_tensors, read_model
from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.pipeline.formats.table import read_signature
from graphkiln.pipeline.graph.signature import Declared
from graphkiln.pipeline.readers import locations
from graphkiln.runtime.errors import ModelError
from graphkiln.store import open_store
from tests.support import parse

WEIGHTS = {
    "small": np.arange(32, dtype=np.float32),
    "w": np.arange(1024, dtype=np.float32).reshape(32, 32),
    "v": -np.arange(1024, dtype=np.float32).reshape(32, 32),
}


def layers():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[n,32] x) => (float[n,32] y) {
            a = MatMul(x, w)
            b = MatMul(a, v)
            y = Add(b, small)
        }""")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in WEIGHTS.items())
    return model


def save_external(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(layers(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "store"))


def read(location, store):
    return read_model(load_source(capture(str(location), store).key, store), store)


def assert_weights_are_in_the_store(model, names, store):
    found = {}
    for tensor in external_tensors(model):
        key, offset, length = (entry.value for entry in tensor.external_data)
        found[tensor.name] = store.get(key)[int(offset) :][: int(length)]
    assert found == {name: WEIGHTS[name].tobytes() for name in names}


def test_large_weights_are_left_where_they_lie(tmp_path, store):
    onnx.save(layers(), tmp_path / "m.onnx")
    model = read(tmp_path / "m.onnx", store)
    assert model.ByteSize() < 1000
    assert_weights_are_in_the_store(model, ["w", "v"], store)


def test_external_data_is_captured_with_the_model(tmp_path, store):
    entry = capture(str(save_external(tmp_path / "m")), store)
    (tmp_path / "m/weights.bin").unlink()
    assert len(entry.needs) == 2
    assert_weights_are_in_the_store(
        read_model(load_source(entry.key, store), store), WEIGHTS, store
    )


def test_the_key_follows_the_content_and_not_the_name(tmp_path, store):
    first = save_external(tmp_path / "a")
    second = save_external(tmp_path / "b").rename(tmp_path / "b/modèle 2.onnx")
    assert capture(str(first), store) == capture(str(second), store)
    (tmp_path / "b/weights.bin").write_bytes(bytes(9000))
    assert capture(str(first), store) != capture(str(second), store)


def test_a_hub_cache_of_links_is_one_folder(tmp_path, store):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    assert_weights_are_in_the_store(read(tmp_path / "snapshot/model.onnx", store), WEIGHTS, store)


def test_urls_bring_their_external_data(tmp_path, store):
    path = save_external(tmp_path / "site")
    expected = capture(str(path), store)
    for file in path.parent.iterdir():
        fsspec.filesystem("memory").pipe(f"/bucket/{file.name}", file.read_bytes())
    assert capture("memory://bucket/model.onnx", store) == expected

    handler = partial(SimpleHTTPRequestHandler, directory=path.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            site = f"http://127.0.0.1:{server.server_port}"
            assert capture(f"{site}/model.onnx", store) == expected
            with pytest.raises(ModelError, match="404") as caught:
                capture(f"{site}/other.onnx?token=hush", store)
        finally:
            server.shutdown()
    assert "hush" not in str(caught.value)


def test_messages_keep_a_password_to_themselves():
    assert locations.shown("ftp://me:hush@files.example/m.onnx") == "ftp://files.example/m.onnx"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (layers().SerializeToString()[:5000], "is truncated"),
        (layers().SerializeToString()[:-6], "names no opset"),
        (b"hello, world\n", "is not an ONNX model"),
        (numpy_helper.from_array(WEIGHTS["w"]).SerializeToString(), "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(99), "zip archive"),
        (b"\x89KILN\r\n\x1a" + bytes(99), "compiled already"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause_and_a_remedy(tmp_path, store, content, cause):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause) as caught:
        read(tmp_path / "bad.onnx", store)
    assert "bad.onnx" in caught.value.message
    assert caught.value.hint


def test_a_missing_file_is_refused(tmp_path, store):
    with pytest.raises(ModelError, match=r"absent\.onnx does not exist"):
        read(tmp_path / "absent.onnx", store)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "does not exist"), (bytes(99), "truncated"), (b"version https://git-lfs.", "Git LFS")],
    ids=["missing", "truncated", "pointer"],
)
def test_bad_external_data_is_refused(tmp_path, store, content, cause):
    path = save_external(tmp_path / "m")
    (tmp_path / "m/weights.bin").unlink()
    if content is not None:
        (tmp_path / "m/weights.bin").write_bytes(content)
    with pytest.raises(ModelError, match=rf"weights\.bin.*{cause}"):
        read(path, store)


@pytest.mark.parametrize("location", ["../out.bin", "{}/out.bin", "link.bin", "a/../../out.bin"])
def test_data_outside_the_folder_is_not_read(tmp_path, store, location):
    path = save_external(tmp_path / "m", location.format(tmp_path))
    (tmp_path / "m/weights.bin").rename(tmp_path / "out.bin")
    (tmp_path / "m/link.bin").symlink_to(tmp_path / "out.bin")
    with pytest.raises(ModelError, match="outside the model's folder"):
        read(path, store)


def test_a_weight_that_does_not_fill_its_shape_is_refused(tmp_path, store):
    model = layers()
    model.graph.initializer[1].dims[0] = 33
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="'w' has 4,096 bytes"):
        read(tmp_path / "m.onnx", store)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.integers(-160, 160), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path, store, damage):
    content = bytearray(layers().SerializeToString())
    for position, byte in damage.items():
        content[position] = byte
    (tmp_path / "m.onnx").write_bytes(content)
    try:
        signature = read_signature(
            load_source(capture(str(tmp_path / "m.onnx"), store).key, store), store
        )
    except GraphKilnError as error:
        assert error.hint
    else:
        assert signature.outputs


@pytest.mark.parametrize("ir_version", [3, 8])
def test_the_signature_tells_free_dimensions_and_optional_inputs(tmp_path, store, ir_version):
    model = onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["": 9]>
        g (float[n,1,1,?,0] x, seq(int64[2]) s, float[1] b) => (float[] y) <float[1] b = {{1}}> {{
            y = Add(x, b)
        }}""")
    dimensions = model.graph.input[0].type.tensor_type.shape.dim
    dimensions[1].dim_value, dimensions[2].dim_param = -1, "?"
    onnx.save(model, tmp_path / "m.onnx")
    source = load_source(capture(str(tmp_path / "m.onnx"), store).key, store)
    signature = read_signature(source, store)
    assert signature.inputs == (
        Declared("x", "float32", ("n", None, None, None, 0)),
        Declared("s", "seq(tensor(int64))", None),
        *[Declared("b", "float32", (1,), optional=True)] * (ir_version >= 4),
    )
    assert signature.ops == {"y": "Add"}


def test_a_source_from_a_newer_release_is_refused():
    store = open_store()
    with pytest.raises(ModelError, match="newer GraphKiln"):
        load_source(store.put(b'{"version": 2}'), store)


@pytest.mark.parametrize("name", ["input", "size", "node", "Softmax", "axis", "between", "result"])
def test_a_name_that_is_not_utf8_is_refused(tmp_path, name):
    model = parse("""g (float[size] input) => (float[?] result) {
        [node] between = Softmax <axis = 0> (input)
        result = Abs(between)
    }""")
    garbled = model.SerializeToString().replace(name.encode(), b"\xe9" + name[1:].encode())
    (tmp_path / "m.onnx").write_bytes(garbled)
    with pytest.raises(ModelError, match="not UTF-8"):
        capture(str(tmp_path / "m.onnx"), open_store())


@pytest.mark.parametrize(("name", "kind"), [("a.pt2", "torch.export"), ("a.keras", "Keras model")])
def test_junk_is_refused_as_what_its_name_claims(tmp_path, store, name, kind):
    (tmp_path / name).write_text("hello, world")
    with pytest.raises(ModelError, match=f"is not a .*{kind}"):
        read(tmp_path / name, store)


def test_a_missing_path_that_reads_like_a_repository_suggests_the_hub(tmp_path, store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, is_suggested in (("owner/net-1.5", True), ("models/net.onnx", False)):
        with pytest.raises(ModelError, match="does not exist") as caught:
            read(name, store)
        assert (f"hf://{name}" in caught.value.hint) == is_suggested
