"""The calls about jobs and batches. A caller's right to a job shows only once that is found."""

from copy import copy
from functools import partial
from typing import Any

from router.core.accounts import Forbidden
from router.core.audit import Audit, Caller
from router.core.protocol.access import need_write
from router.core.queues.engine import Engine
from router.core.queues.keys import Copy
from router.core.queues.messages import Result
from router.core.queues.verbs import control, lookups
from router.core.queues.verbs.lookups import Facts
from router.core.scheduler import Alarm, Verb
from router.core.shares import Shares
from router.store import scans
from router.store.reads import Reads
from router.store.records import DEAD, Job, serial_of
from router.wire.limits import MAX_NUMBER, MAX_WAIT, check_count, check_range
from router.wire.names import Wanted, check_name
from router.wire.vocabulary import Status

BATCH_PAGE_BYTES = 128 * 1024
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
    "started_at",
    "expires_at",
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

    def cancel(self, caller: Caller, wanted: Wanted, running: bool) -> Verb[bool]:
        with self._shares.holding(caller.account):
            choose = partial(self._allowed, caller, "cancel")
            is_cancelled, count = yield from control.cancel(self._engine, wanted, choose, running)
        if count:
            self._audit.record(caller, "cancel", count, **_named(wanted))
        return is_cancelled

    def retry(self, caller: Caller, wanted: Wanted) -> Verb[Result]:
        with self._shares.holding(caller.account):
            rights = partial(self._allowed, caller, "retry"), partial(need_write, caller.account)
            result = yield from control.retry(self._engine, wanted, *rights)
        if result.status is Status.ACCEPTED:
            self._audit.record(caller, "retry", **_named(wanted))
        return result

    # The caller's right to a batch's name has been checked.

    def batch(self, caller: Caller, name: bytes) -> Verb[Facts | None]:
        self._engine.check_enabled()
        with self._shares.holding(caller.account):
            tally = yield from self._engine.journal.ask(partial(scans.tally, batch=name))
        return (
            {"name": name.decode(), **tally.counts()} if tally.total or tally.unfinished else None
        )

    def batch_jobs(self, caller: Caller, name: bytes, cursor: int) -> Verb[Facts]:
        """The last page has no cursor, but the `total` that all the pages should have had."""

        def query(reads: Reads) -> tuple[list[Job], int, int | None]:
            after = cursor or scans.tally(reads, name).first - 1
            jobs, following = scans.members(reads, name, after, BATCH_PAGE_BYTES)
            return jobs, following, None if following else scans.tally(reads, name).total

        self._engine.check_enabled()
        check_count("the cursor", cursor, 0, MAX_NUMBER)
        with self._shares.holding(caller.account):
            jobs, following, total = yield from self._engine.journal.ask(query)
            copies = sorted(lookups.as_copies(self._engine, jobs), key=lambda it: serial_of(it.job))
            for each in copies:
                self._allowed(caller, "batch_jobs", [each])
            facts = yield from lookups.describe_all(self._engine, copies)
        shown = [_as_shown(caller, *both) for both in zip(copies, facts, strict=True)]
        return {"jobs": shown, "cursor": following or None, "total": total}

    def cancel_batch(self, caller: Caller, name: bytes, running: bool) -> Verb[bool]:
        with self._shares.holding(caller.account):
            choose = partial(_touchable, caller)
            is_whole, count = yield from control.cancel_batch(self._engine, name, choose, running)
        if count:
            self._audit.record(caller, "cancel", count, batch=name)
        return is_whole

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
        first, is_own = copies[0], _is_own(caller, copies[0])
        job = copy(first.job)
        (facts,) = yield from lookups.describe_all(self._engine, [first], with_payload and is_own)
        if is_own:
            facts["failures"] = yield from lookups.failures_of(first.group, job)
        return _as_shown(caller, first, facts)

    def _allowed(self, caller: Caller, command: str, copies: list[Copy]) -> list[Copy]:
        account, allowed = caller.account, _touchable(caller, copies)
        if copies and not allowed:
            error = Forbidden(
                account, "write for that job's queue, or read and groups for its group"
            )
            self._audit.refused(caller, command, error)
            raise error
        return allowed


def _touchable(caller: Caller, copies: list[Copy]) -> list[Copy]:
    return [it for it in copies if caller.account.may_write(it.job.queue) or _is_own(caller, it)]


def _is_own(caller: Caller, copy: Copy) -> bool:
    return caller.account.may_use(copy.group.pattern, copy.group.name)


def _as_shown(caller: Caller, copy: Copy, facts: Facts) -> Facts:
    if _is_own(caller, copy):
        return facts
    return facts | dict.fromkeys(facts.keys() - _FOR_PUBLISHERS) | {"headers": {}}


def _named(wanted: Wanted) -> dict[str, Any]:
    return {
        "id": f"{wanted.id:032x}" if wanted.id else None,
        "queue": wanted.queue,
        "key": wanted.key,
    }
