"""A schedule's life, with two real schedulers and a webhook."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from benchmarks.farm_rig import GRAPHKILN, until, write_model


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}/hush"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_schedule_rebuilds_what_changed_and_keeps_its_last_good_models(rig, cli, hook, tmp_path):
    def channel():
        assert cli("fetch", "--channel", "nightly", "-o", tmp_path / "out").status == 0
        return [path.read_bytes() for path in sorted(tmp_path.glob("out/*/*.kiln"))]

    def next_post(condition):
        seen = len(hook.posts)
        return until(lambda: next(filter(condition, hook.posts[seen:]), None))

    rig.start_worker(wait=False)
    schedulers = [rig.start(*GRAPHKILN, "scheduler") for _ in range(2)]
    manifest, model = rig.manifest([0, 1, 2]), rig.folder / "models/m1.onnx"
    options = "--cron", "*/2 * * * * *", "--tz", "Asia/Kolkata", "--webhook", hook.url
    assert cli("schedule", "add", "nightly", manifest, *options).status == 0
    assert next_post(lambda post: True)["note"] == "3 built, 0 cached."
    first = channel()

    rig.redis.kill()
    rig.redis.start()
    write_model(tmp_path / "new.onnx", 5).replace(model)
    next_post(lambda post: post["note"] == "1 built, 2 cached.")
    second = channel()
    assert [old == new for old, new in zip(first, second, strict=True)] == [True, False, True]

    model.write_bytes(model.read_bytes()[:100])
    assert "m1.onnx" in next_post(lambda post: post["failures"])["failures"][0]["message"]
    cli("schedule", "pause", "nightly")
    until(lambda: cli("schedule", "list", "--json").json["schedules"][0]["last"]["ended"], 10)
    assert [scheduler.poll() for scheduler in schedulers] == [None, None]
    cli("cache", "gc", "--max-size", "0", "--min-age", "0")
    assert channel() == second
    assert cli("schedule", "rollback", "nightly").status == 0
    assert channel() == first
    assert cli("schedule", "rollback", "nightly").status == 2

    runs = cli("schedule", "history", "nightly", "--limit", "500", "--json").json["runs"]
    fired = [run["due"] for run in runs if run["trigger"] == "cron"]
    assert len(fired) == len(set(fired))
    assert len(rig.ledger.batches(500)) == sum(bool(run["ended"]) for run in runs)
    manifest.write_text("modles: []")
    reply = cli("schedule", "run", "nightly", "--json")
    assert (reply.status, reply.json["outcome"]) == (1, "failed")
    assert "hush" not in rig.log() + cli("schedule", "list", "--json").out
    assert cli("schedule", "remove", "nightly").status == 0
    assert cli("cache", "stats", "--json").json["pinned_bytes"] == 0
