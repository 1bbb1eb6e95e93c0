import hashlib
import os
import resource
import signal
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.runtime.errors import UnreachableError
from graphkiln.store import DamagedError, Entry, Store, open_store, pins, upkeep
from graphkiln.store.objects import object_name

CACHE_KEY = "c" * 64
LARGE = os.urandom(1 << 20)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def flip_a_byte(path):
    with path.open("r+b") as file:
        first = file.read(1)[0]
        file.seek(0)
        file.write(bytes([first ^ 1]))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.binary(max_size=50), max_size=5))
def test_an_object_is_the_same_however_it_is_put(tmp_path_factory, chunks):
    folder = tmp_path_factory.mktemp("store")
    store, whole = Store(folder), b"".join(chunks)
    (folder / "file").write_bytes(whole)
    key = store.put_stream(chunks)
    assert key == store.put(whole) == store.put_file(folder / "file")
    assert store.get(key) == whole


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: os.truncate(path, 3), os.remove])
def test_a_damaged_object_is_refused_and_can_be_put_again(store, data, damage):
    key = store.put(data)
    store.remember(CACHE_KEY, Entry(store.put(b"graph"), (key,)))
    damage(store.path(key))
    with pytest.raises(DamagedError):
        store.map(key)
    assert store.lookup(CACHE_KEY) is None
    assert store.get(store.put(data)) == data


def test_damage_that_keeps_the_seal_is_still_never_exported(store, tmp_path):
    key = store.put(LARGE)
    path = store.path(key)
    before = path.stat()
    flip_a_byte(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert store.path(key) == path  # It is not hashed at every use.
    with pytest.raises(DamagedError):
        store.export(key, tmp_path / "out.kiln")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_a_damaged_cache_entry_is_a_miss(store):
    store.remember(CACHE_KEY, Entry(store.put(b"graph")))
    (entry,) = store.files.list("cache")
    for content in (b"", b'["ab', b"{}", b'["../../x"]', b"\xff"):
        store.files.write(entry.name, content)
        assert store.lookup(CACHE_KEY) is None


def test_a_write_that_does_not_fit_leaves_nothing(store):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UnreachableError, match="no room"):
            store.put(LARGE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(store.files.list(""))


def test_collection_drops_the_least_recently_used_and_spares_pins(store):
    keys = [store.put(bytes([number]) * 100) for number in range(5)]
    store.remember(CACHE_KEY, Entry(keys[1]))
    store.remember("d" * 64, Entry(keys[2]))
    for age, key in enumerate(reversed(keys)):
        os.utime(store.path(key), (time.time() - 1000 * age,) * 2)
    pins.pin(store, "a/channel", objects=[keys[0]], results=[CACHE_KEY])
    pins.pin(store, "expired", objects=[keys[2]], seconds=-1)

    def left():
        return [key for key in keys if (store.folder.root / object_name(key)).exists()]

    assert upkeep.collect(store, max_bytes=400, min_age=600).removed_bytes == 100
    assert left() == [keys[0], keys[1], keys[3], keys[4]]
    assert store.peek("d" * 64) is None
    upkeep.collect(store, max_bytes=0, min_age=600)
    assert left() == [keys[0], keys[1], keys[4]]
    pins.unpin(store, "a/channel")
    upkeep.collect(store, max_bytes=0, min_age=0)
    assert upkeep.measure(store) == upkeep.Usage(0, 0, 0, 0)


def test_a_remote_store_is_shared_without_a_common_folder(tmp_path, monkeypatch):
    def machine(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        return open_store(f"memory://{tmp_path.name}")

    first, second, third = map(machine, "abc")
    key = first.put(LARGE)
    first.remember(CACHE_KEY, Entry(key))
    assert second.get(second.lookup(CACHE_KEY).key) == LARGE
    first.files.write(object_name(key), b"damaged")
    with pytest.raises(DamagedError):
        third.get(key)
    assert first.lookup(CACHE_KEY) is None
    first.put(LARGE)
    assert third.get(key) == LARGE


def test_large_files_that_differ_only_at_the_start_are_told_apart(store, tmp_path):
    for first in (b"a", b"b", b"a"):
        content = first + LARGE * 9
        (tmp_path / "file").write_bytes(content)
        assert store.put_file(tmp_path / "file") == hashlib.sha256(content).hexdigest()
    assert upkeep.measure(store).objects == 2


def test_nothing_is_collected_if_the_pins_cannot_be_read(store):
    key = store.put(b"model")
    store.files.write("pins", b"not a folder")
    with pytest.raises(UnreachableError):
        upkeep.collect(store, max_bytes=0, min_age=0)
    assert store.holds([key])


@pytest.mark.parametrize(
    "content, fault", [(b"{", "damaged"), (b"[]", "damaged"), (b'{"version": 2}', "newer")]
)
def test_nothing_is_collected_if_a_pin_is_not_understood(store, content, fault):
    key = store.put(b"model")
    store.files.write("pins/batch.json", content)
    with pytest.raises(UnreachableError, match=fault):
        upkeep.collect(store, max_bytes=0, min_age=0)
    assert store.holds([key])


def test_a_store_in_a_later_layout_is_refused_and_left_alone(tmp_path):
    (tmp_path / "v2" / "objects").mkdir(parents=True)
    with pytest.raises(UnreachableError, match="layout v2"):
        open_store(str(tmp_path))
    assert list(tmp_path.iterdir()) == [tmp_path / "v2"]


def test_large_and_small_chunks_are_hashed_in_order(store):
    chunks = [b"a", LARGE, b"b", LARGE * 20, b"c", LARGE[::-1], b"d"]
    assert store.put_stream(chunks) == hashlib.sha256(b"".join(chunks)).hexdigest()


def test_an_object_that_takes_no_seal_is_hashed_once_until_it_changes(store, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "utime", refuse)
    key, hashed, digest = store.put(LARGE), [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *a: hashed.append(1) or digest(*a))
    assert [store.get(key), store.get(key), len(hashed)] == [LARGE, LARGE, 1]
    time.sleep(0.02)  # The kernel's clock for files ticks this coarsely.
    flip_a_byte(store.path(key))
    with pytest.raises(DamagedError):
        store.map(key)
