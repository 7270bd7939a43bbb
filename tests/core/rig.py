"""The core with no socket and a clock that the test moves.

Its peers send and read the same frames as the Python client.
"""

import json
import random
import weakref
from itertools import count
from typing import NamedTuple

from msgspec import msgpack

from router.client.answers import read_dead_letter, read_swept
from router.core.broker import CLOSE, FLUSH, MORE, READ, Broker
from router.core.counters import Cause
from router.core.region import PAGE_BYTES
from router.core.settings import Settings
from router.core.status.diagnostics import survey
from router.core.status.query import Query
from router.core.status.snapshot import snapshot
from router.wire import frames
from router.wire.bundles import Bundle
from router.wire.frames import split_frame
from router.wire.headers import read_headers, unpack_message
from router.wire.limits import MAX_CLIENT_BODY
from router.wire.options import Ids
from router.wire.policy import pack_changes
from router.wire.vocabulary import Status, Sweep, Verdict
from router_admin.trouble import explain
from tests.support import questions, raw
from tests.support.raw import pack_bundle
from tests.support.stores import QuickStore

EVERYTHING = 2**40


class Answer(NamedTuple):
    status: Status
    count: int
    detail: str


class Job(NamedTuple):
    subscriber: int
    number: int
    attempt: int
    payload: bytes
    headers: dict[str, str]
    identity: int | None  # of its group, if it is a group's


class Rig:
    new_store = QuickStore
    epoch = 1_800_000_000  # the time of day at the start

    def __init__(self, pages=64, store=None, **settings):
        self.log, self.now, self.random = [], 0.0, random.Random(1)
        small = {"slots": 16, "queue_memory": pages * PAGE_BYTES, "store_size": 8 * 2**20}
        self.settings = Settings(**small | settings)
        self._client_ids = count(2**64)  # clear of those that tests choose
        self.store, self.commits = store or type(self).new_store(), True
        weakref.finalize(self, self.store.close)
        self.restart()

    def restart(self):
        """As after a crash: only what was committed is left."""
        self.peers, log = [], lambda _, line, lines=self.log: lines.append(line)
        self.broker = Broker(
            self.settings, 1, (self.now, self.epoch + self.now), self.store.load(), self.random, log
        )

    def base(self, step=EVERYTHING, appetite=EVERYTHING):
        peer = Peer(self, self.broker.open("peer", self.now), step, appetite)
        self.peers.append(peer)
        self.run()
        del peer.got[:17]
        return peer

    def client(self, name=b"", shared=False, credit=2**30, id=None):
        """To come back as the same client, give the same `id`."""
        peer = self.base()
        peer.write(raw.hello(name, shared, credit, id or next(self._client_ids)))
        assert peer.answer().status == Status.ACCEPTED
        return peer

    def run(self):
        """Until nothing more can happen."""
        moved = True
        while moved:
            moved = bool(self.broker.scheduler.tasks)
            while self.broker.scheduler.tasks:
                self.broker.scheduler.set_time(self.now)
                self.broker.scheduler.run_next()
            for peer in list(self.peers):
                moved |= peer.turn()
            moved |= any(output.waiting and not output.stalled for output in self.broker.dirty)
            if self.commits and (journal := self.broker.engine.journal).ready:
                journal.finish(self.store.run(journal.begin()))
            moved |= bool(self.broker.scheduler.tasks)

    def commit(self):
        """Run one transaction, while `commits` is off."""
        journal = self.broker.engine.journal
        journal.finish(self.store.run(journal.begin()))
        self.run()

    def sleep(self, seconds):
        ends = self.now + seconds
        while self.now < ends:
            scheduler = self.broker.scheduler
            step = min(scheduler.tick_interval, max(1e-6, scheduler.next_timer - scheduler.now))
            self.now = min(ends, self.now + step)
            self.broker.tick(self.now, self.epoch + self.now)
            self.run()

    def member(self, window=0, timeout=10, **options):
        """A client in the group g on q."""
        peer = self.client(**options)
        peer.subscriber = peer.subscribe(b"q", b"g", window, timeout)
        return peer

    def dead_letters(self):
        peer, found, place = self.client(), [], (0, 0)
        while True:
            peer.write(frames.SWEEP_DEAD.pack(1, Sweep.LIST, *place, 2**32 - 1, *[b""] * 5))
            ((_, status, done, detail),) = peer.take(frames.ANSWER)
            assert status == Status.ACCEPTED
            swept = read_swept(done, bytes(detail))
            found, place = found + swept.letters, (swept.following, swept.end)
            if swept.is_last:
                peer.crash()
                return found

    def row(self):
        """The status of the only subscription."""
        (row,) = self.status()["subscriptions"]["rows"]
        return row

    def status(self, **query):
        return explain(snapshot(self.broker, survey(self.broker, iter), Query(**query)))


class Peer:
    """It reads and writes `step` bytes at a time, and stalls once it has read `appetite` bytes."""

    def __init__(self, rig, connection, step, appetite):
        self.rig, self.connection, self.step, self.appetite = rig, connection, step, appetite
        self.id, self.address = connection.packed_id, str(connection.id).encode()
        self.unsent, self.got = bytearray(), bytearray()
        self.ending = self.closed = False
        self.tags, self._is_publishing = count(1), False
        self._identities = {}  # of the groups that it has joined, by subscriber

    def turn(self):
        connection, broker = self.connection, self.rig.broker
        began = connection.start
        if connection.output.closed:
            self.drop()
            return True
        moved = False
        broker.scheduler.set_time(self.rig.now)
        while (step := broker.advance(connection)) is MORE:
            moved = True
        moved |= step is FLUSH or connection.start != began
        if step is READ and (self.unsent or self.ending):
            buffer = connection.receive_buffer()
            size = min(len(buffer), len(self.unsent), self.step)
            buffer[:size] = self.unsent[:size]
            del self.unsent[:size]
            connection.received(size)
            moved = True
        if connection.output.stalled and not self.appetite:
            return moved
        if data := connection.output.next_bytes():
            size = min(len(data), self.appetite, self.step)
            self.got += data[:size]
            self.appetite -= size
            connection.output.sent(size)
            moved |= size > 0
        elif step is CLOSE:
            self.drop(Cause.CLOSED)
            moved = True
        return moved

    def drop(self, cause=Cause.IO_ERROR):
        self.rig.broker.close(self.connection, cause)
        self.rig.peers.remove(self)
        self.closed = True

    def crash(self):
        self.drop()
        self.rig.run()

    def write(self, data):
        self._is_publishing = data[4:5] in (b"\x40", b"\x2c")  # Publish, or Large
        self.unsent += data
        self.rig.run()

    def half_close(self):
        self.ending = True
        self.rig.run()

    def read(self, appetite=EVERYTHING):
        """Read that much more, and return all that has come since the last time."""
        self.appetite = appetite
        self.rig.run()
        got, self.got = bytes(self.got), bytearray()
        return got

    def take(self, *layouts):
        """Remove the frames of some types from what has come, and return their fields."""
        arrived = raw.split(self.got)
        whole = [frame for frame in map(self._assemble, arrived) if frame]
        wanted = {layout.type: layout for layout in layouts}
        kept = [frame for frame in whole if frame[4] not in wanted]
        self.got[: sum(map(len, arrived))] = b"".join(kept)
        return [list(wanted[f[4]].unpack(memoryview(f)[4:])) for f in whole if f[4] in wanted]

    def _assemble(self, frame):
        """A frame as it is, or a large one at its last part."""
        if frame[4] == frames.LARGE.type:
            self._size, self._body = int.from_bytes(frame[13:17]), bytearray(frame[17:])
        elif frame[4] == frames.PART.type:
            self._body += frame[5:]
        else:
            return frame
        return raw.frame(bytes(self._body)) if 0 < self._size == len(self._body) else None

    def answer(self):
        ((_, status, count, detail),) = self.take(frames.ANSWER)
        if self._is_publishing and status == Status.ACCEPTED:
            self.ids, detail = Ids.unpack(bytes(detail)), b""
        return Answer(Status(status), count, bytes(detail).decode(errors="replace"))

    def ask(self, layout, *fields, tag=None):
        return self._ask(layout.pack(self._new_tag(tag), *fields))

    def _new_tag(self, tag=None):
        self.tag = tag or next(self.tags)
        return self.tag

    def _ask(self, frame):
        if len(frame) > 4 + MAX_CLIENT_BODY:
            frame = b"".join(split_frame(self.tag, frame[:4], frame[4:]))
        self.write(frame)
        return self.answer()

    def send(self, to, *payloads, tag=None):
        return self.ask(frames.SEND_BUNDLE, to, pack_bundle(payloads), tag=tag)

    def publish(self, queue, *payloads, tag=None, **options):
        return self._ask(questions.publish(self._new_tag(tag), queue, *payloads, **options))

    def publish_jobs(self, queue, *jobs, **options):
        """Each is a NewJob. Return the ids of those that are accepted, or else the answer."""
        answer = self._ask(questions.publish_jobs(self._new_tag(), queue, *jobs, **options))
        if answer.status != Status.ACCEPTED:
            return answer
        return [
            f"{self.ids.duplicates.get(n, self.ids.first + n):032x}" for n in range(answer.count)
        ]

    def start_command(self, command, /, **arguments):
        self.write(
            frames.COMMAND.pack(self._new_tag(), command.encode(), msgpack.encode(arguments))
        )

    def command_answers(self):
        return [
            msgpack.decode(detail)
            if status == Status.ACCEPTED
            else Answer(Status(status), count, bytes(detail).decode())
            for _, status, count, detail in self.take(frames.ANSWER)
        ]

    def command(self, command, /, **arguments):
        self.start_command(command, **arguments)
        (answer,) = self.command_answers()
        return answer

    def state(self, id):
        return (self.command("job", id=id) or {}).get("state")

    def declare(self, pattern=b"q", group=b"g", **policy):
        assert (
            self.ask(frames.DECLARE_GROUP, pattern, group, pack_changes(policy)).status
            == Status.ACCEPTED
        )

    def fill(self, queue, payload=raw.LARGEST):
        """Publish until Busy, and return the count accepted."""
        accepted = 0
        while (answer := self.publish(queue, payload)).status == Status.ACCEPTED:
            accepted += 1
        assert answer.status == Status.BUSY
        self.write(frames.CANCEL.pack(self.tag))
        return accepted

    def try_subscribe(self, *terms, **more):
        return self._ask(questions.subscribe(self._new_tag(), *terms, **more))

    def subscribe(self, *terms, **more):
        answer = self.try_subscribe(*terms, **more)
        assert answer.status == Status.ACCEPTED, answer
        if identity := json.loads(answer.detail).get("identity"):
            self.identity = self._identities[self.tag] = int(identity)
        return self.tag

    def jobs(self):
        found = []
        for fields in self.take(frames.JOBS, frames.NAMED_JOBS):
            subscriber, first, attempt, _, _, has_headers, *rest = fields
            batch = rest[-1][rest[0] :] if len(rest) > 2 else rest[-1]
            identity = self._identities.get(subscriber)
            for number, message in enumerate(Bundle(batch), first):
                headers, payload = unpack_message(memoryview(message), has_headers)
                job = Job(subscriber, number, attempt, payload, read_headers(headers), identity)
                found.append(job)
        return found

    def letters(self):
        """What has come for its subscribers to `_dead`, which are settled as jobs are."""
        return [
            Job(subscriber, letter.number, letter.attempt, letter.payload, letter.headers, None)
            for subscriber, *fields in self.take(frames.DEAD_LETTER)
            for letter in [read_dead_letter(*fields)]
        ]

    def ack(self, *jobs):
        self.write(b"".join(map(ack_frame, jobs)))

    def ack_with(self, job, result):
        self.write(frames.ACK_RESULT.pack(job.identity, job.number, result))

    def nack(self, job, delay=0, reason=b"nacked"):
        self.write(verdict_frame(job, Verdict.NACK, delay, reason))

    def release(self, job, delay=0):
        self.write(verdict_frame(job, Verdict.RELEASE, delay))

    def reject(self, job, reason=b"no"):
        self.write(verdict_frame(job, Verdict.REJECT, reason=reason))

    def fail(self, job, reason=b"failed", traceback=b""):
        """A Nack of a group's job, with the delay that the group's backoff gives."""
        self.write(verdict_frame(job, Verdict.FAIL, 0, reason, traceback))

    def work_off(self):
        """Ack until nothing more comes, and return the payloads."""
        done = []
        while jobs := self.jobs():
            done += [job.payload for job in jobs]
            self.ack(*jobs)
        return done


def ack_frame(job, count=1):
    """The Ack of `count` jobs, from this one on."""
    if job.identity:
        return frames.ACK_JOBS.pack(job.identity, job.number, count)
    return frames.ACK.pack(job.subscriber, job.number, count)


def verdict_frame(job, verdict, delay=0, reason=b"", traceback=b""):
    delay_ms = round(delay * 1000)
    if job.identity:
        fields = job.identity, job.number, job.attempt, verdict, delay_ms, reason, traceback
        return frames.SETTLE_JOB.pack(*fields)
    return {
        Verdict.NACK: frames.NACK.pack(job.subscriber, job.number, delay_ms, reason),
        Verdict.RELEASE: frames.RELEASE.pack(job.subscriber, job.number),
        Verdict.REJECT: frames.REJECT.pack(job.subscriber, job.number, reason),
    }[verdict]


def numbered(count):
    return [b"%d" % n for n in range(count)]


def payloads(jobs):
    return [job.payload for job in jobs]
