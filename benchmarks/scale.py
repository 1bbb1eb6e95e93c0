"""How compiling scales with a model's bytes and with its nodes.

python -m benchmarks.scale [weights] [nodes]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import graphkiln

WIDTH, LAYERS = 4096, 34  # 2.28 GB.
CHAIN = ["Add", "Tanh", "Mul", "Transpose", "Relu", "Sub", "Sigmoid", "MatMul"]


def save(
    path: Path, nodes: list[onnx.NodeProto], weights: list[TensorProto], shape: list[int]
) -> None:
    ends = [nodes[0].input[0], nodes[-1].output[0]]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ends)
    graph = helper.make_graph(nodes, "g", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    path.write_bytes(model.SerializeToString())


def compile_apart(source: Path, store: Path) -> tuple[float, int]:
    """Compile in a new process, and return its seconds and its peak resident bytes."""
    command = ["-m", "graphkiln", "compile", source, "-o", source.with_suffix(".kiln")]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, command), "--no-verify", "--no-fallback"],
        env={**os.environ, "GRAPHKILN_STORE": str(store)},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Compiling {source.name} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def large_weights(folder: Path) -> None:
    random, nodes, weights = np.random.default_rng(0), [], []
    x = wanted = random.standard_normal((1, WIDTH), np.float32)
    with (folder / "weights.bin").open("wb") as file:
        for n in range(LAYERS):
            matrix = (random.random((WIDTH, WIDTH), np.float32) - 0.5) * (12 / WIDTH) ** 0.5
            weight = TensorProto(name=f"w{n}", dims=matrix.shape, data_type=TensorProto.FLOAT)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": "weights.bin", "offset": file.tell(), "length": matrix.nbytes}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            file.write(matrix.data)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"v{n}", f"w{n}"], [f"m{n}"]))
            nodes.append(helper.make_node("Tanh", [f"m{n}"], [f"v{n + 1}"]))
            wanted = np.tanh(wanted @ matrix)
        size = file.tell()
    save(source := folder / "large.onnx", nodes, weights, [1, WIDTH])
    seconds, peak = compile_apart(source, folder / "store")
    (got,) = graphkiln.load(source.with_suffix(".kiln")).run({"v0": x}).values()
    error = np.abs(got - wanted).max() / np.abs(wanted).max()
    print(
        f"{size / 1e9:.2f} GB: {seconds:.1f} s, peak {peak / size:.2f}x its size, error {error:.0e}"
    )


def chain(path: Path, length: int) -> Path:
    random, nodes, weights = np.random.default_rng(length), [], []
    for n in range(length):
        op, inputs = CHAIN[n % len(CHAIN)], [f"v{n}"]
        if op in ("Add", "Mul", "Sub", "MatMul"):
            weights.append(numpy_helper.from_array(random.random((8, 8), np.float32), f"w{n}"))
            inputs.append(f"w{n}")
        nodes.append(helper.make_node(op, inputs, [f"v{n + 1}"]))
    save(path, nodes, weights, [8, 8])
    return path


def many_nodes(folder: Path) -> None:
    lengths = (16, 5_000, 50_000)  # The first fills the store with the kernel library.
    _, short, long = (
        compile_apart(chain(folder / f"{n}.onnx", n), folder / "s")[0] for n in lengths
    )
    print(f"5,000 nodes: {short:.1f} s; 50,000 nodes: {long:.1f} s, or {long / short:.1f}x")


if __name__ == "__main__":
    checks = {"weights": large_weights, "nodes": many_nodes}
    if not checks.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for name in sys.argv[1:] or checks:
        with tempfile.TemporaryDirectory() as scratch:
            checks[name](Path(scratch))
