"""The pages of schedules, on a farm with a worker and no scheduler."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from benchmarks.dashboard_rig import start_dashboard
from benchmarks.farm_rig import open_rig, warm_store
from graphkiln.tasks.records.ledger import batch_key
from tests.commands import command

PATIENCE = 120_000
HOSTILE = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with open_rig(tmp_path_factory.mktemp("farm")) as rig, rig.environment():
        warm_store(rig.folder / "store")
        rig.start_worker()
        yield SimpleNamespace(rig=rig, url=start_dashboard(rig))


def add(farm, name, *models):
    manifest = farm.rig.manifest(models, name)
    command("schedule", "add", name, manifest, "--cron", "0 2 * * *", "--tz", "Europe/Berlin")


def run(farm, name, *models):
    farm.rig.manifest(models, name)
    return command("schedule", "run", name, "--wait", "--json", status=None).json


def metrics(farm, page):
    return page.request.get(f"{farm.url}/metrics").text()


def test_a_schedules_time_is_in_its_own_zone_wherever_it_is_seen(farm, browser):
    add(farm, "berlin", 0)
    with browser.new_context(timezone_id="Asia/Tokyo") as tokyo:
        page = tokyo.new_page()
        for path in ("schedules", "schedules/berlin"):
            page.goto(f"{farm.url}/{path}")
            expect(page.locator("main")).to_contain_text(re.compile("0[23]:00:00 Europe/Berlin"))


def test_a_run_that_nobody_waits_for_comes_to_read_passed(farm, page):
    add(farm, "unattended", 3)
    assert command("schedule", "run", "unattended", "--json").json["outcome"] == "running"
    page.goto(f"{farm.url}/schedules/unattended")
    expect(page.locator("tbody .badge")).to_have_text("passed", timeout=PATIENCE)


def test_a_channel_shows_its_models_when_its_batch_has_expired(farm, page):
    add(farm, "old", 0)
    batch = run(farm, "old", 0, 1)["batch"]
    farm.rig.ledger.redis.delete(*farm.rig.ledger.redis.keys(f"{batch_key(batch)}*"))
    page.goto(f"{farm.url}/schedules")
    page.get_by_role("link", name=batch).click()
    expect(page.locator("#grid tbody th")).to_have_text(["m0", "m1"])
    page.locator("#grid .cell").last.click()
    expect(page.locator("h1")).to_contain_text("m1")


def test_a_held_run_shows_its_reason_until_it_is_promoted(farm, page):
    add(farm, "gated", 0)
    run(farm, "gated", 0, {"path": 1, "name": HOSTILE})
    run(farm, "gated", 0)
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("schedules", "schedules/gated"):
        page.goto(f"{farm.url}/{path}")
        expect(page.locator(".notice").last).to_contain_text(f"The model {HOSTILE} is gone.")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert 'graphkiln_schedule_held{schedule="gated"} 1.0' in metrics(farm, page)
    assert 'held_by{gate="lost_models",schedule="gated"} 1.0' in metrics(farm, page)
    command("schedule", "promote", "gated")
    expect(page.locator("main .notice")).to_have_count(0, timeout=PATIENCE)
    assert 'graphkiln_schedule_held{schedule="gated"} 0.0' in metrics(farm, page)


def test_each_model_s_speed_is_plotted_over_the_runs_that_measured_it(farm, page):
    add(farm, "timed", 0)
    runs = [run(farm, "timed", *models) for models in ([0], [0, 1], ["absent.onnx"], [1])]
    page.goto(f"{farm.url}/schedules/timed")
    expect(page.locator(".speeds figcaption")).to_contain_text(["m1/default-fp32-host"])
    points = page.locator(".speeds circle")
    expect(points).to_have_class(["passed", "held"])
    points.first.click()
    expect(page).to_have_url(re.compile(runs[1]["batch"]))


def test_a_rollback_does_not_clear_the_alarm_of_a_failure(farm, page):
    add(farm, "broken", 0)
    outcomes = [
        run(farm, "broken", *models)["outcome"] for models in ([0], [0, 1], ["absent.onnx"])
    ]
    assert outcomes == ["passed", "passed", "failed"]
    command("schedule", "rollback", "broken")
    page.goto(f"{farm.url}/schedules")
    expect(page.locator("tr", has_text="broken").locator(".badge")).to_have_text(
        ["failed", "failing"]
    )
    assert 'graphkiln_schedule_failing{schedule="broken"} 1.0' in metrics(farm, page)
    run(farm, "broken", 0)
    assert 'graphkiln_schedule_failing{schedule="broken"} 0.0' in metrics(farm, page)
