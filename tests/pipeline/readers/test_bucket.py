from datetime import UTC, datetime

import pytest

from graphkiln.runtime.errors import ModelError
from graphkiln.store import open_store, upkeep
from graphkiln.tasks.manifest.expansion import expand_manifest
from graphkiln.tasks.submission import prepare_jobs
from tests.source_harness import version, versions_captured
from tests.support import parse


def publish(bucket, number):
    for name, content in version(number).items():
        bucket.put(name, content)


@pytest.mark.parametrize("moment", [("HEAD", "/bucket/w 1.bin"), ("GET", "/bucket/m.onnx")])
def test_a_model_replaced_while_it_is_read_is_read_again(bucket, moment):
    publish(bucket, 1)
    bucket.before = lambda call: publish(bucket, 2) if (call.method, call.path) == moment else None
    assert versions_captured("s3://bucket/m.onnx") == (2, 2)


def test_a_manifest_may_name_a_version_and_log_in_to_a_glob(bucket, tmp_path):
    old = parse("g (float[1] x) => (float[1] y) { y = Abs(x) }").SerializeToString()
    bucket.put("m.onnx", old)
    publish(bucket, 1)
    models = "[{path: 's3://bucket/m.onnx?versionId=0', name: old}, 's3://ME:hu/sh@bucket/?.onnx']"
    (tmp_path / "b.yaml").write_text(f"models: {models}")
    store = open_store()
    first, second = (job.spec for job in prepare_jobs(expand_manifest(tmp_path / "b.yaml"), store))
    assert store.get(first.source_sha256) == old
    assert (second.location, len(second.needs)) == ("s3://bucket/m.onnx", 2)
    assert all("=ME/" in call.login for call in bucket.calls if call.path.endswith(".bin"))


def test_an_old_graph_is_not_given_todays_weights(bucket):
    publish(bucket, 1)
    publish(bucket, 2)
    assert versions_captured("s3://bucket/m.onnx?versionId=1") == (2, 2)
    with pytest.raises(ModelError, match="old version"):
        versions_captured("s3://bucket/m.onnx?versionId=0")


def test_gc_removes_the_parts_of_the_stores_killed_uploads(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    old, now = "2020-01-01T00:00:00Z", datetime.now(UTC).isoformat()
    bucket.uploads = {"farm/v1/a": old, "farm/v1/b": now, "farm/v1/c": old, "farm/v10/a": old}
    upkeep.collect(open_store("s3://bucket/farm"), max_bytes=0, min_age=0)
    assert list(bucket.uploads) == ["farm/v1/b", "farm/v10/a"]
