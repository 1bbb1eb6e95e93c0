import numpy as np
import pytest

from graphkiln import GraphKilnError
from tests.support import assert_same, normal
from tests.tensorflow_harness import build, check, functions, graph_of, tf, v1

BOTH_VERSIONS = pytest.mark.parametrize("lower", [False, True], ids=["functional", "switch-merge"])


def branches(x, n):
    @tf.function(autograph=False)
    def called(y):
        return tf.cond(n > 1, lambda: y * 2, lambda: y - 1)

    first, second = tf.cond(tf.reduce_sum(x) > 0, lambda: (called(x), x + 3), lambda: (-x, x * x))
    ways = [lambda: first + 1, lambda: second[:1], lambda: first * second]
    return {"first": first, "case": tf.switch_case(n, ways)}


@BOTH_VERSIONS
def test_nested_branches_and_cases(lower):
    cases = [
        {"x": np.float32([sign, 2 * sign]), "n": np.int32(n)}
        for sign in (1, -1)
        for n in (-1, 0, 1, 2, 7)
    ]
    check(branches, *cases, lower=lower)


def recurrence(x):
    w = normal(4, 4) / 2
    steps = tf.TensorArray(tf.float32, tf.shape(x)[0]).unstack(x)
    written = tf.TensorArray(tf.float32, tf.shape(x)[0])
    reread = tf.TensorArray(tf.float32, 2, element_shape=[4], clear_after_read=False)

    def step(n, state, written, reread):
        inner = tf.while_loop(lambda k, _: k < n, lambda k, s: (k + 1, s * 0.9), (0, state))[1]
        state = tf.tanh(tf.linalg.matvec(w, inner) + steps.read(n) + reread.read(n % 2))
        return n + 1, state, written.write(n, state), reread.write(n % 2, state)

    start = (0, tf.ones([4]), written, reread)
    _, state, written, reread = tf.while_loop(lambda n, *_: n < tf.shape(x)[0], step, start)
    return {"last": state, "all": written.stack(), "kept": reread.stack()}


@BOTH_VERSIONS
def test_nested_loops_over_tensor_lists(lower):
    check(recurrence, {"x": normal(5, 4)}, {"x": normal(1, 4)}, free=[0], lower=lower)


def test_a_loop_whose_state_grows():
    def model(x):
        shapes = [tf.TensorShape([None])]
        doubled = tf.while_loop(
            lambda y: tf.size(y) < 9, lambda y: [tf.concat([y, y + 1], 0)], [x], shapes
        )
        return {"y": doubled[0]}

    check(model, {"x": normal(2)})


@pytest.mark.parametrize(
    ("model", "feeds"),
    [(recurrence, {"x": normal(3, 4)}), (branches, {"x": normal(2), "n": np.int32(2)})],
)
def test_control_flow_also_runs_in_tensorflow(model, feeds):
    description = check(
        model, feeds, lower=True, fallback=True, options={"exclude_engines": ["native"]}
    )
    assert {"While", "Case"} & set().union(*functions(description))


def test_a_compiled_loop_may_call_tensorflow():
    def model(x):
        return {
            "y": tf.while_loop(
                lambda n, _: n < 3, lambda n, y: (n + 1, tf.math.lgamma(y) + 3), (0, x)
            )[1]
        }

    assert functions(check(model, {"x": np.float32([1.5, 4])}, fallback=True)) == [{"Lgamma"}]


def test_training_leftovers_and_the_training_branch_go():
    def make():
        x = v1.placeholder(tf.float32, [3], "x")
        training = v1.placeholder_with_default(False, [], "training")
        y = tf.cond(training, lambda: x * tf.random.uniform([3]), lambda: tf.stop_gradient(x) + 1)
        with tf.control_dependencies([tf.no_op()]):
            tf.identity(y, "y")

    with build(graph_of(make)) as model:
        assert_same(model.run({"x": np.float32([1, -2, 3])}), {"y:0": np.float32([2, -1, 4])})
        assert len(model.description.gears[0].tasks) == 1


def test_an_output_inside_a_branch_is_refused():
    def make():
        x = v1.placeholder(tf.float32, [], "x")
        tf.cond(x > 0, lambda: tf.exp(x, "inside"), lambda: x)

    with pytest.raises(GraphKilnError, match=r"not part of a whole tf\.cond"):
        build(graph_of(make), options={"outputs": ["cond/inside"]})


def prefixes(x):
    """Return a list that a loop has filled with x[:1], x[:2] and x[:3]."""
    items = tf.TensorArray(tf.float32, 3, infer_shape=False, clear_after_read=False)
    step = lambda n, items: (n + 1, items.write(n, x[: n + 1] * 2))  # noqa: E731
    return tf.while_loop(lambda n, _: n < 3, step, (0, items))[1]


def two_writes(x):
    items = tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, x).write(1, x[1:])
    return {"first": items.read(0), "second": items.read(1)}


def written_in_a_branch(x):
    items = prefixes(x)
    return {"y": tf.cond(x[0] > 0, lambda: items.write(0, x), lambda: items).concat()}


@pytest.mark.parametrize(
    "model",
    [
        lambda x: {"y": prefixes(x).concat()},
        lambda x: {"y": prefixes(x).read(1)},
        two_writes,
        written_in_a_branch,
    ],
    ids=["concat", "read", "two_writes", "branch"],
)
def test_a_list_whose_elements_differ_in_shape_is_left_to_tensorflow(model):
    cases = {"x": np.float32([1, 2, 3, 4])}, {"x": np.float32([-1, 5, 6, 7])}
    assert functions(check(model, *cases, fallback=True))


@BOTH_VERSIONS
def test_a_list_of_one_shape_is_compiled_though_it_is_never_stacked(lower):
    def model(x):
        step = lambda n, items: (n + 1, items.write(n, x * tf.cast(n, tf.float32)))  # noqa: E731
        items = tf.TensorArray(tf.float32, 3, element_shape=[4])
        return {"y": tf.while_loop(lambda n, _: n < 3, step, (0, items))[1].read(2)}

    check(model, {"x": normal(4)}, lower=lower)
