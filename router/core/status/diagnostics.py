"""How a subscription or a client is doing."""

from enum import StrEnum
from typing import Any

from router.core.connections.output import Output
from router.core.queues.stored.group import Group
from router.core.queues.subscription import Claim, Subscription
from router.core.status.state import State
from router.wire.limits import MAX_BATCH_BYTES

RECENT_SECONDS = 5  # what caused Busy this lately is still named


class Condition(StrEnum):
    """Worst first. A subscription has the first that applies."""

    FULL = "full"
    PAUSED = "paused"
    FAILING = "failing"
    HUNG = "hung"
    DEAD = "dead"  # it has dead letters
    UNATTENDED = "unattended"
    OK = "ok"


Conditions = dict[Subscription[Any], Condition]


def is_full(state: State, subscription: Subscription[Any]) -> bool:
    if not subscription.last_busy or not subscription.size():
        return False
    at, _, need = subscription.last_busy
    has_room = subscription.room(Claim(1, 1, False, need if need > MAX_BATCH_BYTES else 0)) >= need
    return not has_room or (len(subscription) > 0 and state.scheduler.now - at < RECENT_SECONDS)


def is_starved(state: State, output: Output) -> bool:
    """Whether senders get Busy because this client has no room for their messages."""
    if output.starved_at is None:
        return False
    return bool(output.credit_waiters) or state.scheduler.now - output.starved_at < RECENT_SECONDS


def condition_of(state: State, subscription: Subscription[Any]) -> Condition:
    if is_full(state, subscription):
        return Condition.FULL
    if subscription.is_paused():
        return Condition.PAUSED
    if subscription.members and subscription.is_failing():
        return Condition.FAILING
    if subscription.hung_member():
        return Condition.HUNG
    if isinstance(subscription, Group) and subscription.backlog.dead:
        return Condition.DEAD
    return Condition.OK if subscription.is_attended() else Condition.UNATTENDED
