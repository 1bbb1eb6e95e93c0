"""Ending work promptly and tidily on a signal. Python handles signals in its main thread only."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_Result = TypeVar("_Result")

_WAKE_SECONDS = 0.1


class _Terminated(BaseException):
    pass


def in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


@contextmanager
def cleaning_up_on_termination() -> Iterator[None]:
    """Let the block unwind before SIGTERM or SIGHUP ends the process.

    A signal that the program handles or ignores is left to it.
    """
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # Another would cut the clean-up short.
            raise _Terminated

    numbers = (signal.SIGTERM, signal.SIGHUP) if in_main_thread() else ()
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
            raise SystemExit(128 + received[0])  # A container's first process survives the signal.


def interruptibly(work: Callable[[], _Result], stop: Callable[[], object]) -> _Result:
    """Make a call into another library that does not look for signals, but ends after `stop`."""
    if not (in_main_thread() and callable(signal.getsignal(signal.SIGINT))):
        return work()  # No Ctrl-C could reach it.
    results: list[_Result] = []
    errors: list[BaseException] = []
    done = threading.Event()

    def call() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        done.set()

    threading.Thread(target=call).start()
    try:
        while not done.wait(_WAKE_SECONDS):  # A signal sent to another thread ends no wait.
            pass
    except BaseException:
        stop()
        done.wait()  # The work may be reading memory that the caller is about to free.
        raise
    if errors:
        raise errors.pop()
    return results[0]
