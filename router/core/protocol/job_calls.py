"""Looking up and cancelling a job for a caller, whose right to it shows only once it is found."""

from collections.abc import Callable
from functools import partial
from typing import Any

from router.core.accounts import Account, Forbidden
from router.core.audit import Audit, Caller
from router.core.queues.engine import Engine
from router.core.queues.places import Place
from router.core.shares import Shares
from router.wire.limits import MAX_WAIT, check_range
from router.wire.names import Wanted, check_name

MAX_LOOKUPS = 16_384  # with the waits and the cancels, in the whole server

# What an account is shown if it may write to the job's queue, but may not use its group.
_FOR_PUBLISHERS = {
    "id",
    "queue",
    "state",
    "published_at",
    "due_at",
    "finished_at",
    "result",
    "has_lost_result",
}

Then = Callable[[Any], None]  # is given the answer, or else a Forbidden


class JobCalls:
    def __init__(self, engine: Engine, audit: Audit) -> None:
        self._engine, self._audit = engine, audit
        storage = engine.registry.storage
        self._shares = Shares("lookups", MAX_LOOKUPS, storage.counters, storage.scheduler)

    def look_up(
        self,
        caller: Caller,
        wanted: Wanted,
        group: str | None,
        wait: float,
        with_payload: bool,
        then: Then,
    ) -> None:
        name = None if group is None else check_name(group, "group name")
        refusals: list[Forbidden] = []

        def choose(places: list[Place]) -> list[Place]:
            meant = [each for each in places if name in (None, each.group.name)]
            return _allowed(caller.account, refusals, meant)

        def answer(facts: dict[str, Any] | None) -> None:
            self._shares.give_back(caller.account)
            if facts and not caller.account.may_use(
                facts["pattern"].encode(), facts["group"].encode()
            ):
                facts |= dict.fromkeys(facts.keys() - _FOR_PUBLISHERS) | {"headers": {}}
            then(self._refused(caller, "job", refusals) or facts)

        check_range("the wait", wait, 0, MAX_WAIT, " s")
        self._begin(caller)
        self._engine.look_up(wanted, choose, wait, with_payload, answer)

    def cancel(self, caller: Caller, wanted: Wanted, then: Then) -> None:
        refusals: list[Forbidden] = []

        def answer(is_cancelled: bool, count: int) -> None:
            self._shares.give_back(caller.account)
            if count:
                id = f"{wanted.id:032x}" if wanted.id else None
                self._audit.record(
                    caller, "cancel", count, id=id, queue=wanted.queue, key=wanted.key
                )
            then(self._refused(caller, "cancel", refusals) or is_cancelled)

        self._begin(caller)
        self._engine.cancel(wanted, partial(_allowed, caller.account, refusals), answer)

    def _begin(self, caller: Caller) -> None:
        self._engine.registry.check_enabled()
        self._shares.take(caller.account)

    def _refused(self, caller: Caller, command: str, refusals: list[Forbidden]) -> Forbidden | None:
        if refusal := next(iter(refusals), None):
            self._audit.refused(caller, command, refusal)
        return refusal


def _allowed(account: Account, refusals: list[Forbidden], places: list[Place]) -> list[Place]:
    allowed = [
        each
        for each in places
        if account.write.has(each.batch.row.envelope.queue)
        or account.may_use(each.group.pattern, each.group.name)
    ]
    if places and not allowed:
        needed = "write for that job's queue, or read and groups for its group"
        refusals.append(Forbidden(account, needed))
    return allowed
