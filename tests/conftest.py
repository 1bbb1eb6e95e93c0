import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_store(tmp_path_factory):
    """Keep the tests off the user's store and farm. They share one, to compile each kernel once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHKILN_STORE", str(tmp_path_factory.mktemp("store")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("GRAPHKILN_BROKER", raising=False)
        yield


@pytest.fixture
def bank():
    """The store's bank. It is emptied afterwards, or it would choose other tests' kernels."""
    from graphkiln.pipeline.bank import Bank
    from graphkiln.store import open_store

    yield (bank := Bank(open_store().files))
    bank.clear(keep_current=False)
