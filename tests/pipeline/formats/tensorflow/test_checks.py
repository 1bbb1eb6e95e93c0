"""Assert, CheckNumerics and EnsureShape fail the same runs as they do in TensorFlow."""

import numpy as np
import pytest

from graphkiln import GraphKilnError
from graphkiln.runtime.frameworks.tensorflow import open_session
from tests.support import assert_same
from tests.tensorflow_harness import build, functions, graph_of, tf, v1

GOOD, NEGATIVE, NAN = np.float32([[1, 2, 3], [1, -2, 3], [1, np.nan, 3]])
SHORT, HUGE = np.float32([1, 2]), np.float32([1, 200, 3])


def positive(x):
    return tf.Assert(tf.reduce_all(x > 0), ["x is not positive:", x])


def after(check, y):
    with tf.control_dependencies([check]):
        return tf.identity(y)


def in_branch(x):
    return tf.cond(x[0] > 0, lambda: after(positive(x), x + 1), lambda: x - 1)


def in_unread_branch(x):
    def never():
        return after(tf.raw_ops.Assert(condition=False, data=['"100%" wrong\n']), x)

    return after(tf.cond(x[1] > 0, lambda: x, never), x * 2)


def in_body(x):
    def body(n, y):
        return n + 1, after(tf.debugging.check_numerics(tf.exp(y), "grown"), y + 1)

    return tf.while_loop(lambda n, _: n < 3, body, (0, x))[1]


def in_condition(x):
    loop = tf.while_loop(lambda y: after(positive(y), y[0] < 5), lambda y: [y + 1], [x])
    return after(loop[0], x * 2)


def in_map(x):
    return tf.map_fn(lambda y: tf.cond(y < 9, lambda: after(positive(y), y * 2), lambda: y), x)


def in_case(x):
    ways = [lambda: x, lambda: after(positive(x), x + 1), lambda: x - 1]
    return tf.switch_case(tf.cast(x[0], tf.int32), ways)


def beside_state(x):
    def body(n, y):
        return n + 1, after(tf.print(n, output_stream="file:///dev/null"), after(positive(y), y))

    return tf.while_loop(lambda n, _: n < 2, body, (0, x))[1]


def in_function(x):
    @tf.function(autograph=False)
    def inner(y):
        positive(y)  # Nothing waits for it but the function's end.
        return y * 2

    return inner(x)


CASES = {
    "assert": (lambda x: after(positive(x), x + 1), NEGATIVE, "x is not positive"),
    "sizes": (lambda x: after(positive(x), tf.rank(x)), NEGATIVE, "x is not positive"),
    "constant": (lambda x: after(positive(x), tf.constant(7.0)), NEGATIVE, "x is not positive"),
    "numerics": (lambda x: tf.debugging.check_numerics(x, "logits") * 2, NAN, "NaN.*logits"),
    "half": (lambda x: tf.debugging.check_numerics(tf.cast(x, "half") * 512, "h"), HUGE, "NaN"),
    "measured": (lambda x: tf.shape(tf.debugging.check_numerics(x, "m")), NAN, "NaN"),
    "shape": (lambda x: tf.ensure_shape(x, [3]) + 1, SHORT, r"shape is not \[3\]"),
    "unread shape": (lambda x: after(tf.ensure_shape(x[None], [None, 3]), x), SHORT, "shape"),
    "branch": (in_branch, NEGATIVE, "x is not positive"),
    "unread branch": (in_unread_branch, NEGATIVE, '"100%" wrong'),
    "body": (in_body, HUGE, "NaN.*grown"),
    "condition": (in_condition, NEGATIVE, "x is not positive"),
    "map": (in_map, NEGATIVE, "x is not positive"),
    "case": (in_case, NEGATIVE, "x is not positive"),
    "function": (in_function, NEGATIVE, "x is not positive"),
}


def as_graph(model, version):
    def make():
        tf.identity(model(v1.placeholder(tf.float32, [None], "x")), "y")

    if version == 1:
        return graph_of(make)
    with tf.Graph().as_default() as graph:
        make()
    return graph.as_graph_def()


def agree(graph, bad, message, **keywords):
    """Compare a good run, a bad one, and then a good one again."""
    options = {"outputs": ["y"], **keywords.pop("options", {})}
    with open_session(1, optimise=False) as session:
        tf.graph_util.import_graph_def(graph, name="")
        wanted = {"y:0": np.asarray(session.run("y:0", {"x:0": GOOD}))}
        with pytest.raises(tf.errors.InvalidArgumentError):
            session.run("y:0", {"x:0": bad})
    with build(graph, options=options, **keywords) as model:
        assert_same(model.run({"x": GOOD}), wanted)
        with pytest.raises(GraphKilnError, match=message):
            model.run({"x": bad})
        assert_same(model.run({"x": GOOD}), wanted)
        return model.description


@pytest.mark.parametrize("case", CASES)
def test_a_check_fails_the_run_that_breaks_it(case):
    model, bad, message = CASES[case]
    agree(as_graph(model, 2), bad, message)


@pytest.mark.parametrize("case", ["assert", "branch", "unread branch", "body", "condition"])
def test_so_it_does_in_version_1s_control_flow(case):
    model, bad, message = CASES[case]
    agree(as_graph(model, 1), bad, message)


@pytest.mark.parametrize("case", ["assert", "unread shape", "unread branch", "body", "condition"])
def test_so_it_does_when_tensorflow_runs_the_nodes(case):
    model, bad, message = CASES[case]
    options = {"exclude_engines": ["native"]}
    message = f"{message}|grown|wrong|not compatible"
    assert functions(agree(as_graph(model, 2), bad, message, options=options, fallback=True))


def test_so_it_does_in_a_loop_with_state():
    agree(as_graph(beside_state, 2), NEGATIVE, "x is not positive", fallback=True)


@pytest.mark.parametrize("precision", ["int8", "mixed_fp16"])
def test_so_it_does_with_gears_and_narrow_weights(precision):
    def model(x):
        return after(positive(x), x[:, None] @ tf.ones([1, 64]))

    keywords = {"precision": precision, "dims": {"x_0": [2, 3]}}
    agree(as_graph(model, 2), NEGATIVE, "x is not positive", **keywords)


def test_a_check_in_a_branch_that_is_not_taken_does_not_run():
    with build(as_graph(in_branch, 2), options={"outputs": ["y"]}) as model:
        assert_same(model.run({"x": -GOOD}), {"y:0": -GOOD - 1})


def test_a_check_that_the_shapes_settle_costs_nothing():
    def model(x):
        return after(v1.assert_equal(tf.size(x), 3), tf.ensure_shape(x, [3]) + 1)

    with build(as_graph(model, 2), shapes={"x": [3]}, options={"outputs": ["y"]}) as compiled:
        assert len(compiled.description.gears[0].tasks) == 1


def test_a_run_that_fails_a_check_leaves_a_table_as_it_was():
    def model(x):
        types = {"key_dtype": tf.int64, "value_dtype": tf.float32}
        table, key = tf.raw_ops.MutableHashTableV2(**types), tf.constant([0], tf.int64)
        last = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=key, default_value=0.0)
        with tf.control_dependencies([last, positive(x)]):
            insert = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=key, values=x[1:2])
        return after(insert, last)

    with build(as_graph(model, 2), fallback=True, options={"outputs": ["y"]}) as compiled:
        compiled.run({"x": GOOD})
        with pytest.raises(GraphKilnError, match="x is not positive"):
            compiled.run({"x": NEGATIVE})
        assert compiled.run({"x": GOOD})["y:0"] == GOOD[1]


def test_a_saved_models_checks_run_and_it_is_verified(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([None, 4, 4, 2], name="x")], autograph=False)
    def serve(x):
        tf.debugging.assert_less(tf.shape(x)[0], 9, "the batch is too large")
        y = tf.debugging.check_numerics(tf.nn.conv2d(x, tf.ones([1, 1, 2, 3]), 1, "SAME"), "conv")
        return {"y": tf.nn.relu(y)}

    tf.saved_model.save(tf.Module(), str(tmp_path), serve)
    with build(tmp_path, verify=True) as model:
        with pytest.raises(GraphKilnError, match=r"CheckNumerics node .*: conv"):
            model.run({"x": np.full([2, 4, 4, 2], np.inf, np.float32)})
        with pytest.raises(GraphKilnError, match="the batch is too large"):
            model.run({"x": np.ones([9, 4, 4, 2], np.float32)})
