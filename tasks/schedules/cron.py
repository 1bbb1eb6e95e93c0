"""A cron expression in a time zone of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from graphkiln.pipeline.request.faults import suggest
from graphkiln.runtime.errors import RequestError

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}


def known_zone(zone: str) -> str:
    """Return the zone to show times in: this one, or UTC if this machine does not know it."""
    try:
        return ZoneInfo(zone).key
    except (KeyError, ValueError, OSError):
        return "UTC"


def in_zone(stamp: str, zone: str) -> str:
    moment = datetime.fromisoformat(stamp).astimezone(ZoneInfo(known_zone(zone)))
    return f"{moment:%Y-%m-%d %H:%M:%S} {moment.tzinfo}"


@dataclass(frozen=True)
class Cron:
    expression: str
    zone: str

    def check(self) -> None:
        if known_zone(self.zone) != self.zone:
            hint = suggest(
                self.zone, available_timezones(), "Zones look like Europe/Berlin or UTC."
            )
            raise RequestError(f"There is no time zone {self.zone!r}.", hint)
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

    def last_between(self, start: float, end: float) -> float:
        """Return the last time after `start` and up to `end`. There must be one."""
        span = 1
        while end - span > start and self.next_after(end - span) > end:
            span *= 2
        return max(takewhile(lambda time: time <= end, self.times_after(max(start, end - span))))

    def times_after(self, moment: float) -> Iterator[float]:
        expression = _NICKNAMES.get(self.expression, self.expression)
        start = datetime.fromtimestamp(moment // 60 * 60 - 1, ZoneInfo(self.zone))
        seconds = sorted(CronSim(expression, start).seconds)
        # cronsim allows for clock changes only with five fields, so it is asked for the minutes.
        minutes = CronSim(" ".join(expression.split()[-5:]), start)
        times = (minute.timestamp() + second for minute in minutes for second in seconds)
        return (time for time in times if time > moment)
