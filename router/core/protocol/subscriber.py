"""A connection as the engine's consumer: it turns the messages that it is given into frames."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

from router.core.connections.connection import Connection
from router.core.connections.outbound import Outbound
from router.core.queues.engine import Engine, Terms
from router.core.queues.groups.dead_letters import origin_of
from router.core.queues.member import Receiver, Run
from router.core.wait_queue import Waiter
from router.store.records import DEAD, Job
from router.wire import frames
from router.wire.bundles import pack_lengths
from router.wire.limits import MAX_BUNDLE, MAX_BUNDLE_BYTES, MAX_PAYLOAD, MAX_TEXT
from router.wire.options import join_keys
from router.wire.vocabulary import Verdict

_OVERHEAD = frames.JOBS.head_size + 1 + MAX_TEXT + 2  # beside each message's length and payload
_MESSAGE, _KEY = attrgetter("message"), attrgetter("key")


class Subscriber(Receiver):
    __slots__ = ("_on_dismissed", "_waiter", "is_stoppable", "is_stored", "membership")

    client: Connection

    def __init__(
        self,
        engine: Engine,
        client: Connection,
        tag: int,
        terms: Terms,
        on_dismissed: Callable[["Subscriber"], None],
    ) -> None:
        super().__init__(client, tag)
        self._on_dismissed, self.is_stored = on_dismissed, bool(terms.group)
        self.is_stoppable = False
        self._waiter: Waiter | None = None  # for room in the send buffer
        self.membership = engine.attach(self, terms)

    def room(self) -> int:
        """It has none while a large message is on its way, since the next would overtake that."""
        output, waiter = self.client.output, self._waiter
        if waiter and waiter.granted_at is None:
            return 0
        if output.outbox.is_active and output.outbox.has_any_of(self):
            return 0
        room = output.buffer_room(waiter is not None) - _OVERHEAD
        return room if room > 0 else 1

    def take(self, run: Run) -> bool:
        queue, id, published_at, has_headers = run.envelope
        middle = frames.pack_texts(queue) + pack_lengths(run.lengths)
        facts = (
            self.tag,
            run.first,
            run.attempt,
            id.to_bytes(16),
            round(published_at * 1e6),
            has_headers,
        )
        head = frames.JOBS.head(len(middle) + len(run.payloads), *facts)
        return self._send(run.first, head + middle, run.payloads)

    def take_jobs(self, jobs: Sequence[Job]) -> int:
        taken, count = 0, len(jobs)
        while taken < count and (room := self.room()):
            job = jobs[taken]
            run = _run_at(jobs, taken, room) if taken + 1 < count else (job,)
            if job.state == DEAD:
                is_sent = self._send(job.turn, letter_head(self.tag, job), job.message)
            else:
                is_sent = self._send_run(job, run)
            if not is_sent:
                break
            taken += len(run)
        return taken

    def _send_run(self, job: Job, run: Sequence[Job]) -> bool:
        """In a Jobs or a NamedJobs frame. `job` is the first."""
        if len(run) == 1:
            payloads, lengths = job.message, pack_lengths((len(job.message),))
        else:
            messages = list(map(_MESSAGE, run))
            payloads, lengths = b"".join(messages), pack_lengths(list(map(len, messages)))
        published_at = round(job.published_at * 1e6)
        middle = len(job.queue).to_bytes() + job.queue
        facts = self.tag, job.number, job.attempt, job.id, published_at, job.has_headers
        if job.key or job.partition:
            keys = join_keys(map(_KEY, run)) if job.key else b""
            middle += len(job.partition).to_bytes() + job.partition + keys + lengths
            head = frames.NAMED_JOBS.head(len(middle) + len(payloads), *facts, len(keys))
        else:
            middle += lengths
            head = frames.JOBS.head(len(middle) + len(payloads), *facts)
        return self._send(job.number, head + middle, payloads)

    def _send(self, number: int, head: bytes, payloads: bytes | memoryview) -> bool:
        output = self.client.output
        if len(payloads) > MAX_PAYLOAD:
            return self._take_large(number, head, payloads)
        need = len(head) + len(payloads)
        if need <= output.buffer_room(self._waiter is not None):
            output.deliver(head, payloads)
            return True
        self.stop_waiting()
        waiters = output.buffer_waiters
        self._waiter = waiters.join(need, lambda: output.buffer_room(True) >= need, self._on_room)
        return False

    def stop_job(self, number: int, is_cancelled: bool) -> None:
        if self.is_stoppable and not self.client.cause:
            self.client.output.answer(frames.STOP.pack(self.tag, number, is_cancelled))

    def dismiss(self) -> None:
        self._on_dismissed(self)
        self.client.output.answer(frames.ENDED.pack(self.tag))

    def stop_waiting(self) -> None:
        if self._waiter:
            self._waiter.leave()
            self._waiter = None

    def _on_room(self) -> None:
        waiter, (subscription, member, *_) = self._waiter, self.membership
        subscription.serve(member)
        if self._waiter is waiter:
            self.stop_waiting()

    def _take_large(self, number: int, head: bytes, payload: bytes | memoryview) -> bool:
        """A job that is in the store can give way to others, and so need not wait for a stall."""
        output = self.client.output
        large = Outbound(self, head, payload, partial(self._on_large_end, number))
        return not (self.is_stored and output.stalled) and output.send(large, self.is_stored)

    def _on_large_end(self, number: int, is_written: bool) -> None:
        subscription, member, *_ = self.membership
        if not (is_written or self.client.output.closed):  # it stalled, and its memory was needed
            subscription.settle(member, number, Verdict.RELEASE)
        subscription.offer(member)


def letter_head(subscriber: int, letter: Job) -> bytes:
    """All of a DeadLetter frame but its message."""
    origin = origin_of(letter)
    middle = frames.pack_texts(letter.queue, origin.pattern, origin.group, letter.reason)
    names = (
        subscriber,
        letter.turn,
        letter.attempt,
        origin.subscription,
        origin.message_id or letter.id,
    )
    times = round(letter.published_at * 1e6), round(letter.ended_at * 1e6)
    size = len(middle) + len(letter.message)
    return frames.DEAD_LETTER.head(size, *names, *times, letter.has_headers) + middle


def _run_at(jobs: Sequence[Job], start: int, room: int) -> list[Job]:
    """The jobs from there on that can share a frame, which names only its first. At least one."""
    first = jobs[start]
    queue, at, attempt, partition = first.queue, first.published_at, first.attempt, first.partition
    number, id, has_key = first.number, int.from_bytes(first.id), bool(first.key)
    run, room = [], min(room, MAX_BUNDLE_BYTES) - len(partition)
    for index, job in enumerate(jobs[start : start + MAX_BUNDLE]):
        room -= 3 + len(job.message) + len(job.key)
        if not (
            room >= 0
            and job.number - number == index
            and job.id == (id + index).to_bytes(16)
            and job.published_at == at
            and job.queue == queue
            and job.attempt == attempt
            and job.partition == partition
            and job.has_headers is first.has_headers
            and (not job.key) is not has_key
        ):
            break
        run.append(job)
    return run or [first]
