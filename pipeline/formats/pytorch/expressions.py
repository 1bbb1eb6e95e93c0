"""Telling arithmetic on sizes from other Python, in the texts that PyTorch would evaluate."""

import ast
import re
from collections.abc import Callable

_ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load, ast.Call, ast.keyword),
)
_SYMBOL = r"[a-z]{1,3}[0-9]+"
_SYMPY_NAMES = re.compile(
    rf"{_SYMBOL}|Symbol|Integer|Rational|Float|Add|Mul|Pow|Mod|Max|Min|Abs|floor|ceiling|(int_)?oo"
    r"|true|false|And|Or|Not|Eq|Ne|[LG][te]|Equality|Unequality|(Strict)?(Less|Greater)Than"
    r"|Piecewise|ExprCondPair|Where|Identity|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|PythonMod"
    r"|ModularIndexing|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|[LR]Shift"
    r"|PowByNatural|FloatPow|IsNonOverlappingAndDenseIndicator|OpaqueUnaryFn_[a-z0-9]+"
)
_SYMPY_TEXTS = {"Symbol": _SYMBOL, "Float": r"[-+.0-9e]+"}
_GUARD_NAMES = re.compile("L|math|torch|min|max|abs|round|int|float|len|inf")
_GUARD_ATTRIBUTES = re.compile(
    r"size|stride|storage_offset|_?sym_\w+|floor|ceil|trunc|sqrt|log2|isnan|inf"
)


def is_plain_size(text: str) -> bool:
    """SymPy evaluates the texts inside an expression too, so only two functions may have one."""
    texts: set[ast.AST] = set()

    def allows(node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Name(function), [ast.Constant(str(value)) as first]):
                texts.add(first)
                return function in _SYMPY_TEXTS and bool(
                    re.fullmatch(_SYMPY_TEXTS[function], value)
                )
            case ast.Name(name):
                return bool(_SYMPY_NAMES.fullmatch(name))
            case ast.Constant(value):
                return isinstance(value, int | float) or node in texts
        return isinstance(node, _ARITHMETIC)

    return _consists_of(text, allows)


def is_plain_guard(text: str) -> bool:
    """Guards are dropped, not evaluated. This only tells whether one was meant to do harm."""

    def allows(node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                return bool(_GUARD_NAMES.fullmatch(name))
            case ast.Call(ast.Attribute(attr=method)):
                return bool(_GUARD_ATTRIBUTES.fullmatch(method))
        return isinstance(node, (*_ARITHMETIC, ast.Attribute, ast.Subscript, ast.Constant))

    return _consists_of(text, allows)


def _consists_of(text: str, allows: Callable[[ast.AST], bool]) -> bool:
    if not text.isprintable() or "#" in text:  # SymPy joins lines, and so would parse it otherwise.
        return False
    try:
        return all(map(allows, ast.walk(ast.parse(text, mode="eval"))))
    except (SyntaxError, MemoryError):
        return False
