"""Putting messages into the subscriptions that match their queue."""

import logging
from collections.abc import Container, Sequence
from functools import partial
from io import BytesIO
from itertools import groupby

from msgspec import structs

from router.core.counters import RefusalCause
from router.core.large_memory import keep
from router.core.queues.admission import Admission
from router.core.queues.groups.journal import Journal
from router.core.queues.keys import Keys, Plan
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
from router.core.queues.steps import Steps, count_open
from router.core.scheduler import Verb, run
from router.store.records import DELAYED, EARLY, INLINE_BYTES, JOB_BYTES, NEW, Job, first_wait
from router.wire.errors import Refusal
from router.wire.limits import MAX_PAYLOAD
from router.wire.options import Ids, JobOptions
from router.wire.vocabulary import Resend, Status

LOG_EVERY = 100_000

_ACCEPTED = Status.ACCEPTED


class Publishing:
    def __init__(
        self,
        journal: Journal,
        routes: Routes,
        keys: Keys,
        steps: Steps,
        receipts: Receipts,
        id_base: int,
    ) -> None:
        """`id_base` is random, so that no two servers give the same ids."""
        self._journal, self._routes, self._keys, self.receipts = journal, routes, keys, receipts
        self._steps = steps
        self._scheduler, self._counters = journal.scheduler, journal.counters
        self._id_base, self.admission = id_base << 64, Admission(journal)
        self._unanswered: dict[Stream | None, Publish] = {}  # the latest of each stream
        self._logged, self._logged_at = 0, -1.0

    def publish(self, request: Publish, then: Then) -> None:
        """Give as many of the first messages as fit to every subscription that matches.

        If it raises Refusal, it has changed nothing. Otherwise `then` is called once.
        """
        route, needs_query = self._routes[request.queue], False
        for options, _ in groupby(request.options):
            options.check(self._scheduler.wall)
            needs_query |= bool(options.key or (options.after and options.batch))
        request.thens = (then,)
        if needs_query and route.groups:
            self._unanswered[request.stream] = request
            run(self._publish_after_asking(request))
        else:
            self._publish(request, route)

    def recall(
        self, stream: Stream, serial: int, queue: bytes, sent_after: int, resend: int, then: Then
    ) -> bool:
        """For a publish that is sent again: give `then` its first result, or that this is unknown.

        Return False instead if it was never accepted, and so is to be published now. `sent_after`
        is a time in milliseconds, before which it was not sent.
        """
        if (first := self._unanswered.get(stream)) and first.serial == serial:
            first.thens = (*first.thens, then)
        elif receipt := self.receipts.find(stream, serial):
            then(Result(_ACCEPTED, receipt.accepted, ids=receipt.ids or bytes(16)))
        elif sent_after <= self.receipts.horizon:
            then(Result(Status.UNKNOWN, why="its receipt may have expired"))
        elif resend == Resend.AFTER_RESTART and not self._routes[queue].groups:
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

    def _publish_after_asking(self, request: Publish) -> Verb[None]:
        """For keys, and for steps that could close a circle."""
        request.payloads = keep(request.payloads)
        try:
            if isinstance(plan := (yield from self._plan(request)), Result):
                return self._answer(request, plan)
            is_latest = self._unanswered.get(request.stream) is request
            request.stream = request.stream if is_latest else None  # or its receipt would be stale
            return self._publish(request, self._routes[request.queue], plan)
        except Refusal as error:
            self._counters.note_refusal(RefusalCause.RULE, self._scheduler.now, error)
            return self._answer(request, Result.refused(error))

    def _plan(self, request: Publish) -> Verb[Plan | Result]:
        plan, size = Plan(), len(request.payloads) + 512 * len(request.options)
        has_links = any(each.after and each.batch for each in request.options)
        while not plan.count:
            if refusal := self.admission.refuse_commit():
                return refusal
            self._journal.held += size
            try:
                plan = yield from (self._plan_links if has_links else self._keys.plan)(request)
            finally:
                self._journal.held -= size
        if len(plan.duplicates) == plan.count:
            ids = Ids(0, {index: int.from_bytes(id) for index, id in plan.duplicates.items()})
            return Result(_ACCEPTED, plan.count, ids=ids.pack())
        return plan

    def _plan_links(self, request: Publish) -> Verb[Plan]:
        with self._steps.watching() as awaited:
            graph = yield from self._steps.read_graph(request.options)
            plan = yield from self._keys.plan(request)
        if awaited & graph.keys():
            return Plan()
        plan.count = count_open(request.options[: plan.count], graph)
        plan.duplicates = {at: id for at, id in plan.duplicates.items() if at < plan.count}
        return plan

    def _publish(self, request: Publish, route: Route, plan: Plan | None = None) -> None:
        journal, lengths = self._journal, request.lengths
        if request.options:
            lengths, route = _narrow(
                lengths[: plan.count if plan else None], request.options, route
            )
        groups = route.groups
        if not (lengths and (groups or route.paged)):
            return self._answer(request, self._unavailable(request, route))
        count = self.admission.admit(request, lengths, route)
        if isinstance(count, Result):
            return self._answer(request, count)
        lengths, first = lengths[:count], journal.take_numbers(count)
        result = Result(_ACCEPTED, count, "", None, (self._id_base | first).to_bytes(16))
        duplicates = self._follow(plan, request, result) if plan else ()
        if stream := request.stream:
            self._unanswered[stream] = request
            receipt = self.receipts.add(stream, request.serial, result, self._scheduler.wall)
            if groups:
                journal.next.changes.receipts[receipt.id] = receipt
        if route.paged or route.taps:
            self._publish_paged(request, route, lengths, first, duplicates)
        if not groups:
            return self._answer(request, result)
        jobs = self._make_jobs(request, groups[0].id, lengths, first, duplicates)
        if request.options:
            journal.next.changes.joined.update(job.id for job in jobs if job.batch)
        for group in groups:
            group.backlog.add(jobs if group is groups[0] else _copies(jobs, group.id))
            if request.keys:
                group.backlog.count_keys(group.backlog.keys + len(request.keys))
        if request.schedule:
            request.schedule = request.schedule._replace(job=result.ids[:16])
            journal.next.changes.schedules[request.schedule.id] = request.schedule
        return journal.add_operation(partial(self._finish, request, result))

    def _make_jobs(
        self,
        request: Publish,
        group: int,
        lengths: Sequence[int],
        first: int,
        left_out: Container[int],
    ) -> list[Job]:
        queue, now, base = request.queue, self._scheduler.wall, self._id_base
        read, size, jobs = BytesIO(request.payloads.tobytes()).read, JOB_BYTES + len(queue), []
        for number, length in enumerate(lengths, first):
            id = (base | number).to_bytes(16)
            job = Job(group, id, number, number, NEW, queue, now, size + length, read(length))
            if length > INLINE_BYTES and number - first not in left_out:
                job.body, job.message = self._journal.add_body(number, job.message), b""
            jobs.append(job)
        if request.options:
            for job, options in zip(jobs, request.options, strict=False):
                _apply(options, job)
        if left_out:
            jobs = [job for index, job in enumerate(jobs) if index not in left_out]
        return jobs

    def _follow(self, plan: Plan, request: Publish, result: Result) -> Container[int]:
        """Take the keys of the messages that fit. Return the places of the duplicates."""
        count, first = result.count, int.from_bytes(result.ids)
        request.keys = [name for name, index in plan.taken.items() if index < count]
        self._keys.uncommitted.update(request.keys)
        if plan.replaced:
            request.replaced = [it for at, its in plan.replaced.items() if at < count for it in its]
            self._keys.begin_replacing(request.replaced)
        self._steps.note_links(request.options)
        if not (plan.duplicates or plan.repeats):
            return ()
        ids = {index: int.from_bytes(id) for index, id in plan.duplicates.items()}
        ids |= {index: first + place for index, place in plan.repeats.items()}
        originals = {index: id for index, id in sorted(ids.items()) if index < count}
        result.ids = Ids(first, originals).pack()
        return originals

    def _publish_paged(
        self,
        request: Publish,
        route: Route,
        lengths: tuple[int, ...],
        first: int,
        duplicates: Container[int],
    ) -> None:
        """If a group gets it too, they wait for its commit, since it may yet be Busy."""
        payloads, paged = request.payloads[: sum(lengths)], route.paged + route.taps
        if route.groups or len(payloads) > MAX_PAYLOAD:
            payloads = keep(payloads)
        envelope = Envelope(request.queue, self._id_base | first, self._scheduler.wall)
        whole = Messages(envelope, lengths, payloads)
        parts = cut_into_parts(whole, request.options, duplicates) if request.options else [whole]
        for subscription in paged if parts else ():
            if route.groups:
                subscription.prepare(parts)
                self._journal.add_operation(partial(subscription.commit, parts))
            else:
                subscription.extend(parts)

    def _finish(self, request: Publish, result: Result, is_committed: bool) -> None:
        if request.keys:
            self._keys.uncommitted.difference_update(request.keys)
        if not is_committed:
            result = self.admission.blocked()
            for group in self._routes[request.queue].groups if request.keys else ():
                group.backlog.count_keys(max(0, group.backlog.keys - len(request.keys)))
            if request.stream:
                self.receipts.withdraw(request.stream, request.serial)
        elif request.replaced:
            self._keys.end_replacing(request.replaced)
        self._answer(request, result)

    def _answer(self, request: Publish, result: Result) -> None:
        counters = self._counters
        if self._unanswered.get(request.stream) is request:
            del self._unanswered[request.stream]
        if result.status is _ACCEPTED:
            count = result.count
            if len(result.ids) > 16:
                count -= len(Ids.unpack(result.ids).duplicates)
                counters.duplicates += result.count - count
            counters.accepted += count
            counters.published += count
        for then in request.thens:
            then(result)

    def _unavailable(self, request: Publish, route: Route) -> Result:
        """If some subscription takes the queue, the count says how many messages are meant."""
        if not request.is_optional:
            cause = RefusalCause.NO_GROUP if route.paged else RefusalCause.NO_SUBSCRIPTION
            self._counters.note_refusal(cause, self._scheduler.now, request.queue.decode())
        wanting = [each.needs_group for each in request.options] + [""]
        why = f"no group takes it, and {wanting[0]} needs one"
        why = why if wanting[0] else "no subscription takes it"
        count = wanting.index("") if route.paged else 0
        return self.admission.unavailable(why, count, request.is_optional)


def _narrow(
    lengths: tuple[int, ...], options: Sequence[JobOptions], route: Route
) -> tuple[tuple[int, ...], Route]:
    """Only groups get what is for later. With no group, a publish ends at one that needs any."""
    if not route.groups:
        return lengths[: next((n for n, it in enumerate(options) if it.needs_group), None)], route
    if (route.paged or route.taps) and all(each.is_deferred for each in options):
        return lengths, Route(route.groups, (), ())
    return lengths, route


def _copies(jobs: list[Job], group: int) -> list[Job]:
    return [structs.replace(job, group=group, is_extra=True) for job in jobs]


def _apply(options: JobOptions, job: Job) -> None:
    job.has_headers, job.priority, delay, due_at, job.partition, job.key = options[:6]
    expires, job.expires_at, job.batch, job.after = options[8:]
    job.size += len(job.key) + len(job.partition) + len(job.batch) + len(job.after)
    job.state = first_wait(job)
    job.expires_at = job.published_at + expires if expires else job.expires_at or 0
    if delay or due_at:
        job.state, job.due = DELAYED if job.state == NEW else EARLY, options.due(job.published_at)
