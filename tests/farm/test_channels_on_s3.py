import os
from unittest import mock

from benchmarks.channel_sync import factor_of, write_scaler
from graphkiln.store import open_store
from tests.commands import command
from tests.webhooks import receiving
from tests.workers.test_deployment import bucket, needs  # noqa: F401 (a fixture)


@needs("weed")
def test_a_bucket_keeps_a_schedule_and_serves_its_channel(rig, bucket, warm, tmp_path):  # noqa: F811
    def release(factor):
        write_scaler(tmp_path / "net.onnx", factor)
        command("schedule", "run", "live", "--wait")

    def served():
        bucket.invalidate_cache()
        before = bucket.find("kiln", detail=True)
        with mock.patch.dict(os.environ, GRAPHKILN_BROKER="", XDG_CACHE_HOME=str(host / "cache")):
            command("fetch", "--channel", "live", "-o", host / "out")
        bucket.invalidate_cache()
        assert channel_files(bucket.find("kiln", detail=True)) == channel_files(before)
        assert list(host.iterdir()) == [host / "out"]
        return factor_of(host / "out/net")

    def channel_files(found):
        """The worker goes on pinning batches meanwhile."""
        return {name: one["LastModified"] for name, one in found.items() if "/pins/" not in name}

    store, host = open_store(), tmp_path / "host"
    for file in open_store(str(warm)).files.list(""):
        store.files.write(file.name, (warm / "v1" / file.name).read_bytes())
    rig.start_worker()
    manifest = rig.manifest([{"path": "net.onnx", "options": {"external_weights": "own"}}])
    with receiving() as hook:
        command("schedule", "add", "live", manifest, "--cron", "@monthly", "--webhook", hook.url)
        release(2)
        rig.ledger.redis.flushall()
        assert served() == 2
        release(3)
    assert [post["outcome"] for post in hook.posts] == ["passed", "passed"]
    assert served() == 3
    rig.ledger.redis.flushall()
    command("schedule", "rollback", "live")
    assert served() == 2
