"""Makes Keras models with seeded weights, each as a SavedModel and as a frozen graph."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2


def vision(name: str) -> Any:
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    # Untrained, the activations fade to nothing. One pass with no momentum sets each batch norm's
    # statistics to those of its input, so that the outputs depend on the picture.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    pictures = np.random.default_rng(0).standard_normal((2, *model.input_shape[1:]), np.float32)
    model(pictures, training=True)
    return model


def encoder(layers: int = 4, width: int = 256, length: int = 128) -> Any:
    ids = keras.Input([length], dtype="int32", name="ids")
    x = keras.layers.Embedding(8000, width)(ids)
    for _ in range(layers):
        attended = keras.layers.MultiHeadAttention(4, width // 4)(x, x)
        x = keras.layers.LayerNormalization()(x + attended)
        hidden = keras.layers.Dense(4 * width, activation="gelu")(x)
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(width)(hidden))
    return keras.Model(ids, x)


def lstm(width: int = 256, length: int = 64) -> Any:
    steps = keras.Input([length, 32], name="steps")
    x = keras.layers.LSTM(width, return_sequences=True)(steps)
    return keras.Model(steps, keras.layers.Dense(10)(keras.layers.LSTM(width)(x)))


def make(name: str, folder: Path) -> None:
    """Write the SavedModel `folder/name` and the frozen graph `folder/name.pb`."""
    keras.utils.set_random_seed(0)
    model = encoder() if name == "encoder" else lstm() if name == "lstm" else vision(name)
    model.export(str(folder / name), verbose=False)
    spec = tf.TensorSpec(model.input.shape, model.input.dtype, "x")
    frozen = convert_variables_to_constants_v2(
        tf.function(model).get_concrete_function(spec), lower_control_flow=False
    )
    (folder / f"{name}.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
