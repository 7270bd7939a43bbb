"""Looking inside a group, at one job, or at the schedules. No payload, header or result leaves."""

import heapq
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter, methodcaller

from router.core.broker import Broker
from router.core.connections.connection import Connection
from router.core.queues.groups.group import Group
from router.core.queues.keys import Copy
from router.core.queues.member import Member
from router.core.queues.schedules import Schedule
from router.core.queues.verbs import lookups
from router.core.scheduler import Verb
from router.core.status.diagnostics import Facts, Pace, conditions_of
from router.core.status.query import paging, words_of
from router.core.status.subscriptions import measure
from router.store.reads import Reads
from router.store.records import BEHIND, DEAD, Job, lane_of, newness
from router.wire.errors import BadValue
from router.wire.names import check_job_id
from router.wire.text import searchable

MOST_MEMBERS, MOST_JOBS, MOST_PARTITIONS, MOST_REASONS = 200, 50, 10, 8
LETTER_BYTES = 512 * 1024  # of the newest, whose reasons are counted

_NOT_SHOWN = "headers", "payload", "result", "has_lost_result", "failures"


def describe_group(broker: Broker, group: Group) -> Facts:
    """All that memory knows, so it does not wait for the store."""
    hung, now = set(group.hung_members()), broker.scheduler.now
    members = heapq.nlargest(MOST_MEMBERS, group.members, hung.__contains__)
    running = islice(group.backlog.holders.items(), MOST_JOBS)
    return measure(group, conditions_of(broker, group)) | {
        "policy": group.policy._asdict(),
        "behind": group.backlog.counts[BEHIND],
        "member_rows": [
            _member(each, each.hung_for(now) if each in hung else None) for each in members
        ],
        "running": [_job(broker, Copy(group, member.unacked[n].job)) for n, member in running],
        "failures": _commonest(group.figures.reasons()),
    }


def count_deaths(group: Group) -> Verb[Facts]:
    """Why its newest dead letters died."""
    query = methodcaller("newest", group.id, lane_of(DEAD), (1e18, 0), LETTER_BYTES)
    letters = (yield from group.journal.ask(query, needs_fold=True)).jobs if group.dead() else []
    return {"deaths": _commonest(Counter(letter.reason for letter in letters))}


def count_partitions(group: Group, after: tuple[bytes, int]) -> Verb[Facts]:
    """One step through the jobs that wait behind others of their partition.

    It gives the largest counts, and those at either end, which other steps may add to.
    """
    query = methodcaller("count_behind", group.id, after)
    rows = yield from group.journal.ask(query, needs_fold=not after[0])
    kept = *rows[:1], *heapq.nlargest(MOST_PARTITIONS, rows, itemgetter(1)), *rows[-1:]
    return {
        "counts": list({_text(name): count for name, count, _ in kept}.items()),
        "counted": sum(map(itemgetter(1), rows)),
        "next": {"after": _text(rows[-1][0]), "number": rows[-1][2]} if rows else None,
    }


def find_jobs(broker: Broker, text: str) -> Verb[Facts]:
    """Those whose id or key is `text`, once for each group that has or remembers them."""
    keys, ids = {each.encode(errors="replace") for each in (text, text.strip())}, set[bytes]()
    with suppress(BadValue):
        ids.add(check_job_id(text).to_bytes(16))

    def query(reads: Reads) -> list[Job]:
        named = set[bytes]().union(*(reads.with_key_anywhere(key, MOST_JOBS) for key in keys))
        return list(chain.from_iterable(reads.by_id(sorted(ids | named)).values()))

    copies = lookups.as_copies(broker.engine, (yield from broker.engine.journal.ask(query)))
    meant = [each for each in copies if each.job.id in ids or each.job.key in keys]
    meant.sort(key=lambda each: newness(each.job.id))
    return {"jobs": [_job(broker, each) for each in meant[:MOST_JOBS]]}


def list_schedules(broker: Broker, filter: str, page: int, rows: int, pace: Pace) -> Facts:
    """Those that are late come first."""
    found = list(broker.engine.schedules.by_key.values())
    for word in words_of(filter):
        found = [s for s in pace(found) if word in searchable(_text(b" ".join(s.row[1:3])))]
    pages, wanted = paging(len(found), page, rows)
    chosen = heapq.nsmallest(wanted.stop, pace(found), lambda s: (not s.problem, s.row[1:3]))
    return pages | {"rows": [_schedule(broker, each) for each in pace(chosen[wanted])]}


def late_schedules(broker: Broker, most: int, pace: Pace) -> list[Facts]:
    schedules, wall = list(broker.engine.schedules.by_key.values()), broker.scheduler.wall
    late = (each for each in pace(schedules) if (each.next_at or wall) < wall)
    return [_schedule(broker, each) for each in islice(late, most)]


def _schedule(broker: Broker, schedule: Schedule) -> Facts:
    return schedule.outline() | {"late": max(0, broker.scheduler.wall - schedule.next_time())}


def _member(member: Member, hung_for: float | None) -> Facts:
    client = member.client
    facts = {"name": str(client), "holding": len(member.unacked), "window": member.window}
    if isinstance(client, Connection):
        facts |= {"process": client.process, "peer": client.peer}
    return facts | {"account": client.account.name or None, "hung_for": hung_for}


def _job(broker: Broker, copy: Copy) -> Facts:
    facts = lookups.describe(copy, broker.scheduler.wall)
    lease = copy.group.lease_of(copy.job.number)
    shown = {name: value for name, value in facts.items() if name not in _NOT_SHOWN}
    return shown | {"running_for": broker.scheduler.now - lease.since if lease else None}


def _commonest(reasons: Mapping[bytes, int]) -> list[tuple[str, int]]:
    return [(_text(why), count) for why, count in Counter(reasons).most_common(MOST_REASONS)]


def _text(text: bytes) -> str:
    return text.decode(errors="replace")
