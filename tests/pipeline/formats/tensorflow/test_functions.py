"""The leftovers: how they are clustered into functions, and how those run."""

from dataclasses import replace

import keras
import numpy as np
import pytest

import graphkiln
from graphkiln import GraphKilnError
from graphkiln.pipeline.engines.host.engine import HostEngine
from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.pipeline.formats.table import find_format, read_signature
from graphkiln.pipeline.graph import edit
from graphkiln.pipeline.inference.sweep import sweep
from graphkiln.pipeline.preprocess.boundary import apply_interface
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.shapes import resolve_gears
from graphkiln.runtime.container import Container, Kind
from graphkiln.runtime.frameworks import open_functions
from graphkiln.store import open_store
from tests.support import assert_same, kernels, refusals
from tests.tensorflow_harness import build, check, freeze, functions, graph_of, spec, tf, v1

raw = tf.raw_ops
X = np.float32([1.5, 2.5, 4])
TEXTS = np.array(["the kiln fires clay", "Clay, at 1200 degrés!", ""], object)


def chain(x):
    return {"y": tf.math.digamma(tf.math.lgamma(x))}


def clusters(function, *feeds, **options):
    return functions(check(function, *(feeds or [{"x": X}]), fallback=True, options=options))


def test_a_text_model_is_one_function_and_then_native_kernels(tmp_path):
    keras.utils.set_random_seed(0)
    words = keras.layers.TextVectorization(
        output_sequence_length=6, vocabulary=["the", "kiln", "clay", "at"]
    )
    layers = [
        keras.layers.Embedding(6, 16),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(8, "relu"),
        keras.layers.Dense(8),
    ]
    text = keras.Input([], dtype="string", name="text")
    source = keras.Model(text, keras.Sequential(layers)(words(text)))
    source.export(str(tmp_path), verbose=False)
    with build(tmp_path, fallback=True, verify=True) as model:
        assert_same(model.run({"text": TEXTS}), {"output_0": source(tf.constant(TEXTS)).numpy()})
        (function,) = model.description.functions
        names = kernels(model.description.gears[0])
    assert {"StringSplitV2", "LookupTableFindV2", "LookupTableImportV2"} <= set(function.op_types)
    assert function.unknown_shape
    assert names[0] == "framework"
    assert "framework" not in names[1:]
    assert names.count("gemm") == 2


def test_a_frozen_table_is_filled_once_and_stays_with_its_lookups():
    def make():
        pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([1, 2], tf.int64))
        table = tf.lookup.StaticHashTable(pairs, -1)
        text = v1.placeholder(tf.string, [None], "text")
        ids = table.lookup(text)
        hashes = tf.strings.to_hash_bucket_fast(text, 1)
        tf.multiply(tf.cast(ids + hashes + table.size(), tf.float32), 0.5, "score")
        v1.tables_initializer()

    options = {"fusions": {"all": False}}
    with build(graph_of(make), fallback=True, verify=True, options=options) as model:
        for _ in range(2):
            assert model.run({"text": ["b", "z"]})["score:0"].tolist() == [2, 0.5]
        table = {"HashTableV2", "LookupTableFindV2", "LookupTableSizeV2"}
        assert any(table <= ops for ops in functions(model.description))


@pytest.mark.parametrize("count", [2, 3])
def test_tables_that_feed_each_other_in_a_ring_share_a_function(count):
    def make():
        keys = tf.constant([0, 1, 2], tf.int64)
        pairs = (tf.lookup.KeyValueTensorInitializer(keys, keys + n) for n in range(count))
        tables = [tf.lookup.StaticHashTable(each, -1) for each in pairs]
        ids = v1.placeholder(tf.int64, [None], "ids")
        for n, table in enumerate(tables):
            tf.identity(tables[n - 1].lookup(table.lookup(ids)), f"y{n}")
        v1.tables_initializer()

    with build(graph_of(make), fallback=True, verify=True) as model:
        results = model.run({"ids": [0]})
        assert len(model.description.functions) == 1
    assert [y.item() for y in results.values()] == [n + (n - 1) % count for n in range(count)]


def test_assets_and_saved_tables_travel_in_the_model(tmp_path):
    (tmp_path / "words.txt").write_text("clay\nkiln\n")
    module = tf.Module()
    lines = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.int64, -1, tf.string, -2)
    module.words = tf.lookup.StaticHashTable(lines, "?")
    module.ranks = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    module.ranks.insert(["kiln"], [7.0])

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64, "ids")], autograph=False)
    def serve(ids):
        words = module.words.lookup(ids)
        return {"ranks": module.ranks.lookup(words), "words": words}

    tf.saved_model.save(module, str(tmp_path / "m"), serve)
    (tmp_path / "words.txt").unlink()
    with build(tmp_path / "m", fallback=True, verify=True) as model:
        results = model.run({"ids": [1, 5]})
    assert {k: v.tolist() for k, v in results.items()} == {"ranks": [7, 0], "words": ["kiln", "?"]}


def test_a_run_of_the_minimum_size_is_one_function():
    assert clusters(chain) == [{"Lgamma", "Digamma"}]


def test_a_shorter_run_is_left_as_single_nodes():
    assert clusters(chain, min_cluster_size=3) == [{"Lgamma"}, {"Digamma"}]


def test_the_optimisation_level_switches_clustering_off():
    description = check(chain, {"x": X}, fallback=True, ge={"graph": {"ge.oo.level": "O1"}})
    assert functions(description) == [{"Lgamma"}, {"Digamma"}]


def test_debug_mode_joins_a_run_with_a_pinned_node_regardless():
    def model(x):
        return {"y": tf.exp(tf.math.lgamma(x))}

    options = {"pin": {"Exp": "framework"}, "fusions": {"all": False}}
    assert clusters(model, **options) == [{"Lgamma"}, {"Exp"}]
    assert clusters(model, debug_clusters=True, **options) == [{"Lgamma", "Exp"}]


def test_a_native_node_ends_a_run_but_members_need_not_be_connected():
    def model(x):
        first = tf.math.lgamma(x) + 2
        return {"y": tf.math.erfinv(1 / (first * tf.math.digamma(x + 3)))}

    assert clusters(model) == [{"Lgamma", "Digamma"}, {"Erfinv"}]


@pytest.mark.parametrize(
    ("between", "count"),
    [
        (lambda n: n * 2 + 1, 1),
        (lambda n: tf.matmul(n, n), 2),
        (lambda n: tf.cast(n, tf.uint8) // 2, 2),
        (lambda n: tf.while_loop(lambda m: m[0, 0] < 50, lambda m: [m * 2], [n])[0], 2),
    ],
    ids=["indices", "product", "bytes", "loop"],
)
def test_only_light_integer_work_stays_between_two_leftovers(between, count):
    def model(x):
        return {"y": tf.as_string(between(tf.strings.to_number(x, tf.int32)))}

    assert len(clusters(model, {"x": np.array([["1", "2"], ["3", "4"]], object)})) == count


def test_a_black_listed_node_stands_alone_and_lists_cross_between_functions():
    def model(x):
        items = raw.EmptyTensorList(
            element_shape=[3], max_num_elements=-1, element_dtype=tf.float32
        )
        items = raw.TensorListPushBack(input_handle=items, tensor=tf.math.lgamma(x))
        stacked = raw.TensorListStack(
            input_handle=items, element_shape=[3], element_dtype=tf.float32
        )
        return {"y": tf.math.digamma(stacked)}

    assert clusters(model) == [
        {"EmptyTensorList", "Lgamma"},
        {"TensorListPushBack"},
        {"TensorListStack", "Digamma"},
    ]


def test_an_iterator_stands_alone_and_aborts_after_a_failure():
    def make():
        numbers = tf.data.Dataset.from_tensor_slices([3.0, 4.0]).map(lambda n: n + 1)
        number = v1.data.make_initializable_iterator(numbers).get_next()
        tf.multiply(tf.math.lgamma(number), v1.placeholder(tf.float32, [], "x"), "y")

    with build(graph_of(make), fallback=True, options={"outputs": ["y"]}) as model:
        reading, after = model.description.functions
        assert ("IteratorGetNext" in reading.op_types, reading.aborts) == (True, True)
        assert (after.op_types, after.aborts) == (("Lgamma",), False)
        results = [model.run({"x": 1.0})["y:0"] for _ in range(2)]
        np.testing.assert_allclose(results, np.log([6, 24]), rtol=1e-5)
        for cause in ("End of sequence", "an earlier run was aborted"):
            with pytest.raises(GraphKilnError, match=cause):
                model.run({"x": 1.0})


def test_a_reference_on_the_boundary_dissolves_the_cluster():
    def make():
        x = v1.placeholder(tf.float32, [3], "x")
        scratch = raw.TemporaryVariable(shape=[3], dtype=tf.float32)
        tf.add(raw.Assign(ref=scratch, value=tf.math.lgamma(x)), 1.0, "y")

    with build(graph_of(make), fallback=True) as model:
        assert_same(model.run({"x": X}), {"y:0": tf.math.lgamma(X).numpy() + 1})
        assert functions(model.description) == [{"Lgamma"}, {"TemporaryVariable", "Assign"}]
        (reason,) = refusals(model.description.gears[0], "framework_clusters")
    assert "the reference 'Assign:0' is on its boundary" in reason


def test_control_edges_keep_their_order_and_a_stack_stays_together():
    def make():
        x = v1.placeholder(tf.float32, [3], "x")
        stack = raw.StackV2(max_size=4, elem_type=tf.float32)
        first = raw.StackPushV2(handle=stack, elem=x)
        with tf.control_dependencies([tf.identity(first)]):
            doubled = x * 2
        second = raw.StackPushV2(handle=stack, elem=doubled)
        with tf.control_dependencies([second]):
            top = tf.ensure_shape(raw.StackPopV2(handle=stack, elem_type=tf.float32), [3])
        with tf.control_dependencies([raw.StackPushV2(handle=stack, elem=top + 1)]):
            tf.exp(tf.ensure_shape(raw.StackPopV2(handle=stack, elem_type=tf.float32), [3]), "y")

    with build(graph_of(make), fallback=True, options={"min_cluster_size": 99}) as model:
        assert_same(model.run({"x": X}), {"y:0": np.exp(X * 2 + 1)})
        assert {"StackPushV2", "AddV2", "StackPopV2"} <= functions(model.description)[0]


def test_a_control_edge_between_functions_is_kept(capfd):
    def model(x):
        tf.print("first", output_stream="file:///dev/stderr")
        y = tf.math.lgamma(x) * 2
        tf.print("second", y[0] > 9, output_stream="file:///dev/stderr")
        return {"y": y}

    with build(freeze(model, spec(X, "x")), fallback=True) as compiled:
        capfd.readouterr()
        compiled.run({"x": X})
    assert capfd.readouterr().err.split() == ["first", "second", "0"]


def unique(x):
    values, places = tf.unique(tf.math.lgamma(x))
    return {"places": places + 1, "values": values * 2}


def test_the_function_library_is_typed_traceable_and_the_same_each_time(tmp_path):
    (tmp_path / "m.pb").write_bytes(freeze(unique, spec(X, "x")).SerializeToString())
    paths = [
        graphkiln.compile(tmp_path / "m.pb", tmp_path / f"{n}.kiln", options={"cache": bool(n)})
        for n in range(2)
    ]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    (function,) = graphkiln.load(paths[0]).description.functions
    assert function.sources == ("Lgamma", "Unique")
    assert function.origins == ("Unique:0", "Unique:1")
    assert [port.dtype for port in function.outputs] == ["float32", "int32"]
    with Container(paths[0]) as container:
        partition = container.read(Kind.FUNCTIONS)
    (definition,) = v1.GraphDef.FromString(partition).library.function
    assert [a.type for a in definition.signature.input_arg] == [tf.float32.as_datatype_enum]
    assert [tf.as_dtype(a.type) for a in definition.signature.output_arg] == [tf.float32, tf.int32]
    with pytest.raises(GraphKilnError, match="does not have: FromTheFuture"):
        open_functions([replace(function, op_types=("FromTheFuture", "Unique"))], partition, 1)


def test_strings_force_an_unknown_shape():
    def model(x):
        return {"y": tf.strings.as_string(x, precision=1)}

    description = check(model, {"x": X}, fallback=True)
    assert description.functions[0].unknown_shape
    assert description.gears[0].outputs[0].shape == ("?",)
    assert not check(chain, {"x": X}, fallback=True).functions[0].unknown_shape


def test_a_string_concat_of_small_inputs_stays_off_the_host_without_asking_its_table(tmp_path):
    def model(n):
        words = tf.strings.as_string(n)
        return {"sum": n + 1, "words": tf.concat([words, ["x"]], 0)}

    store, options = open_store(), Options()
    (tmp_path / "m.pb").write_bytes(freeze(model, spec(np.int32([1, 2]), "n")).SerializeToString())
    source = load_source(capture(str(tmp_path / "m.pb"), store).key, store)
    (shapes,) = resolve_gears(read_signature(source, store), options)
    graph = apply_interface(
        find_format(source.format).import_graph(source, store, Options()), shapes, []
    ).graph
    sweep(graph, find_format(source.format).open_framework(options), options, store)
    edit.link(graph)
    concat = next(node for node in graph.nodes if node.op == "ConcatV2")
    for node in graph.nodes:  # As if all that feeds it were on the host already.
        node.engine = "host" if set(node.results) & set(concat.reads) else "framework"
    asked = []
    host = HostEngine(None, options, store)
    host.lacks_kernel = lambda node: asked.append(node.op)
    host.attract(graph)
    assert asked == ["Add"]
    assert concat.engine == "framework"


def test_python_callbacks_and_unknown_operators_are_refused():
    graph = graph_of(lambda: v1.py_func(abs, [v1.placeholder(tf.float32, [2])], tf.float32))
    with pytest.raises(GraphKilnError, match="PyFunc calls Python code"):
        build(graph, fallback=True)
    graph.node[-1].op = "Bespoke"
    with pytest.raises(GraphKilnError, match="installed TensorFlow does not have"):
        build(graph, fallback=True)
