"""What must hold in the server's own books, between any two calls into the core."""

from collections import Counter

from router.core.counters import Discard
from router.core.queues.groups.group import Group
from router.core.queues.memory.paged import Lossy
from router.core.queues.memory.plain import Plain
from router.store.log import Log
from router.store.migrations.dump import Tables, read_dump
from router.store.records import (
    DAMAGED,
    DEAD,
    HISTORY,
    ORPHANS,
    PLAIN_LETTERS,
    Tally,
    position,
    state_of,
    tally_name,
)
from router.store.rows import JobRow, unpack
from router.store.schema import DONE_LANE, JOBS, KEYS, LOG, TALLIES, TOTALS
from router.store.tables import TALLY_BYTES, read_totals


class Run:
    """What the checks remember of one run of the server. Make it just after the start."""

    def __init__(self, broker):
        self.messages = sum(map(len, broker.engine.groups.values()))
        self.dead_letters = len(broker.engine.dead_letters)
        self._widest = {}

    def widest(self, member):
        """A window that has shrunk still has what it was sent before."""
        self._widest[member] = max(member.window, self._widest.get(member, 0))
        return self._widest[member]


def check_broker(broker, run):
    engine = broker.engine
    groups, letters = list(engine.groups.values()), engine.dead_letters
    paged = [s for s in engine.subscriptions.values() if not isinstance(s, Group)]
    _check_counters(broker, run)
    _check_pages(engine.pool, paged)
    holders = {*letters.members, *(it for group in groups for it in group.backlog.holders.values())}
    leases = [*letters._delayed.values(), *(it for each in holders for it in each.unacked.values())]
    plain = sum(len(s.unacked) for s in paged if isinstance(s, Plain))
    assert broker.counters.in_flight == plain + sum(lease.weight for lease in leases)
    lanes = [lane for group in groups for lane in group.backlog.lanes]
    lanes += [lane for lane, _ in letters._feeds.values()]
    assert engine.commons.heads.used == sum(job.size for lane in lanes for job in lane.head), (
        "the read-ahead miscounts"
    )
    for lane in lanes:
        places = [*map(position, lane.head), lane.cursor]
        assert places == sorted(places), "a head is out of order"
    homeless = engine.room.dead_size - sum(group.backlog.dead_size for group in groups)
    sizes = homeless + letters.plain.size - letters.plain.dead_size + sum(map(Group.size, groups))
    assert engine.room.used == sizes, "the room does not add up"
    large = broker.large_memory
    assert 0 <= large.in_transfer <= large.limit and large.held >= 0, "large messages are unbounded"
    for subscription in paged:
        _check_paged(subscription, run.widest)
    for group in groups:
        _check_group(group, run.widest)


def check_store(store):
    """The stored totals are those of the rows, and bodies are there exactly while jobs use them.

    Return the jobs that a start would find, history included, by group and id.
    """
    tables = Tables(store.disk)
    totals = {row[0]: read_totals(row) for row in tables.rows(TOTALS)}
    owners = {PLAIN_LETTERS, *totals}
    counted, in_batches, used = Counter(), Counter(), set()
    for row in map(JobRow._make, tables.rows(JOBS)):
        if state_of(row.lane) != DAMAGED:
            owner = row.group_id if row.group_id in owners else ORPHANS
            counted += {(owner, row.lane, 0): len(unpack(row)), (owner, row.lane, 1): row.size}
        if row.batch and not row.is_extra and state_of(row.lane) <= DEAD:
            in_batches[tally_name(row.batch), state_of(row.lane) == DEAD] += row.count
        used.add(row.body)
    tallies = {row[0]: Tally(*row[1:-1]) for row in tables.rows(TALLIES)}
    ended = sum(tally.has_ended() for tally in tallies.values())
    counted += {(ORPHANS, DONE_LANE, 0): ended, (ORPHANS, DONE_LANE, 1): ended * TALLY_BYTES}
    stored = Counter({(name, 0): it.unfinished for name, it in tallies.items()})
    stored += {(name, 1): it.dead for name, it in tallies.items()}
    assert +stored == in_batches, "a batch miscounts"
    counted += Counter((row[1], "keys") for row in tables.rows(KEYS))
    stored = Counter({(id, "keys"): its.keys for id, its in totals.items()})
    for id, its in totals.items():
        stored += {(id, lane, n): both[n] for lane, both in its.lanes.items() for n in (0, 1)}
    assert counted == +stored, f"totals are wrong: {counted - stored} and {stored - counted}"

    dump, logged = read_dump(tables), Log.read(tables.rows(LOG))[0].changes
    is_gone = {id: group.deleted for id, group in dump.groups.items()}
    jobs = [job for job in dump.jobs if job.state == DEAD or not is_gone.get(job.group, True)]
    bodies = {id for (id,) in store.disk.execute("SELECT id FROM bodies")}
    assert {job.body.id for job in jobs if job.body and job.state <= DEAD} <= bodies, (
        "a body is missing"
    )
    assert bodies <= used | logged.bodies, "a body is left over"
    found = {(job.group, job.id): job for job in jobs}
    assert len(found) == len(jobs), "a job is in two rows"
    return {key: job for key, job in found.items() if job.state <= DEAD or job.state in HISTORY}


def unfinished(jobs):
    return {key: job for key, job in jobs.items() if job.state <= DEAD}


def _check_counters(broker, run):
    counters, letters = broker.counters, broker.engine.dead_letters
    discards = counters.discards
    unwritten = sum(connection.output.unwritten_direct for connection in broker.slots)
    left = discards[Discard.RECEIVER_LEFT] + discards[Discard.CALLER_STALLED]
    direct = unwritten + counters.written + left
    assert counters.accepted == counters.published + direct, "the direct messages do not add up"
    overflowed = discards[Discard.DEAD_LETTERS_FULL]
    ended = counters.acked + counters.dead + sum(discards.values()) - left - overflowed
    ended -= discards[Discard.DEAD_LETTER_DELETED]
    held = sum(map(len, broker.engine.subscriptions.values()))
    assert run.messages + counters.copies == held + ended, "the copies do not add up"
    dead = len(letters) + letters.plain.uncommitted + letters.acked + overflowed
    assert run.dead_letters + counters.dead == dead, "the dead do not add up"


def _check_pages(pool, subscriptions):
    pages = [page.index for s in subscriptions for page in s.backlog.pages]
    assert sorted(pages + pool._returned) == list(range(pool._touched)), (
        "a page is lost or owned twice"
    )
    assert pool._touched <= pool.total
    shared = sum(max(0, s.backlog.held - 1) for s in subscriptions)
    assert 0 <= pool.shared_free <= pool.shared - shared, "the shared pages do not add up"


def _check_paged(s, widest):
    assert sum(page.live for page in s.backlog.pages) == len(s), "a page miscounts"
    (member,) = s.members
    if isinstance(s, Lossy):
        assert s.in_flight() <= widest(member), "a window is exceeded"
        return
    used = s.backlog.next_number - min(s.unacked, default=s.backlog.next_number)
    assert used <= widest(member), "a window is exceeded"
    places = [*s.redeliveries, *(number for _, number in s.delays), *member.unacked]
    assert sorted(places) == list(s.unacked), "a message is in two places, or in none"


def _check_group(group, widest):
    for member in group.members:
        sent = [lease for lease in member.unacked.values() if not lease.is_reclaimed]
        assert len(sent) <= widest(member), "a window is exceeded"
    holders = [*group.members, *group.absent, *group.borrowers.values()]
    places = [number for member in holders for number in member.unacked]
    assert group._is_stopped or sorted(places) == sorted(group.backlog.holders), (
        "a job is in two places, or in none"
    )
    places += [job.number for lane in group.backlog.lanes for job in lane.head]
    assert len(set(places)) == len(places), "a job is in two places"
