"""Putting messages into the subscriptions that match their queue."""

import logging
from functools import partial
from typing import NamedTuple, cast

from router.core.counters import Refused
from router.core.large_memory import keep
from router.core.queues.admission import Admission
from router.core.queues.keys import Keys, Plan
from router.core.queues.memory.paged import PagedSubscription
from router.core.queues.messages import (
    Messages,
    Publish,
    Result,
    Serial,
    Then,
    cut_into_parts,
    is_mixed,
)
from router.core.queues.places import Place
from router.core.queues.registry import Registry
from router.core.queues.stored.batch import StoredBatch
from router.core.queues.subscription import Claim, Context, Subscription
from router.store.records import Envelope, ReceiptRow, key_name
from router.wire.errors import Refusal
from router.wire.limits import MAX_PAYLOAD
from router.wire.names import check_queue
from router.wire.options import Ids
from router.wire.vocabulary import Status

LOG_EVERY = 100_000


class Publication(NamedTuple):
    """A publish that awaits its commit.

    The targets that are not stored wait for it too, since the result may yet be Busy.
    """

    publishing: "Publishing"
    targets: tuple[Subscription, ...]
    parts: list[Messages]
    replaced: list[tuple[Place, StoredBatch]]  # each with the row that says it is cancelled
    result: Result
    receipt: ReceiptRow | None
    then: Then

    def finish(self, committed: bool) -> None:
        self.publishing.finish(self, committed)


class Publishing:
    def __init__(
        self, registry: Registry, admission: Admission, keys: Keys, context: Context
    ) -> None:
        self._registry, self._admission, self._keys = registry, admission, keys
        self._transactions, self._receipts = registry.transactions, registry.receipts
        self._scheduler, self._counters = context.scheduler, context.counters
        self._ledger = registry.storage.ledger
        self._id_base = registry.new_id() << 64  # so that no two servers give the same ids
        # By client and stream: the publish that asks about its keys, and the resends that wait.
        self._asking: dict[tuple[bytes, int], tuple[Serial, list[Then]]] = {}
        self._logged = 0
        self._logged_at = -1.0

    def publish(self, request: Publish, then: Then) -> None:
        """Give as many of the first messages as fit to every subscription that matches."""
        check_queue(request.queue)
        for options in request.options:
            options.check(self._scheduler.wall)
        first_id = self._id_base | self._ledger.new_id(len(request.lengths))
        if self._asking and request.serial:
            self._asking.pop(request.serial[:2], None)
        has_keys = request.options and any(each.key for each in request.options)
        if not (has_keys and self._registry.has_group(request.queue)):
            self._publish(request, first_id, None, then)
        elif refusal := self._admission.refuse_commit():
            then(refusal)
        else:
            request, thens = request._replace(payloads=keep(request.payloads)), [then]
            if request.serial:
                self._asking[request.serial[:2]] = request.serial, thens
            self._transactions.hold(request.size)
            self._keys.plan(request, first_id, partial(self._planned, request, first_id, thens))

    def finish(self, publication: Publication, committed: bool) -> None:
        _, targets, parts, replaced, result, receipt, then = publication
        for target in targets:
            (target.commit if committed else target.roll_back)(parts)
        for part in parts if self._keys.uncommitted else ():
            self._keys.uncommitted -= {key_name(part.envelope.queue, key) for key in part.keys}
        if committed:
            self._admission.count_accepted(result)
        else:
            result = self._admission.blocked()
            for place, cancelled in replaced:
                place.group.uncancel(place.batch, place.numbers, cancelled)
        then(result)
        if receipt:
            self._receipts.finish(receipt, result)

    def recall(
        self, serial: Serial, queue: bytes, sent_after: int, since_restarted: bool, then: Then
    ) -> bool:
        """For a publish that is sent again: give `then` its first result, or that this is unknown.

        Return False instead if it was never accepted, and so is to be published now. `sent_after`
        is a time in milliseconds, before which it was not sent.
        """
        if thens := self._waiting_for(serial):
            thens.append(then)
        elif receipt := self._receipts.find(serial):
            self._receipts.tell(receipt, then)
        elif sent_after <= self._receipts.horizon:
            then(Result(Status.UNKNOWN, why="its receipt may have expired"))
        elif since_restarted and not self._registry.has_group(queue):
            why = "the server has restarted, and keeps no record of a queue that has no group"
            then(Result(Status.UNKNOWN, why=why))
        else:
            return False
        return True

    def tick(self) -> None:
        published = self._counters.published
        due = published // LOG_EVERY > self._logged // LOG_EVERY
        if due and self._scheduler.now - self._logged_at >= 1:
            self._logged, self._logged_at = published, self._scheduler.now
            self._counters.log(logging.INFO, f"published {published:,} messages so far")

    def _waiting_for(self, serial: Serial) -> list[Then] | None:
        """Who awaits that publish, if it is its stream's latest and is asking about its keys."""
        latest, thens = self._asking.get(serial[:2], (None, None))
        return thens if latest == serial else None

    def _planned(self, request: Publish, first_id: int, thens: list[Then], plan: Plan) -> None:
        def then(result: Result) -> None:
            for each in thens:
                each(result)

        self._transactions.hold(-request.size)
        if (serial := request.serial) and self._waiting_for(serial):
            del self._asking[serial[:2]]
        else:  # its client has given it up, and the stream's receipt is a later publish's
            request = request._replace(serial=None)
        if len(plan.duplicates) == plan.count:
            result = Result(Status.ACCEPTED, plan.count, ids=Ids(first_id, plan.duplicates))
            return then(self._admission.count_accepted(result))
        try:
            return self._publish(request, first_id, plan, then)
        except Refusal as refusal:
            self._counters.note_refusal(Refused.RULE, self._scheduler.now, refusal)
            return then(Result.refused(refusal))

    def _publish(self, request: Publish, first_id: int, plan: Plan | None, then: Then) -> None:
        queue, lengths, payloads, options = request[:4]
        targets, groups, taps = self._registry.route(queue)
        if plan:
            lengths, options = lengths[: plan.count], options[: plan.count]
        if not targets or (options and not groups and options[0].needs_group):
            return then(self._unavailable(request, has_targets=bool(targets)))
        if options and not groups:
            lengths = lengths[: next((n for n, its in enumerate(options) if its.needs_group), None)]
        if options and all(each.is_delayed for each in options):
            targets, taps = groups, ()
        large = lengths[0] if lengths[0] > MAX_PAYLOAD else 0
        others = len(targets) - len(groups)
        mixed = len(options) > 1 and (is_mixed(options) or bool(plan and plan.duplicates))
        claim = Claim(len(groups), others, bool(groups), large, request.is_follow_up, mixed)
        count = self._admission.admit(queue, lengths, targets, claim, request.grants)
        if isinstance(count, Result):
            return then(count)

        payloads, now = payloads[: sum(lengths[:count])], self._scheduler.wall
        duplicates = {n: id for n, id in plan.duplicates.items() if n < count} if plan else {}
        result = Result(Status.ACCEPTED, count, "", None, Ids(first_id, duplicates))
        if len(duplicates) == count:
            return then(self._admission.count_accepted(result))
        messages = Messages(
            Envelope(queue, first_id, now),
            lengths[:count],
            keep(payloads) if groups or large else payloads,
        )
        parts = cut_into_parts(messages, options, duplicates) if options else [messages]
        receipt = request.serial and self._receipts.add(request.serial, result, now, bool(groups))
        if not groups:
            for paged in cast(tuple[PagedSubscription, ...], targets + taps):
                paged.extend(parts)
            return then(self._admission.count_accepted(result))
        for part in parts:
            part.body = self._transactions.insert_body(part.payloads)
        replaced = self._take_keys(parts, plan, count) if plan else []
        for target in targets + taps:
            target.prepare(parts)
        if request.schedule:
            self._transactions.put_schedule(request.schedule)
        publication = Publication(self, targets + taps, parts, replaced, result, receipt, then)
        return self._transactions.add(publication, receipt)

    def _take_keys(
        self, parts: list[Messages], plan: Plan, count: int
    ) -> list[tuple[Place, StoredBatch]]:
        for part in parts:
            for id, key in enumerate(part.keys, part.envelope.id):
                self._keys.uncommitted.add(name := key_name(part.envelope.queue, key))
                self._transactions.put_key(name, id)
        places = [each for n, places in plan.replaced.items() if n < count for each in places]
        cancelled = (each.group.cancel(each.batch, each.numbers, is_needed=True) for each in places)
        return [(each, row) for each, row in zip(places, cancelled, strict=True) if row]

    def _unavailable(self, request: Publish, has_targets: bool) -> Result:
        """If some subscription takes the queue, the count says how many messages are meant."""
        if not request.is_optional:
            cause = Refused.NO_GROUP if has_targets else Refused.NO_SUBSCRIPTION
            self._counters.note_refusal(cause, self._scheduler.now, request.queue.decode())
        wanting = [each.needs_group for each in request.options] + [""]
        why = f"no group takes it, and {wanting[0]} needs one"
        why = why if wanting[0] else "no subscription takes it"
        count = wanting.index("") if has_targets else 0
        return self._admission.unavailable(why, count, request.is_optional)
