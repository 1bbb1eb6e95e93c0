"""Checks many operators with one compilation: a model is only its inputs and its lines."""

import re

import numpy as np
import pytest

import graphkiln
from tests import support


def model_of(inputs, body, opset=20, **constants):
    """Make a model whose outputs are all the results that no later line reads.

    A list such as `[1, 2]` or `[0.5]` among a node's inputs stands for a constant vector, and a
    bare number for a scalar.
    """

    def name_constant(match):
        value = np.array(eval(match[0], {"inf": np.inf}))
        constants[name := f"k{len(constants)}"] = value.astype(
            np.float32 if value.dtype.kind == "f" else np.int64
        )
        return name

    def name_constants(call):
        return re.sub(r"\[[^\]]*\]|(?<![\w.])-?\d[\d.e]*", name_constant, call[0])

    body = re.sub(r"\(.*\)$", name_constants, body, flags=re.MULTILINE)
    model = support.parse(f"g ({inputs}) => () {{ {body} }}", opset, **constants)
    read = {name for node in model.graph.node for name in node.input}
    for node in model.graph.node:
        for name in node.output:
            if name and name not in read:
                model.graph.output.add(name=name)
    return model


def lines(template, cases):
    """Repeat a node for each case, which fills its braces, with a result of its own."""
    filled = (template.format(*(c if isinstance(c, tuple) else [c])) for c in cases)
    names = ((re.sub(r"\W+", "_", text), text) for text in filled)
    return "".join(f"{name}{n} = {text}\n" for n, (name, text) in enumerate(names))


def check_sizes(model, *sizes, **keywords):
    """Compare with ONNX Runtime at each set of free dimensions, from one compiled file."""
    return support.check(model, *(support.random_feeds(model, **s) for s in sizes), **keywords)


def assert_fails(compiled, feeds, message):
    with pytest.raises(graphkiln.GraphKilnError, match=message):
        compiled.run(feeds)
