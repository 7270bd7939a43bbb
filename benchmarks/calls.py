"""What single calls cost: in latency at a steady rate, and in processor time."""

import itertools
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import redis

import router
from benchmarks import clients, servers
from benchmarks.pressure import beside

THREADS = 100
PATTERN_WORDS = 14  # so that 10,000 patterns can each have their wildcards in other places


def router_publish_times(port, rate, seconds):
    with router.connect(port) as client:
        client.declare_group("jobs", "workers")
        with beside(clients.router_subscriber, port, 10**9, lambda: None, "workers", 1):
            return _paced(lambda payload: client.publish("jobs", payload), rate, seconds)


def redis_publish_times(port, rate, seconds):
    client = redis.Redis("127.0.0.1", port)
    with beside(clients.redis_subscriber, port, 10**9, lambda: None, 1):
        while not client.exists("jobs"):
            time.sleep(0.01)
        return _paced(lambda payload: client.xadd("jobs", {b"p": payload}), rate, seconds)


def _paced(publish, rate, seconds):
    """The sorted times, each from when its publish was due, so that a stall counts for all."""
    times, began = [], time.perf_counter()
    for number, payload in enumerate(clients.payloads(int(rate * seconds))):
        due = began + number / rate
        time.sleep(max(0, due - time.perf_counter()))
        publish(payload)
        times.append(time.perf_counter() - due)
    return sorted(times)


def threaded_request_cost(port, seconds, is_shared):
    """Microseconds of the callers' processor time for a request."""

    def call(client):
        while time.monotonic() < ends:
            assert client.request("echo", b"x", timeout=30) == b"x"
            next(counter)

    with ExitStack() as stack:
        stack.enter_context(beside(clients.router_responder, port, 10**9, lambda: None))
        own = [
            stack.enter_context(router.connect(port)) for _ in range(1 if is_shared else THREADS)
        ]
        while not any(peer.name for peer in own[0].peers()):
            time.sleep(0.01)
        counter, ends, before = itertools.count(), time.monotonic() + seconds, time.process_time()
        threads = [threading.Thread(target=call, args=(own[n % len(own)],)) for n in range(THREADS)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return (time.process_time() - before) / next(counter) * 1e6


def publish_cost(seconds, patterns):
    """Microseconds of the server's time for a publish, beside patterns that do not match it.

    Each publish is to another queue, so that no match can be remembered.
    """

    def pattern(n):
        words = ("*" if n >> place & 1 else f"w{n % 97}" for place in range(PATTERN_WORDS))
        return f"{'.'.join(words)}.end{n}"

    groups = (word for n in range(patterns) for word in ("--group", f"{pattern(n)}=idle"))
    with servers.slot_router(*groups) as server, router.connect(server.port) as client:
        taken = client.subscribe(">", lossy=True, window=1)
        stem = ".".join(f"w{place}" for place in range(PATTERN_WORDS))
        count, before, ends = 0, server.cpu_seconds(), time.monotonic() + seconds
        while time.monotonic() < ends:
            client.publish(f"{stem}.q{count}", b"")
            count += 1
        assert taken.receive(1).queue == f"{stem}.q0"
        return (server.cpu_seconds() - before) / count * 1e6


def client_costs(port, count, **options):
    """Microseconds of a client's processor time for a publish, and for a job taken and acked.

    It is a program of its own, so that `options` can have it import a release.
    """
    program = f"""if True:
        import time, router
        with router.connect({port}) as client:
            client.declare_group("jobs", "workers")
            began = time.process_time()
            for _ in range({count}):
                client.publish("jobs", bytes(100))
            between = time.process_time()
            for _, job in zip(range({count}), client.subscribe("jobs", group="workers")):
                job.ack()
            print(between - began, time.process_time() - between)
    """
    output = subprocess.check_output([sys.executable, "-c", program], timeout=120, **options)
    return [float(seconds) / count * 1e6 for seconds in output.split()]
