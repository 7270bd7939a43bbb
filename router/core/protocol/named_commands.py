"""The frame Command, which has a name and a map of arguments, and is answered in MessagePack."""

import inspect
from collections.abc import Callable, Generator
from typing import Any

from msgspec import MsgspecError, defstruct, msgpack, structs

from router.core.audit import Audit
from router.core.connections.connection import Connection
from router.core.protocol.access import Access
from router.core.protocol.job_calls import JobCalls
from router.core.protocol.queries import answer_listing
from router.core.queues.engine import Engine
from router.core.queues.messages import Result
from router.core.queues.schedules import Definition
from router.core.queues.verbs import groups
from router.core.scheduler import Alarm, Verb
from router.core.shares import Shares
from router.wire.errors import BadValue, Code, Refusal
from router.wire.limits import MAX_JOB_WAITS, MAX_RESULT, check_payload
from router.wire.names import (
    Wanted,
    check_batch,
    check_label,
    check_name,
    check_pattern,
    check_queue,
)
from router.wire.timetable import Timetable
from router.wire.vocabulary import Status, read_state

MAX_WAITS = 32_768  # for jobs, in the whole server
SCHEDULES_PER_ANSWER = 20
# What an account is shown of a schedule's job, if it may only write to the queue.
_HIDDEN_JOB: dict[str, object] = {
    "priority": None,
    "partition": None,
    "headers": {},
    "payload": None,
}


class NamedCommands:
    """A method for each command, named after it, which returns its answer or is a verb that does.

    The annotations are what the arguments must be.
    """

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
        self._shares = Shares("waits for jobs", MAX_WAITS, engine.counters, engine.scheduler)
        self._waits: dict[Connection, set[Alarm]] = {}
        commands = self.job, self.cancel, self.retry, self.find_jobs, self.authenticate
        batches = self.batch, self.batch_jobs, self.cancel_batch
        schedules = self.schedule, self.unschedule, self.schedules
        self._commands = {
            it.__name__: _with_decoder(it) for it in (*commands, *batches, *schedules)
        }

    def run(self, source: Connection, tag: int, name: bytes, packed: memoryview) -> Verb[None]:
        if (text := name.decode(errors="replace")) not in self._commands:
            raise BadValue(f"there is no command {text!r}")
        command, decoder = self._commands[text]
        try:
            arguments = structs.asdict(decoder.decode(packed))
        except (MsgspecError, ValueError, RecursionError) as error:
            raise BadValue(f"the arguments of {text} are wrong: {error!s:.200}") from None
        self._access.check(source, text, arguments)
        value = command(source, **arguments)
        if isinstance(value, Generator):
            value = yield from value
        if isinstance(value, Result):
            source.answer(tag, value.status, value.count, value.why.encode())
        else:
            answer_listing(source, tag, 0, msgpack.encode(value))

    def disconnect(self, connection: Connection) -> None:
        for alarm in self._waits.pop(connection, ()):
            alarm.ring()

    def job(
        self,
        source: Connection,
        id: str | None = None,
        queue: str | None = None,
        key: str | None = None,
        group: str | None = None,
        wait: float = 0,
        with_payload: bool = True,
    ) -> Verb[object]:
        lookup = source, Wanted.read(id, queue, key), group, with_payload
        if not wait:
            return (yield from self._jobs.look_up(*lookup))
        alarms = self._waits.setdefault(source, set())
        if len(alarms) >= MAX_JOB_WAITS:
            why = f"this connection waits for {MAX_JOB_WAITS:,} jobs, which is the limit"
            raise Refusal(Code.LIMIT, why)
        with self._shares.holding(source.account):
            alarms.add(alarm := Alarm(self._engine.scheduler))
            source.end_owed()  # a connection that is owed many answers is not read
            try:
                return (yield from self._jobs.wait_for(*lookup, alarm, wait))
            finally:
                source.answers_owed += 1
                alarms.remove(alarm)

    def cancel(
        self,
        source: Connection,
        id: str | None = None,
        queue: str | None = None,
        key: str | None = None,
        running: bool = False,
    ) -> Verb[bool]:
        return self._jobs.cancel(source, Wanted.read(id, queue, key), running)

    def retry(
        self,
        source: Connection,
        id: str | None = None,
        queue: str | None = None,
        key: str | None = None,
    ) -> Verb[Result | str]:
        result = yield from self._jobs.retry(source, Wanted.read(id, queue, key))
        return result.ids.hex() if result.status is Status.ACCEPTED else result

    def batch(self, source: Connection, batch: str) -> Verb[object]:
        return self._jobs.batch(source, check_batch(batch))

    def batch_jobs(self, source: Connection, batch: str, cursor: int = 0) -> Verb[object]:
        return self._jobs.batch_jobs(source, check_batch(batch), cursor)

    def cancel_batch(self, source: Connection, batch: str, running: bool = False) -> Verb[bool]:
        return self._jobs.cancel_batch(source, check_batch(batch), running)

    def find_jobs(
        self,
        source: Connection,
        pattern: str,
        group: str,
        state: str,
        limit: int | None = None,
        queue: str | None = None,
        partition: str | None = None,
        cursor: bytes = b"",
    ) -> Verb[object]:
        wanted = groups.Filter(
            read_state(state),
            b"" if queue is None else check_queue(queue),
            b"" if partition is None else check_label(partition, "partition"),
        )
        found = self._engine.find_group((check_pattern(pattern), check_name(group, "group name")))
        jobs, cursor = yield from groups.find_jobs(self._engine, found, wanted, limit, cursor)
        return {"jobs": jobs, "cursor": cursor}

    def schedule(
        self,
        source: Connection,
        queue: str,
        name: str,
        payload: bytes,
        cron: str | None = None,
        every: int | float | None = None,
        timezone: str = "UTC",
        headers: dict[str, str] | None = None,
        priority: int = 0,
        partition: str | None = None,
        replace: bool = False,
        expires: int | float = 0,
    ) -> Verb[Result | None]:
        self._engine.check_enabled()
        key = _schedule_key(queue, name)
        part = b"" if partition is None else check_label(partition, "partition")
        check_payload(len(payload), MAX_RESULT)
        job = payload, headers or {}, priority, part, replace, float(expires)
        definition = Definition(Timetable.read(cron, every, timezone), *job)
        definition.job(key[1], 0.001)[0].check(0)
        result = yield from self._engine.schedules.set(source.account, key, definition)
        if result.status is not Status.ACCEPTED:
            return result
        if result.count:
            self._audit.record(source, "schedule", queue=queue, name=name, cron=cron, every=every)
        return None

    def unschedule(self, source: Connection, queue: str, name: str) -> Verb[bool]:
        if was_there := (yield from self._engine.schedules.remove(_schedule_key(queue, name))):
            self._audit.record(source, "unschedule", queue=queue, name=name)
        return was_there

    def schedules(self, source: Connection, queue: str = "", name: str = "") -> object:
        after, account = (queue.encode(), name.encode()), source.account
        rows = self._engine.schedules.describe(after, SCHEDULES_PER_ANSWER, account)
        for row in rows:
            if not account.read.has(str(row["queue"]).encode()):
                row |= _HIDDEN_JOB
        return rows

    def authenticate(self, source: Connection, token: bytes) -> None:
        self._change_token(source, token)


def _with_decoder(command: Callable[..., Any]) -> tuple[Callable[..., Any], msgpack.Decoder[Any]]:
    _, *parameters = inspect.signature(command).parameters.values()
    fields = [
        (it.name, it.annotation, it.default)[: 2 + (it.default is not it.empty)]
        for it in parameters
    ]
    return command, msgpack.Decoder(defstruct("Arguments", fields, forbid_unknown_fields=True))  # type: ignore[arg-type]


def _schedule_key(queue: str, name: str) -> tuple[bytes, bytes]:
    return check_queue(queue), check_label(name, "schedule's name")
