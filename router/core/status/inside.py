"""Looking inside a group, and at the schedules."""

import heapq
from collections import Counter
from itertools import islice
from operator import methodcaller

from msgspec import structs

from router.core.broker import Broker
from router.core.connections.connection import Connection
from router.core.queues.groups.figures import cause_of
from router.core.queues.groups.group import Group
from router.core.queues.keys import Copy
from router.core.queues.member import Member
from router.core.queues.schedules import Schedule
from router.core.scheduler import Verb
from router.core.status.diagnostics import Facts, Pace, conditions_of
from router.core.status.jobs import as_text, outline
from router.core.status.query import paging, read_number, words_of
from router.core.status.subscriptions import measure
from router.store.reads import Scan
from router.store.records import DEAD, lane_of
from router.wire.text import searchable

MOST_MEMBERS, MOST_RUNNING, MOST_PARTITIONS = 200, 10, 10
LETTER_BYTES = 256 * 1024  # in one step


def describe_group(broker: Broker, group: Group) -> Facts:
    """All that memory knows, so it does not wait for the store."""
    hung, now, figures = set(group.hung_members()), broker.scheduler.now, group.figures
    members = heapq.nlargest(MOST_MEMBERS, group.members, hung.__contains__)
    holders = islice(group.backlog.holders.items(), MOST_RUNNING)
    running = [outline(broker, Copy(group, member.unacked[n].job)) for n, member in holders]
    return measure(group, conditions_of(broker, group)) | {
        "policy": group.policy._asdict(),
        "held_by": group.held_by(),
        "member_rows": [
            _member(each, each.hung_for(now) if each in hung else None) for each in members
        ],
        "running": sorted(running, key=lambda job: -job["running_for"]),
        "failures": [(as_text(it), count) for it, count in Counter(figures.causes()).most_common()],
        "queues": [
            {"queue": queue.decode(), **structs.asdict(its)}
            for queue, its in sorted(figures.queues.items())
        ],
    }


# Each of these takes one step through the store, and gives in `next` the `place` for the following.


def count_deaths(group: Group, place: str) -> Verb[Facts]:
    """For each cause, its dead letters and the reason of the last."""
    scan = Scan(group.id, lane_of(DEAD), (0, read_number(place or "0")), LETTER_BYTES)
    page = yield from group.journal.scan(scan, with_bodies=False)
    causes: dict[bytes, tuple[int, bytes]] = {}
    for reason, count in Counter(letter.reason for letter in page.jobs).items():
        cause = cause_of(reason)
        causes[cause] = causes.get(cause, (0, b""))[0] + count, reason
    return {
        "counts": [(as_text(it), count, as_text(last)) for it, (count, last) in causes.items()],
        "counted": len(page.jobs),
        "next": str(page.end[1]) if page.unread else "",
    }


def count_partitions(group: Group, place: str) -> Verb[Facts]:
    """The unfinished jobs of the largest, and of those at either end, which may have more."""
    lane, turn, name, *_ = *(place or "0 0").split(" ", 2), "", ""
    after = name.encode(), read_number(lane), read_number(turn)
    query = methodcaller("count_partitions", group.id, after)
    rows = yield from group.journal.ask(query, needs_fold=not place)
    counts = Counter[str]()
    for partition, _, _, jobs in rows:
        counts[as_text(partition)] += jobs
    every = list(counts.items())
    return {
        "counts": list({*every[:1], *counts.most_common(MOST_PARTITIONS), *every[-1:]}),
        "counted": counts.total(),
        "next": f"{rows[-1][1]} {rows[-1][2]} {every[-1][0]}" if rows else "",
    }


def list_schedules(broker: Broker, filter: str, page: int, rows: int, pace: Pace) -> Facts:
    """Those that are named exactly come first, and then those that are late."""

    def place(schedule: Schedule) -> tuple[object, ...]:
        names = schedule.row.queue, schedule.row.name
        return exact not in names, not schedule.problem, names

    found, exact = list(broker.engine.schedules.by_key.values()), filter.strip().encode()
    for word in words_of(filter):
        found = [s for s in pace(found) if word in searchable(as_text(b" ".join(s.row[1:3])))]
    pages, wanted = paging(len(found), page, rows)
    chosen = heapq.nsmallest(wanted.stop, pace(found), place)
    return pages | {"rows": [_schedule(broker, each) for each in pace(chosen[wanted])]}


def late_schedules(broker: Broker, most: int, pace: Pace) -> list[Facts]:
    schedules, wall = list(broker.engine.schedules.by_key.values()), broker.scheduler.wall
    late = (each for each in pace(schedules) if (each.next_at or wall) < wall)
    return [_schedule(broker, each) for each in islice(late, most)]


def _schedule(broker: Broker, schedule: Schedule) -> Facts:
    late = max(0, broker.scheduler.wall - schedule.next_time())
    return broker.engine.schedules.outline(schedule) | {"late": late, "job": schedule.row.job.hex()}


def _member(member: Member, hung_for: float | None) -> Facts:
    client = member.client
    facts = {"name": str(client), "holding": len(member.unacked), "window": member.window}
    if isinstance(client, Connection):
        facts |= {"process": client.process, "peer": client.peer}
    return facts | {"account": client.account.name or None, "hung_for": hung_for}
