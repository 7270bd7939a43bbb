"""The limits that all accounts share, and that no one of them may use up."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from router.core.counters import Counters, Incident
from router.core.scheduler import Scheduler
from router.wire.errors import Code, Refusal


class Holder(Protocol):
    """An account."""

    name: str
    is_admin: bool


class Shares:
    """One limit. Its last sixteenth is for admins, and for accounts that hold less than that.

    `take` and `give_back` keep the counts. What outlasts the server is counted by its owner, who
    calls `check` instead. A refusal becomes a trouble line, which names the account to blame.
    """

    def __init__(self, things: str, limit: int, counters: Counters, scheduler: Scheduler) -> None:
        """`things` is a plural, such as "taps"."""
        self._things, self.limit, self._kept = things, limit, -(-limit // 16)
        self._counters, self._scheduler = counters, scheduler
        self.used = 0
        self._held: Counter[str] = Counter()

    def take(self, account: Holder) -> None:
        """Raises Refusal if the account may not have one more."""
        self.check(account, self.used + 1, lambda: self._held[account.name])
        self.used += 1
        self._held[account.name] += 1

    def give_back(self, account: Holder) -> None:
        self.used -= 1
        self._held[account.name] -= 1

    @contextmanager
    def holding(self, account: Holder) -> Iterator[None]:
        self.take(account)
        try:
            yield
        finally:
            self.give_back(account)

    def check(self, account: Holder, total: int, count_held: Callable[[], int]) -> None:
        """Raise Refusal if the account may not bring the use up to `total`."""
        if total <= self.limit - self._kept:
            return
        if not account.is_admin and (held := count_held()) >= self._kept:
            why = f"{self._blame(account.name, held)}, and the rest are kept for other accounts"
            self._note(why)
            raise Refusal(Code.LIMIT, why)
        if total > self.limit:
            why = f"the server has {self.limit:,} {self._things}, which is the limit"
            name, held = max(self._held.items(), key=lambda each: each[1], default=("", 0))
            self._note(f"{why}, and {self._blame(name, held)}" if name else why)
            raise Refusal(Code.LIMIT, why)

    def _blame(self, name: str, held: int) -> str:
        return f"the account {name} holds {held:,} of the {self.limit:,} {self._things}"

    def _note(self, why: str) -> None:
        self._counters.last_limits[self._things] = Incident(self._scheduler.now, why)
