"""Expressions for one element of a tensor."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from graphkiln.pipeline.codegen.ir.primitives import PRIMITIVES
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Atom, Dim, Expr, Variable
from graphkiln.pipeline.graph.dtypes import BOOL, INT64, Array, DType
from graphkiln.pipeline.graph.terms import Term

Number = float | Expr
"""Takes the type of the operand beside it."""


class Arithmetic:
    """The operators that scalars and tensors share. Operands must be of one type."""

    dtype: DType

    @classmethod
    def apply(cls, op: str, *operands: Any) -> Self:
        raise NotImplementedError

    def __add__(self, other: Self | Number) -> Self:
        return self.apply("add", self, other)

    def __radd__(self, other: float) -> Self:
        return self.apply("add", other, self)

    def __sub__(self, other: Self | Number) -> Self:
        return self.apply("subtract", self, other)

    def __rsub__(self, other: float) -> Self:
        return self.apply("subtract", other, self)

    def __mul__(self, other: Self | Number) -> Self:
        return self.apply("multiply", self, other)

    def __rmul__(self, other: float) -> Self:
        return self.apply("multiply", other, self)

    def __truediv__(self, other: Self | Number) -> Self:
        return self.apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Self:
        return self.apply("divide", other, self)

    def __neg__(self) -> Self:
        return self.apply("negate", self)

    def __abs__(self) -> Self:
        return self.apply("absolute", self)

    def __lt__(self, other: Self | Number) -> Self:
        return self.apply("less", self, other)

    def __le__(self, other: Self | Number) -> Self:
        return self.apply("less_equal", self, other)

    def __gt__(self, other: Self | Number) -> Self:
        return self.apply("less", other, self)

    def __ge__(self, other: Self | Number) -> Self:
        return self.apply("less_equal", other, self)

    def __and__(self, other: Self | Number) -> Self:
        return self.apply("and", self, other)

    def __or__(self, other: Self | Number) -> Self:
        return self.apply("or", self, other)

    def __xor__(self, other: Self | Number) -> Self:
        return self.apply("xor", self, other)

    def __invert__(self) -> Self:
        return self ^ (-1 if self.dtype.kind == "int" else self.dtype.limits[1])


class Scalar(Term, Arithmetic):
    """Its first argument is its type."""

    @classmethod
    def apply(cls, op: str, *operands: Any) -> Any:
        # The condition of `where` stands apart from the operands that share a type.
        head, rest = (operands[:1], operands[1:]) if op == "where" else ((), operands)
        types = {operand.dtype for operand in rest if isinstance(operand, Scalar)}
        if len(types) != 1:
            raise TypeError(f"{op} needs operands of one type, not {sorted(map(str, types))}")
        dtype = types.pop()
        if dtype.wide is not dtype and op != "where":
            raise TypeError(f"{op} needs {dtype} widened first")
        values = [scalar(operand, dtype) for operand in rest]
        return Apply.simplified(BOOL if PRIMITIVES[op].compares else dtype, op, *head, *values)

    def cast(self, dtype: DType) -> "Scalar":
        if dtype is self.dtype:
            return self
        # A narrow type converts only to and from its wide one.
        between = self.dtype.wide if self.dtype.wide is not self.dtype else dtype.wide
        if between not in (self.dtype, dtype):
            return self.cast(between).cast(dtype)
        return Cast.simplified(dtype, self)

    def __bool__(self) -> bool:
        raise TypeError("A scalar's value is not known at compile time")


class Literal(Scalar):
    """`Literal(dtype, bytes)`: held as bytes, so that NaN equals itself and 0.0 is not -0.0."""

    data: bytes

    def derive(self) -> None:
        self.dtype, self.data = self.args

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype.numpy).reshape(())


class Position(Scalar):
    """`Position(INT64, dim)`: a size or an index, as a value."""

    dim: Expr

    def derive(self) -> None:
        self.dtype, self.dim = self.args

    @classmethod
    def simplified(cls, *args: Any) -> Scalar:
        return scalar(args[1], INT64)


class Apply(Scalar):
    """`Apply(dtype, primitive, *operands)`."""

    op: str
    operands: list[Scalar]

    def derive(self) -> None:
        self.dtype, self.op, *self.operands = self.args

    @classmethod
    def simplified(cls, *args: Any) -> Any:
        dtype, op, *operands = args
        if op == "where" and isinstance(operands[0], Literal):
            return operands[1] if operands[0].array else operands[2]
        if all(isinstance(operand, Literal) for operand in operands):
            with np.errstate(all="ignore"):
                return literal(PRIMITIVES[op].numpy(*[o.array for o in operands]), dtype)
        return cls(*args)


class Conversion(Scalar):
    operand: Scalar

    def derive(self) -> None:
        self.dtype, self.operand = self.args


class Cast(Conversion):
    """`Cast(dtype, operand)`."""

    @classmethod
    def simplified(cls, *args: Any) -> Scalar:
        dtype, operand = args
        return literal(operand.array, dtype) if isinstance(operand, Literal) else cls(*args)


class Bitcast(Conversion):
    """`Bitcast(dtype, operand)`: the same bits, as another type of that size."""


class Reduce(Scalar):
    """`Reduce(dtype, primitive, body, *variables)`: a reduction nested in a fused loop."""

    op: str
    body: Scalar
    loops: tuple[Variable, ...]

    def derive(self) -> None:
        self.dtype, self.op, self.body, self.loops = *self.args[:3], self.args[3:]
        self.variables -= set(self.loops)

    def rebuild(self, change: Callable[[Any], Any]) -> Any:
        return Reduce(self.dtype, self.op, change(self.body), *self.loops)


class Lookup(Atom):
    """`Lookup(scalar, size)`: a value used as an index, clamped so that it is always safe."""

    value: Scalar
    size: Dim

    def measure(self) -> tuple[int, int, int]:
        self.value, self.size = self.args
        return 0, max(dims.high(self.size) - 1, 0), 0

    def bounds(self, upper: bool) -> list[Dim]:
        return [self.size - 1 if upper else 0]

    @classmethod
    def simplified(cls, *args: Any) -> Dim:
        value, size = args
        if size == 1:
            return 0
        if isinstance(value, Literal | Position):
            index = int(value.array) if isinstance(value, Literal) else value.dim
            return dims.clamp(index, 0, size - 1)
        return cls(*args)


def literal(value: Any, dtype: DType) -> Literal:
    with np.errstate(all="ignore"):
        return Literal(dtype, np.asarray(value).astype(dtype.numpy).tobytes())


def scalar(value: Scalar | Number, dtype: DType) -> Scalar:
    """Make a number, a size or an index into a scalar."""
    if isinstance(value, Scalar):
        return value
    if isinstance(value, Expr):
        return Position(INT64, value).cast(dtype)
    return literal(value, dtype)


def identity(op: str, dtype: DType) -> Literal:
    """Return the value that a reduction starts from."""
    if op in ("add", "multiply"):
        return literal(op == "multiply", dtype)
    least, most = (-np.inf, np.inf) if dtype.is_float else dtype.limits
    return literal(least if op == "maximum" else most, dtype)
