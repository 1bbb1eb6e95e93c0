"""Formats, names, state, and the messages for files given by mistake."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import keras
import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2, tensor_bundle_pb2
from tensorflow.python.framework import function

import graphkiln
from graphkiln import GraphKilnError
from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.formats.tensorflow import protos
from graphkiln.pipeline.preprocess.stage import preprocess
from graphkiln.pipeline.request.options import Options
from graphkiln.store import Store, open_store
from tests.support import assert_same, normal, parse
from tests.tensorflow_harness import build, freeze, functions, graph_of, tf, v1

X, W = normal(2, 24), normal(24, 20)
ROUNDS = 25
Y = np.maximum(X @ W + 0.5, 0)


def dense():
    x = v1.placeholder(tf.float32, [None, 24], "x")
    y = tf.nn.relu(tf.add(tf.matmul(x, W, name="product"), tf.constant(0.5, shape=[20])), "y")
    tf.add(y, v1.placeholder(tf.float32, None, "labels"), "loss")


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    graph = graph_of(dense)
    del graph.node[-2:]
    path = tmp_path_factory.mktemp("frozen") / "dense.pb"
    path.write_bytes(graph.SerializeToString())
    return path


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Embedding(30, 8),
        keras.layers.LSTM(12),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(3),
    ]
    model = keras.Sequential([keras.Input([5], dtype="int32", name="ids"), *layers])
    path = tmp_path_factory.mktemp("keras") / "export"
    model.export(str(path), verbose=False)
    return path, model


def refusal(model, **keywords):
    with pytest.raises(GraphKilnError) as caught:
        build(model, **keywords)
    return caught.value.message, caught.value.hint


def test_the_schema_agrees_with_tensorflows():
    pairs = [
        (protos.SavedModel, saved_model_pb2.SavedModel),
        (protos.BundleEntry, tensor_bundle_pb2.BundleEntryProto),
    ]
    pairs = [(ours.DESCRIPTOR, theirs.DESCRIPTOR) for ours, theirs in pairs]
    for ours, theirs in pairs:
        for field in (field for field in ours.fields if field.name != "span"):
            twin = theirs.fields_by_name[field.name]
            assert (field.number, field.is_repeated) == (twin.number, twin.is_repeated), (
                field.full_name
            )
            if field.message_type and (field.message_type, twin.message_type) not in pairs:
                pairs.append((field.message_type, twin.message_type))
            if field.enum_type:
                numbers = {value.name: value.number for value in twin.enum_type.values}
                assert all(numbers[value.name] == value.number for value in field.enum_type.values)
    assert len(pairs) > 25


def test_unknown_fields_are_kept():
    node = v1.NodeDef(
        name="x", op="Placeholder", experimental_debug_info={"original_node_names": ["y"]}
    )
    assert (
        v1.NodeDef.FromString(
            protos.NodeDef.FromString(node.SerializeToString()).SerializeToString()
        )
        == node
    )


def test_the_sinks_are_the_outputs_and_are_listed(frozen):
    with build(frozen, verify=True) as model:
        assert model.description.notes == ("The outputs are the graph's sinks: y:0.",)
        assert_same(model.run({"x:0": X}), {"y:0": Y})
        assert_same(model.run({"x": X}), {"y:0": Y})


def test_a_text_graph_is_cut_at_the_outputs_given(tmp_path):
    (tmp_path / "g.pbtxt").write_text(
        f"# Made by a test.\n{text_format.MessageToString(graph_of(dense))}"
    )
    options = {"outputs": ["product", "y:0", "x"]}
    with build(tmp_path / "g.pbtxt", options=options, shapes={"x": [2, 24]}, verify=True) as model:
        assert_same(model.run({"x": X}), {"product:0": X @ W, "y:0": Y, "x:0": X})


def test_invalid_node_names_are_repaired():
    graph = graph_of(dense)
    for node in graph.node:
        node.name = node.name.replace("product", "_x times: w")
        node.input[:] = [edge.replace("product", "_x times: w") for edge in node.input]
    options = {"outputs": ["y"], "pin": {"n_x_times__w": "framework"}}
    with build(graph, options=options, fallback=True, verify=True) as model:
        assert functions(model.description) == [{"MatMul"}]
        assert_same(model.run({"x": X}), {"y:0": Y})


def test_a_keras_export_keeps_its_signatures_names(exported):
    path, source = exported
    ids = np.arange(15, dtype=np.int32).reshape(3, 5)
    with build(path, verify=True) as model:
        assert_same(model.run({"ids": ids}), {"output_0": source(ids).numpy()})


def test_frozen_graphs_and_saved_models_need_no_tensorflow(frozen, exported, tmp_path):
    leftover = graph_of(lambda: tf.math.lgamma(v1.placeholder(tf.float32, [2], "x"), "y"))
    (tmp_path / "leftover.pb").write_bytes(leftover.SerializeToString())
    graphkiln.compile(tmp_path / "leftover.pb", tmp_path / "leftover.kiln")
    leftover.node[-1].op = "Digamma"
    (tmp_path / "other.pb").write_bytes(leftover.SerializeToString())
    script = f"""
import sys
from pathlib import Path
sys.modules["tensorflow"] = None
import graphkiln, numpy
model = graphkiln.load(graphkiln.compile({str(frozen)!r}, "a.kiln"))
print(model.run({{"x": numpy.zeros((1, 24), "f")}})["y:0"].sum())
graphkiln.load(graphkiln.compile({str(exported[0])!r}, "b.kiln", options={{"reuse_memory": False}}))
for attempt, file in (graphkiln.load, "leftover.kiln"), (graphkiln.compile, "other.pb"):
    try:
        attempt(file)
    except graphkiln.GraphKilnError as error:
        print(error.hint)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [
        "10.0",
        "Install it: pip install tensorflow",
        "Install it: pip install 'graphkiln[tensorflow]'",
    ], done.stderr
    assert "b.kiln is unverified: TensorFlow cannot be imported" in done.stderr


def test_signatures_are_chosen_by_name(tmp_path):
    module = tf.Module()
    module.factor = tf.Variable(3.0)
    given = [tf.TensorSpec([], tf.float32, "x")]
    ways = {
        "times": lambda x: {"y": x * module.factor},
        "counts": lambda x: {"y": module.factor.assign_add(x)},
    }
    signatures = {
        name: tf.function(way, input_signature=given, autograph=False) for name, way in ways.items()
    }
    tf.saved_model.save(module, str(tmp_path), signatures)
    assert "signature=NAME. It has: counts, times" in refusal(tmp_path)[1]
    assert "may change the variable" in refusal(tmp_path, options={"signature": "counts"})[0]
    with build(tmp_path / "saved_model.pb", options={"signature": "times"}) as model:
        assert model.run({"x": 2.0}) == {"y": 6.0}


def test_an_onnx_model_has_no_signature_to_choose(tmp_path):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), tmp_path / "relu.onnx")
    assert "Only a SavedModel" in refusal(tmp_path / "relu.onnx", options={"signature": "a"})[0]


def test_a_saved_model_of_tensorflow_1(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2, 24])
        y = tf.matmul(x, v1.get_variable("w", initializer=W, use_resource=False))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"rows": x}, {"scores": y})
    with build(tmp_path / "m", verify=True) as model:
        assert_same(model.run({"rows": X}), {"scores": X @ W})


@pytest.mark.parametrize("use_resource", [False, True])
def test_an_unfrozen_graph_is_refused_with_the_way_to_freeze_it(use_resource):
    def make():
        w = v1.get_variable("w", initializer=W, use_resource=use_resource)
        tf.matmul(v1.placeholder(tf.float32, [2, 24]), w)

    message, hint = refusal(graph_of(make))
    assert "not frozen: it reads the variable 'w'" in message
    assert "convert_variables_to_constants" in hint


def test_a_constant_wired_to_a_reference_input_is_an_error():
    graph = graph_of(lambda: tf.constant(1.0, name="mean"))
    graph.node.add(name="update", op="AssignSub", input=["mean", "mean"]).attr["T"].type = 1
    message, _ = refusal(graph, options={"outputs": ["update"]})
    assert "changes its input 'ref', but that is the constant 'mean:0'" in message


def test_a_truncated_graph_is_refused_wherever_it_is_cut(frozen, tmp_path):
    data, text = frozen.read_bytes(), text_format.MessageToString(graph_of(dense))
    for name, content in [
        *((f"{n}.pb", data[:n]) for n in (9, 700, len(data) - 9)),
        ("a.pbtxt", text[:900].encode()),
    ]:
        (tmp_path / name).write_bytes(content)
        message, hint = refusal(tmp_path / name)
        assert f"{name} is truncated" in message
        assert "again" in hint


@pytest.mark.parametrize("lower", [False, True])
def test_a_damaged_graph_is_imported_or_refused_but_never_crashes(tmp_path, lower):
    def model(x):
        def step(n, y):
            return n + 1, tf.cond(n > 0, lambda: y[::-1], lambda: tf.math.lgamma(y))

        return {
            "y": tf.nn.max_pool1d(tf.while_loop(lambda n, _: n < 3, step, (0, x))[1], 2, 1, "SAME")
        }

    data = freeze(model, tf.TensorSpec([2, 3, 4], name="x"), lower=lower).SerializeToString()
    rng, store, refused = np.random.default_rng(0), Store(tmp_path / "store"), 0
    for _ in range(ROUNDS):
        graph = v1.GraphDef.FromString(data)
        nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
        node, other = (nodes[n] for n in rng.integers(len(nodes), size=2))
        match rng.integers(5):
            case 0:
                node.op = other.op
            case 1:
                del node.input[-1:]
            case 2:
                node.input[:1] = other.input[:1]
            case 3:
                node.input.append(other.name)
            case _:
                node.attr.pop(rng.choice(sorted(node.attr) or [""]), None)
        (tmp_path / "g.pb").write_bytes(graph.SerializeToString())
        try:
            preprocess(capture(str(tmp_path / "g.pb"), store).key, Options(), store)
        except GraphKilnError:
            refused += 1
    assert 0 < refused < ROUNDS


@pytest.mark.parametrize("part", ["variables.index", "variables.data-00000-of-00001"])
def test_truncated_variables_are_refused(exported, tmp_path, part):
    file = shutil.copytree(exported[0], tmp_path / "m") / "variables" / part
    file.write_bytes(file.read_bytes()[:100])
    assert f"{part} is truncated" in refusal(tmp_path / "m")[0]


def test_every_part_of_a_checkpoint_is_named_as_one(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(v1.get_variable("w", initializer=W).initializer)
        v1.train.Saver().save(session, str(tmp_path / "run"))
    files = list(tmp_path.iterdir())
    assert len(files) == 4
    for path in [*files, tmp_path, tmp_path / "run"]:
        message, hint = refusal(path)
        assert "is a TensorFlow checkpoint" in message
        assert "SavedModel" in hint


def test_a_tflite_file_is_named_as_one(tmp_path):
    (tmp_path / "m.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(99))
    message, hint = refusal(tmp_path / "m.tflite")
    assert "TensorFlow Lite" in message
    assert "SavedModel" in hint


@pytest.mark.parametrize(("outputs", "meant"), [(["prodcut"], "product:0"), (["y", "y:1"], "y:0")])
def test_an_unknown_output_gets_a_suggestion(frozen, outputs, meant):
    with pytest.raises(GraphKilnError, match=f"no tensor '{outputs[-1]}'") as caught:
        build(frozen, options={"outputs": outputs})
    assert meant in f"{caught.value.message} {caught.value.hint}"


def command(*arguments, cwd):
    done = subprocess.run(
        [sys.executable, "-m", "graphkiln", *map(str, arguments)],
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_atc_takes_framework_3(frozen, tmp_path):
    flags = [
        "--input_shape=x:2,24",
        "--out_nodes=product:0",
        "--input_format=NHWC",
        "--verify=false",
    ]
    command("atc", "--framework=3", f"--model={frozen}", "--output=net", *flags, cwd=tmp_path)
    assert_same(graphkiln.load(tmp_path / "net.kiln").run({"x": X}), {"product:0": X @ W})


def test_tensorflow_and_onnx_models_mix_in_one_batch(frozen, exported, tmp_path):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), tmp_path / "relu.onnx")
    models = [{"path": str(path)} for path in ("relu.onnx", frozen, exported[0])]
    (tmp_path / "batch.yaml").write_text(json.dumps({"models": models}))
    status = json.loads(command("submit", "batch.yaml", "-o", "out", "--json", cwd=tmp_path))
    outcomes = {job["model"]: (job["state"], job["verified"]) for job in status["jobs"]}
    assert outcomes == dict.fromkeys(["relu", "dense", "export"], ("succeeded", True))


def test_bench_takes_tensorflow_as_the_rival(frozen):
    store = open_store()
    source = load_source(capture(str(frozen), store).key, store)
    with (
        build(frozen) as model,
        find_format(source.format).open_rival(
            source, store, str(frozen), model.description, 1
        ) as rival,
    ):
        assert_same(pickle.loads(pickle.dumps(rival)).load()({"x:0": X}), {"y:0": Y})


@pytest.mark.parametrize("file", ["saved_model.pb", "variables/variables.index"])
def test_the_output_does_not_replace_a_file_of_the_saved_model(exported, file):
    with pytest.raises(GraphKilnError, match="also an input"):
        graphkiln.compile(exported[0], exported[0] / file)


def test_a_random_operator_falls_back_unless_deterministic_is_on():
    graph = graph_of(lambda: tf.random.shuffle(v1.placeholder(tf.float32, [24], "x"), name="y"))
    with build(graph, fallback=True) as model:
        assert sorted(model.run({"x": X[0]})["y:0"]) == sorted(X[0])
    message, _ = refusal(graph, fallback=True, options={"deterministic": True})
    assert "draws random numbers" in message


def test_another_version_of_tensorflow_finds_nothing_cached(frozen, tmp_path, monkeypatch):
    store = open_store(str(tmp_path))
    before = capture(str(frozen), store).key
    assert load_source(before, store).framework_version == tf.__version__
    monkeypatch.setattr("graphkiln.pipeline.formats.tensorflow.format.version_of", lambda _: "1.0")
    assert capture(str(frozen), store).key != before


def test_a_signature_may_feed_several_results_of_one_node(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        first, second = tf.unstack(v1.placeholder(tf.float32, [2, 3]))
        v1.saved_model.simple_save(
            session, str(tmp_path / "model"), {"a": first, "b": second}, {"y": first * 2}
        )
    with build(tmp_path / "model") as model:
        feeds = {"a": np.float32([1, 2, 3]), "b": np.float32([7, 8, 9])}
        assert_same(model.run(feeds), {"y": np.float32([2, 4, 6])})


def test_a_function_called_by_name_in_another_keeps_its_results_apart():
    @function.Defun(tf.float32, out_names=["sum", "product"])
    def both(x):
        return x + 3, x * 3

    @function.Defun(tf.float32)
    def outer(x):
        total, product = both(x)
        return total - 10 * product

    graph = graph_of(lambda: tf.identity(outer(v1.placeholder(tf.float32, [2], "x")), "y"))
    with build(graph) as model:
        assert_same(model.run({"x": np.float32([1, 2])}), {"y:0": np.float32([-26, -55])})


def test_raw_calibration_data_has_the_type_of_an_input_named_without_its_index(frozen, tmp_path):
    np.float32([-2] * 24 + [4] * 24).tofile(tmp_path / "x.bin")
    options = {"calibration": {"x": {"path": str(tmp_path / "x.bin"), "shape": [2, 24]}}}
    with build(frozen, precision="int8", options=options) as model:
        ranges = json.loads(model.description.options)["activation_ranges"]
    [(least, greatest, _)] = ranges.values()  # Both are scaled by the channels' factors.
    assert -4 < least < -1
    assert greatest == pytest.approx(-2 * least, rel=1e-3)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_custom_operator_compiles_and_runs_with_its_library(tmp_path):
    source, library = Path(__file__).with_name("twice.c"), tmp_path / "twice.so"
    flags = ["-shared", "-fPIC", f"-I{tf.sysconfig.get_include()}", *tf.sysconfig.get_link_flags()]
    subprocess.run(["cc", source, "-o", library, *flags], check=True)
    graph = graph_of(lambda: tf.abs(v1.placeholder(tf.float32, [2], "x"), "size"))
    graph.node.add(name="y", op="Twice", input=["size"])
    assert "custom_op_libraries" in refusal(graph)[1]
    options = {"custom_op_libraries": [library]}
    with build(graph, fallback=True, verify=True, options=options) as model:
        assert_same(model.run({"x": np.float32([-1, 3])}), {"y:0": np.float32([2, 6])})
        assert functions(model.description) == [{"Twice"}]


@pytest.mark.parametrize("end", ["/", "/saved_model.pb"])
def test_a_saved_model_at_a_url_is_the_same_source(exported, tmp_path, end):
    folder, store = exported[0], open_store(str(tmp_path))
    fsspec.filesystem("memory").put(
        f"{folder}/", url := f"memory://{tmp_path.name}", recursive=True
    )
    assert capture(url + end, store).key == capture(str(folder), store).key


def test_each_output_has_the_arithmetic_upstream_of_it(tmp_path):
    def function(x):
        half = tf.cast(x, tf.float16)
        return {"coarse": tf.sin(tf.cast(half, tf.float32)), "fine": tf.reshape(x, tf.shape(half))}

    graph = freeze(function, tf.TensorSpec([None], tf.float32, "x"))
    (tmp_path / "m.pb").write_bytes(graph.SerializeToString())
    store = open_store()
    source = load_source(capture(str(tmp_path / "m.pb"), store).key, store)
    reference = find_format(source.format).open_reference(
        source, store, Options(outputs=["out_fine", "out_coarse"])
    )
    assert reference.survey.arithmetic == {"out_fine:0": "fp32", "out_coarse:0": "fp16"}


def test_capturing_loads_neither_a_framework_nor_the_compiler(frozen, exported):
    script = f"""
import sys
from graphkiln.pipeline.formats.sources import capture
from graphkiln.store import open_store
for path in {str(frozen)!r}, {str(exported[0])!r}:
    capture(path, open_store())
heavy = "tensorflow", "onnxruntime", "graphkiln.pipeline.ops", "graphkiln.pipeline.engines"
print([name for name in heavy if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
