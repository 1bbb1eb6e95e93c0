"""What a single-operator file may say."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from onnx import TensorProto
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from graphkiln.atc.keys.config import Place


class Type(NamedTuple):
    code: int  # GraphEngine's.
    onnx: int


TYPES = {
    **dict.fromkeys(["float", "float32"], Type(0, TensorProto.FLOAT)),
    **dict.fromkeys(["float16", "fp16", "half"], Type(1, TensorProto.FLOAT16)),
    "int8": Type(2, TensorProto.INT8),
    "int32": Type(3, TensorProto.INT32),
    "uint8": Type(4, TensorProto.UINT8),
    "int16": Type(6, TensorProto.INT16),
    "uint16": Type(7, TensorProto.UINT16),
    "uint32": Type(8, TensorProto.UINT32),
    "int64": Type(9, TensorProto.INT64),
    "uint64": Type(10, TensorProto.UINT64),
    "double": Type(11, TensorProto.DOUBLE),
    "bool": Type(12, TensorProto.BOOL),
    **dict.fromkeys(["bfloat16", "bf16"], Type(27, TensorProto.BFLOAT16)),
}

# Each with GraphEngine's code. The blocked ones are Ascend's own, and split an axis in two.
PLAIN_FORMATS = {"NCHW": 0, "NHWC": 1, "ND": 2, "HWCN": 16, "NDHWC": 27, "NCDHW": 30}
BLOCKED_FORMATS = {"NC1HWC0": 3, "FRACTAL_Z": 4, "FRACTAL_NZ": 29, "NDC1HWC0": 32}
FORMATS = PLAIN_FORMATS | BLOCKED_FORMATS

ANY_RANK = [-2]

_Bound = Annotated[int, Field(ge=-1, lt=2**31)]


class _Section(BaseModel):
    # GraphEngine passes over unknown fields, and its other tools keep theirs in the same files.
    model_config = ConfigDict(extra="allow", str_strip_whitespace=True)


class Tensor(_Section):
    format: Annotated[str, StringConstraints(to_upper=True)]
    type: Annotated[str, StringConstraints(to_lower=True)]
    shape: list[Annotated[int, Field(ge=-2, lt=2**31)]]
    name: str = ""
    shape_range: list[tuple[_Bound, _Bound]] = []
    is_const: bool = False
    const_value: list[int | float] = []
    # These matter only to Ascend's own layouts, and to ops with several lists of inputs.
    origin_format: str = ""
    origin_shape: list[int] = []
    dynamic_input: str = ""

    @property
    def is_absent(self) -> bool:
        """Whether it stands for an optional tensor that is left out."""
        return self.format == "RESERVED"


class Attribute(_Section):
    name: str
    type: str
    value: Any


class Operator(_Section):
    """An element that has only a `compile_flag` is a setting for those after it."""

    op: str = ""
    name: str = ""
    input_desc: list[Tensor] = []
    output_desc: list[Tensor] = []
    attr: list[Attribute] = []
    compile_flag: int = 0

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.input_desc, *self.output_desc) if not each.is_absent]

    def sections(self) -> Iterator[tuple[Place, BaseModel]]:
        yield (), self
        for side in ("input_desc", "output_desc", "attr"):
            yield from (((side, n), section) for n, section in enumerate(getattr(self, side)))
