"""The program of a `LocalRunner`'s process: it makes the calls that come down a pipe."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from graphkiln.runtime.errors import GraphKilnError


def serve(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            function, *arguments = pipe.recv()
            try:
                function(*arguments)
            except (GraphKilnError, MemoryError, OSError) as error:
                pipe.send(error)
            except Exception:  # It may not survive pickling, and its traceback would not.
                pipe.send(RuntimeError(f"A trial failed.\n{traceback.format_exc()}"))
            else:
                pipe.send(None)


def _die_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    faulthandler.enable(all_threads=False)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    serve(Connection(descriptor))
