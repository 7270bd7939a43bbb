"""Stopping a job, expiry, batches, and a rate for each partition."""

import asyncio
import itertools
import statistics
import time
from functools import partial

import router.aio
from benchmarks import clients, servers
from benchmarks.pressure import MILLION, longest_during

TRIES = 40


def cancel_reaches_a_handler():
    """The longest time in milliseconds, from the call to the handler's CancelledError."""

    async def measure(port):
        events, times = asyncio.Queue(), []

        async def handle(_):
            events.put_nowait(0)
            try:
                await asyncio.sleep(60)
            finally:
                events.put_nowait(time.perf_counter())

        async with router.aio.connect(port) as client, router.aio.connect(port) as worker:
            jobs = await worker.subscribe("jobs", group="g")
            working = asyncio.create_task(jobs.work(handle))
            for _ in range(TRIES):
                id, _ = await client.publish("jobs", ""), await events.get()
                began = time.perf_counter()
                await client.cancel(id, running=True)
                times.append(await events.get() - began)
            jobs.stop()
            await working
        return max(times) * 1000

    with servers.slot_router() as server:
        return asyncio.run(measure(server.port))


def step_follows_its_batch():
    """The median time in milliseconds, from the last Ack of 500 to the step's arrival."""
    with servers.slot_router() as server, router.connect(server.port) as client:
        parts, times = client.subscribe("parts", group="g", window=500), []
        last = client.subscribe("last", group="g")
        for name in map(str, range(TRIES)):
            client.publish_many("parts", clients.payloads(500), batch=name)
            client.publish("last", name, after=name)
            for job in list(itertools.islice(parts, 500)):
                job.ack()
            began = time.perf_counter()
            last.receive(10).ack()
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


def batch_publisher(port, count, ready):
    with router.connect(port) as client:
        ready()
        client.publish_many("jobs", clients.payloads(count), batch="all")


def bulk_rate(publisher, count):
    with servers.slot_router() as server:
        return clients.rate((publisher, clients.router_subscriber), server.port, count)


def a_million(options, work_off=True, **policy):
    """The megabytes that they add, and a bystander's longest round trip in milliseconds.

    That is while they are published, and worked off or else cancelled. A step waits meanwhile.
    """

    def run(count):
        with router.connect(server.port, timeout=60) as client:
            client.publish_many("jobs", (router.NewJob("", **options(n)) for n in range(count)))
            client.publish("last", "", after="b0")
            if work_off:
                for job in itertools.islice(
                    client.subscribe("jobs", group="g", window=1_024), count
                ):
                    job.ack()
            while any(sum(group[2:5]) + group.held_back for group in client.groups()[:1]):
                time.sleep(0.2)

    with servers.slot_router("--group", "last=g") as server:
        with router.connect(server.port) as client:
            client.declare_group("jobs", "g", **policy)
            client.publish_many("jobs", itertools.repeat("", 100_000))  # which fills its caches
            for job in itertools.islice(client.subscribe("jobs", group="g", window=1_024), 100_000):
                job.ack()
        before = server.resident()
        longest = longest_during(server.port, partial(run, MILLION))
        return (server.resident() - before) / 1e6, longest
