"""A subscription's buffered jobs, and the frames that settle them."""

from collections import deque
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from router.client.connection.channel import Callbacks, Channel
from router.client.consuming.settlements import Settlements
from router.wire import frames
from router.wire.bundles import ranges
from router.wire.limits import MAX_WINDOW
from router.wire.policy import DEFAULT_BACKOFF, Policy
from router.wire.vocabulary import Verdict

ACK_DELAY = 0.001  # Acks that follow each other this closely travel together


class ConsumerSession:
    """A subscription's life on one connection. When that ends, settling does nothing.

    The buffer, `note_ack` and the two sets are used without the shell's lock, for speed.
    """

    def __init__(
        self,
        channel: Channel,
        clock: Callable[[], float],
        tag: int = 0,
        window: int = 0,
        retry_timeout: float = 0,
    ) -> None:
        self._channel, self._clock, self._epoch = channel, clock, channel.epoch
        self.tag, self.window, self.retry_timeout = tag, window, retry_timeout
        self.buffer: deque[Any] = deque()
        self._widest = window
        self.is_stopping = False  # the program will take no more, so the window is to be shut
        # What is held for the program. A job that a loop hands to a thread can be in both.
        self.in_loop: set[Any] = set()
        self.in_block: set[Any] = set()
        self._on_request: set[Any] = set()
        # The jobs that are no longer wanted, by number, each with whether it has been cancelled.
        self.stopped: dict[int, bool] = {}
        self.on_cancel: Callable[[], None] = lambda: None
        self.lost_in_hand = 0  # jobs that the program had taken, and could not reclaim
        self.next_number = self.received = self.settled = 0
        self._acks: list[int] = []
        self._acks_at_once = _acks_at_once(window)
        self._acks_due = 0.0

    def unsettled(self) -> int:
        """How many the program has taken and not settled."""
        return self.received - self.settled - len(self.buffer)

    def is_current(self) -> bool:
        return self._epoch is self._channel.epoch is not None

    def add(self, first: int, jobs: list[Any], attempt: int) -> None:
        if attempt > 1:  # it replaces any copy that timed out in the buffer
            self._drop_buffered(range(first, first + len(jobs)))
        self.buffer.extend(jobs)
        self.received += len(jobs)
        self.next_number = first + len(jobs)
        # The server replaces overdue jobs with new ones, so the oldest are no longer ours.
        while len(self.buffer) > 2 * self._widest:
            with suppress(IndexError):
                self.buffer.popleft()
                self.received -= 1

    def resize(self, window: int) -> None:
        self.window, self._widest = window, max(window, self._widest)
        self._acks_at_once = _acks_at_once(window)

    def _shut_window(self) -> None:
        """This must come before an Ack, which would bring another job."""
        if self.window and self.is_current():
            self.resize(0)
            tag = next(self._channel.tags)
            self._channel.ask_now(
                tag, frames.RESIZE.pack(tag, self.tag, 0), Callbacks(lambda *_: None)
            )

    def release_excess(self, window: int) -> None:
        """Give back the buffered jobs that `window` has no room for."""
        excess: list[Any] = []
        with suppress(IndexError):
            while len(self.buffer) > max(0, window - self.unsettled() + len(excess)):
                excess.append(self.buffer.pop())
        self.received -= len(excess)
        for job in reversed(excess):
            self._send_verdict(job._number, job.attempt, Verdict.RELEASE, 0)

    def clear_buffer(self) -> None:
        self.received -= len(self.buffer)
        self.buffer.clear()

    def note_ack(self, number: int) -> bool:
        """Return whether `send_acks` is due now, and cannot wait for the next tick."""
        acks = self._acks
        acks.append(number)
        return len(acks) >= self._acks_at_once or not self.buffer or self._clock() > self._acks_due

    def send_acks_now(self) -> None:
        """For the program, which must hear if its Ack cannot be sent."""
        if self._acks:  # a close may have sent it already
            self._channel.check_open()
            self.send_acks()

    def send_acks(self) -> None:
        if self.is_stopping:
            self._shut_window()
        if numbers := self._acks[:]:
            for first, count in ranges(numbers):
                self._send_ack_range(first, count)
            del self._acks[: len(numbers)]
            self.settled += len(numbers)
            self._acks_due = self._channel.now + ACK_DELAY

    def settle(
        self, number: int, attempt: int, verdict: Verdict, delay_ms: int, *why: bytes
    ) -> None:
        """`why` is a reason and a traceback."""
        self._channel.check_open()
        self.send_acks()
        self._send_verdict(number, attempt, verdict, delay_ms, *why)
        self.settled += 1

    def ack_with(self, number: int, result: bytes) -> None:
        raise ValueError("only a group keeps a result, and this subscription is none")

    def handle_of(self, number: int, queue: str) -> str:
        raise ValueError("only a group's job has a handle, or can be given a new payload")

    def report_progress(self, number: int, text: bytes) -> None:
        self._tell(frames.PROGRESS, number, text)

    def hold_until_settled(self, job: Any) -> None:
        self._channel.check_open()
        job._held_since = self._channel.now
        self._on_request.add(job)
        if self._channel.now - job._delivery.sent_after > self.retry_timeout / 100:
            self._tell(frames.HOLD, job._number, 1)  # a job that has only just come needs none

    def forget_settled(self) -> None:
        if self._on_request:
            self._on_request = {job for job in self._on_request if not job._settled}

    def is_at_work(self) -> bool:
        return bool(self.in_loop or self.in_block)

    def hold(self, max_hold: float) -> None:
        """Keep the buffer from timing out, and each job at work until it has had `max_hold`."""
        at_work = (*self.in_loop, *self.in_block, *self._on_request)
        limit = self._clock() - max_hold
        held = [*self.buffer, *(job for job in at_work if job._held_since > limit)]
        for first, count in ranges(job._number for job in held):
            self._tell(frames.HOLD, first, count)

    def _send_ack_range(self, first: int, count: int) -> None:
        self._tell(frames.ACK, first, count)

    def _send_verdict(
        self,
        number: int,
        attempt: int,
        verdict: Verdict,
        delay_ms: int,
        reason: bytes = b"",
        traceback: bytes = b"",
    ) -> None:
        if verdict is Verdict.FAIL:
            delay_ms = round(1000 * Policy(0, DEFAULT_BACKOFF).delay_after(max(1, attempt)))
        if verdict in (Verdict.NACK, Verdict.FAIL):
            self._tell(frames.NACK, number, delay_ms, reason)
        elif verdict is Verdict.REJECT:
            self._tell(frames.REJECT, number, reason)
        elif verdict is Verdict.CANCEL:
            raise ValueError("only a group's job can be cancelled")
        elif delay_ms:
            raise ValueError("a release with a delay needs a group")
        else:
            self._tell(frames.RELEASE, number)

    def _drop_buffered(self, numbers: Container[int]) -> list[Any]:
        dropped = []
        for job in [job for job in list(self.buffer) if job._number in numbers]:
            with suppress(ValueError):  # the program has just taken it
                self.buffer.remove(job)
                self.received -= 1
                dropped.append(job)
        return dropped

    def _tell(self, layout: frames.Layout, *fields: object) -> None:
        if self.is_current():
            self._channel.tell(layout.pack(self.tag, *fields))


class GroupSession(ConsumerSession):
    """Its life in one group, which outlasts connections and restarts of the server.

    It settles jobs by the group's identity, so that works whenever the program gets to it.
    """

    def __init__(
        self,
        channel: Channel,
        clock: Callable[[], float],
        tag: int,
        window: int,
        retry_timeout: float,
        identity: int,
        settlements: Settlements,
    ) -> None:
        super().__init__(channel, clock, tag, window, retry_timeout)
        self.identity, self._settlements, self.drops_stopped = identity, settlements, True
        self._held: dict[int, int] = {}  # the attempt of each job that is not settled

    def add(self, first: int, jobs: list[Any], attempt: int) -> None:
        self._held |= dict.fromkeys(numbers := range(first, first + len(jobs)), attempt)
        if self.stopped and self.drops_stopped:  # the news may overtake a job
            self._give_up(job for job in jobs if job._number in self.stopped)
            jobs = [job for job in jobs if job._number not in self.stopped]
        ConsumerSession.add(self, first, jobs, attempt)
        if self._settlements.releases:
            self._settlements.withdraw_releases(self.identity, numbers)
        # A program may drop jobs without settling them. The oldest have long timed out.
        if (excess := len(self._held) - 2 * MAX_WINDOW) > 0:
            for number in list(islice(self._held, excess)):
                del self._held[number]

    def reclaim(self) -> None:
        """On a new connection, tell the server which jobs are still here."""
        self._epoch, self.lost_in_hand = self._channel.epoch, 0
        by_attempt = sorted(self._held.items(), key=itemgetter(1))
        for attempt, held in groupby(by_attempt, itemgetter(1)):
            for first, count in ranges(number for number, _ in held):
                self._tell(frames.RECLAIM, first, count, attempt)

    def lose(self, numbers: range) -> None:
        """Another member has these now. One that the program has taken cannot be called back."""
        buffered = {job._number for job in list(self.buffer)}
        self._drop_buffered(numbers)
        for number in numbers:
            if self._held.pop(number, None) and number not in buffered:
                self.lost_in_hand += 1

    def stop_job(self, number: int, is_cancelled: bool) -> None:
        self.stopped[number] = is_cancelled
        if len(self.stopped) > 4 * MAX_WINDOW:
            for old in set(islice(self.stopped, 3 * MAX_WINDOW)) - self._held.keys():
                del self.stopped[old]
        if self.drops_stopped:
            self._give_up(self._drop_buffered({number}))
        if is_cancelled:
            self.on_cancel()

    def _give_up(self, jobs: Iterable[Any]) -> None:
        for job in jobs:
            self._send_verdict(job._number, job.attempt, Verdict.CANCEL, 0)

    def ack_with(self, number: int, result: bytes) -> None:
        self._channel.check_open()
        self.send_acks()
        self._settlements.send(frames.ACK_RESULT.pack(self.identity, number, result))
        self._held.pop(number, None)
        self.settled += 1

    def handle_of(self, number: int, queue: str) -> str:
        return f"{self.identity}/{number}/{queue}"

    def _send_ack_range(self, first: int, count: int) -> None:
        self._settlements.send(frames.ACK_JOBS.head(0, self.identity, first, count))
        forget = self._held.pop
        for number in range(first, first + count):
            forget(number, None)

    def _send_verdict(
        self,
        number: int,
        attempt: int,
        verdict: Verdict,
        delay_ms: int,
        reason: bytes = b"",
        traceback: bytes = b"",
    ) -> None:
        frame = frames.SETTLE_JOB.pack(
            self.identity, number, attempt, verdict, delay_ms, reason, traceback
        )
        if verdict is not Verdict.RELEASE:
            self._settlements.send(frame)
        elif delay_ms:
            self._settlements.send_release(self.identity, number, frame)
        else:  # if it is lost, the job goes back by not being reclaimed
            self._channel.tell(frame)
        if self._held.get(number) == attempt:
            del self._held[number]


def _acks_at_once(window: int) -> int:
    return window // 2 if window >= 32 else 1
