"""Ctrl-C ends a run that would take years, wherever it runs."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import onnx
import psutil
import pytest

import graphkiln
from tests.support import build, parse

FOREVER = 2**60
LOOP = """m (int64 turns, float[4] x) => (float[4] y) {{
    y = Loop(turns, , x) <body = body (int64 n, bool go, float[4] v) => (bool on, float[4] w) {{
        on = Identity(go)
        w = {step}(v)
    }}>
}}"""


def loop(step="Cos"):
    model = parse(LOOP.format(step=step))
    model.graph.node[0].name = "loop"
    return model


def feeds(turns):
    return {"turns": np.array(turns), "x": np.zeros(4, np.float32)}


@contextmanager
def signalled(number):
    """Send this process a signal once it has worked for a while."""

    def send():
        start = time.process_time()
        while time.process_time() < start + 0.2:
            time.sleep(0.01)
        os.kill(os.getpid(), number)

    (sender := threading.Thread(target=send)).start()
    yield
    sender.join()


@pytest.mark.parametrize("engine", ["native", "framework"])
def test_ctrl_c_ends_a_loop_and_the_model_runs_again(engine):
    pins = {"pin": {"loop": "framework"}} if engine == "framework" else {}
    with build(loop(), fallback=True, options=pins) as model:
        assert bool(model.description.functions) == (engine == "framework")
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt), signalled(signal.SIGINT):
                model.run(feeds(FOREVER))
            np.testing.assert_allclose(model.run(feeds(2))["y"], np.cos([1.0] * 4), rtol=1e-6)


def test_a_programs_own_handlers_run_and_only_an_exception_ends_the_run():
    def handle(*_):
        calls.append(model.run(feeds(1))["y"][0])
        if len(calls) == 3:
            raise TimeoutError
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGUSR1]).start()

    calls, previous = [], signal.signal(signal.SIGUSR1, handle)
    try:
        with build(loop()) as model, pytest.raises(TimeoutError), signalled(signal.SIGUSR1):
            model.run(feeds(FOREVER))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert calls == [1, 1, 1]


@pytest.mark.parametrize("arguments", [["run", "m.kiln"], ["compile", "m.onnx", "-o", "new.kiln"]])
def test_ctrl_c_ends_a_command(tmp_path, arguments):
    onnx.save(loop(), tmp_path / "m.onnx")
    graphkiln.compile(tmp_path / "m.onnx", tmp_path / "m.kiln", verify=False)
    np.savez(tmp_path / "x.npz", **feeds(FOREVER))
    command = [sys.executable, "-m", "graphkiln", *arguments, "--data", "x.npz"]
    process = psutil.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE)
    try:
        while process.poll() is None and process.cpu_times().user < 3:  # By then it is looping.
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=120) == 130
        assert b"Traceback" not in process.stderr.read()
    finally:
        if process.is_running():
            process.kill()
        process.stderr.close()
    assert not (tmp_path / "new.kiln").exists()


def test_ctrl_c_ends_a_loop_that_runs_in_tensorflow():
    harness = pytest.importorskip("tests.tensorflow_harness")
    tf = harness.tf

    def repeat(turns, x):
        start = [tf.constant(0, tf.int64), x]
        _, y = tf.while_loop(lambda n, _: n < turns, lambda n, v: (n + 1, tf.cos(v)), start)
        return {"y": y}

    graph = harness.freeze(repeat, *(harness.spec(value, name) for name, value in feeds(1).items()))
    options = {"outputs": ["out_y"], "pin": {"while": "framework"}}
    with harness.build(graph, fallback=True, options=options) as model:
        assert model.description.functions
        with pytest.raises(KeyboardInterrupt), signalled(signal.SIGINT):
            model.run(feeds(FOREVER))
        np.testing.assert_allclose(model.run(feeds(1))["out_y:0"], 1)
