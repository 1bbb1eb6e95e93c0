"""A real farm on this machine, for the farm's tests and benchmarks: Redis, workers and models."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar
from unittest import mock

import numpy as np
import onnx
import psutil
import redis
from onnx import helper, numpy_helper

from graphkiln.atc.resolve import resolve_options
from graphkiln.farm.private_redis import find_server
from graphkiln.pipeline.engines.cpu import toolchain
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.formats.sources import capture
from graphkiln.pipeline.request.request import Request
from graphkiln.pipeline.stages import run_request
from graphkiln.store import Store
from graphkiln.tasks.records import roster
from graphkiln.tasks.records.broker import Broker
from graphkiln.tasks.records.jobs import Event
from graphkiln.tasks.records.ledger import RedisLedger
from graphkiln.tasks.records.queues import Worker

Found = TypeVar("Found")
Process = subprocess.Popen[bytes]

GRAPHKILN = (sys.executable, "-m", "graphkiln")


def until(condition: Callable[[], Found], seconds: float = 120, pause: float = 0.05) -> Found:
    """Wait for something to be true, and return it."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(pause)
    return found


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def write_model(path: Path, seed: int) -> Path:
    """Write a perceptron. Each seed gives other weights, and most give other sizes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(perceptron(seed, (8 + seed % 23, 16 + seed % 29, 4 + seed % 5)))
    return path


def perceptron(seed: int | Sequence[int], sizes: Sequence[int]) -> bytes:
    """Return the ONNX file of two layers, with these sizes of input, hidden layer and output."""
    random = np.random.default_rng(seed)
    shapes = {"w": sizes[:2], "b": sizes[1:2], "v": sizes[1:]}
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["x", "w", "b"], ["hidden"]),
            helper.make_node("Relu", ["hidden"], ["active"]),
            helper.make_node("MatMul", ["active", "v"], ["scores"]),
            helper.make_node("Softmax", ["scores"], ["y"]),
        ],
        "perceptron",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", sizes[0]])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", sizes[2]])],
        [
            numpy_helper.from_array(random.normal(0, 0.3, shape).astype(np.float32), name)
            for name, shape in shapes.items()
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return bytes(model.SerializeToString())


def warm_store(folder: Path, like: Path | None = None) -> Path:
    """Make a store that holds the compiled kernel library, as one in use does."""
    if like:
        return Path(shutil.copytree(like, folder))
    store = Store(folder)
    source = capture(str(write_model(folder / "first.onnx", 10**6)), store)
    run_request(Request(source.key, resolve_options().options, verify=False), store)
    return folder


def _write_library(path: Path, body: str) -> dict[str, Any]:
    """Build a custom-op library, which is how a user's code gets into a stage; return options."""
    source = f"""
        int access(const char *, int), usleep(unsigned);
        __attribute__((visibility("default"))) void *RegisterCustomOps(void) {{ {body} return 0; }}
    """
    target = find_target("host")
    path.write_bytes(toolchain.link([toolchain.compile_object(source, target)], target))
    return {"custom_op_libraries": [str(path)]}


def crashing_options(folder: Path) -> dict[str, Any]:
    return _write_library(folder / "crash.so", "*(volatile int *)8 = 1;")


def printing_options(folder: Path) -> dict[str, Any]:
    body = 'long write(int, const char *, long); write(2, "A library speaks.\\n", 18);'
    return _write_library(folder / "print.so", body)


def blocking_options(gate: Path) -> dict[str, Any]:
    """Return options that hold a job in a stage, in native code, for as long as `gate` exists."""
    gate.touch()
    name = ", ".join(map(str, [*bytes(gate), 0]))
    body = f"const char gate[] = {{{name}}}; while (access(gate, 0) == 0) usleep(20000);"
    return _write_library(gate.with_suffix(".so"), body)


class Redis:
    """A server with an append-only file, which can be killed and started again."""

    def __init__(self, folder: Path, *options: str, url: str | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.port = str(free_port())
        self.url = url or f"redis://127.0.0.1:{self.port}/0"
        self.ledger = RedisLedger(Broker(self.url))
        self._command = [find_server() or "redis-server", "--bind", "127.0.0.1"]
        self._command += ["--port", self.port, "--dir", str(folder), "--save", ""]
        self._command += ["--appendonly", "yes", "--appendfsync", "always", *options]
        self.start()

    def start(self, *options: str) -> None:
        self.process = subprocess.Popen([*self._command, *options], stdout=subprocess.DEVNULL)
        until(self._answers, 120, 0.01)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _answers(self) -> bool:
        with suppress(redis.RedisError):
            return bool(self.ledger.redis.ping())
        return False


class Pair:
    """A primary and its replica behind one address, which is a link to the primary's socket.

    As with a DNS name, a fail-over leaves the open connections with the old server.
    """

    def __init__(self, folder: Path, sockets: Path) -> None:
        def start(name: str) -> Redis:
            options = "--unixsocket", str(sockets / name), "--repl-diskless-sync-delay", "0"
            return Redis(folder / name, *options)

        self.primary, self.replica = start("a"), start("b")
        self._link = sockets / "redis"
        self._link.symlink_to("a")
        self.url = f"unix://{self._link}"
        self.ledger = RedisLedger(Broker(self.url))
        self.replica.ledger.redis.replicaof("127.0.0.1", self.primary.port)
        until(self.is_in_step)

    def is_in_step(self) -> bool:
        return bool(self.replica.ledger.redis.info()["master_link_status"] == "up")

    def fail_over(self, to_port: str | None = None) -> None:
        """Promote the replica. The old primary follows it, or else whatever is at `to_port`."""
        until(self.is_in_step)
        self.primary, self.replica = self.replica, self.primary
        self.replica.ledger.redis.replicaof("127.0.0.1", to_port or self.primary.port)
        self.primary.ledger.redis.replicaof("no", "one")
        (moved := self._link.with_name("moved")).symlink_to(
            "b" if self._link.readlink().name == "a" else "a"
        )
        moved.replace(self._link)
        self.ledger.redis.connection_pool.disconnect(inuse_connections=False)

    def kill(self) -> None:
        self.primary.kill()
        self.replica.kill()


Server = TypeVar("Server", Redis, Pair)


class Rig(Generic[Server]):
    def __init__(self, folder: Path, server: Server, store: str | Path | None = None) -> None:
        self.folder, self.redis, self.ledger = folder, server, server.ledger
        self.settings = {
            "GRAPHKILN_BROKER": server.url,
            "GRAPHKILN_STORE": str(store or folder / "store"),
            "XDG_STATE_HOME": str(folder / "state"),
        }
        self.processes: list[Process] = []

    def manifest(self, models: Sequence[Any], name: str = "batch", **more: Any) -> Path:
        """Write a manifest. A number stands for the model of that seed."""

        def entry(model: Any) -> dict[str, Any]:
            fields = dict(model) if isinstance(model, dict) else {"path": model}
            if isinstance(seed := fields["path"], int):
                fields["path"] = str(write_model(self.folder / f"models/m{seed}.onnx", seed))
            return fields

        path = self.folder / f"{name}.json"
        path.write_text(json.dumps({"models": [entry(model) for model in models], **more}))
        return path

    def start(self, *command: str, **environment: str) -> Process:
        """Start a process that is ended with the rig. Its output goes to `log`."""
        with (self.folder / "log").open("ab") as log:
            variables = {**os.environ, **self.settings, **environment}
            self.processes.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        return self.processes[-1]

    def start_worker(self, *options: str, wait: bool = True, **environment: str) -> Process:
        worker = self.start(*GRAPHKILN, "worker", *(options or ("-c", "1")), **environment)
        if wait:
            self.await_worker(worker)
        return worker

    def await_worker(self, worker: Process) -> None:
        until(lambda: worker.poll() is not None or self.entry(worker))
        assert worker.poll() is None, self.log()

    def entry(self, worker: Process) -> Worker | None:
        return next((w for w in roster.list_workers(self.ledger) if w.pid == worker.pid), None)

    def command(self, *arguments: object, stdout: int = subprocess.PIPE) -> Any:
        """Run a command to its end, in a process of its own."""
        command, variables = [*GRAPHKILN, *map(str, arguments)], {**os.environ, **self.settings}
        return subprocess.run(
            command, env=variables, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False
        )

    def run(self, *arguments: object) -> Any:
        done = self.command(*arguments, "--json")
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout)

    def environment(self) -> AbstractContextManager[object]:
        """Point this process at the rig."""
        return mock.patch.dict(os.environ, self.settings)

    def events(self, batch: str) -> list[list[Event]]:
        return [self.ledger.events(batch, job.index) for job in self.ledger.jobs(batch)]

    def await_end(self, batch: str, seconds: float = 120) -> None:
        until(lambda: self.ledger.summary(batch).finished, seconds)

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def stop(self) -> None:
        while self.processes:
            process = self.processes.pop()
            if process.poll() is None:
                signal_family(process.pid, signal.SIGKILL)
            process.wait()


def family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def signal_family(pid: int, number: int) -> None:
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def descendants(pid: int, depth: int) -> list[psutil.Process]:
    """Under a worker, depth 1 is Celery's main process, 2 its pool, and 3 the stages."""
    level = family(pid)[:1]
    with suppress(psutil.NoSuchProcess):
        for _ in range(depth):
            level = [child for process in level for child in process.children()]
        return level
    return []


@contextmanager
def open_rig(
    folder: Path, *redis_options: str, store: str | Path | None = None, url: str | None = None
) -> Iterator[Rig[Redis]]:
    with ExitStack() as stack:
        server = Redis(folder, *redis_options, url=url)
        stack.callback(server.kill)
        rig = Rig(folder, server, store)
        stack.callback(rig.stop)
        yield rig


@contextmanager
def open_replicated_rig(folder: Path) -> Iterator[Rig[Pair]]:
    with ExitStack() as stack:
        pair = Pair(folder, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(pair.kill)
        rig = Rig(folder, pair)
        stack.callback(rig.stop)
        yield rig
