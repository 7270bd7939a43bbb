"""The frame Command, which has a name and a map of arguments, and is answered in MessagePack."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import msgpack

from router.core.accounts import Forbidden
from router.core.audit import Audit
from router.core.connections.connection import Connection
from router.core.protocol.access import Access
from router.core.protocol.answers import answer_listing
from router.core.protocol.job_calls import JobCalls
from router.core.queues.commands.search import Filter
from router.core.queues.engine import Engine
from router.core.queues.messages import Result
from router.core.queues.schedules import Definition
from router.wire.errors import BadValue
from router.wire.names import Wanted, check_label, check_name, check_pattern, check_queue
from router.wire.timetable import Timetable
from router.wire.vocabulary import Status, read_state

SCHEDULES_PER_ANSWER = 20
# What an account is shown of a schedule's job, if it may only write to the queue.
_HIDDEN_JOB: dict[str, object] = {
    "priority": None,
    "partition": None,
    "headers": {},
    "payload": None,
}


class NamedCommands:
    """A method for each command, named after it. The annotations are what the arguments must be."""

    def __init__(
        self,
        engine: Engine,
        jobs: JobCalls,
        access: Access,
        audit: Audit,
        change_token: Callable[[Connection, bytes], None],
    ) -> None:
        self._engine, self._access, self._audit = engine, access, audit
        self._jobs, self._change_token = jobs, change_token
        commands = self.job, self.cancel, self.find_jobs, self.authenticate
        schedules = self.schedule, self.unschedule, self.schedules
        self._commands: dict[str, tuple[Callable[..., None], inspect.Signature]] = {
            each.__name__: (each, inspect.signature(each)) for each in (*commands, *schedules)
        }

    def run(self, source: Connection, tag: int, name: bytes, packed: memoryview) -> None:
        if (found := self._commands.get(name.decode(errors="replace"))) is None:
            raise BadValue(f"there is no command {name.decode(errors='replace')!r}")
        command, signature = found
        try:
            arguments = dict(msgpack.unpackb(packed))
            signature.bind(source, tag, **arguments)
        except (ValueError, TypeError) as error:
            raise BadValue(
                f"the arguments of {command.__name__} are wrong: {error!s:.200}"
            ) from None
        for key, value in arguments.items():
            if not isinstance(value, signature.parameters[key].annotation):
                raise BadValue(f"the argument {key} may not be {type(value).__name__}")
        self._access.check(source, command.__name__, arguments)
        try:
            command(source, tag, **arguments)
        except TypeError as error:  # as of a header that is no text
            raise BadValue(str(error)) from None

    def job(
        self,
        source: Connection,
        tag: int,
        id: str | None = None,
        queue: str | None = None,
        key: str | None = None,
        group: str | None = None,
        wait: int | float = 0,
        with_payload: bool = True,
    ) -> None:
        def answer(facts: object) -> None:
            if wait:
                source.owe_answer()
            _answer(source, tag, facts)

        self._jobs.look_up(source, Wanted.read(id, queue, key), group, wait, with_payload, answer)
        if wait:  # a connection that is owed many answers is not read
            source.end_owed()

    def cancel(
        self,
        source: Connection,
        tag: int,
        id: str | None = None,
        queue: str | None = None,
        key: str | None = None,
    ) -> None:
        self._jobs.cancel(source, Wanted.read(id, queue, key), partial(_answer, source, tag))

    def find_jobs(
        self,
        source: Connection,
        tag: int,
        pattern: str,
        group: str,
        state: str,
        limit: int,
        queue: str | None = None,
        partition: str | None = None,
        cursor: bytes = b"",
    ) -> None:
        key = check_pattern(pattern), check_name(group, "group name")
        wanted = Filter(
            read_state(state),
            b"" if queue is None else check_queue(queue),
            b"" if partition is None else check_label(partition, "partition"),
        )

        def answer(jobs: object, cursor: bytes) -> None:
            _answer(source, tag, {"jobs": jobs, "cursor": cursor})

        self._engine.find_jobs(key, wanted, limit, cursor, answer)

    def schedule(
        self,
        source: Connection,
        tag: int,
        queue: str,
        name: str,
        payload: bytes,
        cron: str | None = None,
        every: int | float | None = None,
        timezone: str = "UTC",
        headers: dict | None = None,  # type: ignore[type-arg]  # since `isinstance` is given it
        priority: int = 0,
        partition: str | None = None,
        replace: bool = False,
    ) -> None:
        part = b"" if partition is None else check_label(partition, "partition")
        job = payload, headers or {}, priority, part, replace
        definition = Definition(Timetable.read(cron, every, timezone), *job)

        def answer(result: Result) -> None:
            if result.status is not Status.ACCEPTED:
                return source.answer(tag, result.status, result.count, result.why.encode())
            if result.count:
                self._audit.record(
                    source, "schedule", queue=queue, name=name, cron=cron, every=every
                )
            return _answer(source, tag, None)

        self._engine.schedule(source.account, _schedule_key(queue, name), definition, answer)

    def unschedule(self, source: Connection, tag: int, queue: str, name: str) -> None:
        def answer(was_there: bool) -> None:
            if was_there:
                self._audit.record(source, "unschedule", queue=queue, name=name)
            _answer(source, tag, was_there)

        self._engine.unschedule(_schedule_key(queue, name), answer)

    def schedules(self, source: Connection, tag: int, queue: str = "", name: str = "") -> None:
        after, account = (queue.encode(), name.encode()), source.account
        rows = self._engine.list_schedules(after, SCHEDULES_PER_ANSWER, account.write.has)
        for row in rows:
            if not account.read.has(str(row["queue"]).encode()):
                row |= _HIDDEN_JOB
        _answer(source, tag, rows)

    def authenticate(self, source: Connection, tag: int, token: bytes) -> None:
        self._change_token(source, token)
        _answer(source, tag, None)


def _schedule_key(queue: str, name: str) -> tuple[bytes, bytes]:
    return check_queue(queue), check_label(name, "schedule's name")


def _answer(source: Connection, tag: int, value: Any) -> None:
    if isinstance(value, Forbidden):
        source.refuse(tag, value)
    else:
        answer_listing(source, tag, 0, msgpack.packb(value))
