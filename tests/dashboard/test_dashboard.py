import base64
import json
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.dashboard_rig import enlarge, start_dashboard
from benchmarks.farm_rig import open_rig, warm_store
from graphkiln.dashboard.app import create_app
from graphkiln.farm.own_farms import ServerlessFarm
from graphkiln.store import Store
from graphkiln.tasks.records.jobs import Job, Spec, Summary
from tests.commands import command

HOSTILE = "<script>alert(1)</script>"
PATIENCE = 120_000
PROFILES = {"one": {"dims": {"batch": 1}}, "four": {"dims": {"batch": 4}}}


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    """A real farm after one batch: a good model and two empty files, in two profiles each."""
    with open_rig(tmp_path_factory.mktemp("farm")) as rig:
        warm_store(rig.folder / "store")
        models = [{"path": 0, "name": HOSTILE, "profiles": PROFILES}]
        for name in ("void", "blank"):
            (rig.folder / f"{name}.onnx").touch()
            models.append({"path": f"{name}.onnx", "profiles": PROFILES})
        worker, url = rig.start_worker(), start_dashboard(rig)
        batch = rig.run("submit", rig.manifest(models), "--wait")["batch"]
        yield SimpleNamespace(rig=rig, url=url, batch=batch, worker=worker)


def get(url, method="GET", **headers):
    try:
        with urlopen(Request(url, headers=headers, method=method)) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def test_a_visitor_goes_from_the_batches_to_a_jobs_timeline(farm, page):
    page.goto(farm.url)
    page.get_by_text(farm.batch).click()
    expect(page.locator(".legend")).to_have_text("2 built 4 failed")
    expect(page.locator("#failures .cause")).to_have_count(1)
    expect(page.locator("#failures")).to_contain_text("4 jobs")
    expect(page.locator("#grid tbody th")).to_have_text([HOSTILE, "void", "blank"])
    expect(page.locator("#grid .cell")).to_have_text(["built"] * 2 + ["failed"] * 4)

    page.locator("#grid .cell").first.click()
    expect(page.locator("h1")).to_contain_text(HOSTILE)
    stages = ["check", "preprocess", "placement", "fusion", "build", "verify", ""]
    expect(page.locator("#timeline tbody th")).to_have_text(stages)
    assert page.locator("main script").count() == 0

    page.go_back()
    page.locator("#failures a").first.click()
    expect(page.locator(".cause")).to_contain_text("empty")
    page.get_by_role("link", name="Workers").click()
    expect(page.locator("#workers")).to_contain_text(f"graphkiln-{farm.worker.pid}")


def test_a_batchs_page_follows_its_jobs_without_losing_what_is_typed(farm, page):
    batch = farm.rig.run("submit", farm.rig.manifest([1], "live"), "--wait")["batch"]
    page.goto(f"{farm.url}/batches/latest")
    expect(page.locator(".facts")).to_contain_text(batch)
    page.get_by_label("Name").fill("typing")
    page.evaluate("getSelection().empty(); window.sameDocument = true")
    farm.rig.run("submit", farm.rig.manifest([2], "later"))
    expect(page.locator("#grid tbody")).to_have_text("m2 built", timeout=PATIENCE)
    expect(page.get_by_label("Name")).to_have_value("typing")
    assert page.evaluate("window.sameDocument")


def test_a_large_batch_is_paged_and_filtered(farm, page):
    page.goto(f"{farm.url}/batches/{enlarge(farm.rig, farm.batch, 1002)}")
    expect(page.locator("#grid")).to_contain_text("501 models, page 1 of 6")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#grid tbody th").first).to_have_text("void-33")
    page.get_by_label("Name").fill("-166")
    page.get_by_label("State").select_option("failed")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#grid tbody th")).to_have_text(["void-166", "blank-166"])


def test_schedules_show_their_history(farm, page):
    manifest = farm.rig.manifest([0], "nightly")
    farm.rig.run("schedule", "add", "nightly", manifest, "--cron", "0 3 * * *")
    batch = farm.rig.run("schedule", "run", "nightly", "--wait")["batch"]
    page.goto(f"{farm.url}/schedules")
    expect(page.locator(".notice")).to_contain_text("No scheduler is running")
    page.get_by_role("link", name="nightly").click()
    expect(page.locator("tbody")).to_contain_text(f"passed 1 built, 0 cached. manual {batch}")


def test_nothing_lies_beyond_a_phones_screen(farm, page):
    manifest = farm.rig.manifest([0], "phone")
    farm.rig.run("schedule", "add", "phone", manifest, "--cron", "0 3 * * *")
    farm.rig.run("schedule", "run", "phone", "--wait")
    page.set_viewport_size({"width": 360, "height": 700})
    batch = f"batches/{farm.batch}"
    beyond = "all => all.filter(x => x.getBoundingClientRect().right > 360).map(x => x.outerHTML)"
    paths = [batch, f"{batch}/jobs/0", f"{batch}/jobs/2", "schedules", "schedules/phone"]
    for path in ("", *paths, "workers", "nowhere"):
        page.goto(f"{farm.url}/{path}")
        assert page.locator("body *").evaluate_all(beyond) == [], path


def test_a_hint_shows_its_commands_as_code_and_all_else_as_text(farm, page):
    page.goto(f"{farm.url}/batches/<b>")
    expect(page.locator("main h1")).to_contain_text("<b>")
    expect(page.locator("main code")).to_have_text("graphkiln batches")


def test_the_json_is_that_of_the_command_line(farm):
    status = json.loads(get(f"{farm.url}/api/batches/{farm.batch}")[1])
    assert status == farm.rig.run("status", farm.batch)
    job = json.loads(get(f"{farm.url}/api/batches/{farm.batch}/jobs/1")[1])
    assert (job["model"], job["profile"], len(job["events"])) == (HOSTILE, "four", 7)


def test_prometheus_reads_the_metrics(farm):
    families = text_string_to_metric_families(get(f"{farm.url}/metrics")[1])
    found = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert found["graphkiln_workers",] == 1
    assert found["graphkiln_queue_depth", "build"] == 0
    assert found["graphkiln_stage_seconds_count", "build"] >= 2
    assert found["graphkiln_stage_seconds_sum", "build"] > 0
    assert found["graphkiln_jobs_ended_total", "succeeded"] >= 2
    assert ("graphkiln_cache_hits_total", "submission") in found


@pytest.mark.parametrize("prefix", ["", "/api"])
def test_what_does_not_exist_is_explained_and_nothing_can_be_changed(farm, prefix):
    for path, message in [
        ("/batches/a:b", "There is no batch"),
        (f"/batches/{farm.batch}/jobs/6", "has no job 6"),
        ("/schedules/none", "There is no schedule"),
        ("/nowhere", "Not Found"),
    ]:
        status, text = get(farm.url + prefix + path)
        assert (status, message in text) == (404, True)
    assert get(f"{farm.url}{prefix}/batches/{farm.batch}?page=x&limit=-1")[0] == 200
    assert get(f"{farm.url}{prefix}/batches/{farm.batch}", "DELETE")[0] == 405


def test_only_loopback_or_the_token_gets_in(farm):
    assert get(farm.url, Host="elsewhere.test")[0] == 403
    assert "without a token" in command("serve", "--host", "0.0.0.0", status=2).err
    assert "fewer than" in command("serve", "--token", "x", status=2).err
    with farm.rig.environment():
        assert "in use" in command("serve", "--port", farm.url.split(":")[2], status=2).err

    url = start_dashboard(farm.rig, GRAPHKILN_TOKEN="open sesame")
    basic = "Basic " + base64.b64encode(b"anyone:open sesame").decode()
    for path in ("/", "/api/workers", "/metrics"):
        assert get(url + path)[0] == get(url + path, Authorization="Bearer é")[0] == 401
        assert get(url + path, Authorization=basic, Host="farm.test")[0] == 200
    assert get(f"{url}/metrics", Authorization="Bearer open sesame")[0] == 200


def test_a_page_says_when_the_broker_is_gone_and_recovers(tmp_path, page):
    with open_rig(tmp_path) as rig:
        page.goto(url := start_dashboard(rig))
        rig.redis.kill()
        expect(page.locator("#stale")).to_contain_text("cannot be used", timeout=PATIENCE)
        assert get(f"{url}/healthz")[0] == get(f"{url}/metrics")[0] == 503
        assert "cannot be used" in get(url)[1]
        rig.redis.start()
        expect(page.locator("#stale")).to_be_hidden(timeout=PATIENCE)


def test_a_farm_without_redis_has_every_page(tmp_path):
    farm = ServerlessFarm(Store(tmp_path / "store"), tmp_path / "farm")
    spec = Spec("caf\udce9", "default", "fp32", "host", "m.onnx", {})
    farm.records.open_batch(Summary("b-1", "batch.yaml", "0" * 64, 0), [Job(0, spec)])
    client = create_app(farm, None).test_client()
    for path in ("/batches", "/batches/b-1", "/batches/b-1/jobs/0", "/workers", "/schedules"):
        assert client.get(path).status_code == client.get(f"/api{path}").status_code == 200
    assert "caf\\udce9" in client.get("/batches/b-1").text
    assert 'graphkiln_jobs{state="queued"} 1.0' in client.get("/metrics").text


def test_a_batchs_legend_counts_its_unverified_models(farm, page):
    manifest = farm.rig.manifest([0, {"path": 1, "verify": False}, "void.onnx"], "unverified")
    batch = farm.rig.run("submit", manifest, "--wait")["batch"]
    page.goto(farm.url)
    page.get_by_text(batch).click()
    expect(page.locator(".legend span")).to_have_text(
        ["1 cached", "1 built but unverified", "1 failed"]
    )
    assert "built but unverified: Verification was" in farm.rig.command("status", batch).stdout
