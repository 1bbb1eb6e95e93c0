"""Compiling once, never trusting what is stale or unverified, and working without a cache."""

import errno
import mmap
import os
import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphkiln
from graphkiln.pipeline.bank import Record
from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.fingerprint import kernels_fingerprint
from graphkiln.pipeline.verify import judge
from graphkiln.runtime import read_description
from graphkiln.session.cache import Cache
from graphkiln.session.source import Source
from graphkiln.store import files
from tests.support import normal, parse

ONES = {"x": np.ones(300, np.float32)}


def scaling(factor):
    return parse("g (float[n] x) => (float[n] y) { y = Mul(x, w) }", w=np.full(300, factor, "f"))


def factor_of(model, *options):
    session = graphkiln.InferenceSession(model, *options)
    return session.run(None, ONES)[0][0], session.fallback_reason


def product(rows):
    text = f"g (float[{rows},32] x) => (float[{rows},48] y) {{ y = MatMul(x, w) }}"
    return parse(text, w=normal(32, 48)).SerializeToString()


def choice_of(model):
    cache = Cache(Source(model))
    return read_description(cache.artefact(cache.find())).choices[-1]


def banked(*result):
    return Record(kernels_fingerprint(), find_target("host").name, cpu_kind(), "", *result)


def run_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_the_cache_is_by_content(tmp_path, jobs):
    onnx.save(scaling(2), path := tmp_path / "a.onnx")
    assert factor_of(path) == factor_of(path.read_bytes()) == (2, None)
    assert len(jobs) == 1
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = mapped[:]  # Later writes to a dirty page change none of the file's times.
        assert factor_of(path) == (2, None)
        mapped[:] = scaling(3).SerializeToString()
        assert factor_of(path) == (3, None)


def test_external_data_is_part_of_the_content(tmp_path, jobs):
    for factor in (4, 5):
        (tmp_path / str(factor)).mkdir()
        path = tmp_path / str(factor) / "m.onnx"
        onnx.save(scaling(factor), path, save_as_external_data=True, location="w", size_threshold=0)
    assert [factor_of(tmp_path / n / "m.onnx") for n in "4545"] == [(4, None), (5, None)] * 2
    assert len(jobs) == 2

    by_name, by_file, sixes = ort.SessionOptions(), ort.SessionOptions(), np.full(300, 6, "f")
    values = [ort.OrtValue.ortvalue_from_numpy(sixes)]
    by_name.add_external_initializers(["w"], values)
    by_file.add_external_initializers_from_files_in_memory(["w"], [sixes], [sixes.nbytes])
    for options in (by_name, by_file):
        factor, reason = factor_of(path, options)
        assert factor == ort.InferenceSession(path, options).run(None, ONES)[0][0]
        assert "weights" in reason


def test_only_a_new_choice_for_one_of_its_own_problems_compiles_a_model_again(bank, jobs):
    def start():
        graphkiln.InferenceSession(product(80))
        return len(jobs), choice_of(product(80))

    _, usual = start()
    bank.add([banked("another problem", "strassen", 2.0)])
    bank.add([banked(usual.problem, usual.choice)])
    assert start() == (1, usual)
    for speedup in (1.5, 1.6):
        bank.add([banked(usual.problem, "strassen", speedup)])
        assert start() == (2, replace(usual, choice="strassen"))
    bank.clear(keep_current=False)
    assert start() == (3, usual)


def test_a_damaged_or_collected_build_is_made_again():
    model = scaling(7).SerializeToString()
    factor_of(model)
    cache = Cache(Source(model))
    built = cache.artefact(cache.find())
    assert not built.stat().st_mode & 0o077  # Bytes may be a secret.
    built.write_bytes(built.read_bytes()[::-1])
    assert factor_of(model) == (7, None)
    built.unlink()
    assert factor_of(model) == (7, None)


def test_a_full_cache_serves_what_it_has_and_leaves_the_rest_to_onnx_runtime(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    onnx.save(scaling(8), path := tmp_path / "m.onnx")
    factor_of(path.read_bytes())
    with monkeypatch.context() as full:
        full.setattr(files, "write_all", refuse)
        assert factor_of(path) == (8, None)
        factor, reason = factor_of(scaling(9).SerializeToString())
        assert factor == 9 and "no room" in reason
    assert factor_of(scaling(9).SerializeToString()) == (9, None)


def test_a_read_only_cache_serves_what_it_built_before_it_was_tuned(monkeypatch, bank):
    def refuse(*_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    graphkiln.InferenceSession(model := product(81))
    bank.add([banked(choice_of(model).problem, "strassen", 1.5)])
    monkeypatch.setattr(files.Folder, "locked", refuse)
    assert Cache(Source(model)).find() is None
    assert graphkiln.InferenceSession(model).fallback_reason is None


def test_a_cache_that_cannot_be_written_gives_a_working_session(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("GRAPHKILN_STORE", str(tmp_path / "file" / "store"))
    assert factor_of(scaling(2).SerializeToString())[0] == 2
    [line] = caplog.messages
    assert "cannot be used" in line


def test_a_mismatch_goes_to_onnx_runtime_and_is_remembered(monkeypatch, jobs, caplog):
    run = judge.Judge.run
    monkeypatch.setattr(judge.Judge, "run", lambda *given: {"y": run(*given)["y"] + 99})
    for _ in range(2):
        factor, reason = factor_of(scaling(10).SerializeToString())
        assert factor == 10 and "does not match" in reason
    assert len(jobs) == len(caplog.messages) == 1


def fussy(rows):
    """It takes only multiples of a size that verification would never guess."""
    text = "g (float[n] x) => (float[?, ?] y) { y = Reshape(x, s) }"
    return parse(text, s=np.array([rows, -1])).SerializeToString()


def test_what_generated_inputs_cannot_verify_is_verified_on_the_first_real_ones(jobs):
    feeds = {"x": normal(1009)}
    session = graphkiln.InferenceSession(fussy(1009))
    assert not session._sess._is_trusted
    with pytest.raises(Exception, match="reshape"):
        session.run(None, ONES)
    for each in (session, session, None):
        each = each or graphkiln.InferenceSession(fussy(1009))
        np.testing.assert_array_equal(each.run(None, feeds)[0], feeds["x"][:, None])
        assert each._sess._is_trusted and each.fallback_reason is None
    assert [job.feeds is None for job in jobs] == [True, False]


def test_a_mismatch_on_the_first_real_inputs_goes_to_onnx_runtime(monkeypatch):
    session = graphkiln.InferenceSession(fussy(1013))
    monkeypatch.setattr(judge.Judge, "run", lambda *_: {"y": np.zeros((1013, 1), "f")})
    assert session.run(None, {"x": np.ones(1013, "f")})[0].all()
    assert "does not match" in session.fallback_reason
    assert graphkiln.InferenceSession(fussy(1013)).fallback_reason == session.fallback_reason


def test_eight_processes_that_start_together_compile_once(tmp_path):
    onnx.save(scaling(11), tmp_path / "m.onnx")
    code = """
        import logging, os, sys, numpy, graphkiln
        open_session = graphkiln.InferenceSession
        logging.basicConfig(level="INFO")
        for _ in range(3):
            os.fork()
        session = open_session(sys.argv[1])
        assert "onnx" not in sys.modules and "pydantic" not in sys.modules
        [y] = session.run(None, {"x": numpy.ones(300, "f")})
        os.write(1, f"{y[0]} {session.fallback_reason}\\n".encode())
    """
    output = run_python(code, tmp_path / "m.onnx").communicate()[0]
    assert (output.count("11.0 None"), output.count("compiling")) == (8, 1), output


def test_the_patch_reaches_every_way_to_the_class_but_ours(tmp_path):
    onnx.save(scaling(12), tmp_path / "m.onnx")
    factor_of(tmp_path / "m.onnx")
    code = """
        import sys, onnxruntime, graphkiln
        from onnxruntime import InferenceSession as Imported
        class Before(Imported): pass
        for _ in range(2):
            graphkiln.patch_onnxruntime()
        class After(Imported): pass
        class Later(onnxruntime.InferenceSession): pass
        assert onnxruntime.InferenceSession is graphkiln.InferenceSession
        for kind in (Imported, Before, After, Later, onnxruntime.InferenceSession):
            session = kind(sys.argv[1], providers=["CPUExecutionProvider"])
            assert isinstance(session, kind) and session.fallback_reason is None
        from graphkiln.runtime.frameworks.onnx_runtime import load_session
        print(type(load_session(sys.argv[1], (), 1, {}, False)._sess).__module__)
    """
    output = run_python(code, tmp_path / "m.onnx").communicate()[0]
    assert output == "onnxruntime.capi.onnxruntime_pybind11_state\n"
