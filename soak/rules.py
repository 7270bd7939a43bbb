"""The rules of keys, cancelling, partitions, limits and schedules, checked from outside.

It follows what each commit has stored, and what the server hands out.
"""

from collections import defaultdict

from router.core.queues.groups.limits import SLACK
from router.store.records import BEHIND, DEAD, GONE, LENT
from router.wire.headers import read_headers, split_headers

SCHEDULED = "s.s"  # the queue
EVERY = 0.5


class Rules:
    """A key that begins with `once` is never replaced, and its job is never cancelled."""

    def __init__(self, policies):
        """`policies` are by a group's name. Only their `per_partition` is ever changed."""
        self.policies = policies
        self.per_partition = defaultdict(lambda: 1)  # the highest that each group has had
        self.ids = defaultdict(list)  # of the jobs that were stored as new, by key
        self.freed = set()  # ids whose dead letters were deleted, or that were purged
        self.cancelled = set()  # ids for which a client was told True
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
            if new.key and new.state == GONE:
                self.freed.add(id)
        partitions = defaultdict(list)
        for key, job in jobs.items():
            if job.partition and job.state < DEAD:
                partitions[job.group, job.partition].append((self._order[key], job.state == BEHIND))
        for (group, _), its in partitions.items():
            is_behind = [each[1] for each in sorted(its)]
            assert is_behind == sorted(is_behind), "a partition is out of order"
            limit = self.per_partition[names[group]]
            assert is_behind.count(False) <= limit, "a partition has too many in the line"

    def check_leases(self, groups, now):
        leased = set()
        for group in groups:
            policy, sent = self.policies.get(group.name, {}), 0
            for number, member in group.backlog.holders.items():
                job = (lease := member.unacked[number]).job
                assert int.from_bytes(job.id) not in self.cancelled, (
                    "a job was handed out after it was cancelled"
                )
                assert job.state != BEHIND, "a job was handed out ahead of its turn"
                sent += job.state == LENT or not lease.is_reclaimed
                if not lease.is_reclaimed:
                    leased.add(turn := (group.id, job.id, job.turn))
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
            self.ids[job.key].append(int.from_bytes(job.id))
        if job.queue == SCHEDULED.encode():
            time = read_headers(bytes(split_headers(memoryview(message))[0]))["scheduled-for"]
            assert time not in self.times, "a schedule's time has two jobs"
            self.times.append(time)
