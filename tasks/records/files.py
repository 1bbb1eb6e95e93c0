"""Records of batches as files, for a machine that has no Redis."""

import fcntl
import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphkiln.runtime.errors import RequestError
from graphkiln.store.files import Folder
from graphkiln.tasks.records import rules
from graphkiln.tasks.records.jobs import (
    FORMAT_VERSION,
    Event,
    Job,
    Summary,
    check_format,
    count_states,
    from_fields,
    job_from_fields,
    no_such_batch,
    retention_seconds,
    to_fields,
)


@dataclass
class BatchRecord:
    """All that is recorded of one batch."""

    summary: Summary
    jobs: list[Job]
    events: list[list[Event]]

    def apply_to_all(self, transition: str) -> int:
        """Make a transition of each job that the rules allow it for, and count those."""
        return sum(rules.apply(transition, job, self.events[job.index]) for job in self.jobs)


class FileRecords:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._folder = Folder(root)

    def batches(self, limit: int) -> list[Summary]:
        summaries = []
        for path in self.root.glob("*/summary.json"):
            with suppress(RequestError):
                summaries.append(self.summary(path.parent.name))
        return sorted(summaries, key=lambda summary: -summary.submitted)[:limit]

    def summary(self, batch: str) -> Summary:
        fields = self._read(batch, "summary")
        check_format(fields["version"], f"The batch in {self.root / batch}")
        return from_fields(Summary, fields)

    def jobs(self, batch: str) -> list[Job]:
        return [job_from_fields(fields) for fields in self._read(batch, "jobs")]

    def job(self, batch: str, index: int) -> Job | None:
        return next(map(job_from_fields, self._read(batch, "jobs")[index : index + 1]), None)

    def highlights(self, batch: str) -> list[Job]:
        return self.jobs(batch)

    def events(self, batch: str, index: int) -> list[Event]:
        return [from_fields(Event, fields) for fields in self._read(batch, "events")[index]]

    def open_batch(self, summary: Summary, jobs: Sequence[Job]) -> None:
        for old in self.batches(limit=1_000_000):
            if old.finished and old.finished + retention_seconds() < time.time():
                shutil.rmtree(self.root / old.id, ignore_errors=True)
        self.save(BatchRecord(summary, list(jobs), [[] for _ in jobs]))

    def cancel(self, batch: str) -> int:
        self.summary(batch)
        self._folder.write(f"{batch}/stop", b"")
        with self.editing(batch) as record:
            self._folder.delete(f"{batch}/stop")
            return record.apply_to_all("cancel")

    def retry(self, batch: str) -> int:
        with self.editing(batch) as record:
            return record.apply_to_all("retry")

    def adopt(self, batch: str, compiler: str, changes: Mapping[int, dict[str, Any]]) -> int:
        with self.editing(batch) as record:
            record.summary.compiler = compiler
            for index, fields in changes.items():
                vars(record.jobs[index]).update(fields, stage=0)
            return record.apply_to_all("adopt")

    def take_closed(self) -> list[str]:
        marks = list(self.root.glob("*/closed"))
        for mark in marks:
            mark.unlink(missing_ok=True)
        return [mark.parent.name for mark in marks]

    def put_closed(self, batch: str) -> None:
        self._folder.write(f"{batch}/closed", b"")

    def seconds_kept(self, batch: str) -> float | None:
        finished = self.summary(batch).finished
        return finished and finished + retention_seconds() - time.time()

    def should_stop(self, batch: str) -> bool:
        """Say whether somebody is waiting to cancel the batch."""
        return (self.root / batch / "stop").exists()

    @contextmanager
    def editing(self, batch: str) -> Iterator[BatchRecord]:
        with (self.root / batch / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            events = [[from_fields(Event, e) for e in job] for job in self._read(batch, "events")]
            record = BatchRecord(self.summary(batch), self.jobs(batch), events)
            try:
                yield record
            finally:
                self.save(record)

    def save(self, record: BatchRecord) -> None:
        summary = record.summary
        summary.counts = count_states(record.jobs)
        for job in record.jobs:
            if job.state != "running":  # It waits for no more of them.
                job.trials_asked = job.trials_done
        summary.trials_asked = sum(job.trials_asked for job in record.jobs)
        summary.trials_done = sum(job.trials_done for job in record.jobs)
        if summary.ended < summary.total:
            summary.finished = None
        elif summary.finished is None:
            summary.finished = time.time()
            self.put_closed(summary.id)
        parts = {
            "events": [[to_fields(event) for event in events] for events in record.events],
            "jobs": [to_fields(job) for job in record.jobs],
            # Last: it is what makes a batch exist, or end.
            "summary": {"version": FORMAT_VERSION, **to_fields(summary)},
        }
        for name, content in parts.items():
            self._folder.write(f"{summary.id}/{name}.json", json.dumps(content).encode())

    def _read(self, batch: str, part: str) -> Any:
        if batch.replace("-", "").isalnum():
            with suppress(ValueError):
                return json.loads(self._folder.read(f"{batch}/{part}.json") or b"")
        raise no_such_batch(batch)
