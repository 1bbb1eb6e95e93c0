"""The element types that can lie in native memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # NumPy's, or ml_dtypes'.
    code: int  # ONNX's.
    kind: Literal["bool", "int", "uint", "float"]
    bits: int

    @property
    def size(self) -> int:
        """Bytes in memory. Types of under 8 bits take a byte each."""
        return max(self.bits // 8, 1)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def wide(self) -> "DType":
        """The type that arithmetic is done in. Narrower ones are only moved and converted."""
        if self.is_float:
            return self if self.bits >= 32 else FLOAT32
        return self if self.bits >= 8 else INT8 if self.kind == "int" else UINT8

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest finite value."""
        if self.kind == "bool":
            return 0, 1
        if self.is_float:
            info = ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]
            return float(info.min), float(info.max)
        least = -(2 ** (self.bits - 1)) if self.kind == "int" else 0
        return least, least + 2**self.bits - 1

    def __repr__(self) -> str:
        return self.name


BOOL = DType("bool", TensorProto.BOOL, "bool", 8)
INT8 = DType("int8", TensorProto.INT8, "int", 8)
INT16 = DType("int16", TensorProto.INT16, "int", 16)
INT32 = DType("int32", TensorProto.INT32, "int", 32)
INT64 = DType("int64", TensorProto.INT64, "int", 64)
UINT8 = DType("uint8", TensorProto.UINT8, "uint", 8)
UINT16 = DType("uint16", TensorProto.UINT16, "uint", 16)
UINT32 = DType("uint32", TensorProto.UINT32, "uint", 32)
UINT64 = DType("uint64", TensorProto.UINT64, "uint", 64)
FLOAT16 = DType("float16", TensorProto.FLOAT16, "float", 16)
BFLOAT16 = DType("bfloat16", TensorProto.BFLOAT16, "float", 16)
FLOAT32 = DType("float32", TensorProto.FLOAT, "float", 32)
FLOAT64 = DType("float64", TensorProto.DOUBLE, "float", 64)

_ALL = (
    *(BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64),
    *(FLOAT16, BFLOAT16, FLOAT32, FLOAT64),
    DType("int4", TensorProto.INT4, "int", 4),
    DType("uint4", TensorProto.UINT4, "uint", 4),
    DType("int2", TensorProto.INT2, "int", 2),
    DType("uint2", TensorProto.UINT2, "uint", 2),
    DType("float8_e4m3fn", TensorProto.FLOAT8E4M3FN, "float", 8),
    DType("float8_e4m3fnuz", TensorProto.FLOAT8E4M3FNUZ, "float", 8),
    DType("float8_e5m2", TensorProto.FLOAT8E5M2, "float", 8),
    DType("float8_e5m2fnuz", TensorProto.FLOAT8E5M2FNUZ, "float", 8),
    DType("float8_e8m0fnu", TensorProto.FLOAT8E8M0, "float", 8),
    DType("float6_e2m3fn", TensorProto.FLOAT6E2M3, "float", 6),
    DType("float6_e3m2fn", TensorProto.FLOAT6E3M2, "float", 6),
    DType("float4_e2m1fn", TensorProto.FLOAT4E2M1, "float", 4),
)
BY_CODE = {dtype.code: dtype for dtype in _ALL}
BY_NAME = {dtype.name: dtype for dtype in _ALL}


def raw_bytes(array: Array) -> memoryview:
    """Return an array's bytes in row-major order, without a copy where they already lie so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
