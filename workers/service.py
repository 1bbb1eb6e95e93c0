"""What long-running commands share: their log, their signals, and riding out a broker's absence."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from graphkiln.runtime.errors import UnreachableError
from graphkiln.tasks.broker import Broker

_log = logging.getLogger(__name__)


class _OneLine(logging.Filter):
    """Celery logs a whole traceback each time that a connection drops."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.ERROR:
            record.exc_info = None
        return True


class Service:
    def __init__(self, broker: Broker, quiet: bool = False) -> None:
        self.signals = 0  # How many requests to stop have come. SIGQUIT counts as two.
        self._broker = broker
        self._trouble = ""
        handler = logging.StreamHandler(sys.stderr)
        handler.addFilter(_OneLine())
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
        logging.getLogger("graphkiln").setLevel(logging.ERROR if quiet else logging.INFO)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, self._count)

    @contextmanager
    def enduring(self) -> Iterator[None]:
        """Carry on if the broker or the store is away, and say so once."""
        try:
            with self._broker.reporting():
                yield
        except UnreachableError as error:
            if not self._trouble:
                _log.warning("%s Trying again.", error.message)
            self._trouble = error.message
        else:
            if self._trouble:
                _log.info("Connected again.")
            self._trouble = ""

    def _count(self, number: int, frame: FrameType | None) -> None:
        self.signals += 2 if number == signal.SIGQUIT else 1


def restart() -> NoReturn:
    """Replace this process by a new run of the same command."""
    os.execv(sys.executable, sys.orig_argv)
