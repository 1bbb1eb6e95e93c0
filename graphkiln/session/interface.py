"""A model's inputs, outputs and metadata, as ONNX Runtime presents them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from graphkiln.runtime.arrays import find_dtype
from graphkiln.runtime.description import Metadata, Port
from graphkiln.runtime.frameworks.onnx_runtime import ort
from graphkiln.runtime.model import Model
from graphkiln.runtime.signature import fits
from graphkiln.session.record import Argument, Record

_NO_VERSION = 2**63 - 1
_ONNX_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True, repr=False)
class NodeArg:
    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class ModelMetadata(NamedTuple):
    producer_name: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, metadata: Metadata) -> Self:
        fields: dict[str, Any] = vars(metadata) | {
            "version": _NO_VERSION if metadata.version is None else metadata.version,
            "custom_metadata_map": {each.key: each.value for each in metadata.properties},
        }
        del fields["properties"]
        return cls(**fields)


class Interface(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]

    @classmethod
    def of_source(cls, record: Record, sizes: Mapping[Any, int]) -> Self:
        """`sizes` replace the free dimensions of those names."""

        def convert(arguments: Iterable[Argument]) -> list[NodeArg]:
            return [
                NodeArg(n, t, tuple(sizes.get(s, s) for s in shape)) for n, t, shape in arguments
            ]

        return cls(convert(record.inputs), convert(record.outputs), convert(record.overridable))

    @classmethod
    def of_compiled(cls, model: Model) -> Self:
        gears = model.description.gears
        inputs = [*map(_argument, zip(*(gear.inputs for gear in gears), strict=True))]
        outputs = [*map(_argument, zip(*(gear.outputs for gear in gears), strict=True))]
        optional = {port.name for port in model.inputs if port.default}
        returned = {port.name for port in model.outputs}
        return cls(
            [argument for argument in inputs if argument.name not in optional],
            [argument for argument in outputs if argument.name in returned],
            [argument for argument in inputs if argument.name in optional],
        )

    def rules_out(self, feeds: Mapping[str, Any]) -> bool:
        """Say whether the inputs have a name, a type or a shape that the model does not declare."""
        arguments = {argument.name: argument for argument in (*self.inputs, *self.overridable)}
        return any(
            name not in arguments or _misfits(value, arguments[name])
            for name, value in feeds.items()
        )


def as_arrays(feeds: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    """Unwrap tensors in OrtValues, and give lists their input's type, as ONNX Runtime does."""
    dtypes = {port.name: port.dtype for port in ports if "(" not in port.dtype}
    arrays = dict(feeds)
    for name, value in feeds.items():
        if isinstance(value, ort.OrtValue | ort.capi._pybind_state.OrtValue) and value.is_tensor():
            arrays[name] = value.numpy()
        elif isinstance(value, list) and dtypes.get(name, "string") != "string":
            arrays[name] = np.asarray(value, find_dtype(dtypes[name]))
    return arrays


def _onnx_type(dtype: str) -> str:
    return dtype if "(" in dtype else f"tensor({_ONNX_NAMES.get(dtype, dtype.replace('_', ''))})"


def _argument(ports: Sequence[Port]) -> NodeArg:
    """Describe one port of all gears. A size that differs between them is free."""
    shapes = [port.shape or () for port in ports]
    shape = tuple(
        sizes[0] if isinstance(sizes[0], str) or len(set(sizes)) == 1 else None
        for sizes in zip(*shapes, strict=False)
    )
    return NodeArg(ports[0].name, _onnx_type(ports[0].dtype), shape)


def _misfits(value: Any, argument: NodeArg) -> bool:
    if not isinstance(value, np.ndarray) or not argument.type.startswith("tensor("):
        return False
    dtype = "string" if value.dtype.kind in "OSU" else value.dtype.name
    declared = ["?" if size is None else size for size in argument.shape]
    return _onnx_type(dtype) != argument.type or bool(declared and not fits(value.shape, declared))
