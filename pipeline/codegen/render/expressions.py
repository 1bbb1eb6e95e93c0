"""C for one term, given the C of its operands."""

import math
from collections.abc import Callable
from typing import Any

from graphkiln.pipeline.codegen.ir.primitives import PRIMITIVES
from graphkiln.pipeline.codegen.ir.scalars import Apply, Bitcast, Cast, Literal, Lookup, Position
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dtypes import BOOL, FLOAT32, FLOAT64, DType
from graphkiln.pipeline.graph.terms import Term

Operands = Callable[[Any], str]


def c_type(dtype: DType) -> str:
    """Booleans are bytes, and narrow types are their bits."""
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype is FLOAT32 else "double"
    signed = dtype.kind == "int" and dtype.wide is dtype
    return f"{'' if signed else 'u'}int{8 * dtype.size}_t"


def c_integer(number: int) -> str:
    wrapped = (number + 2**63) % 2**64 - 2**63
    if wrapped == -(2**63):
        return "(-__INT64_MAX__ - 1)"
    text = str(wrapped) if abs(wrapped) < 2**31 else f"{wrapped}LL"
    return f"({text})" if wrapped < 0 else text


def c_float(number: float, suffix: str = "") -> str:
    if math.isnan(number):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(number):
        return f"({'-' * (number < 0)}__builtin_inf{suffix}())"
    return f"({number.hex()}{suffix})"


def c_literal(literal: Literal) -> str:
    dtype = literal.dtype
    if dtype in (FLOAT32, FLOAT64):
        return c_float(float(literal.array), "f" * (dtype is FLOAT32))
    return f"({c_type(dtype)}){c_integer(int.from_bytes(literal.data, 'little'))}"


def c_primitive(op: str, dtype: DType, operands: list[str]) -> str:
    primitive = PRIMITIVES[op]
    template = (primitive.c_float if dtype.is_float else None) or primitive.c
    return template.format(*operands, f="f" * (dtype is FLOAT32))


def c_term(term: Term, of: Operands) -> str:
    """Each operand's C must be a name, a literal or in parentheses."""
    match term:
        case Apply():
            return c_primitive(term.op, term.operands[-1].dtype, list(map(of, term.operands)))
        case Cast():
            return _cast(of(term.operand), term.operand.dtype, term.dtype)
        case Bitcast():
            return f"__builtin_bit_cast({c_type(term.dtype)}, {of(term.operand)})"
        case Position():
            return of(term.dim)
        case dims.Sum():
            products = (
                " * ".join([*map(of, atoms), *[c_integer(n)] * (n != 1 or not atoms)])
                for atoms, n in reversed(term.terms)
            )
            return " + ".join(products)
        case dims.FloorDiv():
            a, b = term.args
            if dims.low(b) > 0 and dims.proves(a):
                return f"(int64_t)((uint64_t){of(a)} / {of(b)})"
            return f"kiln_floor_divide({of(a)}, {of(b)})"
        case dims.Min() | dims.Max():
            a, b = map(of, term.args)
            return f"{a} {'<' if isinstance(term, dims.Min) else '>'} {b} ? {a} : {b}"
        case dims.Holds():
            return f"{of(term.args[0])} >= 0"
        case dims.Broadcast():
            *others, last = map(of, term.args)
            return "".join(f"{size} != 1 ? {size} : " for size in others) + last
        case Lookup():
            return f"kiln_clamp_index({of(term.value)}, {of(term.size)})"
    raise TypeError(f"No C for {type(term).__name__}")


def _cast(operand: str, source: DType, dtype: DType) -> str:
    if source.wide is not source:
        return f"kiln_from_{source.name}({operand})"
    if dtype.wide is not dtype:
        return f"kiln_to_{dtype.name}({operand})"
    if dtype is BOOL:
        return f"{operand} != 0"
    # Going through a wider signed integer makes small types wrap, as NumPy's do.
    through = "(int32_t)" if dtype.bits < 32 else "(int64_t)" if dtype.name == "uint32" else ""
    return f"({c_type(dtype)}){through if source.is_float else ''}{operand}"
