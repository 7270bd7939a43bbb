"""The rules of keys, stopping, expiry, batches, partitions, limits and schedules, from outside.

It follows what each commit has stored, and what the server hands out.
"""

import math
from collections import defaultdict

from router.core.queues.groups.limits import SLACK
from router.store import scans
from router.store.records import BEHIND, DEAD, DONE, EARLY, GONE, LENT, STEP
from router.wire.headers import read_headers, split_headers

SCHEDULED = "s.s"  # the queue
EVERY = 0.5
BATCHES = "a.b1", "a.b2", "a.b3"


class Rules:
    """A key that begins with `once` is never replaced, and its job is never cancelled."""

    def __init__(self, policies, epoch):
        """`policies` are by a group's name. Only their `per_partition` is ever changed."""
        self.policies, self._epoch = policies, epoch
        self.per_partition = defaultdict(lambda: 1)  # the highest that each group has had
        self.ids = defaultdict(list)  # of the jobs that were stored as new, by key
        self.freed = set()  # ids whose dead letters were deleted, or that were purged
        self.cancelled = set()  # ids for which a client was told True
        self.stopped = set()  # ids that may still be running, but are not to be handed out again
        self.forgets_batches = False  # for lack of room
        self._in_batches = defaultdict(dict)  # for each, the states of its jobs by id
        self._expiries, self._starts = {}, {}
        self.times = []
        self._order = {}  # of the jobs in partitions: by group and id, when each joined the back
        self._leased, self._last_at, self._sent = set(), {}, {}

    def stored(self, changes, jobs, names):
        """Each change is what the store had of a job, if anything, what it has, and its message.

        `jobs` are all that it has, by group and id.
        """
        for old, new, message in changes:
            id = int.from_bytes(new.id)
            assert new.state != LENT or id not in self.cancelled, (
                "a job was lent after it was cancelled"
            )
            if message is not None and names[new.group] == b"all":
                self._published(new, message)
            if new.state == BEHIND and not (old and old.state == BEHIND):
                self._order[new.group, new.id] = new.turn
            if new.batch and not new.is_extra:
                self._in_batches[new.batch][new.id] = new.state
            self._expiries[new.group, new.id] = new.expires_at
            if new.key and new.state == GONE:
                self.freed.add(id)
        partitions = defaultdict(list)
        for key, job in jobs.items():
            if job.partition and job.state <= BEHIND:
                partitions[job.group, job.partition].append((self._order[key], job.state == BEHIND))
        for (group, _), its in partitions.items():
            is_behind = [each[1] for each in sorted(its)]
            assert is_behind == sorted(is_behind), "a partition is out of order"
            limit = self.per_partition[names[group]]
            assert is_behind.count(False) <= limit, "a partition has too many in the line"

    def check_steps(self, changed, before):
        owing = {job.batch for job in before.values() if job.state < DEAD and not job.is_extra}
        for new in changed:
            old = before.get((new.group, new.id))
            if old and old.state == STEP and new.state < STEP:
                assert new.after not in owing, "a step went before its batch had ended"
            assert new.state != STEP or not old or old.state >= EARLY, "a step was called back"

    def check_batches(self, store, jobs):
        for name, its in self._in_batches.items():
            tally = scans.tally(store.reads, name)
            states = [job.state for job in jobs.values() if job.batch == name and not job.is_extra]
            counts = sum(state < DEAD for state in states), states.count(DEAD)
            assert (tally.unfinished, tally.dead) == counts, "a batch miscounts"
            counts = len(its), list(its.values()).count(DONE)
            assert self.forgets_batches or (tally.total, tally.done) == counts, "a batch miscounts"

    def _check_new_lease(self, group, job, now):
        is_stopped = int.from_bytes(job.id) in self.stopped and group.name != b"brief"
        assert not is_stopped, "a job was handed out after it was stopped"
        expires_at = self._expiries.get((group.id, job.id)) or math.inf
        assert self._epoch + now <= expires_at, "a job was handed out after it had expired"
        held = [member.unacked[n].job for n, member in group.backlog.holders.items()]
        if job.key:
            alike = [it for it in held if (it.queue, it.key) == (job.queue, job.key)]
            assert len(alike) == 1, "two jobs of a key are held at once"
        if job.partition:
            alike = [it for it in held if it.partition == job.partition]
            assert len(alike) <= self.per_partition[group.name], "a held place was given away"
        if job.partition and (rate := group.policy.partition_rate):
            gap = now - self._starts.get((group.name, job.partition), -9)
            assert gap >= 1 / rate - SLACK, "a partition's rate is passed"
            self._starts[group.name, job.partition] = now

    def check_leases(self, groups, now):
        leased = set()
        for group in groups:
            policy, sent = self.policies.get(group.name, {}), 0
            if not group.policy.partition_rate:
                self._starts = {it: at for it, at in self._starts.items() if it[0] != group.name}
            for number, member in group.backlog.holders.items():
                job = (lease := member.unacked[number]).job
                assert int.from_bytes(job.id) not in self.cancelled, (
                    "a job was handed out after it was cancelled"
                )
                assert job.state not in (BEHIND, EARLY, STEP), (
                    "a job was handed out ahead of its turn"
                )
                sent += job.state == LENT or not lease.is_reclaimed
                if not lease.is_reclaimed:
                    leased.add(turn := (group.id, job.id, job.turn))
                    if turn not in self._leased:
                        self._check_new_lease(group, job, now)
                    if turn not in self._leased and group.policy.rate:
                        gap = now - self._last_at.get(group.name, -9)
                        assert gap >= 1 / policy["rate"] - SLACK, "a group's rate is passed"
                        self._last_at[group.name] = now
            before, self._sent[group] = self._sent.get(group, sent), sent  # the limit may be new
            limit = max(before, group.policy.concurrency or sent)
            assert sent <= limit, "a group's concurrency is passed"
        self._leased = leased

    def answered(self, key, id):
        assert int(id, 16) in self.ids[key.encode()], (
            "a publisher was told an id that is not its key's"
        )

    def _published(self, job, message):
        if job.key:
            is_taken = job.key.startswith(b"once") and set(self.ids[job.key]) - self.freed
            assert not is_taken, "a key has two jobs"
            self.stopped.update(self.ids[job.key] if job.key.startswith(b"moved") else ())
            self.ids[job.key].append(int.from_bytes(job.id))
        if job.queue == SCHEDULED.encode():
            time = read_headers(bytes(split_headers(memoryview(message))[0]))["scheduled-for"]
            assert time not in self.times, "a schedule's time has two jobs"
            self.times.append(time)
