"""Two routers on one PostgreSQL, through faults that publishers and workers may not notice."""

import itertools
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress

import router
from soak.restarts import crew
from tests.support import postgres
from tests.support.processes import Restartable, free_port, until
from tests.support.relay import Relay

# Seconds within which publishes are to be accepted again.
FAULTS = {"kill": 2, "freeze": 10, "cut_off": 10, "crash_database": 5, "promote_replica": 5}


def mixed(seconds, seed):
    rng, ends = random.Random(seed), time.monotonic() + seconds
    faults = (rng.choice(list(FAULTS)) for _ in itertools.count())
    figures = failover(itertools.takewhile(lambda _: time.monotonic() < ends, faults), long_job=20)
    for fault, seconds in FAULTS.items():
        assert figures.get(f"ms at most after {fault}", 0) <= 1000 * seconds, figures
    return figures


def failover(faults, long_job):
    """Return the figures, having checked that each job ran once and no publish failed."""
    figures = Counter()
    with ExitStack() as stack:
        site = Site(stack)
        with crew(site.addresses, long_job, figures) as judge:
            judge.declare_group("probe", "probe")
            for fault in faults:
                with ExitStack() as afterwards:
                    getattr(site, fault)(afterwards)
                    began = time.monotonic()
                    judge.publish("probe", "")
                    key, taken = f"ms at most after {fault}", time.monotonic() - began
                    figures[key] = max(figures[key], round(taken * 1000))
                    figures[fault] += 1
                site.leader()
                time.sleep(2.2)  # so that the next comes while jobs flow
    return dict(sorted(figures.items()))


class Site:
    """Each router reaches the database's two ports through relays of its own."""

    def __init__(self, stack):
        self._stack, self._primary = stack, stack.enter_context(postgres.Postgres.started())
        self._ports, self._relays = {self._primary.port, free_port()}, {}
        for _ in range(2):
            relays = [stack.enter_context(Relay(port)) for port in self._ports]
            url = postgres.url(",".join(f"127.0.0.1:{relay.port}" for relay in relays), "jobs")
            self._relays[stack.enter_context(Restartable(free_port(), "--store", url))] = relays
        self.addresses = ",".join(f"127.0.0.1:{server.port}" for server in self._relays)

    def leader(self):
        leaders = until(lambda: [server for server in self._relays if _accepts(server)])
        assert len(leaders) == 1, "two routers accept"
        return leaders[0]

    def kill(self, afterwards):
        (leader := self.leader()).stop()
        afterwards.callback(leader.start)

    def freeze(self, afterwards):
        (leader := self.leader()).process.send_signal(signal.SIGSTOP)
        afterwards.callback(leader.process.send_signal, signal.SIGCONT)

    def cut_off(self, afterwards):
        for relay in self._relays[self.leader()]:
            afterwards.enter_context(relay.frozen())

    def crash_database(self, afterwards):
        self._primary.crash()
        self._primary.start()

    def promote_replica(self, afterwards):
        (port,) = self._ports - {self._primary.port}
        replica = self._stack.enter_context(self._primary.with_replica(port))
        time.sleep(0.5)  # of commits that wait for it
        self._primary.crash()
        replica.promote()
        self._primary = replica


def _accepts(server):
    """It asks for something that needs no commit, which only the lease stands in the way of."""
    with suppress(router.ConnectionLost), router.connect(server.port, timeout=2) as client:
        client.send(client.id, "")
        return client.receive(2)
    return False
