"""The Celery application: a chain of tasks for each job, one a stage, and a task for each trial."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import celery
import redis
from celery.loaders.base import BaseLoader
from kombu.exceptions import KombuError, OperationalError
from redis.exceptions import NoPermissionError

from graphkiln.pipeline.stages import STAGES
from graphkiln.tasks.records.broker import Broker
from graphkiln.tasks.records.queues import PRIORITY_SEPARATOR, Chain, Queue, is_trial

Attempt = Callable[[str, int, int], bool]
"""Claims and runs a job's stage or a trial in some epoch, and says whether the chain goes on."""

_TRIAL = "trial"
_log = logging.getLogger(__name__)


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


def create_app(broker: Broker) -> App:
    return App(changes=celery_settings(broker))


def celery_settings(broker: Broker) -> dict[str, Any]:
    return {
        "broker_url": broker.celery_url,
        "broker_use_ssl": broker.tls,
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,
        "broker_transport_options": {
            "priority_steps": list(range(7)),
            "sep": PRIORITY_SEPARATOR,
            "socket_timeout": 10,
            "socket_connect_timeout": 5,
            "socket_keepalive": not broker.url.startswith("unix:"),
            "ack_emulation": False,  # The reaper restores lost messages, and sooner than kombu.
        },
        # Not Celery's defaults, which another app on this database would answer to.
        "control_exchange": "graphkiln",
        "event_exchange": "graphkiln.events",
        "task_serializer": "msgpack",
        "accept_content": ["msgpack", "json"],  # Celery's own events and commands are JSON.
        "task_ignore_result": True,
        # A worker holds no more messages than it has slots, so none waits behind a long stage.
        "task_acks_late": True,
        "worker_prefetch_multiplier": 1,
        # The lease, not the connection, decides whether a stage may go on.
        "worker_cancel_long_running_tasks_on_connection_loss": False,
        "worker_enable_prefetch_count_reduction": False,
        "worker_hijack_root_logger": False,
        "worker_redirect_stdouts": False,
    }


def may_use_channels(broker: Broker) -> bool:
    """Only Flower and Celery's other tools need them, and a new ACL user has none."""
    with broker.connect() as client:
        try:
            with client.pubsub() as listener:
                listener.psubscribe("graphkiln:any")
                listener.get_message(timeout=5)
        except NoPermissionError:
            return False
    return True


def define_stage_tasks(app: Any, attempt: Attempt) -> None:
    def run_stage(task: Any, job: str, stage: int, epoch: int) -> None:
        if not attempt(job, stage, epoch):
            task.request.chain = None  # The job has ended, or another chain carries it now.

    for name in (*STAGES, _TRIAL):
        options = {"bind": True, "shared": False, "lazy": False, "typing": False}
        app.task(name=f"graphkiln.{name}", **options)(run_stage)


def send_chains(app: Any, chains: Sequence[Chain]) -> None:
    try:
        for chain in chains:
            celery.chain(_links(app, chain), app=app).apply_async()
    except (KombuError, redis.RedisError, OSError) as error:
        _log.info("Messages could not be sent, and the reaper sends them again: %s", error)


def _links(app: Any, chain: Chain) -> list[Any]:
    return [
        app.signature(
            f"graphkiln.{_TRIAL if is_trial(chain.job) else Queue.named(queue).stage}",
            args=(chain.job, stage, chain.epoch),
            immutable=True,
            queue=queue,
            declare=[],  # A Redis list needs no declaring.
            argsrepr=chain.job,
            kwargsrepr="",
            priority=chain.priority if stage == chain.stage else 0,
        )
        for stage, queue in enumerate(chain.queues, chain.stage)
    ]
