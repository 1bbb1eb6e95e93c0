import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest

from graphkiln.runtime.atomic import PRIVATE
from graphkiln.runtime.errors import UnreachableError
from graphkiln.store import Entry, Store
from graphkiln.store.read_only import read_only

CACHE_KEY = "c" * 64


@pytest.fixture
def umask():
    usual = os.umask(0o022)
    yield os.umask
    os.umask(usual)


@pytest.mark.parametrize(
    ("top", "mask", "private", "public"),
    [
        (0o755, 0o022, 0o600, 0o644),
        (0o755, 0o077, 0o600, 0o600),
        (0o770, 0o077, 0o660, 0o660),
        (0o775, 0o022, 0o660, 0o664),
        (0o777, 0o022, 0o666, 0o666),
    ],
    ids=oct,
)
def test_only_those_who_share_a_store_read_a_private_object(
    tmp_path, umask, top, mask, private, public
):
    tmp_path.chmod(top)
    umask(mask)
    store = Store(tmp_path)
    keys = store.restricted(PRIVATE).put(b"private"), store.put_stream([b"public"])
    assert [store.path(key).stat().st_mode & 0o777 for key in keys] == [private, public]


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can be two users.")
def test_two_users_of_one_group_share_a_store_whatever_their_umasks():
    def use(top, user):
        os.setgroups([50_000])
        os.setgid(user)
        os.setuid(user)
        os.umask(0o077)
        store = Store(top).restricted(PRIVATE)
        earlier = store.lookup(CACHE_KEY)
        content = (store.get(earlier.key) if earlier else b"") + b"%d " % user
        store.remember(CACHE_KEY, Entry(store.put(content)))
        store.write_note("pins/a.json", user)

    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to others.
        os.chown(top := Path(name), -1, 50_000)
        top.chmod(0o770)
        for user in (50_001, 50_002):
            process = multiprocessing.get_context("fork").Process(target=use, args=(top, user))
            process.start()
            process.join()
        store = Store(top)
        assert store.get(store.lookup(CACHE_KEY).key) == b"50001 50002 "
        assert store.read_note("pins/a.json") == 50_002


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can be two users.")
def test_a_reader_is_told_why_a_private_model_is_closed(umask):
    def read():
        os.setuid(50_001)
        view = read_only(store, top / "scratch")
        assert view.get(public) == b"public"
        with pytest.raises(UnreachableError, match="no more readable than its source"):
            view.get(private)

    with tempfile.TemporaryDirectory() as name:
        (top := Path(name)).chmod(0o777)
        store = Store(top / "store")
        public, private = store.put(b"public"), store.restricted(PRIVATE).put(b"private")
        process = multiprocessing.get_context("fork").Process(target=read)
        process.start()
        process.join()
    assert process.exitcode == 0


def test_a_note_is_on_the_disk_before_it_takes_its_name(tmp_path, monkeypatch):
    store, synced = Store(tmp_path), []
    note = store.folder.root / "pins/a.json"
    monkeypatch.setattr(os, "fsync", lambda f: synced.append((os.fstat(f).st_ino, note.exists())))
    store.remember(CACHE_KEY, Entry(store.put(b"can be made again")))
    assert synced == []
    store.write_note("pins/a.json", {})
    folders = {(folder.stat().st_ino, True) for folder in note.parents[:3]}
    assert (synced[0], set(synced[1:])) == ((note.stat().st_ino, False), folders)
