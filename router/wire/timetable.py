"""The times of a schedule, in seconds since 1970."""

import math
import re
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from importlib import resources
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from router.wire.errors import BadValue
from router.wire.limits import MAX_DELAY, MAX_TEXT, check_range

LEAST_EVERY = 0.1

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = {"minute": 60, "hour": 24, "day": 31, "month": 12, "weekday": 7}  # how many of each
_UP_TO_SUNDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|[1-7])-(?:sun|0)\b(?=\S*$)")


class Timetable(NamedTuple):
    cron: str | None
    every: float | None
    timezone: str

    @classmethod
    def read(cls, cron: str | None, every: float | None, timezone: str) -> Self:
        """As people write it. Raises BadValue."""
        if (cron is None) == (every is None):
            raise BadValue("a schedule takes either cron or every")
        if (zone := _zones().get(timezone.strip().lower())) is None:
            raise BadValue(f"there is no time zone {timezone!r:.60}; write it as Europe/Berlin")
        if cron is None:
            if zone != "UTC":
                raise BadValue("every counts from 1970 in UTC, so a time zone needs cron")
            check_range("every", every or 0, LEAST_EVERY, MAX_DELAY, " s")
            return cls(None, round(every or 0, 3), zone)
        timetable = cls(" ".join(cron.lower().split()), None, zone)
        try:
            if len(cron) > MAX_TEXT:
                raise CronSimError(f"it is over {MAX_TEXT} characters")
            _check_fields(timetable._line())
            next(timetable._times(0))
        except (CronSimError, ValueError, StopIteration) as error:
            why = str(error).lower() or "it has no time"
            raise BadValue(f"the cron expression {cron!r:.60} is not valid: {why}") from None
        return timetable

    def fault(self) -> str:
        """Why one that was stored cannot be followed on this host, if that is so."""
        try:
            zone = ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            return f"this host has no time zone {self.timezone!r}"
        try:
            if not self.every:
                CronSim(self._line(), datetime.fromtimestamp(0, zone))
        except CronSimError:
            return "its times cannot be read"
        return ""

    def after(self, moment: float) -> float:
        """The first time that is later."""
        if self.every:
            return self._nth(self._count(moment) + 1)
        return next((time for time in self._times(moment) if time > moment), math.inf)

    def latest(self, since: float, now: float) -> float:
        """The last time from `since`, which is one of them, up to `now`."""
        if self.every:
            return self._nth(self._count(now))
        return max(since, next((t for t in self._times(now + 1, reverse=True) if t <= now), 0))

    def show(self, time: float) -> str:
        return datetime.fromtimestamp(time, ZoneInfo(self.timezone)).isoformat()

    def _count(self, moment: float) -> int:
        return math.floor(moment * 1000 + 0.01) // round(1000 * (self.every or 0))

    def _nth(self, count: int) -> float:
        return count * round(1000 * (self.every or 0)) / 1000

    def _times(self, start: float, reverse: bool = False) -> Iterator[float]:
        """In the hour that comes twice, the first of these can be on the wrong side of `start`."""
        moment = datetime.fromtimestamp(start, ZoneInfo(self.timezone))
        return (time.timestamp() for time in CronSim(self._line(), moment, reverse))

    def _line(self) -> str:
        """As CronSim takes it, for which a range that ends on a Sunday must end in 7."""
        cron = self.cron or ""
        return _NICKNAMES.get(cron) or _UP_TO_SUNDAY.sub(r"\1-7", cron)


def _check_fields(line: str) -> None:
    """CronSim would take these, and give other times than were meant."""
    if line.startswith("@"):
        raise CronSimError(f"the names are {', '.join(_NICKNAMES)}")
    if len(fields := line.split()) != len(_FIELDS):
        raise CronSimError(f"wrong number of fields; write five: {', '.join(_FIELDS)}")
    for field, (name, values) in zip(fields, _FIELDS.items(), strict=True):
        if (step := max(map(int, re.findall("/([0-9]+)", field)), default=0)) > values:
            raise CronSimError(
                f"the {name} starts again after {values}, so it has no step of {step}; "
                "for such an interval, use every"
            )


@cache
def _zones() -> dict[str, str]:
    """Not the system's list, which has names that another host may lack, such as `localtime`."""
    names = resources.files("tzdata").joinpath("zones").read_text().split()
    return {name.lower(): name for name in names}
