"""Keras's files, .keras and .h5."""

import json

import pytest

import graphkiln
from graphkiln.runtime.errors import ModelError
from tests.commands import command
from tests.support import assert_same, normal
from tests.torch_harness import zipped


def compiled(net, source, *flags):
    net.save(source)
    output = source.with_suffix(".kiln")
    assert command("compile", source, "-o", output, *flags, "--json").json["verified"]
    return graphkiln.load(output)


def test_both_formats_keep_their_names_and_free_dimensions(tmp_path):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    image, shift = keras.Input((8, 8, 3), name="image"), keras.Input((4,), name="a_shift")
    pooled = layers.GlobalAveragePooling2D()(layers.Conv2D(4, 3, activation="relu")(image))
    hidden = layers.Dropout(0.5)(layers.BatchNormalization()(pooled)) + shift[:, ::-1]
    net = keras.Model([image, shift], {"scores": layers.Dense(3)(hidden), "hidden": hidden})
    net.compile("adam", "mse")
    model = compiled(net, tmp_path / "net.keras", "--no-fallback")
    for batch in 1, 5:
        feeds = {"image": normal(batch, 8, 8, 3), "a_shift": normal(batch, 4)}
        wanted = sorted(net([*feeds.values()]).items())
        assert_same(model.run(feeds), {name: x.numpy() for name, x in wanted})

    net = keras.Sequential([keras.Input((None, 4), name="x"), layers.Dense(2, "tanh", name="y")])
    x = normal(3, 7, 4)
    assert_same(compiled(net, tmp_path / "old.h5").run({"x": x}), {"y": net(x).numpy()})


def test_an_input_that_tensorflow_cannot_name_is_refused_with_the_remedy(tmp_path):
    import keras

    keras.Sequential([keras.Input((4,), name="in"), keras.layers.ReLU()]).save(tmp_path / "m.keras")
    assert "keras.Input another name" in command("compile", tmp_path / "m.keras", status=2).err


def test_a_lambda_layer_is_refused_and_does_not_run(tmp_path):
    import keras

    trap = tmp_path / "trap"
    function = eval(f"lambda x: (open({str(trap)!r}, 'w').close(), x)[1]")
    net = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(function)])
    for name in "bad.keras", "bad.h5":
        net.save(tmp_path / name)
        trap.unlink(missing_ok=True)
        with pytest.raises(ModelError, match=r"Lambda layer.*runs no code") as caught:
            graphkiln.compile(tmp_path / name, tmp_path / "bad.kiln")
        assert "model.export" in caught.value.hint and not trap.exists()
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save_weights(
        tmp_path / "a.weights.h5"
    )
    with pytest.raises(ModelError, match="holds no Keras model"):
        graphkiln.compile(tmp_path / "a.weights.h5", tmp_path / "bad.kiln")


@pytest.mark.parametrize(
    ("module", "kind", "config", "cause"),
    [
        ("subprocess", "Popen", {}, "class 'Popen'"),
        (None, "Custom", {}, "class 'Custom'"),
        ("keras.layers", "TFSMLayer", {}, "class 'TFSMLayer'"),
        ("keras.layers", "TorchModuleWrapper", {}, "class 'TorchModuleWrapper'"),
        ("keras.config", "enable_unsafe_deserialization", {}, "runs no code"),
        ("keras.utils", "function", "get_file", "function 'get_file'"),
        ("keras", "function", "utils.get_file", "function 'utils.get_file'"),
        ("keras.models", "function", "load_model", "function 'load_model'"),
        ("builtins", "function", "deserialize", "function 'deserialize'"),
        (None, "__lambda__", {}, "lambda"),
        ("keras.layers", "StringLookup", {"vocabulary": "words.txt"}, "a file outside"),
        ("keras.layers", 7, {}, "damaged"),
    ],
)
def test_a_configuration_may_name_only_keras_layers(tmp_path, module, kind, config, cause):
    layers = [{"module": module, "class_name": kind, "config": config}]
    model = {"module": "keras", "class_name": "Sequential", "config": {"layers": layers}}
    members = {"config.json": json.dumps(model), "metadata.json": "{}", "model.weights.h5": ""}
    (tmp_path / "bad.keras").write_bytes(zipped(members))
    with pytest.raises(ModelError, match=cause):
        graphkiln.compile(tmp_path / "bad.keras", tmp_path / "bad.kiln")
