"""The calls about single jobs, about batches and about schedules."""

import math
from datetime import tzinfo
from functools import partial
from typing import Any, Protocol, TypedDict, TypeVar, Unpack, cast, overload

from msgspec import msgpack

from router.client.answers import BatchInfo, JobInfo, ScheduleInfo, read_job
from router.client.arguments import (
    Duration,
    Headers,
    Payload,
    seconds,
    to_bytes,
    to_job_options,
    to_seconds,
)
from router.client.calls.operating import Operating, group_key
from router.client.connection.channel import Question
from router.client.errors import JobFailed, Refused, UnknownJob
from router.client.pending import Pending
from router.client.sending.sends import JobId
from router.client.twins import Items, Procedure, call, listing
from router.wire import frames
from router.wire.headers import pack_headers
from router.wire.limits import (
    MAX_CLIENT_BODY,
    MAX_DELAY,
    MAX_PEEK,
    MAX_RESULT,
    MAX_WAIT,
    check_count,
)
from router.wire.names import Wanted, check_batch, check_label, check_name, check_queue
from router.wire.timetable import Timetable
from router.wire.vocabulary import JobState, read_state

A = TypeVar("A", covariant=True)
B = TypeVar("B", covariant=True)


class JobFilter(TypedDict, total=False):
    state: str | None
    queue: str | None
    partition: str | None


class FindMethod(Protocol[A, B]):
    """The type of `find_jobs`, which gives an iterator if it has no limit."""

    @overload
    def __call__(
        self, pattern: str, group: str, *, limit: int = 100, **only: Unpack[JobFilter]
    ) -> A: ...
    @overload
    def __call__(
        self, pattern: str, group: str, *, limit: None, **only: Unpack[JobFilter]
    ) -> B: ...


class AboutJobs(Operating):
    @call
    def job(
        self,
        id: str | None = None,
        *,
        queue: str | None = None,
        key: str | None = None,
        group: str | None = None,
    ) -> Procedure[JobInfo | None]:
        """Look up a job by its id, or by its queue and key. None if no group has or remembers it.

        If several groups have it, the oldest answers, unless you name one.
        """
        facts = yield from self._insist("job", _wanted(id, queue, key, group))
        return read_job(facts) if facts else None

    @call
    def result(
        self,
        id: str | None = None,
        *,
        timeout: Duration | None = None,
        queue: str | None = None,
        key: str | None = None,
        group: str | None = None,
    ) -> Procedure[bytes]:
        """Wait until a job is done, and return what was given to its `ack`, or else no bytes.

        Raises JobFailed if it is dead or cancelled, UnknownJob if it or its result is not
        remembered, and TimeoutError after `timeout`.
        """
        wanted, limit = _wanted(id, queue, key, group), seconds(timeout)
        name, deadline = id or f"with the key {key!r}", self._driver.clock() + limit
        while True:
            left = max(0.0, deadline - self._driver.clock())
            wait = min(left, MAX_WAIT, self._driver.own_session().options.timeout / 2)
            facts = yield from self._insist(
                "job", wanted | {"wait": wait, "with_payload": False}, left
            )
            if facts is None:
                raise UnknownJob(f"no group has or remembers the job {name}")
            info = read_job(facts)
            if facts["has_lost_result"]:
                raise UnknownJob(
                    f"the job {name} is done, but its result was dropped for lack of room"
                )
            if info.state == JobState.DONE:
                return info.result or b""
            if JobState(info.state).is_final:
                why = f": {info.reason}" * (info.reason not in (None, info.state))
                raise JobFailed(f"the job {name} is {info.state}{why}", info)
            if wait == left:
                raise TimeoutError(f"the job {name} is still {info.state} after {limit:g} s")

    @call
    def cancel(
        self,
        id: str | None = None,
        *,
        queue: str | None = None,
        key: str | None = None,
        batch: str | None = None,
        running: bool = False,
    ) -> Procedure[bool]:
        """Cancel a job in every group where it waits or is delayed.

        Return True if it is cancelled, and no group will hand it out again.

        Args:
            batch: In place of one job, all of a batch's, and the steps that wait for those.
            running: Also stop a job that is in flight. Its worker is told, but may yet finish it.
        """
        if batch is None:
            name, wanted = "cancel", _wanted(id, queue, key, None)
        elif id is queue is key is None:
            name, wanted = "cancel_batch", _batch(batch)
        else:
            raise ValueError("cancel either one job or a batch, not both")
        return bool((yield from self._insist(name, wanted | {"running": bool(running)})))

    @call
    def retry(
        self, id: str | None = None, *, queue: str | None = None, key: str | None = None
    ) -> Procedure[JobId]:
        """Have a job run again now, and return the id of the job that will.

        A dead one is requeued, and a delayed one made due. One that is done or cancelled is
        published anew, with no key. Raises UnknownJob if it or its payload is not remembered.
        """
        try:
            return JobId((yield from self._command("retry", _wanted(id, queue, key, None))))
        except Refused as error:
            if error.code != "unknown_job":
                raise
            raise UnknownJob(str(error)) from None

    @call
    def batch(self, name: str) -> Procedure[BatchInfo | None]:
        """Count a batch's jobs. None if it has had none, or ended over a day ago."""
        facts = yield from self._insist("batch", _batch(name))
        return BatchInfo(**facts) if facts else None

    @listing
    def batch_jobs(self, name: str) -> Items[JobInfo]:
        """Go through a batch's jobs in the order in which they were published, with their results.

        At the end, it raises UnknownJob if any was not remembered.
        """
        page: dict[str, Any] = {"cursor": 0, "total": None}
        wanted, count = _batch(name), 0
        while (total := page["total"]) is None:
            page = yield from self._insist("batch_jobs", wanted | {"cursor": page["cursor"]})
            count += len(page["jobs"])
            yield from map(read_job, page["jobs"])
        if count < total:
            raise UnknownJob(
                f"{total - count:,} of the {total:,} jobs of the batch {name} are not remembered"
            )

    def find_jobs(
        self,
        pattern: str,
        group: str,
        *,
        state: str | None = None,
        queue: str | None = None,
        partition: str | None = None,
        limit: int | None = 100,
    ) -> Any:
        """List a group's jobs. Without `state`, those of each state come in turn.

        Those that wait are in the order of handing out. History comes newest first.
        With `limit=None`, it gives an iterator over them all.
        """
        _check_texts(queue, partition=partition)
        states = list(JobState) if state is None else [read_state(state)]
        terms = pattern, group, states, {"queue": queue, "partition": partition}
        return self._all_jobs(*terms) if limit is None else self._first_jobs(*terms, limit)

    @call
    def peek(self, pattern: str, group: str, limit: int = 10) -> Procedure[list[JobInfo]]:
        """Read a group's next jobs, and then its delayed ones. It changes nothing."""
        return self._list(pattern, group, [JobState.WAITING, JobState.DELAYED], {}, limit)

    @call
    def schedule(
        self,
        queue: str,
        payload: Payload,
        *,
        name: str,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str | tzinfo = "UTC",
        headers: Headers = None,
        priority: int = 0,
        partition: str | None = None,
        replace: bool = False,
        expires: Duration | None = None,
    ) -> Procedure[None]:
        """Have the server publish a job at regular times. Setting it again as it is does nothing.

        Args:
            name: With the queue, what the schedule is known by.
            cron: Five fields as in a crontab, such as `"0 3 * * *"`, which count in `timezone`.
            every: In place of `cron`. Its times count from 1970.
            replace: Each job replaces the last one.
            expires: How long after its publish each job is still worth starting.
        """
        _check_texts(queue, name=name, partition=partition)
        period = None if every is None else to_seconds("every", every, MAX_DELAY)
        timetable = Timetable.read(cron, period, str(timezone))
        lifetime = None if expires is None else to_seconds("expires", expires, MAX_DELAY)
        to_job_options(False, priority=priority, expires=lifetime)
        pack_headers(headers or {})
        arguments = {"queue": queue, "name": name, "payload": to_bytes(payload, MAX_RESULT)}
        options = {"priority": priority, "partition": partition, "replace": bool(replace)}
        job = arguments | options | {"headers": dict(headers or {}), "expires": lifetime or 0}
        yield from self._insist("schedule", job | timetable._asdict())

    @call
    def schedules(self) -> Procedure[list[ScheduleInfo]]:
        """List every schedule, by queue and then by name."""
        found, after = list[ScheduleInfo](), dict[str, Any]()
        while page := (yield from self._insist("schedules", after)):
            found += (ScheduleInfo._make(map(row.get, ScheduleInfo._fields)) for row in page)
            after = {"queue": found[-1].queue, "name": found[-1].name}
        return found

    @call
    def unschedule(self, queue: str, name: str) -> Procedure[bool]:
        """Delete a schedule, and return whether there was one. Its jobs stay."""
        _check_texts(queue, name=name)
        return bool((yield from self._command("unschedule", {"queue": queue, "name": name})))

    @call
    def _first_jobs(
        self, pattern: str, group: str, states: list[JobState], filters: dict[str, Any], limit: int
    ) -> Procedure[list[JobInfo]]:
        return self._list(pattern, group, states, filters, limit)

    @listing
    def _all_jobs(
        self, pattern: str, group: str, states: list[JobState], filters: dict[str, Any]
    ) -> Items[JobInfo]:
        return self._walk(pattern, group, states, filters)

    def _list(
        self, pattern: str, group: str, states: list[JobState], filters: dict[str, Any], limit: int
    ) -> Procedure[list[JobInfo]]:
        check_count("the limit", limit, 1, MAX_PEEK)
        found = dict[str, JobInfo]()  # a job that moves on meanwhile is met again
        for each in self._walk(pattern, group, states, filters | {"limit": limit}):
            if isinstance(each, Pending):
                yield each
            else:
                found[each.id] = each
            if len(found) == limit:
                break
        return list(found.values())

    def _walk(
        self, pattern: str, group: str, states: list[JobState], filters: dict[str, Any]
    ) -> Items[JobInfo]:
        key = group_key(pattern, group)
        for state in states:
            wanted = {"pattern": pattern, "group": group, "state": state.value, **filters}
            cursor, is_first = b"", True
            while cursor or is_first:
                step = self._command("find_jobs", wanted | {"cursor": cursor})
                page = yield from self._about_group(key, step)
                yield from map(read_job, page["jobs"])
                cursor, is_first = page["cursor"], False

    def _command(
        self, name: str, arguments: dict[str, Any], patience: float = math.inf
    ) -> Pending[Any]:
        """One that waits may be some time in getting its turn, and that counts towards its wait."""

        def ask(given: dict[str, Any]) -> Pending[Any]:
            if (size := len(packed := msgpack.encode(given))) > (most := MAX_CLIENT_BODY - 64):
                raise ValueError(
                    f"the arguments of {name} take {size:,} bytes; the limit is {most:,}"
                )
            fields = frames.COMMAND, name.encode(), packed
            return Question(
                session.channel,
                lambda _, it: msgpack.decode(it),
                *fields,
                patience=patience,
                timed=name != "cancel_batch",
            )

        session, start = self._driver.own_session(), self._driver.start
        if wait := arguments.get("wait"):
            begun = start(session.waits.add, lambda left: ask(arguments | {"wait": left}), wait)
        else:
            begun = start(ask, arguments)
        return cast(Pending[Any], begun)

    def _insist(
        self, name: str, arguments: dict[str, Any], patience: float | None = None
    ) -> Procedure[Any]:
        return self._repeat(partial(self._command, name, arguments), patience)


def _wanted(
    id: str | None, queue: str | None, key: str | None, group: str | None
) -> dict[str, Any]:
    Wanted.read(id, queue, key)
    named = {"id": id and str(id), "queue": queue, "key": key}
    return named if group is None else named | {"group": check_name(group, "group name").decode()}


def _batch(name: str) -> dict[str, Any]:
    return {"batch": check_batch(name).decode()}


def _check_texts(queue: str | None, **labels: str | None) -> None:
    if queue is not None:
        check_queue(queue)
    for what, label in labels.items():
        if label is not None:
            check_label(label, what)
