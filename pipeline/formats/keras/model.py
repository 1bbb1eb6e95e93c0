"""A Keras model, loaded in Keras."""

from keyword import iskeyword
from pathlib import Path
from typing import Any

from graphkiln.pipeline.formats.original import Export, Original
from graphkiln.pipeline.formats.rival import Feeds
from graphkiln.runtime.errors import ModelError
from graphkiln.runtime.frameworks.tensorflow import as_array, tf


class KerasModel(Original):
    def __init__(self, path: Path) -> None:
        import keras  # After TensorFlow, whose import has been made quiet.

        if (backend := keras.backend.backend()) != "tensorflow":
            hint = "Set KERAS_BACKEND=tensorflow."
            raise ModelError(f"Keras converts on TensorFlow, but its backend is {backend}.", hint)
        self._keras = keras
        self._model = keras.saving.load_model(path, compile=False, safe_mode=True)
        if not getattr(self._model, "inputs", None):
            hint = "Begin the model with keras.Input, and save it again."
            raise ModelError("The model does not say what its inputs are.", hint)
        is_chain = isinstance(self._model, keras.Sequential)
        self._inputs = self._model.inputs[0] if is_chain else self._model.input
        self._ports = self._named(self._inputs, [port.name for port in self._model.inputs])
        self._output_names = [self._model.layers[-1].name] if is_chain else self._model.output_names

    def run(self, feeds: Feeds, threads: int) -> dict[str, Any]:
        results = self._call({name: tf.constant(x) for name, x in feeds.items()})
        return {name: as_array(result) for name, result in results.items()}

    def export(self, folder: Path) -> Export:
        for name in self._ports:
            if iskeyword(name) or " " in name:
                hint = "Give that keras.Input another name, and save the model again."
                raise ModelError(f"TensorFlow cannot export an input named {name!r}.", hint)
        specs = [tf.TensorSpec(port.shape, port.dtype, name) for name, port in self._ports.items()]

        def serve(*tensors: Any) -> dict[str, Any]:
            return self._call(dict(zip(self._ports, tensors, strict=True)))

        archive = self._keras.export.ExportArchive()
        archive.track(self._model)
        archive.add_endpoint("serving_default", serve, specs)
        archive.write_out(str(folder), verbose=False)
        return Export(folder / "saved_model.pb")

    def _call(self, feeds: Feeds) -> dict[str, Any]:
        inputs = self._keras.tree.pack_sequence_as(self._inputs, [feeds[n] for n in self._ports])
        return self._named(self._model(inputs, training=False), self._output_names)

    def _named(self, structure: Any, layers: list[str]) -> dict[str, Any]:
        """Name each tensor by its key in a dictionary, or else by its layer."""
        named: dict[str, Any] = {}
        leaves = self._keras.tree.flatten_with_path(structure)
        for place, (path, tensor) in enumerate(leaves):
            is_keyed = path and isinstance(path[0], str)
            name = "_".join(map(str, path)) if is_keyed else layers[min(place, len(layers) - 1)]
            named[f"{name}_{place}" if name in named else name] = tensor
        return named
