"""The frames of an operator's commands about groups and dead letters."""

import heapq
from typing import Any

from router.core.audit import Audit
from router.core.connections.connection import Connection
from router.core.counters import Discard
from router.core.protocol.access import read_policy, recording_policy
from router.core.protocol.queries import answer_json, answer_listing
from router.core.protocol.subscriber import letter_head
from router.core.queues.engine import Engine
from router.core.queues.verbs import groups, letters
from router.core.scheduler import Verb
from router.store.records import Kept
from router.units import plural
from router.wire import frames
from router.wire.errors import BadValue, Code, Refusal
from router.wire.limits import MAX_TEXT
from router.wire.names import check_label, check_queue
from router.wire.text import searchable
from router.wire.vocabulary import JobState, Sweep

GROUPS_PER_ANSWER = 32  # so that the longest names fit in a frame
MAX_COUNT = 2**32 - 1  # in an answer


class Commands:
    """A handler for each frame, named after it. A change is on disk before it is answered."""

    def __init__(self, engine: Engine, audit: Audit) -> None:
        self._engine, self._journal, self._audit = engine, engine.journal, audit

    def groups(self, source: Connection, tag: int, *after: bytes) -> None:
        known = self._engine.groups
        keys = (key for key in known if key > after and source.account.may_use(*key))
        first = heapq.nsmallest(GROUPS_PER_ANSWER, keys)
        answer_json(source, tag, [groups.describe_group(known[key]) for key in first])

    def declare_group(
        self, source: Connection, tag: int, pattern: bytes, name: bytes, policy: memoryview
    ) -> Verb[None]:
        changes = read_policy(policy)
        with recording_policy(self._engine, self._audit, source, (pattern, name), changes):
            self._engine.declare(source.account, (pattern, name), changes)
        yield from self._journal.stored(Kept.SETTINGS)
        source.answer(tag)

    def delete_group(
        self, source: Connection, tag: int, if_empty: int, pattern: bytes, name: bytes
    ) -> Verb[None]:
        group = self._engine.find_group((pattern, name))
        if (held := len(group) + group.backlog.uncommitted) and if_empty:
            raise Refusal(Code.NOT_EMPTY, f"{group} holds {plural(held, 'message')}")
        self._engine.delete(group, Discard.GROUP_DELETED)
        yield from self._journal.stored(Kept.ENDINGS)
        self._audit.record(source, "delete_group", held, pattern=pattern, group=name)
        source.answer(tag, count=min(held, MAX_COUNT))

    def pause(
        self, source: Connection, tag: int, paused: int, pattern: bytes, name: bytes
    ) -> Verb[None]:
        group = self._engine.find_group((pattern, name))
        group.row.paused = int(bool(paused))
        group.save()
        self._audit.record(source, "pause" if paused else "resume", pattern=pattern, group=name)
        yield from self._journal.stored(Kept.SETTINGS)
        source.answer(tag)

    def purge(
        self,
        source: Connection,
        tag: int,
        flags: int,
        pattern: bytes,
        name: bytes,
        queue: bytes,
        cursor: memoryview,
    ) -> Verb[None]:
        group = self._engine.find_group((pattern, name))
        place, partition, only_count = bytes(cursor), b"", bool(flags & frames.ONLY_COUNTS)
        if flags & frames.HAS_PARTITION:
            end = 1 + int.from_bytes(place[:1])
            partition, place = check_label(place[1:end], "partition"), place[end:]
        wanted = groups.Filter(JobState.WAITING, queue and check_queue(queue), partition)
        count, place = yield from groups.purge(self._engine, group, wanted, only_count, place)
        if not only_count:
            what = {"pattern": pattern, "group": name, "queue": queue, "partition": partition}
            self._audit.record_step(source, "purge", count, not place or bool(source.cause), **what)
        source.answer(tag, count=count, detail=place)

    def sweep_dead(
        self,
        source: Connection,
        tag: int,
        action: int,
        first: int,
        end: int,
        limit: int,
        *wanted: Any,
    ) -> Verb[None]:
        if action > max(Sweep):
            raise BadValue(f"there is no action {action}")
        pattern, group, queue, id, reason = wanted
        reason = searchable(bytes(reason[:MAX_TEXT]).decode(errors="replace"))
        filter = letters.LetterFilter(pattern, group, queue, id, reason, source.account)
        step = yield from letters.sweep(
            self._engine, Sweep(action), filter, range(first, end), limit
        )
        if action in (Sweep.REQUEUE, Sweep.PURGE):
            is_last = not step.left or step.done == limit or bool(source.cause)
            what = {
                "pattern": pattern,
                "group": group,
                "queue": queue,
                "id": id.hex(),
                "reason": reason,
            }
            name = f"{Sweep(action).name.lower()}_dead_letters"
            self._audit.record_step(source, name, step.done, is_last, **what)
        head = frames.SWEPT.pack(step.left.start, step.left.stop, step.homeless, step.is_full)
        listed = (letter_head(0, letter) + letter.message for letter in step.listed)
        answer_listing(source, tag, step.done, b"".join([head, *listed]))
