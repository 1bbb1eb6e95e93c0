"""The ONNX graph of one operator: its tensors, its attributes and its nodes."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from pydantic import TypeAdapter

from graphkiln.atc.keys.config import Config, Place
from graphkiln.atc.keys.settings import Refusal
from graphkiln.atc.single_op.schema import (
    ANY_RANK,
    FORMATS,
    TYPES,
    Operator,
    Tensor,
)

_ATTRIBUTE_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (bool, int, float)},
    "string": str,
    "data_type": int | str,
    "list_bool": list[bool],
    "list_int": list[int],
    "list_float": list[float],
    "list_string": list[str],
    "list_list_int": list[list[int]],
}
_BY_CODE = {str(kind.code): kind for kind in TYPES.values()}


class Builder:
    def __init__(self, file: Config, place: Place, operator: Operator) -> None:
        self.dims: dict[str, str] = {}
        self.operator = operator
        self.graph = onnx.GraphProto(name="single_op")
        self._file = file
        self._place = place

    def bad(self, place: Place, problem: str, hint: str = "") -> Refusal:
        return self._file.bad((*self._place, *place), problem, hint)

    def declare(self, side: str) -> list[str]:
        """Add the tensors of `input_desc` or `output_desc`, and return their names."""
        tensors = enumerate(getattr(self.operator, side))
        return ["" if each.is_absent else self._declare(side, n, each) for n, each in tensors]

    def attributes(self) -> dict[str, Any]:
        """Return them by name, without those with a leading _, which are GraphEngine's own."""
        pairs = map(self._attribute, range(len(self.operator.attr)))
        return {name: value for name, value in pairs if not name.startswith("_")}

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add_several(op, 1, *inputs, **attributes)[0]

    def add_several(self, op: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        results = [f"{op}/{len(self.graph.node)}:{n}" for n in range(count)]
        self.graph.node.append(helper.make_node(op, inputs, results, **attributes))
        return results

    def integers(self, values: Sequence[int]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def as_output(self, x: str, position: int = 0) -> str:
        """Cast to the type of an output, which GraphEngine lets differ from that of the inputs."""
        return self.add("Cast", x, to=TYPES[self.operator.output_desc[position].type].onnx)

    def finish(self, results: str | Sequence[str], outputs: Sequence[str]) -> None:
        results = [results] if isinstance(results, str) else results
        if len(results) != len(outputs):
            raise ValueError(f"it has {len(results)} outputs, not {len(outputs)}")
        for result, output, tensor in zip(results, outputs, self.operator.output_desc, strict=True):
            if tensor.shape == [1]:  # GraphEngine writes a scalar so too.
                result = self.add("Reshape", result, self.integers([1]))
            self.graph.node.append(helper.make_node("Identity", [result], [output]))

    def _expect_known(self, place: Place, given: str, known: Collection[str]) -> None:
        if given not in known:
            hint = f"Choose from: {', '.join(known)}."
            raise self.bad(place, f"there is no {place[-1]} {given!r}", hint)

    def _declare(self, side: str, index: int, tensor: Tensor) -> str:
        self._expect_known((side, index, "format"), tensor.format, FORMATS)
        self._expect_known((side, index, "type"), tensor.type, TYPES)
        if -2 in tensor.shape and tensor.shape != ANY_RANK:
            raise self.bad((side, index, "shape"), "-2 means any rank, and must stand alone")
        name = tensor.name or f"{side.removesuffix('_desc')}{index}"
        element, is_input = TYPES[tensor.type].onnx, side == "input_desc"
        if is_input and tensor.is_const:
            self.graph.initializer.append(self._constant(index, tensor, name))
            return name
        free = {axis: f"{name}_{axis}" for axis, size in enumerate(tensor.shape) if size == -1}
        if is_input:
            self._bound(index, tensor, [*free.values()])
        sizes = [
            size if size >= 0 else free.get(axis) if is_input else None
            for axis, size in enumerate(tensor.shape)
        ]
        port = helper.make_tensor_value_info(name, element, None if -2 in tensor.shape else sizes)
        (self.graph.input if is_input else self.graph.output).append(port)
        return name

    def _constant(self, index: int, tensor: Tensor, name: str) -> onnx.TensorProto:
        place = "input_desc", index, "const_value"
        if min(tensor.shape, default=0) < 0 or len(tensor.const_value) != math.prod(tensor.shape):
            raise self.bad(place, "it does not fill the shape")
        dtype = helper.tensor_dtype_to_np_dtype(TYPES[tensor.type].onnx)
        try:
            values = np.array(tensor.const_value, dtype)
        except (OverflowError, ValueError, TypeError):
            raise self.bad(place, "it does not fit the type") from None
        return numpy_helper.from_array(values.reshape(tensor.shape), name)

    def _bound(self, index: int, tensor: Tensor, free: list[str]) -> None:
        """A bound of -1 is none."""
        place = "input_desc", index, "shape_range"
        if tensor.shape_range and len(tensor.shape_range) != len(free):
            raise self.bad(place, "it needs one range for each -1")
        for name, (low, high) in zip(free, tensor.shape_range, strict=False):
            if 0 <= high < low:
                raise self.bad(place, f"[{low}, {high}] is no range")
            self.dims[name] = f"{max(low, 0)}..{'' if high < 0 else high}"

    def _attribute(self, index: int) -> tuple[str, Any]:
        attribute = self.operator.attr[index]
        self._expect_known(("attr", index, "type"), attribute.type, _ATTRIBUTE_TYPES)
        try:
            value = TypeAdapter(_ATTRIBUTE_TYPES[attribute.type]).validate_python(attribute.value)
            if attribute.type == "data_type":
                value = (TYPES | _BY_CODE)[str(value).lower().removeprefix("dt_")].onnx
            return attribute.name, value
        except (ValueError, KeyError):
            raise self.bad(("attr", index, "value"), f"it is no {attribute.type}") from None
