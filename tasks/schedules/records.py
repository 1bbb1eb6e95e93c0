"""What is recorded of a schedule: its definition, its runs, and the releases in its channel."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from graphkiln.runtime.errors import RequestError
from graphkiln.store import Key
from graphkiln.tasks.reports.documents import Document
from graphkiln.tasks.schedules.cron import Cron

NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"

# A history is written whole at each change, so it keeps the speeds of only so many runs and models.
RUNS_WITH_SPEEDS, _VARIANTS_WITH_SPEEDS = 100, 12


@dataclass
class Run:
    due: float
    trigger: str = "cron"  # Or "manual".
    outcome: str = "running"  # Or: passed, held, failed, skipped, missed, promoted, rolled back.
    batch: str = ""
    starts: int = 0  # How often somebody has begun to submit it.
    ended: float | None = None
    note: str = ""
    gates: dict[str, Any] = field(default_factory=dict)  # As its manifest had them.
    held_by: dict[str, str] = field(default_factory=dict)  # Each gate's reason.
    uncompared: str = ""  # What could not be compared with the channel, and why.
    speeds: dict[str, dict[str, Any]] = field(default_factory=dict)  # See `speeds_of`.
    unserved_since: float | None = None  # While no worker can take some job of it.
    stalled: str = ""  # Why not, once that has lasted.


@dataclass(frozen=True)
class Release:
    """The models of a run whose jobs all succeeded."""

    batch: str
    time: float
    contents: Key  # Its status document and jobs.
    digest: str  # Equal for releases of the same files.
    held_by: dict[str, str] = field(default_factory=dict)


@dataclass
class Schedule:
    name: str
    manifest: str
    cron: str
    zone: str
    last_due: float  # Every earlier time is accounted for.
    webhook: str = field(default="", repr=False)  # Sealed before it is recorded: see webhook.py.
    paused: bool = False
    run: Run | None = None
    releases: list[Release] = field(default_factory=list)  # The channel: newest first.
    held: Release | None = None  # What `schedule promote` would release.
    webhook_error: str = ""
    unconfirmed: bool = False  # It came from the store, and nobody could tell who wrote it there.

    @property
    def times(self) -> Cron:
        return Cron(self.cron, self.zone)

    @property
    def fires(self) -> bool:
        return not self.paused and not self.unconfirmed

    @property
    def batches(self) -> set[str]:
        """The batches whose models must stay in the store."""
        return {one.batch for one in (*self.releases, self.held, self.run) if one and one.batch}


@dataclass
class Snapshot:
    """A schedule and its history after some number of changes."""

    revision: int = 0
    schedule: Schedule | None = None  # None before it is added, and after it is removed.
    history: list[Run] = field(default_factory=list)  # Newest first.

    @property
    def runs(self) -> list[Run]:
        """The history, after the run in progress."""
        run = self.schedule.run if self.schedule else None
        return [run, *self.history] if run else self.history


def speeds_of(jobs: Iterable[Document]) -> dict[str, dict[str, Any]]:
    """Return what a run records of its first measured jobs, by label."""
    return {
        "{model}/{profile}-{precision}-{target}".format_map(job): {
            name: job["speed"][name] for name in ("ms", "speedup", "cpu")
        }
        for job in islice((job for job in jobs if job["speed"]), _VARIANTS_WITH_SPEEDS)
    }


def no_such_schedule(name: str) -> RequestError:
    return RequestError(f"There is no schedule {name!r}.", "`graphkiln schedule list` lists them.")


def not_confirmed(schedule: Schedule) -> RequestError:
    return RequestError(
        f"The schedule {schedule.name!r} was restored from the store without its key, so it does "
        f"not run. It would read {schedule.manifest}.",
        hint="Start a scheduler that has served it before. Or, if that manifest is right: "
        f"`graphkiln schedule resume {schedule.name}`",
    )
