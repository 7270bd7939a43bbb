"""Putting messages into the subscriptions that match their queue."""

import logging
from collections.abc import Container, Sequence
from functools import partial

from msgspec import Struct, structs

from router.core.counters import Refused
from router.core.large_memory import keep
from router.core.queues.admission import Admission
from router.core.queues.keys import Keys, Plan
from router.core.queues.memory.paged import PagedSubscription
from router.core.queues.messages import (
    Envelope,
    Messages,
    Publish,
    Result,
    Stream,
    Then,
    cut_into_parts,
)
from router.core.queues.receipts import Receipts
from router.core.queues.routes import Route, Routes
from router.core.queues.stored.journal import Journal
from router.core.scheduler import Verb, run
from router.store.reads import Name
from router.store.records import BEHIND, DELAYED, INLINE_BYTES, JOB_BYTES, NEW, Job
from router.wire.errors import Refusal
from router.wire.limits import MAX_PAYLOAD
from router.wire.options import Ids, JobOptions
from router.wire.vocabulary import Status

LOG_EVERY = 100_000

_ACCEPTED = Status.ACCEPTED


class Publication(Struct):
    """A publish that has yet to be answered."""

    request: Publish
    thens: list[Then]  # its caller's, and those of its resends
    # What waits for its commit. The subscriptions that are not stored do, since it may yet be Busy.
    paged: Sequence[PagedSubscription] = ()
    parts: list[Messages] | None = None
    names: Sequence[Name] = ()


class Publishing:
    def __init__(
        self, journal: Journal, routes: Routes, keys: Keys, receipts: Receipts, id_base: int
    ) -> None:
        """`id_base` is random, so that no two servers give the same ids."""
        self._journal, self._routes, self._keys, self.receipts = journal, routes, keys, receipts
        self._scheduler, self._counters = journal.scheduler, journal.counters
        self._id_base, self.admission = id_base << 64, Admission(journal)
        self._unanswered: dict[Stream | None, Publication] = {}  # the latest of each stream
        self._logged, self._logged_at = 0, -1.0

    def publish(self, request: Publish, then: Then) -> None:
        """Give as many of the first messages as fit to every subscription that matches.

        If it raises Refusal, it has changed nothing. Otherwise `then` is called once.
        """
        route, has_keys = self._routes[request.queue], False
        for options in request.options:
            options.check(self._scheduler.wall)
            has_keys |= bool(options.key)
        publication = self._unanswered[request.stream] = Publication(request, [then])
        if has_keys and route.groups:
            return run(self._publish_with_keys(publication))
        try:
            return self._publish(publication, route)
        except Refusal:
            del self._unanswered[request.stream]
            raise

    def recall(
        self,
        stream: Stream,
        serial: int,
        queue: bytes,
        sent_after: int,
        is_restarted: bool,
        then: Then,
    ) -> bool:
        """For a publish that is sent again: give `then` its first result, or that this is unknown.

        Return False instead if it was never accepted, and so is to be published now. `sent_after`
        is a time in milliseconds, before which it was not sent.
        """
        if (first := self._unanswered.get(stream)) and first.request.serial == serial:
            first.thens.append(then)
        elif receipt := self.receipts.find(stream, serial):
            then(Result(_ACCEPTED, receipt.accepted, ids=receipt.ids or bytes(16)))
        elif sent_after <= self.receipts.horizon:
            then(Result(Status.UNKNOWN, why="its receipt may have expired"))
        elif is_restarted and not self._routes[queue].groups:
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

    def _publish_with_keys(self, publication: Publication) -> Verb[None]:
        request, plan = publication.request, Plan()
        request.payloads = keep(request.payloads)
        size = len(request.payloads) + 512 * len(request.options)
        while not plan.count:
            if refusal := self.admission.refuse_commit():
                return self._answer(publication, refusal)
            self._journal.held += size
            plan = yield from self._keys.plan(request)
            self._journal.held -= size
        if len(plan.duplicates) == plan.count:
            ids = Ids(0, {index: int.from_bytes(id) for index, id in plan.duplicates.items()})
            return self._answer(publication, Result(_ACCEPTED, plan.count, ids=ids.pack()))
        try:
            return self._publish(publication, self._routes[request.queue], plan)
        except Refusal as error:
            self._counters.note_refusal(Refused.RULE, self._scheduler.now, error)
            return self._answer(publication, Result.refused(error))

    def _publish(self, publication: Publication, route: Route, plan: Plan | None = None) -> None:
        request, journal = publication.request, self._journal
        lengths = request.lengths[: plan.count] if plan else request.lengths
        if request.options:
            lengths, route = _narrow(lengths, request.options, route)
        groups = route.groups
        if not (lengths and (groups or route.paged)):
            return self._answer(publication, self._unavailable(request, route))
        count = self.admission.admit(request, lengths, route)
        if isinstance(count, Result):
            return self._answer(publication, count)
        lengths, first = lengths[:count], journal.take_numbers(count)
        result = Result(_ACCEPTED, count, "", None, (self._id_base | first).to_bytes(16))
        duplicates: Container[int] = ()
        if plan and (plan.duplicates or plan.repeats):
            duplicates = originals = self._duplicates(plan, count, first)
            result.ids = Ids(self._id_base | first, originals).pack()
        if request.stream and self._unanswered.get(request.stream) is publication:
            receipt = self.receipts.add(
                request.stream, request.serial, result, self._scheduler.wall
            )
            if groups:
                journal.next.changes.receipts[receipt.id] = receipt
        if route.paged or route.taps:
            self._prepare_paged(publication, route, lengths, first, duplicates)
        if not groups:
            for subscription in publication.paged:
                subscription.extend(publication.parts or [])
            return self._answer(publication, result)
        if plan:
            self._take_keys(publication, plan, count)
        jobs = self._make_jobs(request, groups[0].id, lengths, first, duplicates)
        for group in groups:
            group.backlog.add(jobs if group is groups[0] else _copies(jobs, group.id))
        if request.schedule:
            journal.next.changes.schedules[request.schedule.id] = request.schedule
        return journal.add_operation(partial(self._finish, publication, result))

    def _make_jobs(
        self,
        request: Publish,
        group: int,
        lengths: Sequence[int],
        number: int,
        left_out: Container[int],
    ) -> list[Job]:
        """`number` is the first one's."""
        queue, options, now, jobs = request.queue, request.options, self._scheduler.wall, []
        payloads, size, first, at = request.payloads.tobytes(), JOB_BYTES + len(queue), number, 0
        for length in lengths:
            id, message = (self._id_base | number).to_bytes(16), payloads[at : (at := at + length)]
            job = Job(group, id, number, number, NEW, queue, now, size + length, message)
            if options:
                _apply(options[number - first], job)
            if number - first not in left_out:
                jobs.append(job)
                if length > INLINE_BYTES:
                    job.body, job.message = self._journal.add_body(number, message), b""
            number += 1
        return jobs

    def _duplicates(self, plan: Plan, count: int, first: int) -> dict[int, int]:
        ids = {index: int.from_bytes(id) for index, id in plan.duplicates.items()}
        ids |= {index: self._id_base | first + place for index, place in plan.repeats.items()}
        return {index: id for index, id in sorted(ids.items()) if index < count}

    def _take_keys(self, publication: Publication, plan: Plan, count: int) -> None:
        publication.names = [name for name, index in plan.taken.items() if index < count]
        self._keys.uncommitted.update(publication.names)
        for index, copies in plan.replaced.items():
            for group, job in copies if index < count else ():
                group.backlog.replace(job)
        self._count_keys(publication.request.queue, len(publication.names))

    def _count_keys(self, queue: bytes, change: int) -> None:
        """An estimate, until a fold has counted them."""
        for group in self._routes[queue].groups:
            group.backlog.count_keys(max(0, group.backlog.keys + change))

    def _prepare_paged(
        self,
        publication: Publication,
        route: Route,
        lengths: tuple[int, ...],
        first: int,
        duplicates: Container[int],
    ) -> None:
        request = publication.request
        payloads = request.payloads[: sum(lengths)]
        if route.groups or len(payloads) > MAX_PAYLOAD:
            payloads = keep(payloads)
        envelope = Envelope(request.queue, self._id_base | first, self._scheduler.wall)
        whole = Messages(envelope, lengths, payloads)
        parts = cut_into_parts(whole, request.options, duplicates) if request.options else [whole]
        if parts:
            publication.paged, publication.parts = route.paged + route.taps, parts
        for subscription in publication.paged if route.groups else ():
            subscription.prepare(parts)

    def _finish(self, publication: Publication, result: Result, is_committed: bool) -> None:
        for subscription in publication.paged:
            (subscription.commit if is_committed else subscription.roll_back)(
                publication.parts or []
            )
        if publication.names:
            self._keys.uncommitted.difference_update(publication.names)
        if not is_committed:
            result, request = self.admission.blocked(), publication.request
            self._count_keys(request.queue, -len(publication.names))
            if request.stream:
                self.receipts.withdraw(request.stream, request.serial)
        self._answer(publication, result)

    def _answer(self, publication: Publication, result: Result) -> None:
        stream, counters = publication.request.stream, self._counters
        if self._unanswered.get(stream) is publication:
            del self._unanswered[stream]
        if result.status is _ACCEPTED:
            count = result.count
            if len(result.ids) > 16:
                count -= len(Ids.unpack(result.ids).duplicates)
                counters.duplicates += result.count - count
            counters.accepted += count
            counters.published += count
        for then in publication.thens:
            then(result)

    def _unavailable(self, request: Publish, route: Route) -> Result:
        """If some subscription takes the queue, the count says how many messages are meant."""
        if not request.is_optional:
            cause = Refused.NO_GROUP if route.paged else Refused.NO_SUBSCRIPTION
            self._counters.note_refusal(cause, self._scheduler.now, request.queue.decode())
        wanting = [each.needs_group for each in request.options] + [""]
        why = f"no group takes it, and {wanting[0]} needs one"
        why = why if wanting[0] else "no subscription takes it"
        count = wanting.index("") if route.paged else 0
        return self.admission.unavailable(why, count, request.is_optional)


def _narrow(
    lengths: tuple[int, ...], options: Sequence[JobOptions], route: Route
) -> tuple[tuple[int, ...], Route]:
    """Only groups get a delayed message. With no group, a publish ends at one that needs any."""
    if not route.groups:
        return lengths[: next((n for n, it in enumerate(options) if it.needs_group), None)], route
    if (route.paged or route.taps) and all(each.is_delayed for each in options):
        return lengths, Route(route.groups, (), ())
    return lengths, route


def _copies(jobs: list[Job], group: int) -> list[Job]:
    return [structs.replace(job, group=group) for job in jobs]


def _apply(options: JobOptions, job: Job) -> None:
    job.has_headers, job.priority, delay, due_at, job.partition, job.key, _, _ = options
    job.size += len(job.key) + len(job.partition)
    if job.partition:
        job.state = BEHIND
    elif delay or due_at:
        job.state, job.due = DELAYED, options.due(job.published_at)
