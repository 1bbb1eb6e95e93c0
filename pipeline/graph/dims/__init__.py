"""Symbolic integers, for shapes and for loop indices alike.

A `Dim` is a Python int or a polynomial over atoms, kept in a normal form. There is no remainder
atom: `a % b` is `a - b * (a // b)`, so that splitting an index and joining it again cancels.
A condition is a Dim too, and holds when it is not negative.
"""

from graphkiln.pipeline.graph.dims.functions import (
    Broadcast,
    FloorDiv,
    Holds,
    Max,
    Min,
    ceil_div,
    choose,
    clamp,
    equals,
    floor_divide,
    holds,
    maximum,
    minimum,
)
from graphkiln.pipeline.graph.dims.polynomials import (
    Atom,
    Dim,
    Expr,
    Shape,
    Sum,
    Symbol,
    Variable,
    coefficient,
    describe,
    high,
    low,
    product,
    static,
    symbols_in,
    terms_of,
    total,
    typical,
    typical_size,
    typical_within,
)
from graphkiln.pipeline.graph.dims.proofs import proves

MAX_SIZE = 2**31 - 1
"""The most that a free dimension may be."""
