"""Proof that the simulation can fail."""

import inspect
import re
import sys
import textwrap

import pytest

from router.core.accounts import Account
from router.core.connections.slots import SlotTable
from router.core.direct.messages import DirectMessages
from router.core.protocol.subscribing import Subscribing
from router.core.queues.groups.backlog import Backlog
from router.core.queues.groups.gate import Gate
from router.core.queues.groups.group import Group
from router.core.queues.groups.lane import Lane
from router.core.queues.groups.limits import Limits, Paces
from router.core.queues.groups.partitions import Partitions
from router.core.queues.keys import Keys
from router.core.queues.memory.backlog import PagedBacklog
from router.core.queues.memory.plain import Plain
from router.core.queues.publishing import Publishing
from router.core.queues.steps import Steps
from router.core.queues.verbs import settling
from router.store import scans
from router.store.log import Log
from router.store.store import Store
from router.store.tables import Edit
from soak.simulation import simulate

# Where to look first. If a change to the simulation moves them, the search only takes longer.
TELLING_SEEDS = {
    "SlotTable.take": (1,),
    "Plain._peek": (15,),
    "Group._put_back": (12,),
    "Group._give_back_all": (1,),
    "Publishing._publish": (0, 1, 3),
    "Backlog._keep_uncommitted": (25,),
    "Lane.add": (32,),
    "Backlog.move": (9,),
    "Store._commit_what_fits": (9,),
    "Edit.replace": (1,),
    "Group.awaits_reclaims": (7,),
    "Keys.plan": (142,),
    "Group.stop_job": (2, 68),
    "Partitions.count": (3,),
    "Partitions._admit": (1, 348),
    "Limits.allow_one": (3,),
    "Limits.__init__": (99,),
    "Account.may_use": (34,),
    "Group._lend": (20,),
    "rewrite": (68,),
    "Gate.count_passing": (3, 34),
    "Gate._go_back": (34,),
    "_has_ended": (3,),
    "Steps.start_over": (164,),
    "Log._merge": (3,),
    "Log._put": (2,),
    "Paces.due": (122,),
    "Publishing._plan_links": (12,),
}

each_bug = pytest.mark.parametrize(
    ("method", "right", "wrong", "caught_as"),
    [
        (SlotTable.take, "self.generations[slot] += 1", "pass", "wrong holder|never arrived"),
        (PagedBacklog._free, "self._pool.give_back(page)", "pass", "a page is lost"),
        (Plain._peek, "oldest + member.window", "oldest + 1 + member.window", "window is exc"),
        (Group._put_back, "job.ended_at + delay", "1e10", "did not drain"),
        (Group._give_back_all, "sorted(member.unacked)", "()", "or in none"),
        (Publishing._publish, "in groups:", "in groups[len(groups) > 1 :]:", "never done"),
        (DirectMessages._accept, "Status.ACCEPTED, count", "Status.UNAVAILABLE, 0", "refused"),
        # Accepted before its commit; Acks that a full disk loses; a retry that a read has passed.
        (Publishing._finish, "if not is_committed:", "if False:", "never done|add up"),
        (Backlog._keep_uncommitted, "and kept >= Kept.ENDINGS", "", "left|miscounts|drain|add up"),
        (Lane.add, "self.rewind(first)", "self.unread = Unread(first.due, 0)", "did not drain"),
        # On a full disk: a retry that no purge finds; an Ack that takes room; one that is dropped.
        (Backlog.move, "self.lane(lane_of(state, job.priority))", "Lane(0, None)", "made no room"),
        (Store._commit_what_fits, "is_lean=True", "is_lean=False", "finishing a job needed room"),
        (
            Edit.replace,
            "jobs[row.group_id] += others",
            "pass",
            "has not what it was given|drain|no room",
        ),
        # A receipt that is not stored; an Ack for the wrong job; no time to reclaim.
        (Publishing._publish, "journal.next.changes.receipts[receipt.id] = ", "", "stored twice"),
        (Subscribing.ack_jobs, "_numbers(first,", "_numbers(first + 1,", "nobody had"),
        (Group.awaits_reclaims, "self._scheduler.now < self._opens_at", "False", "ran twice"),
        # A key that two commits race for; a cancel that does nothing; the limits; a schedule.
        (Keys.plan, "in self.uncommitted", "in ()", "a key has two jobs"),
        (Group.stop_job, "self.backlog.pull(job)", "pass", "after it was c|add up"),
        (Partitions.count, "self.note_start(job)", "pass", "did not drain"),
        (
            Partitions._admit,
            "in_line < limit",
            "in_line <= limit",
            "too many in the line",
        ),
        (Limits.allow_one, "in_flight >=", "in_flight >", "concurrency is passed"),
        (Limits.__init__, "self._scheduler.now - ago", "-99", "rate is passed"),
        (Publishing._publish, "if request.schedule:", "if False:", "time has two jobs"),
        # A grant that is not checked; a loan that never ends; an Ack that ends a rewritten job.
        (Account.may_use, "self.is_admin or is_granted", "True", "did what it may not"),
        (Group._lend, "= worker, deadline", "= worker, 1e18", "purging made no room|did not drain"),
        (settling.rewrite, "journal.take_numbers()", "job.number", "nobody had acked"),
        # Stopping, expiry, and the places that a worker holds.
        (Group.stop_job, "stop(job, reason)", "job", "after it was stopped"),
        (
            Gate.count_passing,
            "job.expires_at <= self._scheduler.wall",
            "False",
            "after it had expired",
        ),
        (Gate.count_passing, "in self.held or", "in () or", "of a key are held at once"),
        (Gate._go_back, "lane.rewind(first)", "pass", "did not drain"),
        (Partitions._admit, "self.lingering.get(name, 0)", "0", "place was given away"),
        # A step that goes early or never; a batch that miscounts; a partition's rate.
        (scans._has_ended, "return False", "pass", "before its batch had ended"),
        (Steps.start_over, "self._start()", "self._walked_to = None", "did not drain"),
        (Publishing._plan_links, "plan.count = count_open", "", "did not drain"),
        (Log._merge, "total.joined |= new.joined", "pass", "a batch miscounts"),
        (Paces.due, "last + self.interval", "last", "partition's rate is passed"),
        # A commit in the log that is not laid over the earlier ones.
        (
            Log._put,
            "latest[job.id] = job",
            "latest.setdefault(job.id, job)",
            "has not what|twice|drain",
        ),
    ],
    ids=lambda value: getattr(value, "__qualname__", ""),
)


@each_bug
def test_a_bug_still_has_its_place(method, right, wrong, caught_as):
    assert right in inspect.getsource(method)


@pytest.mark.soak
@each_bug
def test_the_simulation_catches_a_planted_bug(monkeypatch, method, right, wrong, caught_as):
    source, module = textwrap.dedent(inspect.getsource(method)), sys.modules[method.__module__]
    planted = {}
    exec(source.replace(right, wrong), vars(module), planted)
    monkeypatch.setattr(f"{module.__name__}.{method.__qualname__}", planted[method.__name__])
    for seed in (*TELLING_SEEDS.get(method.__qualname__, ()), *range(128)):
        try:
            simulate(seed)
        except Exception as error:  # a bug may show in other ways too
            assert f"--seed {seed} " in error.__notes__[0]
            if re.search(caught_as, str(error)):
                return
    pytest.fail("no seed has shown it")
