"""What long-running commands share: their log, their signals, and riding out a broker's absence."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import indent
from types import FrameType
from typing import NoReturn

from graphkiln.runtime.errors import UnreachableError
from graphkiln.runtime.text import one_line, printable
from graphkiln.tasks.records.broker import Broker

_log = logging.getLogger(__name__)


class _OneLine(logging.Formatter):
    """A name from a model or a manifest can neither forge a line nor steer a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record)} {record.levelname} {one_line(record.getMessage())}"
        # Celery logs a whole traceback each time that a connection drops.
        if record.exc_info and record.levelno >= logging.ERROR:
            return f"{line}\n{indent(printable(self.formatException(record.exc_info)), '    ')}"
        return line


def configure_log(quiet: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_OneLine())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("graphkiln").setLevel(logging.ERROR if quiet else logging.INFO)


class Service:
    def __init__(self, broker: Broker, quiet: bool = False) -> None:
        self.signals = 0  # How many requests to stop have come. SIGQUIT counts as two.
        self.troubles: dict[str, str] = {}  # By duty: why it last failed, and the remedy.
        self._broker = broker
        configure_log(quiet)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, self._count)

    @contextmanager
    def surviving_outages(self, duty: str = "") -> Iterator[None]:
        """Carry on if the broker or the store is away, and say so once."""
        try:
            with self._broker.reporting():
                yield
        except UnreachableError as error:
            if not self.troubles:
                _log.warning("%s Trying again.", error.message)
            self.troubles[duty] = f"{error.message} {error.hint}"
        else:
            if self.troubles.pop(duty, None) and not self.troubles:
                _log.info("Connected again.")

    def _count(self, number: int, frame: FrameType | None) -> None:
        self.signals += 2 if number == signal.SIGQUIT else 1


def restart() -> NoReturn:
    """Replace this process by a new run of the same command."""
    os.execv(sys.executable, sys.orig_argv)
