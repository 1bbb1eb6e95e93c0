"""Our session beside ONNX Runtime's, on the same calls."""

import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import graphkiln
from tests.support import normal, parse

X = normal(3, 2)
FEEDS = {"x": X, "i": np.array([1, 0])}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = parse(
        """net (float[n, 2] x, int64[?] i, float[2] b = {1, 2}) => (float[n, 2] y, float[?, ?] z) {
            p = Mul(x, w) y = Add(p, b) z = Gather(y, i) }""",
        w=np.float32([3, 4]),
    )
    onnx.helper.set_model_props(model, {"character": "a\nb\n中"})
    model.producer_name, model.doc_string, model.graph.doc_string = "test", "A model", "A graph"
    onnx.save(model, path := tmp_path_factory.mktemp("session") / "net.onnx")
    return path


@pytest.fixture
def ours(path):
    session = graphkiln.InferenceSession(path)
    assert session.fallback_reason is None
    return session


@pytest.fixture(scope="module")
def theirs(path):
    return ort.InferenceSession(path)


def assert_equal(got, wanted):
    assert len(got) == len(wanted)
    for have, want in zip(got, wanted, strict=True):
        np.testing.assert_allclose(have, want, rtol=1e-6, strict=True)


def listed(arguments):
    return [(a.name, a.type, a.shape) for a in arguments]


def metadata(session):
    names = [name for name in dir(ort.ModelMetadata) if not name.startswith("_")]
    return {name: getattr(session.get_modelmeta(), name) for name in names}


def test_it_describes_itself_as_onnx_runtime_does(ours, theirs):
    for getter in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert listed(getattr(ours, getter)()) == listed(getattr(theirs, getter)())
    assert metadata(ours) == metadata(theirs)
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_provider_options() == theirs.get_provider_options()
    assert ours.get_input_memory_infos()[0].name == theirs.get_input_memory_infos()[0].name
    assert isinstance(ours, ort.InferenceSession)
    with pytest.raises(TypeError):
        pickle.dumps(ours)


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        (None, {}),
        (["z", "y", "z"], {}),
        ([], {"x": [[1, 2], [3, 4]], "i": [1.0]}),
        (None, {"x": np.asfortranarray(X), "b": np.float32([5, 6])}),
        (None, {"x": ort.OrtValue.ortvalue_from_numpy(X)}),
    ],
)
def test_it_runs_as_onnx_runtime_does(ours, theirs, names, changes):
    assert_equal(ours.run(names, FEEDS | changes), theirs.run(names, FEEDS | changes))
    assert ours._sess._original is None


@pytest.mark.parametrize(
    ("names", "feeds"),
    [
        (None, {"x": X}),
        (["q"], FEEDS),
        (None, FEEDS | {"q": X}),
        (None, FEEDS | {"x": X[0]}),
        (None, FEEDS | {"x": X.astype(np.float64)}),
        (None, FEEDS | {"i": np.array([7])}),
        (None, FEEDS | {"x": None}),
    ],
)
def test_bad_inputs_raise_what_onnx_runtime_raises(ours, theirs, names, feeds):
    with pytest.raises(Exception) as wanted:
        theirs.run(names, feeds)
    with pytest.raises(wanted.type):
        ours.run(names, feeds)


def test_bad_files_raise_what_onnx_runtime_raises(path, tmp_path, caplog):
    (cut := tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:50])
    (kiln := tmp_path / "cut.kiln").write_bytes(b"nothing")
    for model, error in [
        (tmp_path / "none.onnx", errors.NoSuchFile),
        (cut, errors.InvalidProtobuf),
        (kiln, errors.InvalidProtobuf),
        (b"abc", errors.InvalidProtobuf),
        (3, TypeError),
    ]:
        with pytest.raises(error):
            graphkiln.InferenceSession(model)
    assert not caplog.messages


def test_runs_with_callbacks_ort_values_and_threads(ours, theirs):
    wanted, answers = theirs.run(None, FEEDS), queue.Queue()
    ours.run_async(None, FEEDS, lambda *answer: answers.put(answer), "mine")
    results, mine, fault = answers.get(timeout=60)
    assert (mine, fault) == ("mine", "")
    assert_equal(results, wanted)
    ours.run_async(["q"], FEEDS, lambda *answer: answers.put(answer), None)
    assert "Invalid output name" in answers.get(timeout=60)[2]

    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in FEEDS.items()}
    assert_equal([value.numpy() for value in ours.run_with_ort_values(None, values)], wanted)

    many = [FEEDS | {"x": normal(rows, 2)} for rows in range(2, 200)]
    with ThreadPoolExecutor(8) as pool:
        for feeds, got in zip(many, pool.map(lambda f: ours.run(None, f), many), strict=True):
            assert_equal(got, theirs.run(None, feeds))


@pytest.mark.parametrize("bind", [ort.IOBinding, lambda session: session.io_binding()])
def test_io_binding_reads_and_fills_the_callers_memory(ours, theirs, bind):
    for session in (theirs, ours):
        x, y, binding = X.copy(), np.zeros_like(X), bind(session)
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("i", FEEDS["i"])
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        x *= 2
        session.run_with_iobinding(binding)
        wanted = theirs.run(["z", "y"], FEEDS | {"x": x})
        assert_equal([binding.get_outputs()[0].numpy(), y], wanted)
        assert_equal(binding.copy_outputs_to_cpu(), wanted)

        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
        binding.bind_ortvalue_output("y", held := ort.OrtValue.ortvalue_from_numpy(y * 0))
        session.run_with_iobinding(binding)
        assert_equal([held.numpy()], theirs.run(["y"], FEEDS))
        binding.bind_output("y", "cpu", 0, np.float32, [1, 2], y.ctypes.data)
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)


def test_terminate_ends_a_run_in_any_thread(tmp_path):
    model = parse(
        """g (int64 n, float x) => (float y) { y = Loop(n, "", x) <body =
            b (int64 i, bool c, float a) => (bool d, float s) { d = Identity(c) s = Cos(a) }> }"""
    )
    onnx.save(model, tmp_path / "loop.onnx")
    built = graphkiln.compile(tmp_path / "loop.onnx", tmp_path / "loop.kiln", verify=False)
    session, options = graphkiln.InferenceSession(built), ort.RunOptions()
    threading.Timer(0.05, setattr, [options, "terminate", True]).start()
    feeds = {"n": np.array(2**60), "x": np.array(1, np.float32)}
    with ThreadPoolExecutor(1) as pool, pytest.raises(errors.Fail, match="terminate"):
        pool.submit(session.run, None, feeds, options).result()


def test_a_kiln_file_opens_with_its_sources_metadata(path, theirs, tmp_path):
    built = graphkiln.compile(path, tmp_path / "net.kiln")
    for model in (built, built.read_bytes()):
        session = graphkiln.InferenceSession(model)
        assert metadata(session) == metadata(theirs)
        assert listed(session.get_inputs())[0] == listed(theirs.get_inputs())[0]
        assert_equal(session.run(None, FEEDS), theirs.run(None, FEEDS))
        with pytest.raises(errors.InvalidArgument):
            session.run(None, FEEDS | {"i": np.array([7])})


def test_strings_sequences_and_maps_pass_through():
    model = parse(
        """g (string[n] s, seq(float[?, ?]) q, float[n, 2] p)
            => (string[n] t, float[?, ?] c, seq(map(int64, float)) m) {
            t = StringConcat(s, s) c = ConcatFromSequence<axis = 0>(q)
            m = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(p) }""",
        domains=["ai.onnx.ml"],
    ).SerializeToString()
    feeds = {"s": ["a", "é", ""], "q": [X, X], "p": X}
    session = graphkiln.InferenceSession(model)
    for _ in range(2):
        np.testing.assert_equal(
            session.run(None, feeds), ort.InferenceSession(model).run(None, feeds)
        )
    assert session.fallback_reason is None


def test_options_have_their_effect_or_say_once_that_they_have_none(path, caplog):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 3, False
    options.add_free_dimension_override_by_name("n", 3)
    for _ in range(2):
        session = graphkiln.InferenceSession(path, options, ort.get_available_providers())
    assert (session._sess.model.threads, session.get_inputs()[0].shape) == (3, [3, 2])
    [line] = caplog.messages
    assert "no effect" in line and "enable_mem_pattern" in line


def test_options_that_replace_weights_go_to_onnx_runtime(path):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([0, 0]))
    options.add_initializer("w", value)
    session = graphkiln.InferenceSession(path, options)
    assert "weights" in session.fallback_reason
    assert session.run(["y"], FEEDS)[0].tolist() == [[1, 2]] * 3


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_provider_goes_to_onnx_runtime_with_one_line(ours, theirs, caplog):
    ours.set_providers(["CUDAExecutionProvider", "CPUExecutionProvider"])
    [line] = caplog.messages
    assert "CUDAExecutionProvider" in line and "CUDA" in ours.fallback_reason
    assert_equal(ours.run(None, FEEDS), theirs.run(None, FEEDS))
    ours.set_providers(["CPUExecutionProvider"])
    assert ours.fallback_reason is None
