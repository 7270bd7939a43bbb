"""A group: it outlives its members, and gives each of its jobs to one of them at a time."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from router.core.counters import Discard
from router.core.queues.groups.backlog import BY_REQUEST, Backlog, Commons
from router.core.queues.groups.figures import Figures
from router.core.queues.groups.gate import AT_ONCE, Gate
from router.core.queues.groups.lane import Lane
from router.core.queues.groups.limits import SLACK, Limits
from router.core.queues.member import Ending, Lease, Member, Program, Receiver
from router.core.queues.subscription import (
    RUNS_PER_TASK,
    TIMED_OUT,
    WEIGHT_BYTES,
    Context,
    Demand,
    Subscription,
)
from router.core.trim import trim
from router.store.records import (
    ADMITTED,
    BEHIND,
    DEAD,
    DELAYED,
    DONE,
    EARLY,
    LENT,
    RETURNED,
    STEP,
    SUSPECT,
    GroupRow,
    Job,
    Loan,
    Origin,
    State,
    stop,
)
from router.wire.limits import MAX_WINDOW_BYTES
from router.wire.policy import Changes, pack_changes, unpack_changes
from router.wire.vocabulary import Verdict

RECLAIM_SECONDS = 2.0  # for a client that has reconnected to say what it still holds
KEPT_FOR_OTHERS = 1.0  # seconds for which a retry does not go to the member that failed it
MAX_FAILURES = 128  # in a row, after which the group is slowed
SLOWED_INTERVAL = 1.0  # seconds between the jobs of a group that is slowed
TAKER_SECONDS = 3  # after a take, for which the group counts as having a worker
MAX_LAPSED = 4  # loans of one job that have timed out, and whose late Acks still count


class _Borrower:
    """The client of the workers that keep no connection."""

    client_id, label, bytes_in, was_kicked, id = b"", b"", 0, False, None
    account: Any = None


class Group(Subscription):
    """docs/reference/queues.md states its rules."""

    is_stored = True

    def __init__(self, context: Context, commons: Commons, row: GroupRow) -> None:
        super().__init__(context, row.id, row.pattern)
        self.row, self.name, self.journal = row, row.name, commons.journal
        self.backlog = Backlog(commons, row.id, self.wake, self.publishers.wake)
        self.figures = Figures(self._counters, b"*" in row.pattern or b">" in row.pattern)
        self.gate = Gate(self._scheduler, self.backlog, self.wake)
        self._take_policy(unpack_changes(row.policy))
        self._holders, self._limits = self.backlog.holders, Limits(self.journal, row, self.wake)
        self.borrowers: dict[float, Member] = {}  # who hold its loans, by their timeout
        self._lingering = 0  # jobs that a late Ack has made done, while another worker holds them
        self.absent: dict[Member, None] = {}  # whose clients may come back for their jobs
        self._opens_at = self._slowed_until = 0.0
        self._used_at, self._taken_at = self._scheduler.now, -math.inf
        self._is_starting = self._is_stopped = False
        self._failures: set[object] = set()  # since the last Ack. A partition counts once

    def __str__(self) -> str:
        return f"group {self.name.decode()} on {self.pattern.decode()}"

    def __len__(self) -> int:
        return len(self.backlog)

    def restore(self, loans: list[Job], is_clean: bool) -> None:
        """After a restart, workers may still be on its jobs, and need time to come and say so."""
        now, wall = self._scheduler.now, self._scheduler.wall
        if len(self) and not is_clean:
            self._opens_at, self._is_starting = now + RECLAIM_SECONDS, True
        for job in loans:
            deadline = now + max(RECLAIM_SECONDS, job.due - wall)
            since = job.loan and job.loan.since
            self._lend(job, 0, deadline, now - max(0, wall - (since or wall)))
        self.backlog.start_over()

    def set_policy(self, given: Changes) -> None:
        before = self.policy
        self._take_policy(given)
        self.row.policy = pack_changes(given)
        self.row.keep = float(max(self.policy.keep, self.backlog.paces.interval))
        self.save()
        is_unpaced = before.partition_rate and not self.policy.partition_rate
        if is_unpaced or self.policy.per_partition > before.per_partition:
            self.backlog.partitions.start_over()

    def save(self) -> None:
        """Its row has changed."""
        self.journal.next.changes.groups[self.id] = self.row
        self.wake()

    def _take_policy(self, given: Changes) -> None:
        self.given, self.policy = given, self._default_policy.changed(given)
        self._has_limits = bool(self.policy.rate or self.policy.concurrency)
        self.backlog.partitions.limit = self.policy.per_partition
        self.backlog.keeps_payloads = self.policy.keep_payloads
        self.backlog.paces.interval = (1 + SLACK) / (self.policy.partition_rate or math.inf)

    def room(self, demand: Demand, granted: bool = False) -> int:
        backlog = self.backlog
        room = self.journal.room.for_group(
            backlog.size, backlog.is_empty, demand.is_follow_up, granted
        )
        return room // demand.groups

    def note_busy(self, queue: bytes, need: int) -> str:
        why = ": the store's disk is nearly full" if self.journal.room.is_short_of_disk() else ""
        return super().note_busy(queue, need) + why

    # Members.

    def join(self, member: Member) -> None:
        super().join(member)
        self.backlog.is_attended = True

    def resize(self, member: Member, window: int) -> None:
        """A client that has come back has reclaimed what it holds. The rest never reached it."""
        for old in list(self.absent) if member in self.members else ():
            is_same_client = old.client.client_id == member.client.client_id
            if is_same_client and old.consumer.tag == member.consumer.tag:
                self._give_back_all(old, is_broken=False)
        if not (window or member.window):  # its client says that it is busy with other work
            self.note_take()
        super().resize(member, window)

    def leave(self, member: Member, ending: Ending) -> None:
        super().leave(member, ending)
        self.note_use()
        if member.unacked and not self._is_stopped:
            is_broken = ending is Ending.BROKEN
            if ending is Ending.REPLACED or (is_broken and self._would_end_a_job(member)):
                self.absent[member] = None
                give_up = partial(self._give_back_all, member, is_broken=True)
                self._scheduler.call_at(self._scheduler.now + RECLAIM_SECONDS, give_up)
            else:
                self._give_back_all(member, is_broken)
        if not self.members:  # the next take may come in a moment
            self._scheduler.after_tick(self._drop_unwanted_heads)

    def stop(self) -> None:
        """For a shutdown: hand out nothing more, and charge no attempt for what is cut short."""
        self._is_stopped = True

    def close(self, reason: Discard) -> None:
        super().close(reason)
        self.stop()
        self._end_leases(list(self._holders))
        self.backlog.delete()
        self.figures.close()
        self.row.deleted = 1
        self.save()
        self.journal.want()

    def _give_back_all(self, member: Member, is_broken: bool) -> None:
        self.absent.pop(member, None)
        if self._is_stopped:
            return
        blamed = self._to_blame(member) if is_broken else None
        for lease in self._end_leases(sorted(member.unacked)):
            if lease.job is blamed:
                self.figures.note_runs([blamed], [self._scheduler.now - lease.since], False)
                self._fail(lease.job, member.id, 0, b"connection lost", b"", SUSPECT)
            else:
                self._put_back(lease.job, SUSPECT if is_broken or lease.is_suspect else RETURNED)

    def _would_end_a_job(self, member: Member) -> bool:
        """One that has ended cannot be reclaimed, so its client is first given time to return."""
        blamed, jobs = self._to_blame(member), (lease.job for lease in member.unacked.values())
        return bool(blamed and self._is_last_attempt(blamed)) or any(map(self.is_overdue, jobs))

    def _to_blame(self, member: Member) -> Job | None:
        """A broken connection costs an attempt only to its suspect, or to its only job."""
        if len(member.unacked) == 1:
            return next(iter(member.unacked.values())).job
        return member.unacked[member.suspect].job if member.has_suspect() else None

    def _drop_unwanted_heads(self) -> None:
        if not self.members:
            self.backlog.is_attended = False
            self.backlog.drop_heads()

    # Handing out.

    def wake(self) -> None:
        self._scheduler.tasks[self._dispatch] = None

    def awaits_reclaims(self) -> bool:
        """Whether a job that seems to wait may yet turn out to be running."""
        # While jobs are being sought, more Reclaims may still be unread.
        self._is_starting &= self._scheduler.now < self._opens_at or bool(self.backlog.sought)
        return self._is_starting

    def is_fetching(self) -> bool:
        """Whether it would have a job for an idle member, but for a moment's wait for the store."""
        journal, lanes = self.journal, self.backlog.lanes
        is_reading = any(lane.is_reading or lane.awaited > journal.ended for lane in lanes)
        is_reading |= self._limits.is_extending or self.backlog.paces.is_reading
        is_about_to = is_reading or (self._dispatch in self._scheduler.tasks and self.waiting() > 0)
        return self._is_open() and not journal.error and is_about_to

    def _is_open(self) -> bool:
        if self._is_stopped or self.row.paused or (self._is_starting and self.awaits_reclaims()):
            return False
        # On a full disk, its retries would pile up in memory.
        return not (self.backlog.is_stuck and self.journal.is_behind())

    def serve(self, member: Member) -> None:
        self.offer(member)
        if member in self._idle:
            self._idle.move_to_end(member, last=False)
            self._dispatch()

    def _dispatch(self) -> None:
        if self.members and not self._is_stopped:
            served = 0
            while self._idle and self._is_open() and (count := self._deal_from_first_lane()):
                if (served := served + count) >= RUNS_PER_TASK:
                    self.wake()
                    break
            self._scheduler.repeat(self._tick)
            self.backlog.read_ahead()
            if self.backlog.paces.interval:
                self.gate.wake_when_due()

    def _deal_from_first_lane(self) -> int:
        """Return how many members got jobs. A lane that is being read holds up the rest."""
        for lane in self.backlog.lanes:
            if lane.state == SUSPECT and all(map(Member.has_suspect, self._idle)):
                continue
            if lane.head:
                if not (most := self._allowance()):
                    break
                if count := self._deal(lane, most):
                    return count
                if self.backlog.paces.is_reading:
                    break
            elif lane.unread and lane.unread.due <= self._scheduler.wall:
                self.backlog.read(lane)
                break
            elif lane.awaited > self.journal.ended:
                break
        return 0

    def _allowance(self) -> int:
        """How many jobs may go out now."""
        most = self._may_send()
        if most and self._has_limits:  # then each goes to the member that holds fewest
            most = self._limits.allow_one(self.policy, len(self._holders))
            if most and any(first.unacked for first in islice(self._idle, 1)):
                self._idle.move_to_end(min(self._idle, key=lambda it: len(it.unacked)), last=False)
        if most and self.is_failing():
            most = self._scheduler.now >= self._slowed_until
        return int(most)

    def _deal(self, lane: Lane, most: int) -> int:
        """Go round the idle members, giving each an equal share of the lane's head."""
        idle, jobs, sought, dealt, served = self._idle, lane.head, self.backlog.sought, 0, 0
        if sought:
            jobs = [job for job in jobs if job.number not in sought]
        most, is_gated = min(most, len(jobs)), False
        for others in range(len(idle), 0, -1):
            if dealt == most or served == RUNS_PER_TASK or is_gated:
                break
            member = idle.popitem(last=False)[0]
            room = member.window - len(member.unacked)
            if room > 0 and member.unacked_bytes + lane.size > MAX_WINDOW_BYTES:
                room = member.room_for(jobs[dealt : dealt + room])
            if room <= 0 or (member.timed_out and member.is_silent()):
                continue
            share = (most - dealt - 1) // others + 1
            some = jobs[dealt : dealt + (share if share < room else room)]
            if lane.state >= DELAYED:
                some = self._retries_for(member, some, lane.state == SUSPECT)
            if is_gated := (count := self.gate.count_passing(some)) < len(some):
                del some[count:]
            if count := len(some) and member.consumer.take_jobs(some):
                del some[count:]
                self.lease(member, some)
                member.suspect = some[0].number if lane.state == SUSPECT else member.suspect
                dealt, served = dealt + count, served + 1
            if count < room and member.consumer.room():
                idle[member] = None
        following = jobs[dealt : dealt + AT_ONCE] if is_gated else None
        if dealt:
            self._note_dealt(lane, jobs[:dealt])
        return RUNS_PER_TASK if following and self.gate.divert(lane, following) else served

    def _retries_for(self, member: Member, jobs: list[Job], are_suspects: bool) -> list[Job]:
        """A member has one suspect at a time, and a job that it has just failed is for others."""
        for count, job in enumerate(jobs):
            is_recent = 0 <= self._scheduler.wall - max(job.due, job.ended_at) < KEPT_FOR_OTHERS
            is_its_own = job.failed_by == member.id and is_recent and len(self.members) > 1
            if is_its_own or (are_suspects and (count or member.has_suspect())):
                return jobs[:count]
        return jobs

    def _note_dealt(self, lane: Lane, jobs: list[Job]) -> None:
        lane.take(jobs)
        self._slowed_until = self._scheduler.now + SLOWED_INTERVAL
        if lane.state <= DELAYED:  # the others do not say since when they wait
            now, waits = self._scheduler.wall, self.figures.waits
            waits.add(*[now - (job.due or job.published_at) for job in jobs])
        if self._has_limits:
            self._limits.note_handed_out(self.policy)
        if lane.state <= ADMITTED and len(self.backlog.lanes) > 1:
            self.backlog.pass_turn(lane)

    def lease(self, member: Member, jobs: list[Job], reclaimed_since: float | None = None) -> None:
        """They are in no head. A job in flight has only a reference to its body."""
        now, is_reclaimed = self._scheduler.now, reclaimed_since is not None
        deadline, since = now + member.retry_timeout, reclaimed_since or now
        unacked, holders, label = member.unacked, self._holders, member.client.label
        started_at, paces = self._scheduler.wall - (now - since), self.backlog.paces
        sizes = weights = 0
        for job in jobs:
            if job.body:
                size, weight, job.message = job.body.length, 1, b""
            else:
                weight = 1 + (size := len(job.message)) // WEIGHT_BYTES
            unacked[job.number] = Lease(job, deadline, size, weight, since, is_reclaimed)
            holders[job.number], job.worker, job.started_at = member, label, started_at
            sizes, weights = sizes + size, weights + weight
            if job.key:
                self.gate.note_held(job)
            if job.partition and paces.interval:
                self.backlog.partitions.note_start(job)
                if not is_reclaimed:
                    paces.note_start(job)
        member.unacked_bytes += sizes
        self._counters.in_flight += weights

    def _tick(self) -> None:
        trim(self._holders)
        trim(self.gate.held)
        for member in self.members:
            trim(member.unacked)
        self._idle |= {member: None for member in self.members if member.timed_out}
        self.borrowers = {timeout: each for timeout, each in self.borrowers.items() if each.unacked}
        if self._is_stopped or not (self.borrowers or (self.members and len(self))):
            self._scheduler.stop_repeating(self._tick)
        elif self._time_out([*self.members, *self.borrowers.values()]):
            self.wake()

    # Settling.

    def lease_of(self, number: int) -> Lease | None:
        member = self._holders.get(number)
        return member.unacked[number] if member else None

    def current(self, found: Job) -> Job:
        """The job as it is now, for one that a query has just given."""
        job = self.journal.current(found)
        return lease.job if (lease := self.lease_of(job.number)) else job

    def ack(self, member: Member, numbers: range) -> None:
        self.ack_own([it for it in numbers if it in member.unacked], member.client)
        self.journal.want()  # since this kind of Ack is not repeated after a crash

    def ack_own(self, numbers: Sequence[int], client: Program, result: bytes = b"") -> list[int]:
        """They are done, if that client holds them. Return the others."""
        holders, id = self._holders, client.client_id
        own: list[int] = []
        others: list[int] = []
        for number in numbers:
            is_own = (member := holders.get(number)) and member.client.client_id == id
            (own if is_own else others).append(number)
        jobs, times, now = [], [], self._scheduler.now
        for lease in self._end_leases(own):
            jobs.append(lease.job)
            times.append(now - lease.since)
        if jobs:
            self.figures.note_runs(jobs, times, True)
            self._finish(jobs, result)
        return others

    def ack_late(self, job: Job, worker: bytes, result: bytes) -> None:
        """If another worker holds it by now, it keeps its places until that one lets go."""
        if member := self._holders.get(job.number):
            self._count_lingering(job, 1)
            member.consumer.stop_job(job.number, is_cancelled=False)
        else:
            self.backlog.pull(job)
        job.worker = worker
        self.figures.of_queue(job.queue).done += 1
        self._finish([job], result)

    def _finish(self, jobs: list[Job], result: bytes) -> None:
        self.backlog.end(jobs, DONE, result)
        self._count_acks(len(jobs))
        self._failures.clear()

    def _count_lingering(self, job: Job, change: int) -> None:
        self._lingering += change
        if job.partition:
            self.backlog.partitions.count_lingering(job.partition, change)

    def settle(
        self,
        member: Member,
        number: int,
        verdict: Verdict,
        delay: float = 0,
        reason: bytes = b"",
        traceback: bytes = b"",
    ) -> None:
        for lease in self._end_leases([number] if number in member.unacked else []):
            job = lease.job
            if verdict not in (Verdict.RELEASE, Verdict.CANCEL):
                self.figures.note_runs([job], [self._scheduler.now - lease.since], False)
            if job.loan and reason is TIMED_OUT:
                job.lapsed = (*job.lapsed, job.loan.secret)[-MAX_LAPSED:]
            self.judge(job, verdict, delay, reason, traceback, member.id, lease.is_suspect)

    def judge(
        self,
        job: Job,
        verdict: Verdict,
        delay: float,
        reason: bytes,
        traceback: bytes,
        member_id: int = 0,
        is_suspect: bool = False,
    ) -> None:
        """End an attempt in any way but an Ack. The job is in no head, and nobody holds it."""
        job.loan = None
        if verdict is Verdict.RELEASE:
            self._put_back(job, SUSPECT if is_suspect else RETURNED, delay)
        elif verdict is Verdict.CANCEL:
            self.backlog.cancel([job], reason or BY_REQUEST)
        else:
            delay = self.policy.delay_after(job.attempt) if verdict is Verdict.FAIL else delay
            state = DEAD if verdict is Verdict.REJECT else RETURNED
            self._fail(job, member_id, delay, reason, traceback, state)

    def stop_job(self, job: Job, reason: bytes) -> None:
        """Have it never handed out again. If a worker holds it, it ends when that one lets go."""
        if member := self._holders.get(job.number):
            self.backlog.note_change(stop(job, reason))
            member.consumer.stop_job(job.number, reason == BY_REQUEST)
        else:
            self.backlog.pull(job)
            self.backlog.cancel([job], reason)
            self.wake()

    def is_overdue(self, job: Job) -> bool:
        """Whether it has expired, or has been stopped."""
        return 0 < job.expires_at <= self._scheduler.wall

    def take_back(self, job: Job) -> Lease | None:
        """From whoever holds it, or else out of its turn."""
        if job.number in self._holders:
            return self._end_leases([job.number])[0]
        self.backlog.pull(job)
        return None

    def report_progress(self, member: Member, number: int, text: bytes) -> None:
        if lease := member.unacked.get(number):
            added = bool(text) - bool(lease.progress)
            lease.progress, lease.weight = text, lease.weight + added
            self._counters.in_flight += added

    def lend(self, number: int, secret: int, timeout: float, progress: bytes | None = None) -> None:
        """A job in flight stays so for that long, with no member. That outlasts a restart."""
        (lease,) = self._end_leases([number])
        job, now, wall = lease.job, self._scheduler.now, self._scheduler.wall
        job.loan = Loan(secret, wall - (now - lease.since))
        self.backlog.move(job, LENT, wall + timeout)
        borrower = self._lend(job, timeout, now + timeout, lease.since)
        self.report_progress(borrower, number, lease.progress if progress is None else progress)

    def _lend(self, job: Job, timeout: float, deadline: float, since: float) -> Member:
        """Loans with one timeout share a holder, whose leases are then in order of deadline."""
        if (borrower := self.borrowers.get(timeout)) is None:
            borrower = self.borrowers[timeout] = Member(0, Receiver(_Borrower(), 0), timeout)
        worker = job.worker
        self.lease(borrower, [job], since)
        job.worker, borrower.unacked[job.number].deadline = worker, deadline
        self._scheduler.repeat(self._tick)
        return borrower

    def _end_leases(self, numbers: Iterable[int]) -> list[Lease]:
        """Of those that are in flight. It leaves out the jobs that are done already."""
        holders, leases, weight, last = self._holders, [], 0, None
        for number in numbers:
            if member := holders.pop(number, None):
                job = (lease := member.unacked.pop(number)).job
                if job.key:
                    self.gate.note_let_go(job)
                if job.state == DONE:
                    self._count_lingering(job, -1)
                else:
                    leases.append(lease)
                member.unacked_bytes -= lease.size
                weight += lease.weight
                if member is not last:
                    last, member.heard, member.timed_out = member, None, None
                    if member in self.members:
                        self._idle[member] = None
        self._counters.in_flight -= weight
        self._scheduler.tasks[self._dispatch] = None
        return leases

    def _is_last_attempt(self, job: Job) -> bool:
        return job.attempt > self.policy.retries

    def _fail(
        self, job: Job, member_id: int, delay: float, reason: bytes, traceback: bytes, state: State
    ) -> None:
        if job.stopped:
            return self.backlog.cancel([job])
        self.figures.note_failure(job.queue, reason)
        self.backlog.add_failure(job, reason, traceback)
        job.reason = reason
        if state != DEAD and not self.is_failing():
            self._failures.add(job.partition or object())
        if state == DEAD or self._is_last_attempt(job):
            return self._bury(job)
        self._count_retry()
        job.attempt += 1
        return self._put_back(job, state, delay, member_id)

    def _put_back(self, job: Job, state: State, delay: float = 0, failed_by: int = 0) -> None:
        if self.is_overdue(job):
            return self.backlog.cancel([job])
        job.failed_by, job.ended_at = failed_by, self._scheduler.wall
        return self.backlog.move(job, DELAYED if delay else state, delay and job.ended_at + delay)

    def _bury(self, job: Job) -> None:
        job.ended_at, job.origin = self._scheduler.wall, Origin(self.id, self.pattern, self.name)
        self.backlog.move(job, DEAD)
        self.figures.of_queue(job.queue).died += 1
        self._count_death()

    # For the status, and for its expiry.

    def remembers(self, ended_at: float) -> bool:
        """The store's history can outlast its time by a moment."""
        return self._scheduler.wall - ended_at < self.policy.keep > 0

    def size(self) -> int:
        return self.backlog.size

    def dead(self) -> int:
        return max(0, self.backlog.counts[DEAD])

    def in_flight(self) -> int:
        return len(self._holders) - self._lingering

    def delayed(self) -> int:
        return max(0, self.backlog.delays.not_due) + self.backlog.counts[EARLY]

    def held_back(self) -> int:
        return sum(self.held_by().values())

    def held_by(self) -> dict[str, int]:
        """For each limit, the waiting jobs that more workers would not get within a second."""
        policy, counts = self.policy, self.backlog.counts
        held = {
            "partition": counts[BEHIND] and self._held_by_partitions(),
            "batch": counts[STEP],
            "key": len(self.gate.passed_over),
        }
        left = max(0, self.waiting() - sum(held.values()))
        most = max(0, min(left, (policy.concurrency or 2**62) - len(self._holders)))
        held["concurrency"] = left - most
        if policy.rate:
            held["rate"] = most if self.has_idle_member() else max(0, most - math.ceil(policy.rate))
        return held

    def has_idle_member(self) -> bool:
        return any(len(member.unacked) < member.window for member in self._idle)

    def _held_by_partitions(self) -> int:
        """A job behind one that lacks a worker lacks one too. Only the store knows which job is
        behind which, so they are shared evenly among the jobs that partitions have in the line.
        """
        counts, holders = self.backlog.counts, self._holders
        if self.policy.partition_rate or counts[ADMITTED] <= 0:
            return counts[BEHIND]
        some = [it.unacked[number].job.state for number, it in islice(holders.items(), 256)]
        running = some.count(ADMITTED) * len(holders) // max(1, len(some))
        return counts[BEHIND] * min(running, counts[ADMITTED]) // counts[ADMITTED]

    def is_failing(self) -> bool:
        return len(self._failures) >= MAX_FAILURES

    def is_paused(self) -> bool:
        return bool(self.row.paused)

    def is_attended(self) -> bool:
        has_taken = self._scheduler.now - self._taken_at < TAKER_SECONDS
        return has_taken or bool(self.backlog.counts[LENT]) or super().is_attended()

    def may_be_reclaimed(self) -> bool:
        """Whether a worker that keeps a connection may be running one of its jobs."""
        return len(self._holders) > self.backlog.counts[LENT] or self.awaits_reclaims()

    def hung_members(self) -> list[Member]:
        now, has_work = self._scheduler.now, self.waiting() and not self.row.paused
        return [each for each in self.members if each.hung_for(now) and (each.unacked or has_work)]

    def oldest_age(self) -> float | None:
        """A delayed job's age counts from when it fell due."""
        now, lanes = self._scheduler.wall, self.backlog.lanes
        jobs = [lane.head[0] for lane in lanes if lane.head]
        jobs += [member.unacked[number].job for number, member in islice(self._holders.items(), 1)]
        since = [max(job.due * (job.state == DELAYED), job.published_at) for job in jobs]
        since += [max(lane.unread) for lane in lanes if lane.unread and self.waiting()]
        return max((now - time for time in since if time <= now), default=None)

    def note_use(self) -> None:
        self._used_at = self._scheduler.now

    def note_take(self) -> None:
        self._used_at = self._taken_at = self._scheduler.now

    def unused_for(self) -> float:
        return self._scheduler.now - self._used_at

    def has_expired(self) -> bool:
        if self.policy.expires is None or self.members or self.backlog.counts[LENT]:
            return False
        return self.unused_for() >= self.policy.expires and not self._is_stopped
