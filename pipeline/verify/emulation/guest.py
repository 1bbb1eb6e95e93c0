"""A process under qemu-user whose memory and functions are at our command."""

import os
import shutil
import signal
import struct
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.engines.cpu.toolchain import compile_object, link_program
from graphkiln.runtime.errors import BuildError

_READ, _WRITE, _CALL, _RESUME = range(4)
_RETURNED = 0
_COMMAND = struct.Struct("<8q")
_LIBRARIES = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0")
_LOADERS_AND_DEBIAN_NAMES = {
    "aarch64": ("/lib/ld-linux-aarch64.so.1", "arm64"),
    "x86_64": ("/lib64/ld-linux-x86-64.so.2", "amd64"),
}


class CannotEmulate(Exception):
    """The reason why this machine cannot run a model, as a clause."""


@dataclass(frozen=True)
class Emulator:
    command: tuple[str, ...]
    loader: str
    libraries: Path


def find_emulator(target: Target) -> Emulator:
    if not target.qemu_cpu:
        raise CannotEmulate("qemu-user does not emulate it")
    loader, debian_name = _LOADERS_AND_DEBIAN_NAMES[target.architecture]
    name, triple = f"qemu-{target.architecture}", f"{target.architecture}-linux-gnu"
    install = f"on Debian: apt install qemu-user libc6-{debian_name}-cross"
    if not (qemu := shutil.which(name) or shutil.which(f"{name}-static")):
        raise CannotEmulate(f"{name} is not installed ({install})")
    for root in filter(None, [os.environ.get("QEMU_LD_PREFIX"), f"/usr/{triple}", "/"]):
        for folder in (f"lib/{triple}", "lib64", "lib"):
            if Path(root + loader).exists() and Path(root, folder, "libc.so.6").exists():
                libraries = Path(root, folder).absolute()
                options = ("-L", root, "-E", f"LD_LIBRARY_PATH={libraries}")
                return Emulator((qemu, "-cpu", target.qemu_cpu, *options), loader, libraries)
    raise CannotEmulate(f"{name} has no C library (set QEMU_LD_PREFIX, or {install})")


@contextmanager
def start_guest(target: Target, seconds: float) -> Iterator["Guest"]:
    """Yield a guest, which is stopped after `seconds`."""
    emulator = find_emulator(target)
    code = compile_object(Path(__file__).with_name("monitor.c").read_text(), target)
    libraries = [emulator.libraries / name for name in _LIBRARIES]
    with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
        program = Path(folder, "monitor")
        program.write_bytes(link_program(code, emulator.loader, libraries))
        program.chmod(0o700)
        pipe, null = subprocess.PIPE, subprocess.DEVNULL
        command = [*emulator.command, str(program)]
        process = subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=null)
        watchdog = threading.Timer(seconds, process.kill)
        watchdog.start()
        try:
            yield Guest(process, Path(folder), seconds)
        finally:
            watchdog.cancel()
            process.kill()
            with suppress(BrokenPipeError), process:
                pass


class Guest:
    def __init__(self, process: "subprocess.Popen[bytes]", folder: Path, seconds: float) -> None:
        assert process.stdin and process.stdout
        self.folder = folder  # Its working directory.
        self._process, self._seconds = process, seconds
        self._input, self._output = process.stdin, process.stdout
        if len(greeting := self._output.read(24)) < 24:
            raise CannotEmulate("qemu-user cannot start a program with the C library that it has")
        addresses: tuple[int, ...] = struct.unpack("<3q", greeting)
        self._dlsym, self.answer, self._notepad = addresses

    def read(self, address: int, size: int) -> bytes:
        self._send(_READ, address, size)
        return self._receive(size)

    def write(self, address: int, data: bytes) -> None:
        self._send(_WRITE, address, len(data), data=data)

    def note(self, text: str) -> int:
        """Return the address of a C string that lasts until the next one."""
        self.write(self._notepad, os.fsencode(text)[:4095] + b"\0")
        return self._notepad

    def find(self, symbol: str, library: int = 0) -> int:
        return self.call(self._dlsym, library, self.note(symbol))

    def call(
        self, function: int, *arguments: int, answer: Callable[[int], None] | None = None
    ) -> int:
        """Call a function, giving `answer` the address of each `kiln_request` that it makes."""
        self._send(_CALL, function, *arguments)
        while True:
            event, value = struct.unpack("<2q", self._receive(16))
            if event == _RETURNED:
                return int(value)
            assert answer is not None
            answer(value)
            self._send(_RESUME)

    def _send(self, *words: int, data: bytes = b"") -> None:
        try:
            self._input.write(_COMMAND.pack(*words, *[0] * (8 - len(words))) + data)
            self._input.flush()
        except BrokenPipeError:
            raise self._ended() from None

    def _receive(self, size: int) -> bytes:
        if len(data := self._output.read(size)) < size:
            raise self._ended()
        return data

    def _ended(self) -> Exception:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return CannotEmulate(f"under qemu-user it takes more than {self._seconds:g} s")
        if status == -signal.SIGILL:
            return CannotEmulate("this release of qemu-user lacks some of its instructions")
        return BuildError(f"Its code crashed under qemu-user, with the status {status}.")
