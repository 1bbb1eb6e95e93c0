"""With bytes as inputs, only a change of the weights shows which results lie on a tie."""

import numpy as np
import pytest

from graphkiln.pipeline.formats.reference import Noise
from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.pipeline.formats.tensorflow.reference import TensorFlowReference
from graphkiln.pipeline.request.options import Options
from graphkiln.store import open_store
from tests.support import normal
from tests.tensorflow_harness import build, tf, v1

PICTURE = tf.TensorSpec([1, 96, 96, 3], tf.uint8, "x")


def layers(x, weights):
    x = tf.cast(x, tf.float32)
    for weight in weights:
        x = tf.nn.conv2d(x, weight, 1, "SAME")
    return x


def save(folder, hold, finish=tf.identity):
    arrays = normal(3, 3, 3, 32) / 5, normal(3, 3, 32, 16) / 17
    if hold == "reference variables":
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(PICTURE.dtype, PICTURE.shape, "x")
            y = finish(layers(x, [v1.Variable(array, use_resource=False) for array in arrays]))
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": y})
        return folder
    module = tf.Module()
    module.weights = list(map(tf.Variable, arrays)) if hold == "variables" else arrays
    serve = tf.function(lambda x: {"y": finish(layers(x, module.weights))}, autograph=False)
    tf.saved_model.save(module, str(folder), serve.get_concrete_function(PICTURE))
    return folder


@pytest.mark.parametrize("hold", ["variables", "reference variables", "constants"])
def test_weights_are_shaken_wherever_a_saved_model_holds_them(hold, tmp_path):
    store = open_store()
    source = load_source(capture(str(save(tmp_path / "m", hold)), store).key, store)
    reference = TensorFlowReference(source, store, Options())
    feeds = {"x": np.ones(PICTURE.shape, np.uint8)}
    plain = reference.run(feeds)["y"]
    shaken = reference.run_differently(feeds, Noise(1e-3, 0))["y"]
    assert 1e-4 < abs(shaken - plain).max() / abs(plain).max() < 1e-2
    assert np.array_equal(reference.run(feeds)["y"], plain)


def test_a_model_from_bytes_to_bytes_is_verified(tmp_path):
    def to_bytes(x):
        return tf.cast(tf.clip_by_value(x, 0, 255), tf.uint8)

    with build(save(tmp_path / "m", "variables", to_bytes), verify=True) as model:
        assert model.run({"x": np.ones(PICTURE.shape, np.uint8)})["y"].any()
