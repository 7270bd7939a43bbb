"""What is wrong right now, as plain data."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from router.core.broker import Broker
from router.core.connections.connection import Connection
from router.core.counters import Discard, RefusalCause
from router.core.queues.groups.group import Group
from router.core.queues.member import Member
from router.core.queues.schedules import Schedule
from router.core.queues.subscription import Subscription
from router.core.status.diagnostics import (
    RECENT_SECONDS,
    Condition,
    Conditions,
    Facts,
    Pace,
    describe,
    is_starved,
)
from router.store.database import DiskFull

MOST_OF_A_KIND, MOST_HUNG = 3, 20
LOW_DISK = 2**20
NEGLECT_SECONDS = 3  # that jobs may wait with no worker, as they do while one restarts
BEHIND_SECONDS = 1  # a client that is well catches up with its socket sooner than this
UNRESPONSIVE_SECONDS = 0.5  # a client that is well drops an abandoned call sooner than this
LOSS_SECONDS = 10  # for which a discard is named

T = TypeVar("T")


def find_trouble(broker: Broker, conditions: Conditions, pace: Pace) -> Facts:
    def worst(
        found: Sequence[T],
        facts_of: Callable[[T], Facts],
        key: Callable[[T], float] = lambda _: 0,
        most: int = MOST_OF_A_KIND,
    ) -> Facts:
        chosen = heapq.nlargest(most, pace(found), key)
        return {"worst": list(map(facts_of, chosen)), "more": len(found) - len(chosen)}

    by_state: dict[Condition, list[Subscription]] = defaultdict(list)
    neglected, with_dead, hung = list[Group](), list[Group](), list[tuple[Group, Member]]()
    for each, its in pace(conditions.items()):
        by_state[its[0]].append(each)
        if isinstance(each, Group):
            if Condition.UNATTENDED in its and _is_neglected(each, its):
                neglected.append(each)
            if Condition.DEAD in its:
                with_dead.append(each)
            if Condition.HUNG in its:
                hung += [(each, member) for member in each.hung_members()]

    engine, counters, now = broker.engine, broker.counters, broker.scheduler.now
    room, health = engine.room, engine.journal.health
    subscription, client = partial(_subscription, conditions), partial(_client, broker)
    largest = partial(worst, facts_of=subscription, key=lambda each: each.size())
    full, free = by_state[Condition.FULL], room.free()
    full_groups = [each for each in full if isinstance(each, Group)]
    # A small group that is refused because others have taken the room is not the cause.
    hoarding = [each for each in pace(full) if not isinstance(each, Group) or _hoards(each, free)]
    clients = [each for each in broker.slots.holders if each]
    unresponsive = [
        each
        for each, calls in broker.requests.abandoned.items()
        if next(iter(calls.values())).at < now - UNRESPONSIVE_SECONDS
    ]
    is_disk_low = bool(engine.groups) and room.disk_free < LOW_DISK
    return {
        "draining": broker.draining,
        "blocked": health.error() or str(DiskFull()) * is_disk_low,
        "damage": engine.damage,
        "damaged": counters.discards[Discard.STORE_DAMAGED],
        "slow_commits": health.slowness(),
        "commit_hangs": health.running_for() >= health.slowness(),
        "full": largest(hoarding),
        "refusing": largest(full_groups),
        "short_of_disk": room.is_short_of_disk(),
        "refusals": _refusals(broker),
        "limits": [why for at, why in counters.last_limits.values() if at > now - RECENT_SECONDS],
        "schedules": worst([s for s in engine.schedules.by_key.values() if s.problem], _schedule),
        "discards": {
            reason.value: last.where
            for reason, last in counters.last_discards.items()
            if last.at > now - LOSS_SECONDS
        },
        "failing": largest(by_state[Condition.FAILING]),
        "hung": worst(
            hung, lambda both: subscription(both[0]) | _hung(both[1], now), most=MOST_HUNG
        ),
        "paused": largest(by_state[Condition.PAUSED]),
        "unresponsive": worst(unresponsive, client),
        "stalled": worst([each for each in pace(clients) if _is_behind(broker, each)], client),
        "crowding": _hosts(pace, clients) if broker.slots.is_full() else [],
        "neglected": largest(neglected),
        "dead": worst(with_dead, subscription, lambda group: group.dead()),
        "other_dead": max(0, len(engine.dead_letters) - sum(g.dead() for g in with_dead)),
    }


def _is_neglected(group: Group, conditions: tuple[Condition, ...]) -> bool:
    if not group.waiting() or conditions[0] in (Condition.FULL, Condition.PAUSED):
        return False
    return min(group.unused_for(), group.oldest_age() or 0) > NEGLECT_SECONDS


def _hoards(group: Group, free: int) -> bool:
    return 2 * group.size() > free > 0


def _is_behind(broker: Broker, client: Connection) -> bool:
    is_late = broker.scheduler.now - client.output.behind_since >= BEHIND_SECONDS
    return not client.cause and (is_late or is_starved(broker, client.output))


def _refusals(broker: Broker) -> dict[str, str]:
    """The recent ones, but for those of a queue that has gained its subscription since."""
    routes, since = broker.engine.routes, broker.scheduler.now - RECENT_SECONDS
    is_mended: dict[RefusalCause, Callable[[bytes], bool]] = {
        RefusalCause.NO_SUBSCRIPTION: routes.is_taken,
        RefusalCause.NO_GROUP: lambda queue: bool(routes[queue].groups),
    }
    return {
        cause.value: where
        for cause, (at, where) in broker.counters.last_refusals.items()
        if at > since and not (cause in is_mended and is_mended[cause](where.encode()))
    }


def _hosts(pace: Pace, clients: list[Connection]) -> list[tuple[str, int]]:
    """Those that hold the most slots."""
    hosts = Counter(each.host or each.peer.rpartition(":")[0] for each in pace(clients))
    return hosts.most_common(MOST_OF_A_KIND)


def _subscription(conditions: Conditions, subscription: Subscription) -> Facts:
    facts = describe(subscription, conditions[subscription]) | {"title": str(subscription)}
    facts["busy_queue"] = (subscription.last_busy or (0, subscription.pattern))[1].decode()
    if isinstance(group := subscription, Group):
        facts["mostly_dead"] = group.backlog.dead_size > group.size() / 2
        facts["held_by"] = group.held_by()
    return facts


def _hung(member: Member, now: float) -> Facts:
    client = member.client
    return {"hung_client": {"name": str(client), "id": str(client.id), "for": member.hung_for(now)}}


def _schedule(schedule: Schedule) -> Facts:
    row = schedule.row
    return {"queue": row.queue.decode(), "name": row.name.decode(), "why": schedule.problem}


def _client(broker: Broker, client: Connection) -> Facts:
    return {
        "name": str(client),
        "id": str(client.id),
        "starved": is_starved(broker, client.output),
        "waiting": client.output.waiting,
        "abandoned": len(broker.requests.abandoned.get(client, ())),
    }
