import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from graphkiln.cli import main
from graphkiln.pipeline.engines.cpu.targets import TARGETS
from graphkiln.runtime import load
from graphkiln.runtime.checksum import BLOCK_BYTES
from graphkiln.runtime.container import WEIGHTS_OFFSET
from graphkiln.runtime.description import FrameworkFunction, Port
from graphkiln.runtime.dumps import dump_name
from tests.runtime.handmade import adder, rows, write

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

THREADS_AND_TWO_MODELS = """
#include <pthread.h>
#include <stdlib.h>
#include "first.h"
#include "second.h"

static first_handle *shared;

static void *call(void *number) {
    float x[300] = {(float)(long)number};
    for (int turn = 0; turn < 200; turn++) {
        first_tensor inputs[2] = {{x, 2, {100, 3}}, {0}}, y;
        if (first_run(shared, inputs, &y) || ((float *)y.data)[0] != x[0] + 10) exit(1);
        free(y.data);
    }
    return 0;
}

int main(void) {
    second_handle *other;
    pthread_t threads[8];
    if (first_open("first.weights", 2, &shared)) return 2;
    if (second_open("second.weights", 2, &other)) return 2;
    for (long n = 0; n < 8; n++) pthread_create(&threads[n], 0, call, (void *)n);
    float x[6] = {1};
    second_tensor inputs[2] = {{x, 2, {2, 3}}, {0}}, y;
    if (second_run(other, inputs, &y) || ((float *)y.data)[0] != 11) return 3;
    second_close(other);
    for (long n = 0; n < 8; n++) pthread_join(threads[n], 0);
    first_close(shared);
    return 0;
}
"""

OVERWRITING_THE_WEIGHTS = """
#include <stdio.h>
#include "model.h"

static float bias_of(model_handle *model) {
    float x[6] = {0};
    model_tensor inputs[2] = {{x, 2, {2, 3}}, {0}}, y;
    return model_run(model, inputs, &y) ? -1 : *(float *)y.data;
}

int main(void) {
    model_handle *read, *mapped;
    const char *first = model_open("model.weights", 0, &read);
    const char *second = model_open_mapped("model.weights", 0, &mapped);
    if (first || second) return printf("%s %s", first ? first : "", second ? second : "");
    FILE *file = fopen("model.weights", "r+b");
    fseek(file, 4096, SEEK_SET);
    fwrite(&(float){0}, sizeof(float), 1, file);
    fclose(file);
    printf("read %g, mapped %g", bias_of(read), bias_of(mapped));
}
"""


def export(model, folder, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["export", str(model), "-o", str(folder), *arguments])
    return stopped.value.code


def build(folder, source="example.c", libraries=("-lmodel",)):
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-Wl,-rpath,{folder}"]
    command = ["cc", source, "-o", "program", *flags, "-L.", *libraries, "-lpthread", "-ldl"]
    subprocess.run(command, cwd=folder, check=True)


def run(folder, *arrays, under=()):
    for number, array in enumerate(arrays):
        np.save(folder / f"{number}.npy", array)
    files = [f"{number}.npy" for number in range(len(arrays))]
    command = [*under, "./program", "model.weights", *files]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    awkward = '*/ "y" \\ %n é'
    gears = [
        replace(gear, outputs=(replace(gear.outputs[0], name=awkward),))
        for gear in (adder(2), adder("n"))
    ]
    assert export(write(folder / "m.kiln", *gears), folder) == 0
    build(folder)
    return folder


@needs_cc
@pytest.mark.parametrize("arrays", [[], [rows(2) / 7], [rows(700) / 3, rows(1)[0]]])
def test_the_example_prints_what_python_computes(exported, arrays):
    feeds = dict(zip(["x", "bias"], arrays or [np.ones((2, 3), np.float32)], strict=False))
    [(name, expected)] = load(exported / "m.kiln").run(feeds).items()
    title, values = run(exported, *arrays).stdout.splitlines()
    assert title == f"{name} float32 {list(expected.shape)}"
    assert_array_equal(np.array(values.split(), np.float32), expected.ravel())


@needs_cc
@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
def test_the_example_is_clean_under_valgrind(tmp_path):
    target = TARGETS["x86-64-v3"]  # Valgrind lacks AVX-512.
    if not target.runs_here:
        pytest.skip("needs AVX2")
    assert export(write(tmp_path / "m.kiln", adder("n"), target=target), tmp_path) == 0
    build(tmp_path)
    done = run(tmp_path, rows(50), under=["valgrind", "--error-exitcode=9", "--leak-check=full"])
    assert done.returncode == 0, done.stderr


@needs_cc
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (rows(2).T.copy(), "takes x [2, 3], bias [3]; or x [n, 3], bias [3], n from 1 to 5000."),
        (rows(5001), "wrong shapes"),
        (rows(2).ravel(), "wrong shapes"),
        (rows(2) - 1, "x starts with -1."),
        (rows(2).astype(np.int32), "dtype"),
    ],
)
def test_the_library_refuses_wrong_inputs(exported, x, message):
    done = run(exported, x)
    assert done.returncode == 1
    assert message in done.stderr


@needs_cc
def test_the_library_refuses_other_weights(exported, tmp_path):
    shutil.copy(exported / "program", tmp_path)
    assert "cannot be opened" in run(tmp_path).stderr
    good = (exported / "model.weights").read_bytes()
    for bad in (good[:-1], good[:20] + b"other" + good[25:]):
        (tmp_path / "model.weights").write_bytes(bad)
        assert "was not exported with this library" in run(tmp_path).stderr


@needs_cc
@pytest.mark.parametrize("size", [13, 32 + 15, 2 * BLOCK_BYTES + 64 + 4])
def test_the_library_checks_its_weights_and_keeps_its_own_copy(tmp_path, size):
    weights = np.ones(3, np.float32).tobytes() + np.random.default_rng(0).bytes(size - 12)
    assert export(write(tmp_path / "m.kiln", adder(2), weights=weights), tmp_path) == 0
    (tmp_path / "overwrite.c").write_text(OVERWRITING_THE_WEIGHTS)
    build(tmp_path, "overwrite.c")
    good = (tmp_path / "model.weights").read_bytes()
    assert run(tmp_path).stdout == "read 1, mapped 0"
    for offset in (WEIGHTS_OFFSET, WEIGHTS_OFFSET + size // 2, len(good) - 1):
        bad = good[:offset] + bytes([good[offset] ^ 1]) + good[offset + 1 :]
        (tmp_path / "model.weights").write_bytes(bad)
        assert run(tmp_path).stdout.count("fails its checksum") == 2


@needs_cc
def test_one_program_runs_two_models_from_many_threads(tmp_path):
    for name, gear in [("first", adder("n")), ("second", adder(2))]:
        assert export(write(tmp_path / "m.kiln", gear), tmp_path, "--name", name) == 0
    (tmp_path / "both.c").write_text(THREADS_AND_TWO_MODELS)
    build(tmp_path, "both.c", ["-lfirst", "-lsecond"])
    assert run(tmp_path).returncode == 0


@needs_cc
def test_a_cpu_without_avx512_is_refused_before_any_of_it_runs(tmp_path):
    under = ["qemu-x86_64", "-cpu", "Haswell"] if TARGETS["x86-64-v4"].runs_here else []
    if not TARGETS["x86-64-v2"].runs_here or (under and not shutil.which(under[0])):
        pytest.skip("needs an x86 CPU without AVX-512, or qemu-user to play one")
    assert export(write(tmp_path / "m.kiln", adder(2), target=TARGETS["x86-64-v4"]), tmp_path) == 0
    build(tmp_path)
    assert "cannot run the target x86-64-v4" in run(tmp_path, under=under).stderr


@pytest.mark.parametrize(
    ("target", "library", "magic"),
    [
        ("aarch64", "libmodel.so", b"\x7fELF"),
        ("macos-arm64", "libmodel.dylib", b"\xcf\xfa\xed\xfe"),
    ],
)
def test_a_foreign_target_exports(tmp_path, capsys, target, library, magic):
    assert export(write(tmp_path / "m.kiln", adder(2), target=TARGETS[target]), tmp_path / "c") == 0
    assert (tmp_path / "c" / library).read_bytes().startswith(magic)
    named = f"a machine that runs {target}," in capsys.readouterr().out
    assert named != TARGETS[target].runs_here


def test_what_needs_python_is_refused_and_nothing_is_written(tmp_path, capsys):
    function = FrameworkFunction("onnxruntime", 0, 0, (), (), ("odd one",))
    words = replace(adder(2), outputs=(Port("words", "string", (1,), opaque=True),))
    dumping = replace(adder(2), outputs=(Port(dump_name("node", "output", 0), "float32", (2, 3)),))
    for path, arguments, message in [
        (write(tmp_path / "d.kiln", dumping), [], "tensor dumps"),
        (write(tmp_path / "a.kiln", adder(2), functions=[function]), [], "'odd one'"),
        (write(tmp_path / "b.kiln", words), [], "'words' is a string"),
        (write(tmp_path / "c.kiln", adder(2)), ["--name", "a;b"], "cannot be named"),
        (tmp_path / "c.kiln", ["--name", "m"], "such as m_model"),
    ]:
        assert export(path, tmp_path / "out", *arguments) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_edited_example_is_kept(tmp_path, capsys):
    model, example = write(tmp_path / "m.kiln", adder(2)), tmp_path / "example.c"
    assert export(model, tmp_path, "--name", "first") == export(model, tmp_path) == 0
    assert '#include "model.h"' in example.read_text()
    example.write_text(edited := example.read_text() + "// Mine.\n")
    assert export(model, tmp_path) == 0
    assert example.read_text() == edited
    assert capsys.readouterr().err.count("example.c was edited, and is kept") == 1
