"""Questions that wait for a job to end. A connection may have only so many, so the rest queue."""

from collections.abc import Callable
from typing import Any

from router.client.connection.channel import Channel
from router.client.pending import Pending
from router.wire.limits import MAX_JOB_WAITS

Ask = Callable[[float], Pending[Any]]  # is given the seconds for which the server is to wait


class Waits:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._asked = channel, 0
        self._line: dict[Pending[Any], tuple[Ask, float]] = {}  # each with its deadline

    def add(self, ask: Ask, seconds: float) -> Pending[Any]:
        outcome = Pending[Any]()
        self._line[outcome] = ask, self._channel.now + seconds
        self._move_up()
        return outcome

    def tick(self) -> None:
        self.expire(self._channel.now)

    def expire(self, until: float) -> None:
        """One whose time is up is asked all the same. It no longer waits, and so needs no place."""
        for outcome in [each for each, (_, deadline) in self._line.items() if deadline <= until]:
            self._ask(outcome)

    def _move_up(self) -> None:
        while self._line and self._asked < MAX_JOB_WAITS:
            self._ask(next(iter(self._line)))

    def _ask(self, outcome: Pending[Any]) -> None:
        def answered() -> None:
            self._asked -= 1
            outcome.fail(question.error) if question.error else outcome.succeed(question.value)
            self._move_up()

        ask, deadline = self._line.pop(outcome)
        question, self._asked = ask(max(0.0, deadline - self._channel.now)), self._asked + 1
        question.add_listener(answered)
