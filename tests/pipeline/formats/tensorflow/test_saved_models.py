"""SavedModels as old releases and big models leave them, and damaged ones."""

import shutil

import cramjam
import numpy as np
import pytest
from google.protobuf import text_format

from graphkiln import GraphKilnError
from graphkiln.pipeline.formats.tensorflow import tables
from graphkiln.pipeline.formats.tensorflow.checkpoint import INDEX, Checkpoint, data_files
from graphkiln.pipeline.formats.tensorflow.recognition import TABLE_MAGIC
from graphkiln.store import Store
from tests.support import assert_same, normal
from tests.tensorflow_harness import build, graph_of, tf, v1

X = normal(2, 3)
DATA = "variables/variables.data-00000-of-00001"


def save(folder, model, edit=None, main_op=None, assets=None):
    """Export y = model(x) as TensorFlow 1 does."""
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": model(x)})
        session.run(v1.global_variables_initializer())
        session.run([weight.assign(weight + 1) for weight in v1.global_variables()])  # Training.
        if edit:
            edit(signature.inputs["x"])
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {"serving_default": signature},
            assets_collection=assets and assets(),
            main_op=main_op and main_op(),
        )
        builder.save()
    return folder


def scaled(x):
    return x * v1.Variable(np.float32([2, 3, 4]), name="w")


def agree(folder, **keywords):
    with tf.Graph().as_default(), v1.Session() as session:
        served = v1.saved_model.load(session, ["serve"], str(folder)).signature_def[
            "serving_default"
        ]
        wanted = session.run(served.outputs["y"].name, {served.inputs["x"].name: X})
    with build(folder, **keywords) as model:
        assert_same(model.run({"x": X}), {"y": wanted})


def open_checkpoint(folder, store):
    names = [INDEX, *data_files(memoryview((folder / INDEX).read_bytes()))]
    return Checkpoint({name: store.put_file(folder / name) for name in names}, store)


def write_checkpoint(folder, tensors):
    tf.raw_ops.SaveV2(
        prefix=str(folder / "variables/variables"),
        tensor_names=[*tensors],
        shape_and_slices=[""] * len(tensors),
        tensors=[*tensors.values()],
    )


def test_zeroed_variables_are_refused(tmp_path):
    save(tmp_path, lambda x: x @ v1.Variable(normal(3, 9000), name="w"))
    with (tmp_path / DATA).open("r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    with pytest.raises(GraphKilnError, match="data-00000-of-00001 is damaged: 'w' fails its check"):
        build(tmp_path)


@pytest.mark.parametrize("file", [DATA, INDEX])
def test_no_changed_byte_changes_what_a_checkpoint_gives(tmp_path, file):
    tensors = {"ids": np.int64([[1, 2]]), "half": np.float16(3), "words": [b"a", b"", b"caf\xe9"]}
    write_checkpoint(tmp_path, tensors)
    store, whole, refusals = Store(tmp_path / "store"), (tmp_path / file).read_bytes(), 0

    def read():
        ids, half, words = map(open_checkpoint(tmp_path, store).read, tensors)
        return ids.array().tolist(), half.array(), words.string_val

    assert read() == ([[1, 2]], 3, tensors["words"])
    for place, byte in enumerate(whole):
        (tmp_path / file).write_bytes(whole[:place] + bytes([byte ^ 1]) + whole[place + 1 :])
        try:
            assert read() == ([[1, 2]], 3, tensors["words"])
        except GraphKilnError:
            refusals += 1
    unread = 40 + 13 if file == INDEX else 0  # The footer's padding, and an empty block.
    assert refusals >= len(whole) - unread


def test_an_index_may_be_compressed(tmp_path):
    def block(content):
        packed = bytes(cramjam.snappy.compress_raw(content)) + b"\1"
        return packed + tables.checksum(packed).to_bytes(4, "little")

    plain, restarts = (save(tmp_path, scaled) / INDEX).read_bytes(), b"\0\0\0\0\1\0\0\0"
    first, meta = block(plain[: plain[-48] - 5]), block(restarts)
    top = block(b"\0\1\2x\0" + bytes([len(first) - 5]) + restarts)
    footer = bytes([len(first), len(meta) - 5, len(first + meta), len(top) - 5]).ljust(40, b"\0")
    (tmp_path / INDEX).write_bytes(first + meta + top + footer + TABLE_MAGIC)
    agree(tmp_path)


def test_variables_may_be_cut_across_shards(tmp_path):
    module = tf.Module()
    module.wide, module.bias = tf.Variable(normal(3, 9000)), tf.Variable(normal(9000))
    module.cube = tf.Variable(np.arange(24000, dtype=np.int16).reshape(3, 4, 2000))

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x")])
    def serve(x):
        rest = tf.cast(tf.reshape(module.cube, [-1])[::-1][::2][:9000], tf.float32) / 1e4
        return {"y": x @ module.wide + module.bias + rest}

    policy = tf.train.experimental.MaxShardSizePolicy(10_000)
    options = tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    tf.saved_model.save(module, str(tmp_path), serve, options)
    assert len([*tmp_path.glob("variables/*.data-*")]) > 10
    with build(tmp_path, verify=True) as model:
        assert_same(model.run({"x": X}), {"y": serve(X)["y"].numpy()})


def test_a_variable_may_be_partitioned(tmp_path):
    def model(x):
        parts = v1.fixed_size_partitioner(3, axis=1)
        return x @ tf.convert_to_tensor(v1.get_variable("w", [3, 200], partitioner=parts))

    agree(save(tmp_path, model))


def test_any_part_of_a_variable_can_be_read(tmp_path):
    numbers, words = normal(4, 70), np.array([b"a", b"bc", b"d"], object)
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "variables/variables"),
        tensor_names=["n", "n", "s", "s"],
        shape_and_slices=["4 70 -:0,65", "4 70 -:65,5", "3 0,1", "3 1,2"],
        tensors=[numbers[:, :65], numbers[:, 65:], words[:1], words[1:]],
    )
    checkpoint = open_checkpoint(tmp_path, Store(tmp_path / "store"))
    np.testing.assert_array_equal(
        checkpoint.read("n", "4 70 1,2:60,8").array(), numbers[1:3, 60:68]
    )
    assert checkpoint.read("s").string_val == [*words]


@pytest.mark.parametrize(
    "edit",
    [
        lambda info: info.ClearField("tensor_shape"),
        lambda info: info.tensor_shape.ClearField("dim"),
        lambda info: info.tensor_shape.CopyFrom(tf.TensorShape(None).as_proto()),
    ],
)
def test_what_a_signature_leaves_out_comes_from_its_placeholder(tmp_path, edit):
    agree(save(tmp_path, scaled, edit))


def test_an_absent_asset_matters_only_to_the_outputs_that_need_it(tmp_path):
    (words := tmp_path / "words.txt").write_text("one\ntwo\n")

    def assets():
        return v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS) or [tf.constant(str(words))]

    def by_table(x):
        table = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), -1
        )
        return x * tf.cast(table.size(), tf.float32)

    for name, model in ("unread", scaled), ("read", by_table):
        save(tmp_path / name, model, main_op=v1.tables_initializer, assets=assets)
        shutil.rmtree(tmp_path / name / "assets")
    agree(tmp_path / "unread")
    with pytest.raises(GraphKilnError, match=r"assets/words\.txt does not exist, and the outputs"):
        build(tmp_path / "read", fallback=True)


@pytest.mark.parametrize("use_resource", [False, True])
def test_main_op_may_compute_variables(tmp_path, use_resource):
    def model(x):
        local = {"collections": [v1.GraphKeys.LOCAL_VARIABLES], "use_resource": use_resource}
        saved = v1.Variable(tf.fill([3], 3.0) + tf.zeros([3]), use_resource=use_resource)
        doubled = v1.Variable(saved * 2, **local)
        table = v1.Variable(tf.range(2000), **local)
        return x * saved + doubled + tf.cast(tf.gather(table, [5, 6, 1999]), tf.float32)

    def filled(x):
        return x * v1.Variable(tf.fill([3], 3.0) + tf.zeros([3]), use_resource=use_resource)

    agree(save(tmp_path / "local", model, main_op=v1.local_variables_initializer))
    agree(save(tmp_path / "all", filled, main_op=v1.global_variables_initializer))


@pytest.mark.parametrize(
    ("sample", "mean", "deviation"),
    [
        (tf.random.uniform, 0.5, 0.29),
        (tf.random.normal, 0, 1),
        (tf.random.truncated_normal, 0, 0.88),
    ],
)
def test_a_variable_that_main_op_draws_is_drawn_once(tmp_path, sample, mean, deviation):
    def model(x):
        return x[0, 0] * v1.Variable(sample([4000]), name="w")

    with build(save(tmp_path, model, main_op=v1.global_variables_initializer)) as compiled:
        first, second = (compiled.run({"x": np.ones_like(X)})["y"] for _ in range(2))
        assert "variable 'w' to random numbers" in compiled.description.notes[0]
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.05)


def test_variables_that_loading_seeds_or_leaves_empty_are_refused(tmp_path):
    def noisy(x):
        return x * v1.Variable(tf.random.uniform([3], seed=1), name="w")

    def unsaved(x):
        return scaled(x) * v1.Variable(1.0, name="v", collections=[v1.GraphKeys.LOCAL_VARIABLES])

    with pytest.raises(GraphKilnError, match="sets the variable 'w' from RandomUniform"):
        build(save(tmp_path / "noisy", noisy, main_op=v1.global_variables_initializer))
    with pytest.raises(GraphKilnError, match="reads the variable 'v', but loading it gives"):
        build(save(tmp_path / "unsaved", unsaved))


@pytest.mark.parametrize("value", [np.float32(7), np.int64([[1, 2]]), np.array([True, False])])
def test_a_graph_may_be_one_constant(tmp_path, value):
    graph = graph_of(lambda: tf.constant(value, name="c"))
    (tmp_path / "c.pbtxt").write_text(text_format.MessageToString(graph))
    with build(tmp_path / "c.pbtxt", verify=True) as model:
        assert_same(model.run({}), {"c:0": np.asarray(value)})
