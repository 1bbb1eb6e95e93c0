"""A cron expression in a time zone of its own, which Celery's stored crontab cannot have."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from graphkiln.pipeline.options.faults import suggest
from graphkiln.runtime.errors import RequestError

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}


@dataclass(frozen=True)
class Cron:
    expression: str
    zone: str

    def check(self) -> None:
        try:
            ZoneInfo(self.zone)
        except (KeyError, ValueError, OSError):
            hint = suggest(
                self.zone, available_timezones(), "Zones look like Europe/Berlin or UTC."
            )
            raise RequestError(f"There is no time zone {self.zone!r}.", hint) from None
        try:
            self.next_after(0)
        except (CronSimError, StopIteration) as error:
            reason = str(error) or "it never comes due"
            raise RequestError(
                f"{self.expression!r} is not a cron expression: {reason}.",
                hint="Write minute, hour, day, month and weekday, in quotes: '0 2 * * *'.",
            ) from None

    def next_after(self, moment: float) -> float:
        return next(self.times_after(moment))

    def last_until(self, moment: float) -> float:
        return next(self._times(int(moment) + 1, reverse=True))

    def times_after(self, moment: float) -> Iterator[float]:
        return self._times(moment, reverse=False)

    def _times(self, moment: float, reverse: bool) -> Iterator[float]:
        start = datetime.fromtimestamp(moment, ZoneInfo(self.zone))
        times = CronSim(_NICKNAMES.get(self.expression, self.expression), start, reverse=reverse)
        # In the hour that autumn repeats, it offers times on the wrong side of `moment`.
        stamps = (time.timestamp() for time in times)
        return (stamp for stamp in stamps if (stamp < moment if reverse else stamp > moment))
