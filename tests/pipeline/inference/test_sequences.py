import numpy as np
import pytest

import graphkiln
from tests.ops_harness import check_sizes, model_of
from tests.support import build, normal

BODY = """
    rows = SplitToSequence<axis=1, keepdims=0>(x)
    last = SequenceAt(rows, -1)
    fewer = SequenceErase(rows, -2)
    more = SequenceInsert(fewer, last, 1)
    stacked = ConcatFromSequence<axis=-1, new_axis=1>(more)
    chunks = SplitToSequence<axis=-1>(x, 2)
    short = SequenceAt(chunks, 2)
    count = SequenceLength(chunks)
    none = SequenceEmpty()
    one = SequenceInsert(none, x)
    two = SequenceInsert(one, short)
    joined = ConcatFromSequence<axis=1>(two)
"""


@pytest.mark.parametrize("opset", [11, 18])
def test_sequences_of_known_length_need_no_framework(opset):
    newer = """uneven = SplitToSequence<axis=1>(x, [1, 4])
        wide = SequenceAt(uneven, 1)
        maybe = Optional(wide)
        there = OptionalHasElement(maybe)
        inner = OptionalGetElement(maybe)"""
    model = model_of("float[n,5] x", BODY + newer * (opset == 18), opset)
    check_sizes(model, {"n": 1}, {"n": 3})


def test_a_sequence_that_is_also_an_output_is_still_made():
    model = model_of("float[2,3] x", "rows = SplitToSequence(x)\n y = SequenceAt(rows, 1)")
    model.graph.output.add(name="rows")
    x = normal(2, 3)
    with build(model, fallback=True) as compiled:
        got = compiled.run({"x": x})
    np.testing.assert_array_equal(got["y"], x[1:])
    np.testing.assert_array_equal(got["rows"], x[:, None])


@pytest.mark.parametrize(("shape", "position"), [("n,3", "0"), ("2,3", "i"), ("2,3", "2")])
def test_an_unknown_length_or_position_is_left_to_the_framework(shape, position):
    body = f"rows = SplitToSequence(x)\n y = SequenceAt(rows, {position})"
    with pytest.raises(graphkiln.GraphKilnError, match="SequenceAt"):
        build(model_of(f"float[{shape}] x, int64 i", body))


def test_a_plain_sequence_is_an_optional_that_holds_itself():
    body = """rows = SequenceConstruct(x, x)
        same = OptionalGetElement(rows)
        joined = ConcatFromSequence<axis=0>(same)
        none = SequenceEmpty()
        there = OptionalHasElement(none)"""
    check_sizes(model_of("float[n,5] x", body, 18), {"n": 2})
