"""What a publisher is told. There is room in every subscription that matches, or in none."""

from collections.abc import Sequence

from router.core.counters import Refused
from router.core.queues.memory.plain import Plain
from router.core.queues.messages import Grants, Result, Wait
from router.core.queues.stored.transactions import Transactions
from router.core.queues.subscription import Claim, Context, Subscription
from router.store.records import ROW_BYTES
from router.units import plural
from router.wire.batches import fitting
from router.wire.errors import Code, Refusal
from router.wire.limits import MAX_TEXT
from router.wire.vocabulary import Status

PART_BYTES = ROW_BYTES + 2 * MAX_TEXT  # the most that a part takes beside its messages
FAN_OUT_BYTES = 2**20  # one publish copies no more than this in all, or else just one message


class Admission:
    def __init__(self, transactions: Transactions, context: Context) -> None:
        self._transactions = transactions
        self._scheduler, self._counters = context.scheduler, context.counters
        self._is_draining = self._is_closed = False

    def drain(self) -> None:
        """Take only what the store will keep, so a slow drain does not hold up its publishers."""
        self._is_draining = True

    def close(self) -> None:
        self._is_draining = self._is_closed = True

    def admit(
        self,
        queue: bytes,
        lengths: Sequence[int],
        targets: Sequence[Subscription],
        claim: Claim,
        grants: Grants,
    ) -> int | Result:
        """How many of the first messages all `targets` have room for, or else why none.

        A publisher that got Busy waits at one subscription at a time. It keeps each grant until it
        has them all, or it would lose the first while it waited for the second.
        """
        if self._is_draining:
            is_stored = claim.groups and not any(isinstance(each, Plain) for each in targets)
            if self._is_closed or not is_stored:
                return self._busy("the server is shutting down")
        if claim.groups:
            self._check_size(lengths[0], claim.groups)
        if claim.waits_for_commit and (refusal := self.refuse_commit()):
            return refusal

        need, least = lengths[0] + 2, FAN_OUT_BYTES // len(targets)
        for target in () if claim.has_room else targets:
            if target.publishers in grants:
                room = target.room(claim._replace(granted=True))
            else:
                is_behind_others = target.publishers.reserved and not claim.is_follow_up
                room = 0 if is_behind_others else target.room(claim)
            if room < need:
                return self._full(target, queue, need, claim)
            least = min(least, room)
        return fitting(lengths, least, PART_BYTES if claim.is_mixed else 2) or 1

    def refuse_commit(self) -> Result | None:
        """Why nothing more can be put into the next commit, if so."""
        if self._is_closed:
            return self._busy("the server is shutting down")
        if self._transactions.obstacle:
            return self.blocked()
        if self._transactions.is_behind():
            self._counters.note_refusal(Refused.STORE_BEHIND, self._scheduler.now)
            transactions = self._transactions
            wait = Wait(transactions.publishers, 0, lambda: not transactions.is_behind())
            return self._busy("the store is writing as fast as its disk allows", wait)
        return None

    def count_accepted(self, result: Result) -> Result:
        counters, duplicates = self._counters, len(result.ids.duplicates) if result.ids else 0
        counters.duplicates += duplicates
        counters.accepted += result.count - duplicates
        counters.published += result.count - duplicates
        return result

    def unavailable(self, why: str, count: int = 0, is_expected: bool = False) -> Result:
        if self._is_draining:  # its subscriber may be among those that have left already
            return self._busy("the server is shutting down")
        self._counters.unavailable += not is_expected
        return Result(Status.UNAVAILABLE, count, why)

    def blocked(self) -> Result:
        """It may try again once the store has committed all that it had before."""
        transactions = self._transactions
        wait = Wait(transactions.publishers, 0, lambda: not transactions.obstacle)
        return self._busy(transactions.obstacle, wait)

    def _check_size(self, size: int, groups: int) -> None:
        """Refuse what even an empty store lacks room for. No group may take over half of it."""
        limit = self._transactions.limit
        if size > (most := max(0, min(limit // 2, limit // groups - ROW_BYTES - MAX_TEXT - 2))):
            why = f"--store-size leaves {most:,} bytes for a message to {plural(groups, 'group')}"
            raise Refusal(Code.TOO_LARGE, f"the message is {size:,} bytes, and {why}")

    def _full(self, target: Subscription, queue: bytes, need: int, claim: Claim) -> Result:
        wait = Wait(target.publishers, need, lambda: target.room(claim) >= need)
        return self._busy(target.note_busy(queue, need), wait)

    def _busy(self, why: str, wait: Wait | None = None) -> Result:
        self._counters.busy += 1
        return Result(Status.BUSY, why=why, wait=wait)
