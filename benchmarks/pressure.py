"""Slot Router against itself: with ten times the state, watched, and beside a hostile client."""

import itertools
import json
import math
import multiprocessing
import os
import time
from contextlib import ExitStack, contextmanager
from urllib.request import urlopen

import psutil

import router
from benchmarks import driver, servers
from benchmarks.dialects import SlotRouter
from router.server.preflight import reserve_descriptors
from router.wire import frames
from router.wire.bundles import Bundle, ranges
from router.wire.frames import Mode, split_frame
from router.wire.vocabulary import Verdict
from tests.support import raw
from tests.support.processes import free_port
from tests.support.questions import publish, subscribe

IDLE_CONNECTIONS = 10_000
MILLION = 1_000_000
POLLED = ("api/status?rows=12&unused=0", "metrics")  # as the page and Prometheus ask
OTHER_PATHS = ("", "static/page.js", "api/status?rows=200&page=49", "api/status?filter=127")

_processes = multiprocessing.get_context("fork")


@contextmanager
def crowded_server():
    """A server with idle connections, and the address of its status page."""
    reserve_descriptors(IDLE_CONNECTIONS, "IDLE_CONNECTIONS")
    admin = free_port()
    with ExitStack() as stack:
        server = stack.enter_context(servers.slot_router("--slots", 10_100, "--admin", admin))
        for _ in range(IDLE_CONNECTIONS):
            stack.enter_context(SlotRouter().connect(server.port, receives=True).sock)
        yield server, f"http://127.0.0.1:{admin}/"


@contextmanager
def beside(work, *arguments):
    process = _processes.Process(target=work, args=arguments, daemon=True)
    process.start()
    try:
        yield process
        assert process.is_alive(), f"{work.__name__} ended early"
    finally:
        process.kill()
        process.join()


def fetch(url, paths, pause):
    while True:
        for path in paths:
            with urlopen(url + path) as response:
                response.read()
        time.sleep(pause)


def longest_round_trip(port, seconds, work, *arguments):
    with beside(work, *arguments):
        return driver.round_trips(SlotRouter(), port, seconds)[-1] * 1000


def delivery_cost(seconds, subscriptions=0, names=1, backlog=0):
    """Microseconds of the server's time to take in, deliver and settle one message."""
    with servers.slot_router() as server, router.connect(server.port) as client:
        for index in range(subscriptions):
            client.subscribe(f"other.{index}.*", group="idle")
        jobs = client.subscribe("jobs.*", group="workers")
        client.publish_many("jobs.old", itertools.repeat(bytes(64), backlog))
        queues = itertools.cycle([f"jobs.{index}" for index in range(names)])
        count, before, ends = 0, server.cpu_seconds(), time.monotonic() + seconds
        while time.monotonic() < ends:
            client.publish(next(queues), bytes(64))
            jobs.receive().ack()
            count += 1
        return (server.cpu_seconds() - before) / count * 1e6


def publish_delayed(port, queue, group, due):
    """A million jobs that fall due at one time, each with a row of its own in the store."""
    sock = _hello(port, frames.DECLARE_GROUP.pack(1, queue.encode(), group.encode(), b""))
    for _ in range(MILLION // 250):
        delay = math.ceil((due - time.time()) * 1000) / 1000
        assert delay > 0, "they could not all be published before they were due"
        _exchange(sock, publish(2, queue.encode(), bytes(64), delay=delay) * 250, frames.SYNC)


def fall_due(port):
    """The longest round trip in milliseconds, while a worker takes them all. None may be early."""

    def work():
        with router.connect(port) as client:
            jobs = client.subscribe("later", group="g", window=1_024)
            for job in itertools.islice(jobs, MILLION):
                assert time.time() >= due
                job.ack()

    due = time.time() + 180
    publish_delayed(port, "later", "g", due)
    return longest_during(port, work, start_at=due - 1)


def written_for_a_large_job(groups, retries=0):
    """The bytes that the server writes for a job of 1 MiB, and then for each of its retries."""
    with servers.slot_router() as server, router.connect(server.port) as client:

        def written():
            client.declare_group("idle", "idle")  # which is answered after a commit
            return psutil.Process(server.pid).io_counters().write_chars

        for n in range(groups):
            client.declare_group("large", f"g{n}", retries=retries)
        at_first = written()
        client.publish("large", os.urandom(2**20))
        with_the_job, jobs = written(), client.subscribe("large", group="g0")
        for _ in range(retries):
            jobs.receive(30).nack()
        return with_the_job - at_first, (written() - with_the_job) / max(1, retries)


def purge_a_million(port):
    publish_delayed(port, "later", "g", due=time.time() + 86_400)
    return _clearing(port, lambda client: client.purge("later", "g"))


def requeue_a_million(port):
    with router.connect(port) as client:
        jobs = client.subscribe("poison", group="g", window=1_024)
        client.publish_many("poison", itertools.repeat(bytes(64), MILLION))
        for job in itertools.islice(jobs, MILLION):
            job.reject()
    return _clearing(port, router.Client.requeue_dead_letters)


def _clearing(port, clear):
    def work():
        with router.connect(port) as client:
            assert clear(client) == MILLION

    began = time.monotonic()
    return longest_during(port, work), MILLION / (time.monotonic() - began)


def longest_during(port, work, start_at=0):
    """The longest round trip in milliseconds, from `start_at` until `work` has ended."""
    worker, longest = _processes.Process(target=work, daemon=True), 0
    worker.start()
    time.sleep(max(0, start_at - time.time()))
    deadline = time.monotonic() + 600
    while worker.is_alive():
        assert time.monotonic() < deadline, "the work did not end"
        longest = max(longest, driver.round_trips(SlotRouter(), port, 1)[-1])
    assert worker.exitcode == 0, "the work failed"
    return longest * 1000


@contextmanager
def stalled_uploads(port):
    """A hundred clients, each half way through a message of 4 MiB."""
    frame = publish(1, b"jobs", bytes(4 * 2**20))
    half = b"".join(itertools.islice(split_frame(1, frame[:4], frame[4:]), 32))
    with ExitStack() as stack:
        for _ in range(100):
            _exchange(stack.enter_context(_hello(port)), half)
            time.sleep(0.02)
        yield


def nack_storm(port):
    """A full window of the largest size, nacked in one write, again and again.

    The last job of each write is acked, or the group would be slowed for failing.
    """
    client = raw.Raw(port)
    client.write(raw.hello())
    client.frame()
    client.write(subscribe(1, b"storm", b"g", window=4_096))
    *_, terms = frames.ANSWER.unpack(memoryview(client.frame())[4:])
    identity = int(json.loads(bytes(terms))["identity"])
    while True:
        client.write(b"".join(publish(2, b"storm", *[b"x"] * 1_024) for _ in range(4)))
        held = _take_jobs(client, 4_096)
        for _ in range(3):
            ack = frames.ACK_JOBS.pack(identity, held.popitem()[0], 1)
            nacks = (
                frames.SETTLE_JOB.pack(identity, number, attempt, Verdict.NACK, 0, b"nacked")
                for number, attempt in held.items()
            )
            client.write(b"".join([*nacks, ack]))
            held = _take_jobs(client, len(held))
        client.write(b"".join(frames.ACK_JOBS.pack(identity, *run) for run in ranges(held)))


def _take_jobs(client, count):
    """The attempt of each of the next jobs, by its number."""
    held = {}
    while len(held) < count:
        if (frame := client.frame())[4] == frames.JOBS.type:
            _, first, attempt, *_, batch = frames.JOBS.unpack(memoryview(frame)[4:])
            held |= dict.fromkeys(range(first, first + len(Bundle(batch).lengths)), attempt)
    return held


def subscribe_flood(port):
    sock, tags = _hello(port), range(1, 1_001)
    joins = b"".join(subscribe(tag, b"flood.%d.*" % tag) for tag in tags)
    leaves = b"".join(frames.UNSUBSCRIBE.pack(0, tag) for tag in tags)
    while True:
        _exchange(sock, joins + leaves)


def fan_out(port):
    """The largest batches, to 1,000 subscribers with a connection each."""
    subscribers = [
        _hello(port, subscribe(1, b"fan", window=4_096, mode=Mode.LOSSY)) for _ in range(1_000)
    ]
    sock, more = _hello(port), frames.ACK.pack(1, 0, 4_096)
    while True:
        _exchange(sock, publish(1, b"fan", *[bytes(60)] * 1_024) * 8)
        for subscriber in subscribers:
            subscriber.recv(2**20)
            subscriber.sendall(more)


def _hello(port, then=b""):
    sock = SlotRouter().connect(port, receives=True).sock
    _exchange(sock, raw.hello() + then)
    return sock


def _exchange(sock, burst, last=frames.PING):
    """Write, and read until the server has dealt with it all."""
    marker = b"the end!"
    sock.sendall(burst + last.pack(int.from_bytes(marker)))
    seen = b""
    while marker not in seen:
        seen = seen[-8:] + sock.recv(2**20)
