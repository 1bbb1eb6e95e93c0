"""A model's answers do not depend on its caller's floating-point mode, which it leaves alone."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.pipeline.engines.cpu.library import link_model
from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.pipeline.verify.emulation.guest import CannotEmulate
from graphkiln.pipeline.verify.emulation.model import emulate
from graphkiln.store import open_store
from tests.commands import command
from tests.runtime.handmade import HOST
from tests.support import parse

SIZE = 1 << 20

# Flushing to zero, and rounding towards it.
CHANGE_MODE = """
#include "float_mode.h"
#ifdef __x86_64__
#define ODD_MODE (IEEE_FLOAT_MODE | 0x8040 | 0x6000)
#else
#define ODD_MODE (1 << 24 | 3 << 22)
#endif
KILN_EXPORT void set_odd_mode(void) { set_float_mode(ODD_MODE); }
KILN_EXPORT int64_t has_odd_mode(void) { return (get_float_mode() & ~0x3F) == ODD_MODE; }
"""

# In a new process, so that every pool's threads are started under the odd mode.
IN_PYTHON = """
import ctypes, json, sys
import numpy as np
from graphkiln.runtime import load

x = np.load("x.npy")
wanted = x * np.float32(0.3)
modes = ctypes.CDLL("./modes.so")
modes.set_odd_mode()
got = [load("m.kiln", threads=threads).run({"x": x})["y"] for threads in (1, 3)]
print(json.dumps([*(y.tobytes() == wanted.tobytes() for y in got), bool(modes.has_odd_mode())]))
"""

IN_C = """
#include <string.h>
#include "model.h"
void set_odd_mode(void);
long has_odd_mode(void);
static float x[1 << 20], wanted[1 << 20];

int main(void) {
    for (int n = 0; n < 1 << 20; n++) {
        x[n] = (n % 2 ? 1e-39f : 1) * (n % 97);
        wanted[n] = x[n] * 0.3f;
    }
    set_odd_mode();
    model_handle *model;
    model_tensor input = {x, 1, {1 << 20}}, y;
    if (model_open("model.weights", 3, &model) || model_run(model, &input, &y)) return 1;
    return memcmp(y.data, wanted, sizeof wanted) ? 2 : has_odd_mode() ? 0 : 3;
}
"""


def prepare(folder, target=HOST, size=SIZE, **options):
    """Write the model y = 0.3 x, an x of subnormal and normal numbers, and modes.so."""
    model = parse(
        f"m (float[{size}] x) => (float[{size}] y) {{ y = Mul(x, c) }}", c=np.float32(0.3)
    )
    model.graph.node[0].name = "scale"
    onnx.save(model, source := folder / "m.onnx")
    graphkiln.compile(source, folder / "m.kiln", target=target.name, options=options, verify=False)
    (folder / "modes.so").write_bytes(link_model(CHANGE_MODE, target, open_store()))
    np.save(folder / "x.npy", x := np.resize(np.float32([1e-39, 7, 3e-38, 11, 0.1]), size))
    return x


@pytest.mark.parametrize("options", [{}, {"pin": {"scale": "framework"}}], ids=["native", "ort"])
def test_from_python(tmp_path, options):
    prepare(tmp_path, **options)
    printed = subprocess.check_output([sys.executable, "-c", IN_PYTHON], cwd=tmp_path)
    assert json.loads(printed) == [True, True, True]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs a C compiler")
def test_from_c(tmp_path):
    prepare(tmp_path)
    command("export", tmp_path / "m.kiln", "-o", tmp_path)
    link = ["-L.", "-lmodel", "./modes.so", "-lpthread", "-ldl", f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(
        ["cc", "-xc", "-", "-xnone", *link], input=IN_C.encode(), cwd=tmp_path, check=True
    )
    assert subprocess.call("./a.out", cwd=tmp_path) == 0


def test_on_aarch64(tmp_path):
    x = prepare(tmp_path, TARGETS["aarch64"], size=1 << 17)
    try:
        with emulate(tmp_path / "m.kiln") as model:
            guest = model._guest
            modes = guest.call(guest.find("dlopen"), guest.note(str(tmp_path / "modes.so")), 2)
            guest.call(guest.find("set_odd_mode", modes))
            assert model.run({"x": x})["y"].tobytes() == (x * np.float32(0.3)).tobytes()
            assert guest.call(guest.find("has_odd_mode", modes))
    except CannotEmulate as reason:
        pytest.skip(str(reason))
