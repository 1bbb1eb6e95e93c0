"""A rig's dashboard and a browser, for tests, timings and screenshots."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.request import urlopen

from playwright.sync_api import Browser, sync_playwright

from benchmarks.farm_rig import GRAPHKILN, Rig, free_port, until
from graphkiln.farm.base import connect
from graphkiln.tasks.records.jobs import new_batch_id


def find_chromium() -> str | None:
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def open_browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=["--disable-quic"])


def start_dashboard(rig: Rig, **environment: str) -> str:
    """Run `graphkiln serve` for as long as the rig, and return its address."""
    port = str(free_port())
    rig.start(*GRAPHKILN, "serve", "--port", port, **environment)

    def answers() -> bool:
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/healthz"):
            return True
        return False

    until(answers)
    return f"http://127.0.0.1:{port}"


def enlarge(rig: Rig, batch: str, count: int) -> str:
    """Record a batch of `count` jobs, made of copies of an ended batch's under other names."""
    jobs = rig.ledger.jobs(batch)
    copies = []
    for index in range(count):
        turn, job = index // len(jobs), jobs[index % len(jobs)]
        copies.append(
            replace(job, index=index, spec=replace(job.spec, model=f"{job.spec.model}-{turn}"))
        )
    summary = replace(rig.ledger.summary(batch), id=new_batch_id(), finished=None)
    connect(rig.ledger.broker).open_batch(summary, copies)
    return summary.id
