"""What a publisher is told. There is room in every subscription that matches, or in none."""

from collections.abc import Sequence

from router.core.counters import RefusalCause
from router.core.queues.groups.journal import Journal
from router.core.queues.memory.plain import Plain
from router.core.queues.messages import Publish, Result, Wait
from router.core.queues.routes import Route
from router.core.queues.subscription import Demand, Subscription
from router.store.records import JOB_BYTES, KEY_BYTES
from router.units import plural
from router.wire.bundles import fitting
from router.wire.errors import Code, Refusal
from router.wire.limits import MAX_PAYLOAD, MAX_TEXT
from router.wire.options import JobOptions
from router.wire.vocabulary import Status

FAN_OUT_BYTES = 2**20  # one publish copies no more than this in all, or else just one message
PART_BYTES = 32 + MAX_TEXT  # the most that a message takes in a page, beside its payload
SHUTTING_DOWN = "the server is shutting down"


class Admission:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._scheduler = journal.scheduler
        self._counters = journal.counters
        # While it drains, it takes only what the store will keep, so nobody is held up.
        self.is_draining = self.is_closed = False

    def admit(self, request: Publish, lengths: Sequence[int], route: Route) -> int | Result:
        """How many of the first of `lengths` the whole route has room for, or else why none.

        A publisher that got Busy waits at one subscription at a time. It keeps each grant until it
        has them all, or it would lose the first while it waited for the second.
        """
        groups, paged, length = route.groups, route.paged, lengths[0]
        if self.is_draining and (not groups or any(isinstance(each, Plain) for each in paged)):
            return self.busy(SHUTTING_DOWN)
        per_job = JOB_BYTES + len(request.queue)
        if request.options:
            per_job += max(map(_name_bytes, request.options))
        if groups:
            limit = self._journal.room.limit  # of which no group may take over half
            if length > (most := min(limit // 2, limit // len(groups) - per_job)):
                raise _too_large(length, most, len(groups))
            if refusal := self.refuse_commit():
                return refusal
        demand = Demand(
            len(groups), len(paged), length * (length > MAX_PAYLOAD), request.is_follow_up
        )
        count = len(lengths)
        for target in groups + paged:
            line, need = target.publishers, length + (per_job if target.is_stored else 2)
            granted = line in request.grants
            is_behind_others = line.reserved and not (granted or demand.is_follow_up)
            if is_behind_others or (room := target.room(demand, granted)) < need:
                return self._full(target, request.queue, need, demand)
            if count > 1:
                room = min(room, FAN_OUT_BYTES // (len(groups) + len(paged)))
                overhead = per_job if target.is_stored else PART_BYTES if request.options else 2
                count = fitting(lengths[:count], room, overhead) or 1
        return count

    def refuse_commit(self) -> Result | None:
        """Why nothing more can be put into the next commit, if so."""
        journal = self._journal
        if self.is_closed:
            return self.busy(SHUTTING_DOWN)
        if journal.error:
            return self.blocked()
        if journal.is_behind():
            self._counters.note_refusal(RefusalCause.STORE_BEHIND, self._scheduler.now)
            wait = Wait(journal.publishers, 0, lambda: not journal.is_behind())
            return self.busy("the store is writing as fast as its disk allows", wait)
        return None

    def blocked(self) -> Result:
        """It may try again once the store has committed all that it had before."""
        journal = self._journal
        return self.busy(journal.error, Wait(journal.publishers, 0, lambda: not journal.error))

    def unavailable(self, why: str, count: int = 0, is_expected: bool = False) -> Result:
        if self.is_draining:  # its subscriber may be among those that have left already
            return self.busy(SHUTTING_DOWN)
        self._counters.unavailable += not is_expected
        return Result(Status.UNAVAILABLE, count, why)

    def busy(self, why: str, wait: Wait | None = None) -> Result:
        self._counters.busy += 1
        return Result(Status.BUSY, why=why, wait=wait)

    def _full(self, target: Subscription, queue: bytes, need: int, demand: Demand) -> Result:
        wait = Wait(target.publishers, need, lambda: target.room(demand) >= need)
        return self.busy(target.note_busy(queue, need), wait)


def _too_large(size: int, most: int, groups: int) -> Refusal:
    why = f"--store-size leaves {max(0, most):,} bytes for a message to {plural(groups, 'group')}"
    return Refusal(Code.TOO_LARGE, f"the message is {size:,} bytes, and {why}")


def _name_bytes(options: JobOptions) -> int:
    names = options.partition, options.key, options.batch, options.after
    return sum(map(len, names)) + KEY_BYTES * bool(options.key)
