import pytest

from graphkiln.pipeline.graph.signature import Declared, Signature
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.options.stage import find_faults
from graphkiln.pipeline.request.faults import OptionsError
from graphkiln.pipeline.request.shapes import resolve_gears
from graphkiln.runtime.description import FreeDimension

TEXT = {"ids": ("batch", "length"), "mask": ("batch", "length")}


def gears(inputs, **options):
    ports = tuple(Declared(name, "float32", shape) for name, shape in inputs.items())
    signature = Signature(ports, (), frozenset(inputs), frozenset())
    return resolve_gears(signature, parse_options(options))


def test_a_free_dimension_stays_free_and_an_unnamed_one_gets_its_own_name():
    [gear] = gears({"x": (None, 3, None), "y": ("x_0",), "z": None})
    assert gear.inputs == {"x": ("x_0_", 3, "x_2"), "y": ("x_0",), "z": None}
    assert [free.name for free in gear.dimensions] == ["x_0_", "x_2", "x_0"]


def test_a_shape_binds_its_names_in_the_other_inputs():
    [gear] = gears(TEXT, shapes={"ids": [2, -1]})
    assert gear.inputs == {"ids": (2, "length"), "mask": (2, "length")}


def test_a_shape_may_rename_or_bound_a_dimension_and_give_a_rank():
    [gear] = gears({**TEXT, "z": None}, shapes={"ids": "n,1..64", "z": "n,-1"}, dims={"n": 3})
    assert gear.inputs == {"ids": (3, "length"), "mask": (3, "length"), "z": (3, "z_1")}
    assert gear.dimensions == (FreeDimension("length", 1, 64), FreeDimension("z_1"))


def test_lists_multiply_and_gears_go_together():
    multiplied = gears(TEXT, dims={"length": [8, 16], "batch": [1, 2]})
    assert [gear.inputs["ids"] for gear in multiplied] == [(1, 8), (1, 16), (2, 8), (2, 16)]
    paired = gears(TEXT, gears=[{"batch": 1, "length": 8}, {"batch": 2, "length": 16}])
    assert [gear.inputs["ids"] for gear in paired] == [(1, 8), (2, 16)]


def test_a_fixed_size_is_replaced_only_on_request():
    with pytest.raises(OptionsError, match="dimension 0 is fixed at 1"):
        gears({"x": (1, 3)}, shapes={"x": [4, 3]})
    assert gears({"x": (1, 3)}, shapes={"x": [4, 3]}, override_shapes=True)[0].inputs["x"] == (4, 3)


def test_an_input_may_be_named_by_position_or_without_its_tensorflow_index():
    [gear] = gears({"a:0": (None,), "b:0": (None,)}, shapes={"a": [2], "#1": [3]})
    assert gear.inputs == {"a:0": (2,), "b:0": (3,)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"id": [1, 8]}}, "no input 'id'.*Did you mean 'ids'"),
        ({"shapes": {"ids": [1, 8], "#0": [2, 8]}}, "'ids' is given two shapes"),
        ({"shapes": {"ids": [8]}}, "has 1 dimensions"),
        ({"dims": {"lenght": 8}}, "no free dimension 'lenght'.*Did you mean 'length'"),
        ({"shapes": {"ids": [1, 8]}, "dims": {"batch": 2}}, "'batch' is 1 in the shape of 'ids'"),
        ({"shapes": {"ids": [1, "1..8"]}, "dims": {"length": 9}}, r"both 9 and 1\.\.8"),
        ({"shapes": {"ids": [1, "1..8"]}, "dims": {"length": "9..20"}}, "do not meet"),
        ({"shapes": {"ids": [1, 8], "mask": [1, 9]}}, "is 8 in 'ids' but 9 in 'mask'"),
        ({"gears": [{"batch": 1}, {"length": 2}]}, "different dimensions"),
        ({"gears": [{"batch": 1}, {"batch": 1}]}, "twice"),
        ({"dims": {"batch": list(range(99)), "length": list(range(99))}}, "9801 gears"),
    ],
)
def test_shapes_that_cannot_hold_are_refused(options, message):
    with pytest.raises(OptionsError, match=f"(?s){message}"):
        gears({**TEXT, "types": ("batch", "length")}, **options)


def test_a_node_given_as_an_output_is_answered_with_its_result():
    signature = Signature((), (), frozenset(["r"]), frozenset(["relu"]), {"relu": ("r",)})
    [fault] = find_faults(signature, parse_options({"outputs": "relu"}))
    assert str(fault) == "'relu' is a node, not a tensor. Give its result: r."
