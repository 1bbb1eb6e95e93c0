"""Each schedule's copy in the store, which serving hosts read and a new Redis is filled from.

More people can write a store than can reach Redis, and they must not choose what a scheduler reads.
So a copy is signed with the schedule's key. That is in Redis, and in a private file on each machine
that has served or changed the schedule.
"""

import hashlib
import hmac
import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from graphkiln.runtime.atomic import PRIVATE, replace_file
from graphkiln.store import Store
from graphkiln.tasks.records.jobs import FORMAT_VERSION, check_format
from graphkiln.tasks.schedules.records import NAME, Snapshot

_SNAPSHOT = TypeAdapter(Snapshot)
_CHANNEL_PIN = "channel-"


@dataclass(frozen=True)
class Copy:
    snapshot: Snapshot
    document: dict[str, Any]

    def is_signed_with(self, key: str) -> bool:
        return bool(key) and self.document.get("signature") == _sign(key, self.document["content"])


def copy_name(name: str) -> str:
    """Mark capitals, since Nightly and nightly are one file on macOS."""
    return f"schedules/{re.sub('[A-Z]', lambda capital: f'+{capital[0]}', name)}.json"


def copied_names(store: Store) -> set[str]:
    files = (file.name.replace("+", "") for file in store.files.list("schedules"))
    return {
        found[1] for file in files if (found := re.fullmatch(rf"schedules/({NAME})\.json", file))
    }


def read_copy(store: Store, name: str) -> Copy | None:
    """Return a schedule's copy, or None if it is missing or damaged."""
    document: Any = store.read_note(copy_name(name)) if re.fullmatch(NAME, name) else None
    with suppress(KeyError, TypeError, ValueError):
        check_format(document["version"], f"The schedule {name!r}")
        snapshot = _SNAPSHOT.validate_python(document["content"])
        if snapshot.schedule is None or snapshot.schedule.name == name:
            return Copy(snapshot, document)
    return None


def copy_document(snapshot: Snapshot, key: str) -> dict[str, Any]:
    content = asdict(snapshot)
    return {"version": FORMAT_VERSION, "content": content, "signature": _sign(key, content)}


def channel_pin(batch: str) -> str:
    return f"{_CHANNEL_PIN}{batch}"


def pinned_releases(store: Store) -> set[str]:
    """Return the batches that are pinned for some channel."""
    prefix = f"pins/{_CHANNEL_PIN}"
    names = (file.name for file in store.files.list("pins") if file.name.startswith(prefix))
    return {name.removeprefix(prefix).removesuffix(".json") for name in names}


class Keyring:
    """The keys that this machine remembers of a store's schedules."""

    def __init__(self, store: Store) -> None:
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        place = hashlib.sha256(os.fsencode(store.shown)).hexdigest()[:16]
        self.folder = Path(os.path.expanduser(state), "graphkiln", place)  # noqa: PTH111 (no raise)
        self._known: dict[str, str] = {}  # For a scheduler that cannot write the folder.

    def recall(self, name: str) -> str:
        with suppress(OSError, ValueError):
            return self._known.get(name) or self._path(name).read_text("ascii")
        return ""

    def remember(self, name: str, key: str) -> None:
        if self.recall(name) != key:
            self._known[name] = key
            if not self.folder.is_absolute():
                raise OSError("this user has no home folder")
            replace_file(self._path(name), [key.encode()], PRIVATE)

    def forget(self, name: str) -> None:
        self._known.pop(name, None)
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / Path(copy_name(name)).with_suffix(".key").name


def _sign(key: str, content: object) -> str:
    return hmac.new(
        key.encode(), json.dumps(content, sort_keys=True).encode(), "sha256"
    ).hexdigest()
