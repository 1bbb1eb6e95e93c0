"""A model of two files in numbered versions, and the servers to publish it on."""

import hashlib

import numpy as np
import onnx
import pytest

from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.pipeline.readers import retries
from graphkiln.store import open_store
from tests.servers import Bucket, Hub, Site
from tests.support import parse


def version(number):
    """Return the files of y = x * number + number. Each of the two holds one of the terms."""
    weights = np.full(4, number, np.float32)
    model = parse("g (float[4] x) => (float[4] y) { z = Mul(x, w) y = Add(z, b) }", b=weights)
    tensor = model.graph.initializer.add(name="w", dims=[4], data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="w 1.bin")
    return {"m.onnx": model.SerializeToString(), "w 1.bin": weights.tobytes()}


def write_version(folder, number):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in version(number).items():
        (folder / name).write_bytes(content)
    return folder / "m.onnx"


def versions_captured(location):
    """Capture the model, and return the versions of its graph and of its weights."""
    store = open_store()
    source = load_source(capture(str(location), store).key, store)
    numbers = {
        hashlib.sha256(content).hexdigest(): number
        for number in range(1, 10)
        for content in version(number).values()
    }
    return numbers[source.model], numbers[source.files["w 1.bin"]]


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def site(no_pauses):
    with Site().running() as site:
        yield site


@pytest.fixture
def hub(no_pauses, monkeypatch, tmp_path):
    from huggingface_hub import constants

    with Hub().running() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


@pytest.fixture
def bucket(monkeypatch):
    from s3fs import S3FileSystem

    with Bucket().running() as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        S3FileSystem.clear_instance_cache()  # An instance keeps the endpoint that it first saw.
        yield bucket
