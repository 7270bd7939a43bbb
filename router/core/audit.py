"""The log's record of who changed or dropped what, and of who was refused."""

import json
import logging
import re
from collections import Counter
from typing import Protocol

from router.core.accounts import Account, Forbidden
from router.core.counters import Counters, LogLine
from router.core.scheduler import Scheduler

REFUSALS_LOGGED, PERIOD = 20, 10.0  # for each account, in so many seconds
MAX_UNFINISHED = 16  # commands of several steps, for one caller

_PLAIN = re.compile(r"[\w.*>:/@+-]+")

Facts = dict[str, object]


class Caller(Protocol):
    account: Account
    peer: str


class Audit:
    def __init__(self, counters: Counters, scheduler: Scheduler) -> None:
        self._counters, self._scheduler = counters, scheduler
        self._unfinished: dict[Caller, dict[tuple[tuple[str, object], ...], int]] = {}
        self._refusals: Counter[str] = Counter()  # in this period
        self._period_ends = 0.0

    def record(self, caller: Caller, action: str, count: int = 1, **what: object) -> None:
        """Values of `what` that are empty are left out."""
        self._log(logging.INFO, caller, {"action": action, **what, "count": count})

    def record_step(
        self, caller: Caller, action: str, count: int, is_last: bool, **what: object
    ) -> None:
        """A long command gets one line, with the sum of its steps, when it or its caller ends."""
        totals, key = self._unfinished.setdefault(caller, {}), (("action", action), *what.items())
        totals[key] = totals.get(key, 0) + count
        if is_last or len(totals) > MAX_UNFINISHED:
            self._log(logging.INFO, caller, dict(key, count=totals.pop(key)))
        if not totals:
            del self._unfinished[caller]

    def disconnect(self, caller: Caller) -> None:
        for key, count in self._unfinished.pop(caller, {}).items():
            self._log(logging.INFO, caller, dict(key, count=count))

    def refused(self, caller: Caller, action: str, error: Forbidden) -> None:
        self._counters.forbidden += 1
        if self.may_log_refusal(f"the account {caller.account.name}"):
            facts = {"action": "forbidden", "command": action, "needs": error.needed, "count": 1}
            self._log(logging.WARNING, caller, facts)

    def may_log_refusal(self, whose: str) -> bool:
        if not self._refusals:
            self._period_ends = self._scheduler.now + PERIOD
        self._refusals[whose] += 1
        return self._refusals[whose] <= REFUSALS_LOGGED

    def tick(self) -> None:
        if self._refusals and self._scheduler.now >= self._period_ends:
            for whose, count in self._refusals.items():
                if (more := count - REFUSALS_LOGGED) > 0:
                    self._counters.log(
                        logging.WARNING, f"left out {more:,} more refusals of {whose}"
                    )
            self._refusals.clear()

    def _log(self, level: int, caller: Caller, facts: Facts) -> None:
        facts = {
            "action": facts["action"],
            "account": caller.account.name,
            "peer": caller.peer,
        } | facts
        facts = {
            name: value.decode(errors="replace") if isinstance(value, bytes) else value
            for name, value in facts.items()
            if value not in (b"", "", None)
        }
        words = [f"{name}={_quoted(value)}" for name, value in facts.items() if name != "action"]
        self._counters.log(level, LogLine.of(" ".join([str(facts["action"]), *words]), facts))


def _quoted(value: object) -> str:
    """So that no name can pass for more of the line."""
    is_plain = isinstance(value, str) and _PLAIN.fullmatch(value)
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
