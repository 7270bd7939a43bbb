"""What the status pages cost a bystander, on a server that is as large as one may be."""

import asyncio
import itertools
import statistics
import timeit
from functools import partial
from urllib.request import urlopen

import router
import router.aio
from benchmarks import pressure, servers
from tests.support.processes import free_port

GROUPS, JOBS = 10_000, 10_000_000
PATHS = (
    *("", "api/status?rows=12&by_name=1&queue_page=800", "api/status?queue_filter=g+on+q.9"),
    *("api/group?pattern=q.0&name=g", "api/partitions?pattern=q.0&name=g", "api/search?q=7"),
    *(f"api/jobs?pattern=q.0&name=g&state={state}" for state in ("waiting", "dead", "done")),
    *("api/deaths?pattern=q.0&name=g", "api/batch?name=b", "api/batch-jobs?name=b"),
    *("api/schedules?q=nightly", "metrics"),
)


def scrape_seconds():
    """The median, with 1,000 groups."""
    groups = [word for n in range(1_000) for word in ("--group", f"q.{n}=g")]
    with servers.slot_router("--admin", admin := free_port(), *groups):
        scrape = partial(urlopen, f"http://127.0.0.1:{admin}/metrics")
        return statistics.median(timeit.repeat(lambda: scrape().read(), number=1))


def longest_round_trips(seconds):
    """In milliseconds: while every page and query is asked for in turn, and while none is."""
    with servers.slot_router("--admin", admin := free_port()) as server:
        asyncio.run(_fill(server.port))
        url = f"http://127.0.0.1:{admin}/"
        return [
            pressure.longest_round_trip(server.port, seconds, pressure.fetch, url, paths, 0.01)
            for paths in (PATHS, ())
        ]


async def _fill(port):
    """One group has a row for each of 100,000 jobs with keys and partitions, and dead letters."""

    async def fill_some():
        for n in numbers:
            await client.declare_group(f"q.{n}", "g")
            await client.publish_many(f"q.{n}", itertools.repeat(b"x", JOBS // GROUPS))
            await client.schedule(f"q.{n}", b"x", name="nightly", cron="0 3 * * *")

    numbers = iter(range(GROUPS))
    async with router.aio.connect(port, timeout=120) as client:
        await asyncio.gather(*(fill_some() for _ in range(32)))
        named = (router.NewJob(b"x", str(n), partition=str(n % 999)) for n in range(100_000))
        await client.publish_many("q.0", named, batch="b")
        jobs = await client.subscribe("q.0", group="g", window=100)
        for n in range(500):
            await (await jobs.receive(30)).reject(f"reason {n % 20}")
