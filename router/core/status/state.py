"""What the status is read from."""

from typing import Protocol

from router.core.connections.slots import SlotTable
from router.core.counters import Counters
from router.core.direct.requests import PendingRequests
from router.core.queues.registry import Queues
from router.core.queues.subscribing import Subscribing
from router.core.region import Region
from router.core.scheduler import Scheduler


class State(Protocol):
    """The parts of a Broker that the snapshot and the diagnostics look at."""

    region: Region
    scheduler: Scheduler
    counters: Counters
    slots: SlotTable
    requests: PendingRequests
    queues: Queues
    subscribing: Subscribing
    draining: bool
