"""Job records in a real Redis, with no Celery: the tests carry the messages."""

import time
from dataclasses import replace
from itertools import count

from graphkiln.tasks.records.broker import PREFIX
from graphkiln.tasks.records.jobs import USUAL_STAGES, Event, Failure, Job, Spec, Summary
from graphkiln.tasks.records.writer import Records

SPEC = Spec("model", "default", "fp32", "host", "model.onnx", {"target": "arm"}, source="source")
ENDS = ("succeeded", "failed", "cancelled")


class Desk:
    def __init__(self, ledger):
        self.messages = []
        self.records = Records(ledger.broker, self.messages.extend)
        self.tokens = map(str, count())

    def open(self, batch, identities, priority="normal", **fields):
        jobs = [Job(i, SPEC, identity=str(name), **fields) for i, name in enumerate(identities)]
        self.records.open_batch(Summary(batch, "m.yaml", "v1", time.time(), priority), jobs)

    def claim(self, message, worker="w", compiler="v1", targets=("x86",), cpu="kind"):
        taker = {"worker": worker, "compiler": compiler, "memory": 100, "targets": targets}
        token = next(self.tokens)
        return self.records.claim(
            message.job, message.stage, message.epoch, token, cpu=cpu, **taker
        )

    def commit(self, message, lease):
        event = Event(0, "ran", str(message.stage), seconds=0)
        if goes_on := self.records.commit(lease, {"built": True}, event, message.stage == 5):
            self.messages.append(replace(message, stage=message.stage + 1))
        return goes_on

    def crash(self, lease):
        self.records.fail(lease, Failure("build", "Crashed.", kind="crash"), Event(0, "x"))

    def drain(self, **taker):
        while self.messages:
            message = self.messages.pop()
            if lease := self.claim(message, **taker):
                self.commit(message, lease)

    def build(self):
        """Take the only job through its five compile stages, and return its next message."""
        for _ in range(5):
            self.commit(self.messages[-1], self.claim(self.messages[-1]))
        return self.messages[-1]

    def recover(self, expire=False):
        redis = self.records.redis
        for job in redis.zrange(f"{PREFIX}leases", 0, -1) if expire else ():
            redis.zadd(f"{PREFIX}leases", {job: 0})
        redis.delete(f"{PREFIX}swept", f"{PREFIX}last sweep")
        self.records.recover()

    def adopt(self, batch, compiler, identities):
        changes = [{"identity": str(one), "stages": USUAL_STAGES} for one in identities]
        return self.records.adopt(batch, compiler, dict(enumerate(changes)))

    def states(self, batch):
        return [job.state for job in self.records.jobs(batch)]
