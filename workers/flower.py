"""The Celery application for Celery's own tools: `celery -A graphkiln.workers.flower flower`."""

from graphkiln.tasks.app import create_app
from graphkiln.tasks.records.broker import Broker

_broker = Broker.from_environment()
if _broker is None:
    raise SystemExit("Set GRAPHKILN_BROKER to the farm's Redis.")
app = create_app(_broker)
