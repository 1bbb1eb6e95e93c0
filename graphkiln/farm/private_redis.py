"""A Redis for a machine without a farm: it lives in the store, and runs only while it is used.

Each user holds a shared lock. A small keeper process owns the server, and stops it as soon as it
can take that lock for itself, which happens however the last user ends.
"""

import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_START_SECONDS = 60  # It may have a long append-only file to read.


class StartError(Exception):
    """The server did not start. The argument is the end of its log."""


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


@contextmanager
def private_redis(server: str, folder: Path) -> Iterator[Path]:
    """Start the server in this private folder unless it is running, and yield its socket."""
    address, keeper = _socket_path(folder), None
    try:
        with _locked(folder / "users.lock", fcntl.LOCK_SH):
            with _locked(folder / "start.lock", fcntl.LOCK_EX):
                if not _answers(address) and is_free(folder / "server.lock"):
                    keeper = _start_keeper(server, folder, address)
                _await(address, folder, keeper)
            yield address
    finally:
        _await_stop(folder)
        if keeper:  # If others still use the server, it must not become our zombie later.
            threading.Thread(target=keeper.wait, daemon=True).start()


def is_free(lock: Path, how: int = fcntl.LOCK_EX) -> bool:
    with suppress(BlockingIOError), _locked(lock, how | fcntl.LOCK_NB):
        return True
    return False


@contextmanager
def _locked(path: Path, how: int) -> Iterator[IO[str]]:
    with path.open("a+") as file:
        fcntl.flock(file, how)
        yield file


def _socket_path(folder: Path) -> Path:
    """A socket's path has about a hundred bytes at most, so a deep store's goes elsewhere."""
    if len(bytes(folder)) <= 85 and str(folder).isascii() and not set(str(folder)) & set(" %?#"):
        return folder / "redis.sock"
    base = Path("/tmp") if Path("/tmp").is_dir() else Path(tempfile.gettempdir())
    home = base / f"graphkiln-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    if home.lstat().st_uid != os.getuid() or home.lstat().st_mode & 0o077:
        raise StartError(f"{home} is open to other users.")
    return home / f"{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:24]}.sock"


def _answers(address: Path) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(5)
        connection.connect(str(address))
        connection.sendall(b"PING\r\n")
        return connection.recv(64).startswith(b"+PONG")
    return False


def _start_keeper(server: str, folder: Path, address: Path) -> "subprocess.Popen[bytes]":
    with (
        _locked(folder / "server.lock", fcntl.LOCK_EX) as lock,  # The keeper inherits it.
        (folder / "redis.log").open("w") as log,
    ):
        return subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, server, str(address)],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


def _await(address: Path, folder: Path, keeper: "subprocess.Popen[bytes] | None") -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not _answers(address):
        if time.monotonic() > deadline or (keeper and keeper.poll() is not None):
            lines = (folder / "redis.log").read_text(errors="replace").splitlines()
            raise StartError(" ".join(lines[-2:]))
        time.sleep(0.01)


def _await_stop(folder: Path) -> None:
    """If we were the last user, wait for the server to end, so that we leave nothing behind."""
    users, deadline = folder / "users.lock", time.monotonic() + _START_SECONDS
    with suppress(OSError):
        while not is_free(folder / "server.lock") and time.monotonic() < deadline:
            if not is_free(users) and is_free(users, fcntl.LOCK_SH) and not is_free(users):
                return  # Others hold it shared.
            time.sleep(0.01)


def _keep(server: str, address: str) -> None:
    """The keeper: run the server, again if it is killed, until nobody uses it."""
    command = [server, "--port", "0", "--unixsocket", address, "--unixsocketperm", "600"]
    command += ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
    command += ["--auto-aof-rewrite-min-size", "8mb"]
    unused = threading.Event()
    users = Path("users.lock").open("a+")  # noqa: SIM115 (held until this process ends)

    def await_last_user() -> None:
        fcntl.flock(users, fcntl.LOCK_EX)
        unused.set()

    threading.Thread(target=await_last_user, daemon=True).start()
    while not unused.is_set():
        with subprocess.Popen(command) as process:
            while process.poll() is None and not unused.wait(0.1):
                pass
            process.terminate()
        if process.returncode > 0:
            return


if __name__ == "__main__":
    _keep(*sys.argv[1:])
