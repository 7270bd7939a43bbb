"""Real processes under load, killed, stopped and cut off; and reconnections without end."""

import itertools
import random
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

import router
from router.wire import frames
from soak import team
from soak.errands import Errands
from tests.support import questions, raw
from tests.support.processes import Process, Restartable, free_port, python, started_server, until
from tests.support.proxy import Proxy
from tests.support.web import Web

# A job is written down before it is acked, so that a kill between the two makes a repeat.
WORKER = """
    import os, sys, router
    done = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    client, window = router.connect(sys.argv[1]), int(sys.argv[3])
    for job in client.subscribe(sys.argv[4], group="g", window=window):
        with job:
            os.write(done, job.payload[:10] + b"\\n")
"""


def chaos(seconds, seed=1):
    """Return the figures, having checked that every Accepted job was done or is a dead letter."""
    rng, faults, accepted, stop = random.Random(seed), Counter(), [], threading.Event()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        port = free_port()
        options = "--store", folder / "store", "--subscriber-retry-timeout", "500ms"
        options += "--http", (http := f"127.0.0.1:{free_port()}"), *team.server_options(folder)
        server = stack.enter_context(Restartable(port, "--group", "jobs=g", *options))
        proxy = stack.enter_context(Proxy(server.port))

        def hire(queue):
            way, window = rng.choice((proxy.port, server.port)), rng.choice((1, 64))
            command, env = (
                python(WORKER, way, folder / queue, window, queue),
                {"ROUTER_TOKEN": team.TOKEN},
            )
            worker = Process(command, env, stderr=subprocess.DEVNULL)
            worker.queue = queue
            return worker

        def freeze(process):
            process.send_signal(signal.SIGSTOP)
            time.sleep(rng.uniform(0.1, 1))
            process.send_signal(signal.SIGCONT)

        def kill_a_worker(index=None):
            index = rng.randrange(len(workers)) if index is None else index
            workers[index].end()
            workers[index] = hire(workers[index].queue)

        workers = [hire(queue) for queue in ("jobs", "jobs", "jobs", "named", "named")]
        stack.callback(lambda: [worker.end() for worker in workers])
        client = stack.enter_context(router.connect(proxy.port, timeout=30, token=team.TOKEN))
        team.begin(client)
        errands = Errands(stack, proxy.port, folder)
        pool = stack.enter_context(ThreadPoolExecutor())
        stack.callback(stop.set)
        publishers = (
            pool.submit(_publish, client, accepted, stop),
            pool.submit(_publish_named, client, Web(http, team.TOKEN), stop),
        )
        moves = {
            "workers killed": kill_a_worker,
            "task workers killed": errands.kill_worker,
            "workers stopped": lambda: freeze(rng.choice(workers)),
            "cuts in mid-frame": lambda: proxy.cut_after(rng.choice(("up", "down")), -1),
            "server pauses": lambda: freeze(server.process),
            "servers killed": server.restart,
        }
        ends = time.monotonic() + seconds
        while time.monotonic() < ends or len(faults) < len(moves):
            name = (
                rng.choice(list(moves)) if len(faults) == len(moves) else list(moves)[len(faults)]
            )
            time.sleep(rng.uniform(0, 0.5))
            moves[name]()
            faults[name] += 1
        stop.set()
        _, (named, cancelled) = (each.result() for each in publishers)

        for index in range(len(workers)):  # one that was cut off while it first connected has ended
            kill_a_worker(index)
        judge = stack.enter_context(router.connect(server.port, timeout=30, token=team.TOKEN))
        figures = {"scheduled jobs": team.check_schedule(judge), **errands.finish(may_repeat=True)}
        judge.purge("ticks", "g")
        until(lambda: not judge.stats()["subscriptions"]["backlog"], patience=60)
        done, done_named = (
            [*map(int, (folder / queue).read_text().split())] for queue in ("jobs", "named")
        )
        dead = {(each.queue, int(each.payload[:10])) for each in judge.list_dead_letters()}
        lost = {("jobs", n) for n in set(accepted) - set(done)} - dead
        lost |= {("named", n) for n in set(range(named)) - set(done_named)} - dead
        assert accepted and not lost, f"{len(lost)} Accepted jobs were lost"
        assert cancelled.isdisjoint(done_named), "a job ran after it was cancelled"
        team.check_order(
            [n for n in dict.fromkeys(done_named) if n < named and ("named", n) not in dead]
        )
        return figures | {
            "accepted": len(accepted) + named,
            "cancelled": len(cancelled),
            "lost": len(lost),
            "repeats": sum(len(each) - len(set(each)) for each in (done, done_named)),
            "dead": len(dead),
            **faults,
        }


def _publish_named(client, web, stop):
    """Each goes over HTTP and then through the client. Return how many, and those cancelled."""
    cancelled = set()
    for n in itertools.count():
        if stop.wait(0.02):
            return n, cancelled
        payload, terms = b"%010d" % n, {"key": str(n), "partition": str(n % team.PARTITIONS)}
        first = web.insist("queues/named", payload, **terms).body["id"]
        with suppress(router.RouterError):
            assert client.publish("named", payload, **terms) == first, "a key has two jobs"
            if n % 9 == 0 and client.cancel(
                client.publish("named", b"%010d" % (10**9 + n), delay=5)
            ):
                cancelled.add(10**9 + n)


def _publish(client, accepted, stop):
    for first in itertools.count(0, 100):
        if stop.wait(0.01):
            return
        numbers = range(first, first + 100)
        try:
            count = client.publish_many("jobs", (b"%010d" % n + bytes(n % 500) for n in numbers))
        except router.RouterError as error:
            count = error.accepted
        accepted += numbers[:count]


def reconnections(count):
    """Return the growth of the server over `count` clients that come, subscribe, and go."""
    with ExitStack() as stack:
        server = stack.enter_context(started_server())
        watcher = stack.enter_context(router.connect(server.port, timeout=30))

        def measure(clients):
            for n in range(clients):
                client, name = raw.Raw(server.port), b"client-%d" % n
                client.write(raw.hello(name) + questions.subscribe(1, name + b".*"))
                client.frame(), client.frame()
                if n % 2:
                    client.write(frames.PING.pack(2)[: n % 13])
                    client.half_close()
                    client.rest()
                client.reset()
            until(lambda: watcher.stats()["slots"]["used"] == 1)
            return server.resident()

        descriptors = psutil.Process(server.pid).num_fds
        watcher.ping()
        open_before, before = descriptors(), measure(200)
        grown = measure(count) - before
        until(lambda: descriptors() == open_before)
        assert grown < 2**20, f"the server grew by {grown:,} bytes"
        return {"reconnections": count, "bytes grown": grown, "descriptors": open_before}
