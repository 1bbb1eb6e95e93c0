import numpy as np
import pytest

from graphkiln.runtime.errors import BuildError
from tests.support import build, check, normal, parse, random_feeds

THROUGH_TEXT = """g (int64[N] x) => (int64[N] y) {
    [negate] minus = Neg (x)
    [write] text = Cast <to = 8> (minus)
    [read] back = Cast <to = 7> (text)
    [square] y = Mul (back, back)
}"""


def engines(gear):
    return {placement.node: placement.engine for placement in gear.placements}


def test_a_refused_node_goes_to_the_framework_with_the_reason():
    model = parse(THROUGH_TEXT)
    gear = check(model, random_feeds(model, N=20), fallback=True)
    assert list(engines(gear).values()) == ["native", "framework", "framework", "native"]
    assert gear.placements[2].refusals == ("native: 'text' is of the type string",)


def test_without_fallback_every_node_that_needs_it_is_listed():
    with pytest.raises(BuildError, match=r"(?s)2 of the model's nodes.*'write'.*'read'") as error:
        build(parse(THROUGH_TEXT))
    assert "--no-fallback" in error.value.hint


def test_an_operator_that_no_engine_knows_is_refused_with_each_reason():
    model = parse("g (float[4] x) => (float[4] y) { [odd] y = my.Odd (x) }", domains=["my"])
    with pytest.raises(BuildError, match=r"'odd'.*no native lowering.*ONNX Runtime says") as error:
        build(model, fallback=True)
    assert "custom_op_libraries" in error.value.hint


DATA_SHAPED = """g (float[N,4] x, int64[2] target) => (float[?,?] y) {
    [first] a = Tanh (x)
    [shaper] b = Reshape (a, target)
    [last] y = Softmax (b)
}"""


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, "nnn"),
        ({"pin": {"first": "framework"}}, "fnn"),
        ({"pin": {"shaper": "framework"}}, "nfn"),
        ({"exclude_engines": ["native"]}, "fff"),
        ({"exclude_engines": ["native"], "pin": {"last": "native"}}, "ffn"),
    ],
)
def test_pins_and_exclusions_move_nodes_and_keep_results(options, wanted):
    feeds = [{"x": normal(6, 4), "target": np.array(shape)} for shape in ([3, 8], [-1, 2], [0, 4])]
    gear = check(parse(DATA_SHAPED), *feeds, fallback=True, options=options)
    assert "".join(engine[0] for engine in engines(gear).values()) == wanted


def test_a_pin_that_its_engine_refuses_is_an_error():
    with pytest.raises(BuildError, match=r"'first'.*host: 'x' may have more than 8 elements"):
        build(parse(DATA_SHAPED), options={"pin": {"first": "host"}})


def test_small_arithmetic_on_shapes_and_small_inputs_moves_to_the_host():
    model = parse(
        """g (float[N,4] x, int64[2] extra, int64[1] shared) => (float[?,?] y, int64[?] z) {
            [measure] shape = Shape (x)
            [grow] larger = Add (shape, extra)
            [fill] zeros = ConstantOfShape (larger)
            [exp] y = Exp (zeros)
            [wide] z = Mul (nine, shared)
        }""",
        nine=np.arange(9),
    )
    feeds = {"x": normal(3, 4), "extra": np.array([1, 2]), "shared": np.array([5])}
    gear = check(model, feeds)
    assert [node for node, engine in engines(gear).items() if engine == "host"] == [
        "measure",
        "grow",
    ]
    assert [port.name for port in gear.inputs if port.host_only] == ["extra"]
    without = check(model, feeds, options={"exclude_engines": ["host"]})
    assert set(engines(without).values()) == {"native"}
    assert not any(port.host_only for port in without.inputs)


def test_random_operators_stay_off_the_host():
    model = parse("""g (int64[2] x) => (float[2] y) {
        [draw] y = RandomUniformLike <dtype = 1> (x)
    }""")
    assert engines(build(model).description.gears[0]) == {"draw": "native"}
