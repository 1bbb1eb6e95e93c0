"""Einsum, as a series of matrix products, each over the pair that leaves the smallest result."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.ops.matmul import matmul
from graphkiln.pipeline.ops.registry import lowering

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True, eq=False)
class _Operand:
    tensor: Tensor
    labels: Sequence[str]  # One for each axis, and none twice.

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """Put the axes in this order, with one of size 1 for each label that it lacks."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        x = self.tensor if order == sorted(order) else ir.transpose(self.tensor, order)
        lacking = [n for n, label in enumerate(labels) if label not in self.labels]
        return ir.unsqueeze(x, *lacking) if lacking else x

    def summed_to(self, wanted: Collection[str]) -> "_Operand":
        axes = [n for n, label in enumerate(self.labels) if label not in wanted]
        kept = [label for label in self.labels if label in wanted]
        return _Operand(ir.reduce_sum(self.tensor, axes), kept) if axes else self


@lowering("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    terms, result = _parse(equation, [x.rank for x in inputs])
    sizes = _sizes(inputs, terms)
    operands = [_operand(x, term, sizes) for x, term in zip(inputs, terms, strict=True)]

    def lasting(pair: Sequence[_Operand]) -> set[str]:
        others = (label for x in operands if x not in pair for label in x.labels)
        return {*result, *others} & {label for x in pair for label in x.labels}

    while len(operands) > 1:
        pairs = itertools.combinations(operands, 2)
        a, b = min(pairs, key=lambda pair: dims.typical_size(sizes[n] for n in lasting(pair)))
        product = _contract(a, b, lasting([a, b]), sizes)
        operands = [product, *(x for x in operands if x not in (a, b))]
    arranged = operands[0].summed_to(result).arranged(result)
    return ir.broadcast_to(arranged, [sizes[label] for label in result])


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Return the labels of each input and of the result. Those of an ellipsis are numbers."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    matches = [_TERM.fullmatch(text) for text in [*left.split(","), right]]
    *written, wanted = [match.groups("") for match in matches if match] or [("", "", "")]
    if not all(matches) or len(written) != len(ranks):
        raise Invalid(f"{equation!r} is not an equation for {len(ranks)} inputs")
    spans = [rank - len(head + tail) for rank, (head, _, tail) in zip(ranks, written, strict=True)]
    if any(span < 0 or (span and not term[1]) for span, term in zip(spans, written, strict=True)):
        raise Invalid(f"the equation {equation!r} does not fit inputs of the ranks {list(ranks)}")
    ellipsis = [str(n) for n in range(max(spans))]
    terms = [
        [*head, *ellipsis[len(ellipsis) - span :], *tail]
        for span, (head, _, tail) in zip(spans, written, strict=True)
    ]
    counts = Counter(label for term in terms for label in term if label not in ellipsis)
    if not arrow:
        return terms, [*ellipsis, *sorted(label for label, n in counts.items() if n == 1)]
    head, dots, tail = wanted
    if len(set(head + tail)) < len(head + tail) or not set(head + tail) <= counts.keys():
        raise Invalid(f"the result of {equation!r} repeats a letter, or has one that no input has")
    return terms, [*head, *(ellipsis if dots else ()), *tail]


def _sizes(inputs: Sequence[Tensor], terms: Sequence[Sequence[str]]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for x, term in zip(inputs, terms, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            (sizes[label],) = ir.broadcast_shapes((sizes.get(label, 1),), (size,))
    return sizes


def _operand(x: Tensor, term: Sequence[str], sizes: dict[str, Dim]) -> _Operand:
    """Take the diagonal where a label repeats, and leave out the axes that merely broadcast."""
    labels = list(dict.fromkeys(n for n, size in zip(term, x.shape, strict=True) if size != 1))
    shape = tuple(sizes[label] for label in labels)
    if shape == x.shape:
        return _Operand(x, labels)
    full = ir.broadcast_to(x, [sizes[n] if n in labels else 1 for n in term])
    view = ir.Map(shape, lambda *i: full[[i[labels.index(n)] if n in labels else 0 for n in term]])
    return _Operand(view, labels)


def _contract(a: _Operand, b: _Operand, lasting: set[str], sizes: dict[str, Dim]) -> _Operand:
    a, b = a.summed_to({*lasting, *b.labels}), b.summed_to({*lasting, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in lasting]
    inner = [label for label in a.labels if label not in lasting]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = [*batch, *rows, *columns]
    if not inner or not (rows or columns):  # No element is used twice, so loops are as fast.
        every = [*labels, *inner]
        return _Operand(a.arranged(every) * b.arranged(every), every).summed_to(labels)

    def matrices(x: _Operand, *sides: Sequence[str]) -> Tensor:
        merged = [dims.product(sizes[label] for label in side) for side in sides]
        arranged = x.arranged([*batch, *sides[0], *sides[1]])
        return ir.reshape(arranged, [*(sizes[label] for label in batch), *merged])

    product = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Operand(ir.reshape(product, [sizes[label] for label in labels]), labels)
