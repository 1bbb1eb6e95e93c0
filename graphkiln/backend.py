"""ONNX's backend API: `prepare(model).run(inputs)` compiles a ModelProto and runs it.

Compiled code has fixed ranks and axes. Where an operator's `axes` or `axis` is one of the model's
inputs, that input is bound as a constant, and the model is compiled for each value that it is run
with. No other input is ever bound.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from graphkiln import api
from graphkiln.runtime import Model, load
from graphkiln.runtime.errors import GraphKilnError, InputError, RequestError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_BOUND_PARAMETERS = ("axes", "axis")
_KEPT_COMPILATIONS = 16


class PreparedModel(BackendRep):
    def __init__(self, model: ModelProto, threads: int | None, keywords: dict[str, Any]) -> None:
        self._source = model.SerializeToString()
        self._threads, self._keywords = threads, keywords
        defaults = {tensor.name for tensor in model.graph.initializer}
        self._names = [port.name for port in model.graph.input]
        self._required = [name for name in self._names if name not in defaults]
        self._bound = sorted(set(_axis_inputs(model)).intersection(self._required))
        self._outputs = [port.name for port in model.graph.output]
        self._results = namedtupledict("Outputs", self._outputs)
        self._compiled = lru_cache(_KEPT_COMPILATIONS)(self._compile)
        if not self._bound:
            self._compiled()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take inputs by name, in the model's order, or a lone array. Return outputs in order."""
        if kwargs:
            raise RequestError(f"run takes no {min(kwargs)!r}.", "Give options to prepare.")
        feeds = self._by_name(inputs)
        constants = [_serialised(name, feeds.pop(name, None)) for name in self._bound]
        results = self._compiled(*constants).run(feeds)
        return self._results(*(results[name] for name in self._outputs))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        if isinstance(inputs, Mapping):
            return dict(inputs)
        values = inputs if isinstance(inputs, list | tuple) else [inputs]
        for names in self._required, self._names:
            if len(names) == len(values):
                return dict(zip(names, values, strict=True))
        raise InputError(
            f"The model takes {len(self._required)} inputs, but {len(values)} were given.",
            hint=f"Give these, in order or by name: {', '.join(map(repr, self._required))}.",
        )

    def _compile(self, *constants: bytes) -> Model:
        with TemporaryDirectory(prefix="graphkiln-") as folder:
            source = Path(folder, "model.onnx")
            source.write_bytes(_with_constants(self._source, constants))
            built = api.compile(source, source.with_suffix(".kiln"), **self._keywords)
            return load(built, self._threads)


class GraphKilnBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Tell whether `prepare` succeeds."""
        try:
            cls.prepare(model, device, **kwargs)
        except GraphKilnError:
            return False
        return True

    @classmethod
    def prepare(
        cls, model: ModelProto, device: str = "CPU", threads: int | None = None, **kwargs: Any
    ) -> PreparedModel:
        """Compile a model. Keywords are those of `graphkiln.compile`, but `verify` is off."""
        if not cls.supports_device(device):
            raise RequestError(f"GraphKiln does not run on {device!r}.", 'Give the device "CPU".')
        if not isinstance(model, ModelProto):
            hint = "Give what onnx.load returns, or pass a file to graphkiln.compile."
            raise RequestError(f"The model is a {type(model).__name__}.", hint)
        return PreparedModel(model, threads, {"verify": False, **kwargs})

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on arrays, in `opset_version` or the newest. Output types are inferred."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            message = f"The node takes {len(names)} inputs, but {len(inputs)} were given."
            raise InputError(message, "Give an array for each input that has a name.")
        pairs = inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs, strict=True)
        feeds = {name: np.asarray(value) for name, value in pairs}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = kwargs.pop("opset_version", None) or _newest_version(node)
        versions = {"": onnx.defs.onnx_opset_version(), node.domain: version}
        model = helper.make_model(
            helper.make_graph([node], "node", ports, results),
            opset_imports=[helper.make_opsetid(*pair) for pair in versions.items()],
        )
        return cls.run_model(model, feeds, device, **kwargs)


def _newest_version(node: NodeProto) -> int:
    known = onnx.defs.has(node.op_type, node.domain)
    return onnx.defs.get_schema(node.op_type, domain=node.domain).since_version if known else 1


def _axis_inputs(model: ModelProto) -> Iterator[str]:
    versions = {opset.domain: opset.version for opset in model.opset_import}
    for node in _all_nodes(model.graph):
        version = versions.get(node.domain, 1)
        if onnx.defs.has(node.op_type, version, node.domain):
            formals = onnx.defs.get_schema(node.op_type, version, node.domain).inputs
            pairs = zip(node.input, formals, strict=False)
            yield from (name for name, formal in pairs if formal.name in _BOUND_PARAMETERS)


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _serialised(name: str, value: Any) -> bytes:
    array = np.asarray(value)
    if array.dtype.kind != "i":
        found = "missing" if value is None else f"of the type {array.dtype}"
        raise InputError(f"Input {name!r} is {found}.", "It names axes: give signed integers.")
    return bytes(numpy_helper.from_array(array, name).SerializeToString())


def _with_constants(source: bytes, constants: Sequence[bytes]) -> bytes:
    if not constants:
        return source
    model = ModelProto.FromString(source)
    for data in constants:
        tensor = onnx.TensorProto.FromString(data)
        model.graph.input.remove(next(p for p in model.graph.input if p.name == tensor.name))
        model.graph.initializer.append(tensor)
    return bytes(model.SerializeToString())


is_compatible = GraphKilnBackend.is_compatible
prepare = GraphKilnBackend.prepare
run_model = GraphKilnBackend.run_model
run_node = GraphKilnBackend.run_node
supports_device = GraphKilnBackend.supports_device
