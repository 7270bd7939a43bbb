"""How a subscription or a client is doing."""

from collections.abc import Iterable
from enum import StrEnum
from itertools import compress
from typing import Any, Protocol, TypeVar

from router.core.broker import Broker
from router.core.connections.output import Output
from router.core.queues.groups.group import Group
from router.core.queues.subscription import Demand, Subscription
from router.store.records import JOB_BYTES
from router.wire.limits import MAX_BUNDLE_BYTES

RECENT_SECONDS = 5  # what caused a refusal this lately is still named

T = TypeVar("T")
Facts = dict[str, Any]


class Pace(Protocol):
    """It gives the items back, but may let the router run between two of them."""

    def __call__(self, items: Iterable[T], /) -> Iterable[T]: ...


class Condition(StrEnum):
    """Worst first. A subscription's state is the first that applies."""

    FULL = "full"
    PAUSED = "paused"
    FAILING = "failing"
    HUNG = "hung"
    DEAD = "dead"  # it has dead letters
    UNATTENDED = "unattended"
    OK = "ok"


_CONDITIONS = tuple(Condition)
RANKS = {condition: rank for rank, condition in enumerate(Condition)}
Conditions = dict[Subscription, tuple[Condition, ...]]


def group_name(subscription: Subscription) -> str | None:
    return subscription.name.decode() if isinstance(subscription, Group) else None


def is_full(broker: Broker, subscription: Subscription) -> bool:
    """Whether it lacks room for what it last refused, or has only just made that."""
    is_group = isinstance(subscription, Group)
    at, _, need = subscription.last_busy or (-RECENT_SECONDS, b"", JOB_BYTES if is_group else 2)
    demand = Demand(is_group, 1, need if need > MAX_BUNDLE_BYTES else 0)
    has_room = subscription.room(demand) >= need
    return not has_room or (broker.scheduler.now - at < RECENT_SECONDS and len(subscription) > 0)


def is_starved(broker: Broker, output: Output) -> bool:
    """Whether senders get Busy because this client has no room for their messages."""
    if output.starved_at is None:
        return False
    return bool(output.credit_waiters) or broker.scheduler.now - output.starved_at < RECENT_SECONDS


def conditions_of(broker: Broker, subscription: Subscription) -> tuple[Condition, ...]:
    has_members = bool(subscription.members)
    apply = (
        is_full(broker, subscription),
        subscription.is_paused(),
        has_members and subscription.is_failing(),
        has_members and subscription.hung_members(),
        isinstance(subscription, Group) and subscription.dead(),
        not subscription.is_attended(),
    )
    return tuple(compress(_CONDITIONS, apply)) or (Condition.OK,)


def survey(broker: Broker, pace: Pace) -> Conditions:
    subscriptions = list(broker.engine.subscriptions.values())
    return {each: conditions_of(broker, each) for each in pace(subscriptions)}


def kind_of(subscription: Subscription) -> str:
    return type(subscription).__name__.lower()


def describe(subscription: Subscription, conditions: tuple[Condition, ...]) -> Facts:
    age, name = subscription.oldest_age(), group_name(subscription)
    held_back = subscription.held_back()
    alone = None if name else next(iter(subscription.members), None)
    return {
        "pattern": subscription.pattern.decode(),
        "kind": kind_of(subscription),
        "group": name,
        "client": str(alone.client) if alone else None,
        "state": conditions[0].value,
        "full": Condition.FULL in conditions,
        "paused": Condition.PAUSED in conditions,
        "failing": Condition.FAILING in conditions,
        "hung": Condition.HUNG in conditions,
        "backlog": len(subscription),
        "waiting": max(0, subscription.waiting() - held_back),
        "held_back": held_back,
        "bytes": subscription.size(),
        "oldest": None if age is None else round(age, 3),
        "members": len(subscription.members),
        "window": sum(member.window for member in subscription.members),
        "in_flight": subscription.in_flight(),
        "delayed": subscription.delayed(),
        "acked": subscription.acked,
        "retries": subscription.retries,
        "died": subscription.died,
        "dead": subscription.dead() if isinstance(subscription, Group) else subscription.died,
    }
