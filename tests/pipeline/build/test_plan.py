from itertools import combinations

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.runtime.errors import BuildError
from tests.support import build, check, kernels, normal, parse, random_feeds


def planned_bytes(gear):
    return max(block.offset + block.size for block in gear.blocks)


def softmaxes(count, rows=64):
    """Each link reads its input across the rows that the one before wrote, so none can fuse."""
    nodes = "\n".join(f"v{n + 1} = Softmax <axis = {n % 2}> (v{n})" for n in range(count))
    return parse(f"g (float[{rows},64] v0) => (float[{rows},64] v{count}) {{ {nodes} }}")


def branches(count=6, depth=3):
    nodes, weights = [], {}
    for b in range(count):
        for n in range(depth):
            weights[f"w{b}_{n}"] = normal(64, 64, seed=b * depth + n) / 8
            source = f"h{b}_{n - 1}" if n else f"x{b}"
            nodes += [f"m{b}_{n} = MatMul ({source}, w{b}_{n})", f"h{b}_{n} = Sin (m{b}_{n})"]
    joined = ", ".join(f"h{b}_{depth - 1}" for b in range(count))
    nodes += [f"all = Concat <axis = 1> ({joined})", "y = Softmax (all)"]
    body = "\n".join(nodes)
    inputs = ", ".join(f"float[16,64] x{b}" for b in range(count))
    return parse(f"g ({inputs}) => (float[16,?] y) {{ {body} }}", **weights)


def assert_no_overlap(gear):
    for a, b in combinations(gear.blocks, 2):
        together = a.first_task <= b.last_task and b.first_task <= a.last_task
        assert not together or a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


def test_memory_is_reused_once_a_tensor_is_dead():
    shared, apart = (check(softmaxes(12), options={"reuse_memory": on}) for on in (True, False))
    assert planned_bytes(shared) < 3 * 64 * 64 * 4 < 10 * 64 * 64 * 4 < planned_bytes(apart)
    assert_no_overlap(shared)


def test_a_dynamic_plan_holds_at_every_shape():
    model = softmaxes(8, rows="N")
    check(model, *(random_feeds(model, N=n) for n in (1, 700, 3, 64, 0)))


def test_a_normalisation_is_one_loop_with_no_workspace():
    model = parse(
        """g (float[N,96] x, float[N,96] skip) => (float[N,96] y) {
            sum = Add (x, skip)
            y = LayerNormalization (sum, gain, gain)
        }""",
        gain=normal(96),
    )
    gear = check(model, feeds := random_feeds(model, N=500))
    assert sum(block.size for block in gear.blocks) <= 64 * 96 * 4
    apart = check(model, feeds, options={"fusions": {"loop_chains": False}})
    assert kernels(apart) == ["loop(Add)", "loop(LayerNormalization)"]


def test_concat_split_and_outputs_need_no_copies():
    model = parse(
        """g (float[8,32] x) => (float[8,64] both, float[8,16] left, float[8,48] right) {
        a = Exp (x)
        b = Tanh (a)
        both = Concat <axis = 1> (a, b)
        p, q = Split <axis = 1> (both, sizes)
        left = Neg (p)
        right = Abs (q)
    }""",
        sizes=[16, 48],
    )
    gear = check(model)
    assert (len(gear.tasks), gear.blocks) == (4, ())


@pytest.mark.parametrize("shape", ["N,512", "512,256", "3,100,1024"])
def test_transposes_whose_strides_collide_in_the_cache_are_right_in_tiles(shape):
    model = parse(f"g (float[{shape}] x) => (float[] y) {{ t = Transpose (x)\n y = Relu (t) }}")
    check(model, random_feeds(model, N=48))


def test_a_scatter_leaves_its_source_intact_for_other_readers():
    model = parse(
        """g (float[4,3] x, float[1,3] row) => (float[4,3] y) {
            source = Softmax <axis = 0> (x)
            changed = ScatterND (source, place, row)
            y = Sub (changed, source)
        }""",
        place=[[2]],
    )
    check(model)


def test_equal_weights_are_stored_once_also_across_gears(tmp_path):
    text = "g (float[N,256] x) => (float[N,256] y) { h = MatMul (x, a)\n y = MatMul (h, b) }"
    sizes = []
    for seed, dims in (0, {"N": [2, 4]}), (1, {"N": 2}):
        onnx.save(parse(text, a=normal(256, 256), b=normal(256, 256, seed=seed)), tmp_path / "m")
        options = {"plain_arithmetic": True}
        path = graphkiln.compile(tmp_path / "m", tmp_path / "m.kiln", dims=dims, options=options)
        sizes.append(path.stat().st_size)
    assert sizes[1] - sizes[0] == pytest.approx(256 * 256 * 4, rel=0.1)


def test_weights_that_differ_in_one_element_are_both_kept():
    a = np.ones(40_000, np.float32)
    b = a.copy()
    b[12_345] = 2
    text = "g (float[40000] x) => (float[40000] y) { h = Mul (x, a)\n y = Add (h, b) }"
    check(parse(text, a=a, b=b))


@pytest.mark.parametrize("most", [1, 2, 8])
def test_small_branches_get_streams_and_give_the_same_bits(most):
    model = branches()
    gear = check(model, options={"max_streams": most})
    assert len({task.stream for task in gear.tasks}) == min(most, 6)
    assert_no_overlap(gear)
    feeds = random_feeds(model)
    wanted = build(model, threads=1, options={"max_streams": 1}).run(feeds)["y"]
    with build(model, options={"max_streams": most}) as compiled:
        assert all(np.array_equal(compiled.run(feeds)["y"], wanted) for _ in range(200))


@pytest.mark.parametrize(
    ("keywords", "streams", "noted"),
    [
        ({"options": {"max_streams": 4}}, 1, True),
        ({"options": {"max_streams": 4}, "dims": {"n": "1..16"}}, 4, False),
        ({}, 1, False),
    ],
)
def test_streams_that_were_asked_for_in_vain_are_noted(keywords, streams, noted):
    model = branches()
    for port in [*model.graph.input, *model.graph.output]:
        port.type.tensor_type.shape.dim[0].dim_param = "n"
    description = build(model, **keywords).description
    assert len({task.stream for task in description.gears[0].tasks}) == streams
    assert any("narrow ranges for n" in note for note in description.notes) == noted


def test_a_chain_stays_on_one_stream():
    assert {task.stream for task in check(branches(count=1, depth=6)).tasks} == {0}


def test_sort_orders_differ_and_memory_priority_finds_the_smallest():
    model = branches()
    gears = {
        order: check(model, options={"sort_order": order, "max_streams": 1})
        for order in ("stable", "bfs", "dfs", "reverse_dfs")
    }
    assert [task.sources[0] for task in gears["bfs"].tasks[:2]] == ["m0_0", "m1_0"]
    assert [task.sources[0] for task in gears["dfs"].tasks[:2]] == ["m0_0", "h0_0"]
    least = check(model, options={"memory_priority": True})
    assert planned_bytes(least) == min(map(planned_bytes, gears.values()))
    assert planned_bytes(least) < planned_bytes(check(model))


def test_a_memory_cap_is_checked_at_the_largest_shapes():
    model, options = softmaxes(4, rows="N"), {"max_memory": 100_000}
    build(model, dims={"N": "1..100"}, options=options)
    for dims, message in ({"N": 1000}, "takes [0-9,]+ bytes"), ({}, "at the largest shapes"):
        with pytest.raises(BuildError, match=f"{message}.*of Softmax node"):
            build(model, dims=dims, options=options)


def test_a_sum_over_an_empty_axis_and_a_free_one_is_zero():
    text = """g (float[N,33,0] x) => (float[33] y) {
        t = Tanh (x)
        y = ReduceSum <keepdims = 0> (t, axes)
    }"""
    check(parse(text, axes=[0, 2]), {"x": normal(5, 33, 0)})


@pytest.mark.parametrize("reader", ["Conv(v, w)", "MaxPool <kernel_shape = [3, 3]> (v)"])
def test_a_look_up_in_a_table_is_made_once_for_each_element(reader):
    text = f"""g (int64[1,9,9,16] ids) => (y) {{
        turned = Transpose <perm = [0, 3, 1, 2]> (ids)
        v = Gather(table, turned)
        [reader] y = {reader}
    }}"""
    gear = check(parse(text, table=normal(50), w=normal(8, 16, 3, 3)))
    assert [task.sources for task in gear.tasks if "reader" in task.sources] == [("reader",)]
