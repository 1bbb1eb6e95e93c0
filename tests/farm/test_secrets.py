"""Secrets go through every kind of URL and of failure, on a real farm, and show up nowhere."""

import io
import json
from base64 import b64encode
from pathlib import Path

import numpy as np
import onnx
import pytest
import redis

from benchmarks.farm_rig import GRAPHKILN, free_port, open_rig, until, warm_store
from graphkiln.dashboard.app import create_app
from graphkiln.farm.client import open_farm
from graphkiln.pipeline.formats.sources import capture
from graphkiln.store import open_store
from tests.servers import Bucket, Hub, Site
from tests.source_harness import version
from tests.support import normal, parse

MARKER = "hush7q"  # It opens and closes each secret, so that half of one is found too.
PASSWORD, TOKEN = f"{MARKER}p@ss/w{MARKER}", f"{MARKER}t0ken{MARKER}"
LOGINS = f"me:{PASSWORD}", f"{TOKEN}:"


def served_files():
    dense = parse("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    np.savez(data := io.BytesIO(), x=np.ones(4, np.float32))
    lost = onnx.load_from_string(version(1)["m.onnx"])
    lost.graph.initializer[-1].external_data[0].value = "lost.bin"
    return version(1) | {
        "dense.onnx": dense.SerializeToString(),
        "lost.onnx": lost.SerializeToString(),
        "page.onnx": b"<html>",
        "data.npz": data.getvalue(),
        "x.bin": normal(4, 64).tobytes(),
    }


def guard(call):
    if "busy" in call.path:
        return 503, {"Retry-After": "0"}, call.query.encode()
    if "loop" in call.path:
        return 302, {"Location": f"/loop.onnx?{call.query}"}, b""
    if "denied" in call.path or not (call.login in LOGINS or call.query == f"sig={TOKEN}"):
        return 401, {}, call.login.encode()
    return None


@pytest.fixture
def servers():
    with Site().running() as site, Hub().running() as hub, Bucket().running() as bucket:
        hub.commit(served_files())
        for name, content in served_files().items():
            site.files[f"/my models/{name}"] = content
            bucket.put(name, content)
        site.before = guard
        yield site, hub, bucket


@pytest.fixture
def farm(tmp_path, warm, servers, monkeypatch):
    _, hub, bucket = servers
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    warm_store(tmp_path / "farm/store", like=warm)
    with open_rig(tmp_path / "farm") as rig:
        rig.ledger.redis.config_set("requirepass", TOKEN)
        rig.settings |= bucket.environment | {
            "GRAPHKILN_BROKER": rig.redis.url.replace("://", f"://:{TOKEN}@"),
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "farm/hub"),
            "XDG_CACHE_HOME": str(tmp_path / "farm/cache"),
        }
        yield rig


def models_to_submit(site):
    """Return the entries of a manifest that build, and those that fail."""
    web = [
        f"http://me:{PASSWORD}@{site.host}/my models/{{}}",
        f"http://{TOKEN}@{site.host}/my models/{{}}",
        f"{site.url}/my models/{{}}?sig={TOKEN}",
    ]
    places = [*web, f"hf://{TOKEN}@owner/name/{{}}", f"s3://KEY:{MARKER}/{MARKER}@bucket/{{}}"]

    def calibrated(path):
        options = {"calibration": {"x": {"path": path, "shape": [1, 64]}}}
        model = {"path": web[0].format("dense.onnx"), "verify": False}
        return {**model, "precision": "int8", "options": options}

    good = [{"path": url.format("m.onnx"), "data": url.format("data.npz")} for url in places]
    good.append(calibrated(web[2].format("x.bin")))
    bad = [{"path": url.format(name)} for url in web for name in ("busy", "loop", "denied")]
    for url in places:
        bad += [{"path": url.format(name)} for name in ("absent", "lost.onnx", "page.onnx")]
        bad.append({"path": url.format("m.onnx"), "data": url.format("x.bin")})
        bad.append(calibrated(url.format("absent")))
    bad.append(calibrated(web[0].format("page.onnx")))  # These two fail on the worker.
    bad.append({"path": web[0].format("m.onnx"), "shapes": {"z": [1]}})
    for start in (f"http://me:{PASSWORD}@", f"ftp://me:{PASSWORD}@", f"nothing://{TOKEN}@"):
        bad.append({"path": f"{start}127.0.0.1:{free_port()}/m.onnx?sig={TOKEN}"})
    bad.append({"path": f"http://me:{TOKEN}@127.0.0.1:port/m.onnx"})
    named = [{**model, "name": f"m{number}"} for number, model in enumerate([*good, *bad])]
    return named[: len(good)], named[len(good) :]


def dashboard_pages(batch, count):
    paths = ["/", "/schedules", "/schedules/nightly", "/workers", f"/batches/{batch}"]
    paths += [f"/batches/{batch}/jobs/{index}" for index in range(count)]
    with open_farm() as opened:
        client = create_app(opened, None).test_client()
        pages = [client.get(path) for path in [*paths, f"/api/batches/{batch}", "/metrics"]]
    assert {page.status_code for page in pages} == {200}
    return [page.text for page in pages]


def assert_no_secret(texts, folder):
    """The folder holds the store, the results, the logs, and all that was ever sent to Redis."""
    assert list(folder.rglob("*.aof"))
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    forms = [MARKER.encode(), *(b64encode(login.encode()) for login in LOGINS)]
    for place, content in [*files.items(), *((text, text.encode()) for text in texts)]:
        assert not any(form in content for form in forms), place


def test_secrets_work_and_appear_nowhere(farm, servers, tmp_path):
    site, out, texts = servers[0], farm.folder / "out", []
    good, bad = models_to_submit(site)
    (manifest := tmp_path / "batch.json").write_text(json.dumps({"models": [*good, *bad]}))

    def command(*arguments):
        done = farm.command(*arguments)
        texts.extend([done.stdout, done.stderr])
        assert "Traceback" not in done.stderr
        return done

    farm.start_worker(wait=False)
    farm.start(*GRAPHKILN, "scheduler")
    command("submit", manifest, "--wait", "-o", out, "--junit", farm.folder / "junit.xml")
    report = json.loads((out / "report.json").read_text())
    states = [job["state"] for job in report["jobs"]]
    assert states == ["succeeded"] * len(good) + ["failed"] * len(bad), report["failures"]
    assert report["jobs"][3]["revision"] == servers[1].branches["main"]
    assert len({job["source_sha256"] for job in report["jobs"][:5]}) == 1
    command("logs", report["batch"])

    manifest.write_text(json.dumps({"models": [good[0], good[-1], bad[0]]}))
    hook = f"{site.url}/denied/{TOKEN}?key={TOKEN}"
    command("schedule", "add", "nightly", manifest, "--cron", "*/3 * * * * *", "--webhook", hook)
    until(lambda: "answered 401" in farm.log())
    manifest.write_text(json.dumps({"models": [good[0], good[-1]]}))
    until(lambda: "nightly: passed" in farm.log())
    command("schedule", "list", "--json")
    with farm.environment():
        texts += dashboard_pages(report["batch"], len(states))
    farm.stop()
    redis.Redis.from_url(farm.settings["GRAPHKILN_BROKER"]).save()
    assert_no_secret(texts, farm.folder)


def test_a_stores_keys_may_be_in_its_url(cli, servers, tmp_path, monkeypatch):
    site, _, bucket = servers
    store = {"GRAPHKILN_STORE": f"s3://OURS:{MARKER}/{MARKER}@bucket/store"}
    for name, value in {**bucket.environment, **store, "XDG_CACHE_HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    capture(f"http://{TOKEN}@{site.host}/my models/m.onnx", open_store())
    stats = cli("cache", "stats", "--json")
    assert stats.json["objects"] == 3
    assert all("=OURS/" in call.login for call in bucket.calls)
    assert MARKER not in f"{stats} {bucket.versions} {list(tmp_path.rglob('*'))}"


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        ("compile WEB -o m.kiln", {}),
        ("compile m.onnx WEB", {}),
        ("compile m.onnx -o WEB", {}),
        ("compile m.onnx --data WEB", {}),
        ("compile m.onnx --option calibration=WEB", {}),
        ("submit WEB", {}),
        ("inspect WEB", {}),
        ("cache stats", {"GRAPHKILN_STORE": f"ftp://me:{PASSWORD}@127.0.0.1:PORT/store"}),
        ("cache stats", {"GRAPHKILN_STORE": f"s3://KEY:{MARKER}/{MARKER}@bucket/store"}),
        ("cache stats", {"GRAPHKILN_STORE": f"nothing://{TOKEN}@store?sig={TOKEN}"}),
        ("batches", {"GRAPHKILN_BROKER": f"redis://:{TOKEN}@127.0.0.1:PORT/0"}),
        ("batches", {"GRAPHKILN_BROKER": f"redis://:{PASSWORD}@127.0.0.1:PORT/0"}),
    ],
)
def test_a_command_that_fails_keeps_its_secrets(
    cli, servers, tmp_path, monkeypatch, arguments, variables
):
    site, _, bucket = servers
    bucket.before = lambda call: (403, {}, b"")
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").write_bytes(served_files()["dense.onnx"])
    for name, value in {**bucket.environment, "XDG_CACHE_HOME": "cache", **variables}.items():
        monkeypatch.setenv(name, value.replace("PORT", str(free_port())))
    url = f"http://me:{PASSWORD}@{site.host}/denied/a b.onnx?sig={TOKEN}"
    done = cli(*(word.replace("WEB", url) for word in arguments.split()), "--json")
    assert done.status in (2, 3)
    assert MARKER not in done.out + done.err
