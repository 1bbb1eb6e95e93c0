"""What the pages say when things go wrong, on a farm whose worker each test starts or kills."""

import re
import signal
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from benchmarks.dashboard_rig import start_dashboard
from benchmarks.farm_rig import blocking_options, open_rig, signal_family, write_model

PATIENCE = 120_000
SELECT = "element => getSelection().selectAllChildren(element)"


@pytest.fixture
def farm(tmp_path):
    with open_rig(tmp_path) as rig:
        yield SimpleNamespace(rig=rig, url=start_dashboard(rig), server=rig.processes[-1])


def metric(farm, page, name):
    text = page.request.get(f"{farm.url}/metrics").text()
    return float(re.search(f"^graphkiln_{re.escape(name)} (.*)", text, re.MULTILINE)[1])


def test_selected_text_holds_back_only_its_own_part_and_the_page_says_so(farm, page):
    batch = farm.rig.run("submit", farm.rig.manifest([0]))["batch"]
    page.goto(f"{farm.url}/batches/{batch}")
    page.locator(".facts dd").first.evaluate(SELECT)
    farm.rig.run("cancel", batch)
    expect(page.locator("#grid .cell")).to_have_text("cancelled", timeout=PATIENCE)
    expect(page.locator("#stale")).to_contain_text("paused while text is selected")
    assert page.evaluate("String(getSelection())") == batch
    page.evaluate("getSelection().empty()")
    expect(page.locator(".legend")).to_have_text("1 cancelled", timeout=PATIENCE)
    expect(page.locator("#stale")).to_be_hidden()


def test_a_page_tells_a_frozen_server_from_one_that_has_gone(farm, page):
    page.goto(farm.url)
    banner = page.locator("#stale")
    farm.server.send_signal(signal.SIGSTOP)
    expect(banner).to_contain_text(re.compile("since .* is not answering"), timeout=PATIENCE)
    farm.server.send_signal(signal.SIGCONT)
    expect(banner).to_be_hidden(timeout=PATIENCE)
    farm.server.kill()
    expect(banner).to_contain_text("cannot be reached", timeout=PATIENCE)


def test_many_broken_files_are_grouped_without_one_speaking_for_all(farm, page):
    whole = write_model(farm.rig.folder / "whole.onnx", 0).read_bytes()
    for n in range(130):
        (farm.rig.folder / f"cut{n:03}.onnx").write_bytes(whole[: 400 + n])
    batch = farm.rig.run("submit", farm.rig.manifest(["cut*.onnx", "absent.onnx"]))["batch"]
    page.goto(f"{farm.url}/batches/{batch}")
    cause = page.locator(".cause", has_text="130 jobs")
    message = cause.locator("pre").inner_text()
    assert message.startswith("FILE ") and "400" not in message and "cut000" not in message
    expect(cause).to_contain_text(re.compile(r"For example: .*cut000\.onnx.* 400 bytes"))
    shown = farm.rig.command("status", batch).stdout
    assert f"130 failed at source: {message}\n  for example: " in shown
    assert metric(farm, page, 'jobs_ended_total{state="failed"}') == 131


def test_the_workers_page_counts_every_queued_job(farm, page):
    profiles = {f"p{n}": {"dims": {"batch": n + 1}} for n in range(100)}
    batch = farm.rig.run("submit", farm.rig.manifest([{"path": 0, "profiles": profiles}]))["batch"]
    page.goto(f"{farm.url}/workers")
    expect(page.locator("#queues tbody .number")).to_have_text("100")
    assert "100 queued" in farm.rig.command("status", batch).stdout


def test_a_job_whose_only_worker_died_no_longer_reads_as_running(farm, page):
    options = blocking_options(farm.rig.folder / "gate")
    worker = farm.rig.start_worker()
    batch = farm.rig.run("submit", farm.rig.manifest([{"path": 0, "options": options}]))["batch"]
    page.goto(f"{farm.url}/batches/{batch}")
    expect(page.locator("#grid .cell.running")).to_be_visible(timeout=PATIENCE)
    signal_family(worker.pid, signal.SIGKILL)
    expect(page.locator(".notice")).to_contain_text("No worker is running", timeout=PATIENCE)
    expect(page.locator("#grid .cell")).to_have_text("queued", timeout=PATIENCE)
    assert metric(farm, page, 'jobs{state="running"}') == 0


def test_a_batchs_hints_name_the_manifests_keys(farm, page):
    farm.rig.start_worker()
    manifest = farm.rig.manifest([{"path": 0, "shapes": {"x": [1, 2, 3]}}])
    done = farm.rig.command("submit", manifest, "--wait")
    assert "for example: `shapes: {x: [-1,8]}`" in done.stdout
    page.goto(f"{farm.url}/batches/latest")
    expect(page.locator(".cause code")).to_have_text("shapes: {x: [-1,8]}")
    page.locator(".cause a").click()
    expect(page.locator(".cause code")).to_have_text("shapes: {x: [-1,8]}")
