"""Starting processes that never outlive their parent, and ending whole families of them."""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import psutil

from graphkiln.runtime import cgroups

_PR_SET_PDEATHSIG = 1


def fork(main: Callable[[], object]) -> int:
    """Run `main` in a child with a process group of its own, out of a terminal's Ctrl-C."""
    parent = os.getpid()
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        return child
    status = 1
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        die_with(parent)
        main()
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    if sys.platform == "linux" and os.getppid() == parent:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if sys.platform != "linux" or os.getppid() != parent:
        threading.Thread(target=watch, daemon=True).start()


def kill_family(child: int) -> None:
    """Kill a child of ours and all its descendants, and wait for the child."""
    with suppress(psutil.NoSuchProcess):
        head = psutil.Process(child)
        head.suspend()  # So that it starts no others meanwhile.
        for process in [*head.children(recursive=True), head]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    with suppress(ChildProcessError):
        os.waitpid(child, 0)


def private_memory(pid: int, with_descendants: bool = False) -> int:
    """Return resident memory without mapped files, which the system can drop at will."""
    total = 0
    with suppress(psutil.Error):
        head = psutil.Process(pid)
        for process in [head, *(head.children(recursive=True) if with_descendants else ())]:
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def default_memory() -> int:
    """Return what a worker's stages may use together, leaving a fifth for everything else."""
    return min([psutil.virtual_memory().total, *cgroups.memory_limits()]) * 4 // 5
