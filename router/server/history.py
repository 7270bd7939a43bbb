"""The last few minutes of some counters, for the status page's charts."""

import time
from array import array
from collections import deque
from itertools import pairwise
from weakref import WeakKeyDictionary

import gevent

from router.core.broker import Broker
from router.core.queues.groups.group import Group
from router.server.pacing import Pacer

HISTORY_SECONDS = 300
GROUP_SAMPLES, GROUP_STEP = 60, 5  # which are this many seconds apart
CHARTED = ("accepted", "busy", "unavailable", "retries")

_OF_A_GROUP = 3  # values in a sample: its backlog, and the jobs published and done so far


class History:
    """The methods that record run until their greenlets are killed."""

    def __init__(self, broker: Broker, pacer: Pacer) -> None:
        self._broker, self._pacer = broker, pacer
        self._samples: deque[tuple[float, list[int]]] = deque(maxlen=HISTORY_SECONDS + 1)
        self._of_groups: WeakKeyDictionary[Group, array[int]] = WeakKeyDictionary()

    def record(self) -> None:
        while True:
            now, counters = time.monotonic(), self._broker.counters
            self._samples.append((now, [getattr(counters, name) for name in CHARTED]))
            gevent.sleep(1.01 - now % 1)

    def record_groups(self) -> None:
        while True:
            ends_at = time.monotonic() + GROUP_STEP
            self._sample_groups()
            gevent.sleep(max(0, ends_at - time.monotonic()))

    def rates(self) -> dict[str, list[float]]:
        """For each charted counter, its rate in each of the last seconds, oldest first."""
        steps = list(pairwise(self._samples))
        return {
            name: [
                (new[i] - old[i]) / max(1, round(to - since)) for (since, old), (to, new) in steps
            ]
            for i, name in enumerate(CHARTED)
        }

    def of_group(self, group: Group) -> dict[str, object]:
        samples = self._of_groups.get(group, array("q"))
        backlog, *totals = (samples[i::_OF_A_GROUP] for i in range(_OF_A_GROUP))
        published, done = ([(b - a) / GROUP_STEP for a, b in pairwise(each)] for each in totals)
        backlog = backlog[1:] + array("q", [len(group)])
        return {"step": GROUP_STEP, "backlog": list(backlog), "published": published, "done": done}

    def _sample_groups(self) -> None:
        with self._pacer.turn():
            for group in self._pacer.pace(list(self._broker.engine.groups.values())):
                samples = self._of_groups.setdefault(group, array("q"))
                samples.extend((len(group), group.backlog.published, group.acked))
                del samples[: -_OF_A_GROUP * GROUP_SAMPLES]
