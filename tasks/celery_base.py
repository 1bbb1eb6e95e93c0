"""Celery, with two of its habits changed."""

from typing import Any

import celery
import redis
from celery.loaders.base import BaseLoader
from kombu.exceptions import OperationalError


class _Loader(BaseLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> dict[str, Any]:
        return {}


class App(celery.Celery):  # type: ignore[misc]
    """It follows a fail-over, and ignores CELERY_* variables, which are meant for other apps."""

    backend_cls = "disabled"

    def __init__(self, **given: Any) -> None:
        ours = {"main": "graphkiln", "loader": _Loader, "set_as_current": False, "fixups": []}
        super().__init__(**given | ours)

    def connection_for_write(self, url: str | None = None, **settings: Any) -> Any:
        # The attribute of this name asks the environment first.
        return super().connection_for_write(url or self.conf["broker_url"], **settings)

    connection_for_read = connection = connection_for_write

    def send_task(self, *task: Any, producer: Any = None, **options: Any) -> Any:
        with self.producer_or_acquire(producer) as sender:
            try:
                return super().send_task(*task, producer=sender, **options)
            except OperationalError as error:
                if not isinstance(error.__cause__, redis.ReadOnlyError):
                    raise
            sender.channel.pool.disconnect()  # Celery would stay with the demoted server for ever.
            return super().send_task(*task, producer=sender, **options)
