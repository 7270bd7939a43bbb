"""Looking up and cancelling a job for a caller, whose right to it shows only once it is found."""

from functools import partial

from router.core.accounts import Forbidden
from router.core.audit import Audit, Caller
from router.core.queues.engine import Engine
from router.core.queues.keys import Copy
from router.core.queues.verbs import lookups
from router.core.queues.verbs.lookups import Facts
from router.core.scheduler import Alarm, Verb
from router.core.shares import Shares
from router.store.records import DEAD
from router.wire.limits import MAX_WAIT, check_range
from router.wire.names import Wanted, check_name

MAX_LOOKUPS = 16_384  # and cancels, in the whole server. Those that wait have limits of their own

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


class JobCalls:
    def __init__(self, engine: Engine, audit: Audit) -> None:
        self._engine, self._audit = engine, audit
        self._shares = Shares("lookups", MAX_LOOKUPS, engine.counters, engine.scheduler)

    def look_up(
        self, caller: Caller, wanted: Wanted, group: str | None, with_payload: bool
    ) -> Verb[Facts | None]:
        with self._shares.holding(caller.account):
            copies = yield from self._find(caller, wanted, group)
            return (yield from self._describe(caller, copies, with_payload))

    def wait_for(
        self,
        caller: Caller,
        wanted: Wanted,
        group: str | None,
        with_payload: bool,
        alarm: Alarm,
        wait: float,
    ) -> Verb[Facts | None]:
        """As `look_up`, once the job has ended, `wait` seconds have passed or `alarm` has rung."""
        check_range("the wait", wait, 0, MAX_WAIT, " s")
        copies = yield from self._find(caller, wanted, group)
        if copies and copies[0].job.state < DEAD:
            end = lookups.await_end(copies[0].job.id, [each.group for each in copies], alarm, wait)
            del copies  # so that a wait keeps no payload
            copies = (yield from end) or (yield from self._find(caller, wanted, group))
        return (yield from self._describe(caller, copies, with_payload))

    def cancel(self, caller: Caller, wanted: Wanted) -> Verb[bool]:
        with self._shares.holding(caller.account):
            choose = partial(self._allowed, caller, "cancel")
            is_cancelled, count = yield from lookups.cancel(self._engine, wanted, choose)
        if count:
            id = f"{wanted.id:032x}" if wanted.id else None
            self._audit.record(caller, "cancel", count, id=id, queue=wanted.queue, key=wanted.key)
        return is_cancelled

    def _find(self, caller: Caller, wanted: Wanted, group: str | None) -> Verb[list[Copy]]:
        name = None if group is None else check_name(group, "group name")
        meant = [
            it
            for it in (yield from lookups.find(self._engine, wanted))
            if name in (None, it.group.name)
        ]
        return lookups.answering(self._allowed(caller, "job", meant))

    def _describe(
        self, caller: Caller, copies: list[Copy], with_payload: bool
    ) -> Verb[Facts | None]:
        if not copies:
            return None
        is_own = caller.account.may_use(copies[0].group.pattern, copies[0].group.name)
        (facts,) = yield from lookups.describe_all(
            self._engine, copies[:1], with_payload and is_own
        )
        return (
            facts
            if is_own
            else facts | dict.fromkeys(facts.keys() - _FOR_PUBLISHERS) | {"headers": {}}
        )

    def _allowed(self, caller: Caller, command: str, copies: list[Copy]) -> list[Copy]:
        account = caller.account
        allowed = [
            each
            for each in copies
            if account.may_write(each.job.queue)
            or account.may_use(each.group.pattern, each.group.name)
        ]
        if copies and not allowed:
            error = Forbidden(
                account, "write for that job's queue, or read and groups for its group"
            )
            self._audit.refused(caller, command, error)
            raise error
        return allowed
