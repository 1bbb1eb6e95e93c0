"""Time the dashboard on a batch of 10,000 jobs, and with a folder take screenshots of every page.

python -m benchmarks.dashboard [FOLDER]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from itertools import product
from pathlib import Path

from playwright.sync_api import Browser

from benchmarks.dashboard_rig import enlarge, open_browser, start_dashboard
from benchmarks.farm_rig import Rig, blocking_options, open_rig, until, warm_store

JOBS = 10_000
WIDTHS = {"wide": 1200, "narrow": 390}
MODELS = ("churn", "fraud-eu", "fraud-us", "ranker", "spam")
VARIANTS = {"profiles": {f"batch{size}": {"dims": {"batch": size}} for size in (1, 8, 64)}}

_HIDE_TEXT = "text => document.body.innerHTML = document.body.innerHTML.replaceAll(text, '')"


def fill(rig: Rig) -> tuple[str, str]:
    """Run a schedule, and then leave a batch half done. Return the two batches."""
    models = [{"path": seed, "name": name, **VARIANTS} for seed, name in enumerate(MODELS)]
    (rig.folder / "forecast.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    broken = {"path": "forecast.onnx", **VARIANTS}
    manifest = rig.manifest([*models[:2], broken], "nightly")
    rig.run("schedule", "add", "nightly", manifest, "--cron", "0 3 * * *")
    ended = rig.run("schedule", "run", "nightly", "--wait")["batch"]
    models[-1]["options"] = blocking_options(rig.folder / "gate")
    running = rig.run("submit", rig.manifest([broken, *models], "fleet"))["batch"]
    until(lambda: rig.ledger.summary(running).counts["succeeded"] >= 10, 300)
    return ended, running


def time_opening(browser: Browser, url: str) -> float:
    page = browser.new_page()
    start = time.perf_counter()
    page.goto(url)
    page.locator("#grid .cell").first.wait_for()
    seconds = time.perf_counter() - start
    page.close()
    return seconds


def photograph(browser: Browser, pages: Mapping[str, str], folder: Path, work: str) -> None:
    for scheme, size in product(("light", "dark"), WIDTHS):
        page = browser.new_page(
            color_scheme=scheme, viewport={"width": WIDTHS[size], "height": 400}
        )
        for name, url in pages.items():
            page.goto(url)
            page.evaluate(_HIDE_TEXT, f"{work}/")
            page.screenshot(path=folder / f"{name}-{scheme}-{size}.png", full_page=True)
        page.close()


def main(screenshots: str | None = None) -> None:
    with (
        tempfile.TemporaryDirectory() as work,
        open_rig(Path(work)) as rig,
        open_browser() as browser,
    ):
        warm_store(rig.folder / "store")
        rig.start_worker("-c", "2")
        url, (ended, running) = start_dashboard(rig), fill(rig)
        huge = enlarge(rig, ended, JOBS)
        seconds = [time_opening(browser, f"{url}/batches/{huge}") for _ in range(5)]
        median = statistics.median(seconds)
        print(f"{JOBS:,} jobs open in {median:.2f} s (the slowest of 5: {max(seconds):.2f} s).")
        if screenshots:
            paths = {name: name for name in ("batches", "workers", "schedules", "missing")}
            paths |= {"batch": f"batches/{running}", "job": f"batches/{ended}/jobs/0"}
            paths["schedule"] = "schedules/nightly"
            photograph(
                browser,
                {name: f"{url}/{path}" for name, path in paths.items()},
                Path(screenshots),
                work,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
