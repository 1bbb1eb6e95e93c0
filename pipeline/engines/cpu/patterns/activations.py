"""Recognises an activation function however a model spells it.

Pointwise nodes on one value and scalar constants are multiplied out to a polynomial in that value
and one nonlinear function. The order of the factors, and Mul against Div, then no longer matter.

Multiplying out moves roundings. That is harmless within a smooth activation, which no two runtimes
round alike. Elsewhere a Floor would show it, so an epilogue takes only what it rounds as the nodes
do: one factor and then one shift, and no division but by a power of two.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphkiln.pipeline.engines.cpu.patterns.exactness import is_power_of_two
from graphkiln.pipeline.engines.rule import needed_elsewhere, scalar_constant
from graphkiln.pipeline.graph.model import Node, Value
from graphkiln.pipeline.ops.epilogues import Activation, Epilogue
from graphkiln.runtime.description import NATIVE

_MOST_NODES = 12  # The tanh form of GELU takes nine.
_TOLERANCE = 1e-5  # Exporters round constants such as the square root of 2 differently.
_FLOAT_MAX = 3.4028234663852886e38


class _Function(NamedTuple):
    op: str
    argument: tuple[float, ...]  # Coefficients of the powers of x, from 0 to 3.
    alpha: float = 0.0
    beta: float = 0.0


_Term = tuple[int, _Function | None]  # A power of x, times a function.
_Polynomial = dict[_Term, float]

_ONE: _Term = (0, None)
_X: _Term = (1, None)
_PLAIN_X = (0.0, 1.0, 0.0, 0.0)
_ROOT = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS = {
    "Erf": (Activation.GELU, (0, math.sqrt(0.5), 0, 0)),
    "Tanh": (Activation.GELU_TANH, (0, _ROOT, 0, 0.044715 * _ROOT)),
}
_SMOOTH = (Activation.GELU, Activation.GELU_TANH, Activation.SILU)
_NAMED = {
    "Relu": Activation.RELU,
    "Clip": Activation.CLIP,
    "LeakyRelu": Activation.LEAKY_RELU,
    "Sigmoid": Activation.SIGMOID,
    "Tanh": Activation.TANH,
    "Gelu": Activation.GELU,
    "GeluTanh": Activation.GELU_TANH,
}


def match_activation(x: Value) -> tuple[list[Node], Epilogue] | None:
    """Return the longest run of nodes that are an epilogue of `x` and that alone need it."""
    known: dict[Value, _Polynomial] = {x: {_X: 1.0}}
    covers: list[Node] = []
    best, ending = None, 0  # The nodes from `ending` on follow the activation.
    while len(covers) < _MOST_NODES and (found := _next_node(x, known, covers)):
        node, known[node.output] = found
        covers.append(node)
        epilogue = _as_epilogue(known[node.output])
        if epilogue and _is_whole_activation(epilogue, covers):
            ending = len(covers)
        inner = [value for value in known if value is not node.output]
        closed = not needed_elsewhere(inner, covers)
        if epilogue and closed and _rounds_as_epilogue(covers[ending:]):
            best = list(covers), epilogue
    return best


def _is_whole_activation(epilogue: Epilogue, nodes: list[Node]) -> bool:
    """Tell whether the nodes spell an activation, with neither a factor nor a shift after it."""
    if epilogue.scale or epilogue.activation == Activation.IDENTITY:
        return False
    if epilogue.activation in (Activation.HARD_SIGMOID, Activation.HARD_SWISH):
        # With these numbers, which are MobileNet's, the corners stay exactly where they are.
        usual = np.float32(epilogue.alpha) == np.float32(1 / 6) and epilogue.beta == 0.5
        return usual or [node.op for node in nodes] in (["HardSigmoid"], ["HardSigmoid", "Mul"])
    return len(nodes) == 1 or epilogue.activation in _SMOOTH


def _rounds_as_epilogue(nodes: list[Node]) -> bool:
    """Tell whether nodes round at most for one factor, and then for one shift."""
    roundings = []
    for node in nodes:
        numbers = [n for value in node.reads if (n := scalar_constant(value)) is not None]
        if not numbers:
            return False
        if not (node.op in ("Mul", "Div") and is_power_of_two(numbers)):
            roundings.append("Add" if node.op == "Sub" else node.op)
    return roundings in ([], ["Mul"], ["Add"], ["Mul", "Add"])


def _next_node(
    x: Value, known: dict[Value, _Polynomial], covers: list[Node]
) -> tuple[Node, _Polynomial] | None:
    for node in (reader for value in known for reader in value.readers):
        if node in covers or node.engine != NATIVE or node.domain or len(node.results) != 1:
            continue
        operands = [known.get(value) or _constant(value) for value in node.inputs if value]
        alike = (node.output.shape, node.output.dtype) == (x.shape, x.dtype)
        if alike and operands and all(operands):
            result = _evaluate(node, [operand for operand in operands if operand])
            if result:
                return node, result
    return None


def _constant(value: Value) -> _Polynomial | None:
    number = scalar_constant(value)
    return None if number is None else {_ONE: number}


def _number(polynomial: _Polynomial) -> float | None:
    return polynomial[_ONE] if polynomial.keys() == {_ONE} else None


def _evaluate(node: Node, operands: list[_Polynomial]) -> _Polynomial | None:
    first, last = operands[0], operands[-1]
    number = _number(last)
    if node.op in ("Add", "Sub"):
        return _add(first, last, 1 if node.op == "Add" else -1)
    if node.op == "Mul":
        return _multiply(first, last)
    if node.op == "Div":
        return _multiply(first, {_ONE: 1 / number}) if number else None
    if node.op == "Pow" and number in (2, 3):
        square = _multiply(first, first)
        return _multiply(square, first) if square and number == 3 else square
    if node.op == "Max" and len(operands) == 2 and 0 in (number, _number(first)):
        return _apply("Relu", first if number == 0 else last)
    if node.op == "Clip":
        return _clip(node, first)
    attributes = node.attributes
    if node.op == "HardSigmoid":
        return _hard_sigmoid(first, attributes.get("alpha", 0.2), attributes.get("beta", 0.5))
    if node.op == "HardSwish":
        gate = _hard_sigmoid(first, 1 / 6, 0.5)
        return gate and _multiply(first, gate)
    if node.op == "Gelu":
        return _apply("GeluTanh" if attributes.get("approximate") == "tanh" else "Gelu", first)
    if node.op == "LeakyRelu":
        return _apply(node.op, first, attributes.get("alpha", 0.01))
    return _apply(node.op, first) if node.op in ("Relu", "Sigmoid", "Tanh", "Erf") else None


def _add(a: _Polynomial, b: _Polynomial, sign: int) -> _Polynomial | None:
    if a.keys() & b.keys():  # Merging like terms could hide a rounding, or infinity less itself.
        return None
    total = a | {term: sign * factor for term, factor in b.items()}
    return total if all(total.values()) else None  # Adding 0 drops the sign of a zero.


def _multiply(a: _Polynomial, b: _Polynomial) -> _Polynomial | None:
    product: _Polynomial = {}
    for (power, function), factor in a.items():
        for (other_power, other), other_factor in b.items():
            term = (power + other_power, function or other)
            if (function and other) or term in product or not factor * other_factor:
                return None
            product[term] = factor * other_factor
    return product


def _apply(op: str, argument: _Polynomial, alpha: float = 0, beta: float = 0) -> _Polynomial | None:
    if any(function or power > 3 for power, function in argument):
        return None
    coefficients = tuple(argument.get((power, None), 0.0) for power in range(4))
    return {(0, _Function(op, coefficients, alpha, beta)): 1.0}


def _hard_sigmoid(argument: _Polynomial, alpha: float, beta: float) -> _Polynomial | None:
    if not argument.keys() <= {_ONE, _X}:
        return None
    slope, offset = alpha * argument.get(_X, 0), alpha * argument.get(_ONE, 0) + beta
    return _apply("HardSigmoid", {_X: 1.0}, slope, offset)


def _clip(node: Node, argument: _Polynomial) -> _Polynomial | None:
    low, high = node.attributes.get("min", -_FLOAT_MAX), node.attributes.get("max", _FLOAT_MAX)
    if node.version >= 11:
        least, most = node.optional_input(1), node.optional_input(2)
        low = scalar_constant(least) if least else low
        high = scalar_constant(most) if most else high
    if low is None or high is None or not low <= high:
        return None
    if argument == {_X: 1.0} or low != 0 or not 0 < high < _FLOAT_MAX:
        return _apply("Clip", argument, low, high)
    gate = _hard_sigmoid(argument, 1 / high, 0)
    return gate and _multiply(gate, {_ONE: high})


def _as_epilogue(polynomial: _Polynomial) -> Epilogue | None:
    terms = dict(polynomial)
    shift = terms.pop(_ONE, 0.0)
    factors = list(terms.values())
    if not factors or not 1e-30 < abs(factors[0]) < 1e30 or not abs(shift) < 1e30:
        return None
    if len(terms) == 1:
        epilogue, scale = _single_term(*next(iter(terms))), factors[0]
    elif len(terms) == 2 and _X in terms and math.isclose(*factors, rel_tol=_TOLERANCE):
        epilogue, scale = _gelu(*next(term for term in terms if term != _X)), 2 * factors[0]
    else:
        return None
    if epilogue is None or (np.float32(scale) == 1 and not shift):
        return epilogue
    return replace(epilogue, scale=scale, shift=shift)


def _single_term(power: int, function: _Function | None) -> Epilogue | None:
    if function is None:
        return Epilogue() if power == 1 else None
    op, argument, alpha, beta = function
    if op == "HardSigmoid" and power <= 1:
        return Epilogue(Activation.HARD_SWISH if power else Activation.HARD_SIGMOID, alpha, beta)
    if op == "Sigmoid" and power == 1 and argument == (0, argument[1], 0, 0):
        return Epilogue(Activation.SILU, argument[1])
    if op in _NAMED and power == 0 and argument == _PLAIN_X:
        return Epilogue(_NAMED[op], alpha, beta)
    return None


def _gelu(power: int, function: _Function | None) -> Epilogue | None:
    """Match x times a function, as the second term of x + x erf(x / sqrt 2)."""
    if power != 1 or function is None or function.op not in _GELU_ARGUMENTS:
        return None
    activation, wanted = _GELU_ARGUMENTS[function.op]
    pairs = zip(function.argument, wanted, strict=True)
    same = all(math.isclose(have, want, rel_tol=_TOLERANCE) for have, want in pairs)
    return Epilogue(activation) if same else None
