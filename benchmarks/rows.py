"""The rows of the report. Each function measures one round, with every contender in turn."""

import os
import time
from collections.abc import Callable
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import router
from benchmarks import (
    calls,
    clients,
    control,
    driver,
    fleet,
    frameworks,
    named,
    pressure,
    queues,
    saturated,
    servers,
    status,
    tasks,
    web,
)
from benchmarks.dialects import Mosquitto, Nats, Redis, SlotRouter
from router.wire.names import hash_token
from tests.support import certificates, release
from tests.support.postgres import Postgres
from tests.support.processes import free_port

US = "Slot Router"
REDIS, RABBIT, TABLE = "Redis Streams", "RabbitMQ", "a table"
TASK_PEERS = "Dramatiq", "Huey", "Taskiq"
SLOW_SYNC = 0.002  # seconds added to every fsync
RAW = {
    US: (servers.slot_router, SlotRouter()),
    "NATS": (servers.nats, Nats(verbose=True)),
    "NATS unconfirmed": (servers.nats, Nats(verbose=False)),
    "Redis": (servers.redis, Redis()),
    "Mosquitto": (servers.mosquitto, Mosquitto()),
}


class Target(NamedTuple):
    """A bound on our figure divided by the best of `others`, or with none on our figure."""

    bound: float | None  # with None, the ratio is only shown
    others: tuple[str, ...] = ()


class Row(NamedTuple):
    title: str
    unit: str  # a rate is better when higher, and anything else when lower
    targets: list[Target]


class Workload(NamedTuple):
    measure: Callable[[float], list[dict[str, float]]]  # seconds: the figures for each row
    rows: list[Row]
    is_long: bool = False  # it takes minutes, so it gets one round


def direct(seconds, **shape):
    figures = {}
    for name, (start, dialect) in RAW.items():
        if start is servers.mosquitto:  # Nagle's delay speeds small messages, and stalls large
            start = partial(start, no_delay="sizes" in shape)
        with start() as server:
            figures[name] = driver.throughput(dialect, server.port, seconds, **shape)
    return [figures]


def round_trip(seconds):
    medians, tails = {}, {}
    for name in (US, "NATS", "NATS unconfirmed"):
        start, dialect = RAW[name]
        with start() as server:
            times = driver.round_trips(dialect, server.port, seconds)
        medians[name], tails[name] = (times[len(times) * p // 100] * 1e6 for p in (50, 99))
    return [medians, tails]


def _through_clients(seconds, contenders):
    figures = {}
    for name, (start, *ends, rough_rate) in contenders.items():
        with start() as server:
            figures[name] = clients.rate(ends, server.port, int(rough_rate * seconds))
    return [figures]


queue = partial(
    _through_clients,
    contenders={
        US: (
            servers.slot_router,
            clients.router_publisher,
            partial(clients.router_subscriber, group=None),
            400_000,
        ),
        REDIS: (servers.redis, clients.redis_publisher, clients.redis_subscriber, 60_000),
        "JetStream": (
            servers.nats,
            clients.jetstream_publisher,
            clients.jetstream_subscriber,
            15_000,
        ),
    },
)
request = partial(
    _through_clients,
    contenders={
        US: (servers.slot_router, clients.router_caller, clients.router_responder, 8_000),
        "nats-py": (servers.nats, clients.nats_caller, clients.nats_responder, 5_000),
        "pyzmq": (servers.zmq_proxy, clients.zmq_caller, clients.zmq_responder, 10_000),
    },
)


def _durable(title, contenders, bounds):
    """A row for each disk. A contender is its two ends, and its rough rate on each disk."""
    starts = {
        US: servers.slot_router,
        REDIS: servers.durable_redis,
        RABBIT: servers.rabbitmq,
        TABLE: servers.table,
        "beanstalkd": servers.beanstalkd,
    }

    def on_disk(seconds, disk):
        delay = (0, SLOW_SYNC)[disk]
        runs = {
            name: (partial(starts[name], sync_delay=delay), *ends, rates[disk])
            for name, (*ends, rates) in contenders.items()
        }
        return _through_clients(seconds, runs)[0]

    return Workload(
        lambda seconds: [on_disk(seconds, 0), on_disk(seconds, 1)],
        [
            Row(f"{title}{disk}", "/s", [Target(bound, peers) for bound, *peers in each])
            for disk, each in zip(("", ", slow disk"), bounds, strict=True)
        ],
    )


bulk_jobs = _durable(
    "Jobs, `publish_many` and a window of 128",
    {
        US: (clients.router_publisher, clients.router_subscriber, (300_000, 150_000)),
        REDIS: (clients.redis_publisher, clients.redis_subscriber, (60_000, 15_000)),
        TABLE: (queues.table_publisher, queues.table_subscriber, (60_000, 20_000)),
    },
    bounds=([(2.3, REDIS), (None, TABLE)], [(3, REDIS), (None, TABLE)]),
)
task_jobs = _durable(
    "Jobs from 64 asyncio tasks",
    {
        US: (
            clients.router_tasks,
            partial(clients.router_subscriber, ordered=False),
            (20_000, 12_000),
        ),
        REDIS: (
            clients.redis_tasks,
            partial(clients.redis_subscriber, ordered=False),
            (12_000, 9_000),
        ),
        RABBIT: (queues.rabbitmq_tasks, queues.rabbitmq_subscriber, (7_000, 6_000)),
    },
    bounds=([(1.5, REDIS), (5, RABBIT)], [(1.2, REDIS), (None, RABBIT)]),
)
single_jobs = _durable(
    "Jobs, one call each and a window of 1",
    {
        US: (
            clients.router_single_publisher,
            partial(clients.router_subscriber, window=1),
            (3_000, 300),
        ),
        REDIS: (
            clients.redis_single_publisher,
            partial(clients.redis_subscriber, window=1),
            (3_000, 150),
        ),
        "beanstalkd": (clients.beanstalkd_publisher, clients.beanstalkd_subscriber, (6_000, 200)),
        RABBIT: (
            queues.rabbitmq_publisher,
            partial(queues.rabbitmq_subscriber, window=1),
            (2_500, 200),
        ),
        TABLE: (
            queues.table_single_publisher,
            partial(queues.table_subscriber, window=1),
            (2_500, 150),
        ),
    },
    bounds=(
        [(1, RABBIT, TABLE), (None, REDIS), (None, "beanstalkd")],
        [(1.4, RABBIT, TABLE), (1, REDIS), (1, "beanstalkd")],
    ),
)


large_jobs = _durable(
    "Jobs of 1 MiB, one call each",
    {
        US: (clients.router_large_publisher, clients.router_large_subscriber, (200, 120)),
        REDIS: (
            clients.redis_large_publisher,
            clients.redis_large_subscriber,
            (200, 120),
        ),
    },
    bounds=([(1, REDIS)], [(None, REDIS)]),
)


def saturated_jobs(seconds):
    def ours(*options, sync_delay=0, backlog=0, policy=(), **dialect):
        with servers.slot_router(*options, sync_delay=sync_delay) as server:
            if backlog or policy:
                with router.connect(server.port) as client:
                    client.declare_group("jobs", "workers", **dict(policy))
                    client.publish_many("jobs", [saturated.PAYLOAD] * backlog)
            return saturated.rate(saturated.SlotRouter(**dialect), server.port, 2 * seconds)

    def redis(sync_delay=0):
        with servers.durable_redis(sync_delay) as server:
            return saturated.rate(saturated.Redis(), server.port, 2 * seconds)

    plain, peer = ours(), {REDIS: redis()}
    figures = [
        {US: plain} | peer,
        {US: ours(sync_delay=SLOW_SYNC), REDIS: redis(SLOW_SYNC)},
        {US: ours(with_keys=True)} | peer,
        {US: ours(partitions=1_000)} | peer,
        {US: ours(backlog=pressure.MILLION), "without": plain},
        {US: ours(policy={"keep": 0.5}), "a day": plain},
    ]
    with Postgres.started() as cluster, TemporaryDirectory() as folder:
        with patch.dict(os.environ, PYTHONPATH=release.unpack(folder, 2)):
            released = ours("--store", cluster.new_url())
        return [*figures, {US: ours("--store", cluster.new_url()), "0.3.0": released}]


def fleet_jobs(seconds):
    any_order = {"window": 1, "ordered": False}
    contenders = {
        US: (
            servers.slot_router,
            clients.router_single_publisher,
            partial(clients.router_subscriber, **any_order),
        ),
        RABBIT: (
            servers.rabbitmq,
            queues.rabbitmq_publisher,
            partial(queues.rabbitmq_subscriber, window=1),
        ),
        REDIS: (
            servers.durable_redis,
            clients.redis_single_publisher,
            partial(clients.redis_subscriber, **any_order),
        ),
    }
    figures = {}
    for name, (start, *ends) in contenders.items():
        with start() as server:
            figures[name] = fleet.jobs_per_cpu_second(server, *ends, int(16_000 * seconds))
    return [figures]


def keyed_jobs(seconds):
    ours = named.keyed_tasks, partial(clients.router_subscriber, ordered=False), 15_000
    redis = clients.redis_tasks, partial(clients.redis_subscriber, ordered=False), 12_000
    return _through_clients(
        seconds, {US: (servers.slot_router, *ours), REDIS: (servers.durable_redis, *redis)}
    )


def lookups(seconds):
    (many, grown), (few, _) = named.one_among(10_000_000), named.one_among(1_000)
    return [*({US: a, "a thousand": b} for a, b in zip(many, few, strict=True)), {US: grown}]


def partitions(seconds):
    count = int(8_000 * seconds)
    many = {US: named.backlog_rate(count, 1_000), "without": named.backlog_rate(count, 0)}
    return [many, {US: named.backlog_rate(count // 5, 1, workers=1)}]


def job_control(seconds):
    plain, count = clients.router_publisher, int(200_000 * seconds)
    rates = {
        US: control.bulk_rate(control.batch_publisher, count),
        "without": control.bulk_rate(plain, count),
    }
    return [{US: control.cancel_reaches_a_handler()}, {US: control.step_follows_its_batch()}, rates]


def millions(_):
    due = datetime.now(UTC) + timedelta(seconds=45)
    figures = [
        control.a_million(lambda n: {"expires": due}, work_off=False)[1],
        *control.a_million(lambda n: {"batch": "b0"}),
        *control.a_million(lambda n: {"batch": f"b{999_999 - n}"}),
        *control.a_million(lambda n: {"partition": str(n)}, partition_rate="1/h"),
    ]
    return [{US: each} for each in figures]


def rate_limit(seconds):
    mean, most = named.under_a_rate(1_000, 3 * seconds)
    return [{US: mean}, {US: most}]


def http(seconds):
    with web.serving() as (_, port):
        empty, single, batches = (
            web.rate(port, each, seconds) for each in (web.NOTHING, web.SINGLE, web.BATCH)
        )
    return [
        {US: single, "an empty route": empty},
        {US: 100 * batches},
        {US: web.longest_beside_a_flood(2 * seconds)},
    ]


def accounts(seconds):
    """A confined account, beside the one token that may do everything."""
    grants = "".join(f'{each} = ["jobs", "echo"]\n' for each in ("write", "read", "serve"))
    text = f'[team]\ntokens = ["{hash_token(b"team")}"]\ngroups = ["workers"]\n{grants}'
    single = clients.router_single_publisher, partial(clients.router_subscriber, window=1)
    loads = (
        ((clients.router_publisher, clients.router_subscriber), 200_000),
        (single, 2_000),
        ((clients.router_caller, clients.router_responder), 8_000),
    )

    def rate(token, ends, rough_rate):
        with (
            servers.slot_router("--accounts", file, "--token-file", root) as server,
            patch.dict(os.environ, ROUTER_TOKEN=token),
        ):
            return clients.rate(ends, server.port, int(rough_rate * seconds))

    with TemporaryDirectory() as folder:
        (file := Path(folder, "accounts.toml")).write_text(text)
        (root := Path(folder, "token")).write_text("root")
        return [{US: rate("team", *load), "without": rate("root", *load)} for load in loads]


def half_load(seconds):
    """Both get the same steady rate: half of the most that we can do."""
    ends = clients.router_single_publisher, partial(clients.router_subscriber, window=1)
    with servers.slot_router() as server:
        rate = clients.rate(ends, server.port, int(3_000 * seconds)) / 2
    medians, tails = {}, {}
    for name, start, measure in (
        (US, servers.slot_router, calls.router_publish_times),
        (REDIS, servers.durable_redis, calls.redis_publish_times),
    ):
        with start() as server:
            times = measure(server.port, rate, 3 * seconds)
        medians[name], tails[name] = (times[len(times) * p // 100] * 1e6 for p in (50, 99))
    return [medians, tails]


def threads(seconds):
    figures = {}
    for name in (US, "a client each"):
        with servers.slot_router() as server:
            figures[name] = calls.threaded_request_cost(server.port, seconds, name == US)
    return [figures]


def client_time(seconds):
    with servers.slot_router() as server, TemporaryDirectory() as folder:
        measure = partial(calls.client_costs, server.port, int(5_000 * seconds))
        costs = zip(measure(), measure(cwd=release.unpack(folder, 2)), strict=True)
        return [{US: ours, "0.3.0": released} for ours, released in costs]


def patterns(seconds):
    return [{US: calls.publish_cost(seconds, 10_000), "100": calls.publish_cost(seconds, 100)}]


def writes(seconds):
    to_ten, for_a_retry = pressure.written_for_a_large_job(groups=10, retries=100)
    to_one, _ = pressure.written_for_a_large_job(groups=1)
    return [{US: to_ten / 1e3, "one group": to_one / 1e3}, {US: for_a_retry / 1e3}]


def delayed(seconds):
    ends = clients.router_publisher, clients.router_subscriber
    rate = partial(clients.rate, ends, count=int(300_000 * seconds))
    with servers.slot_router() as server:
        alone, before = rate(server.port), server.resident()
        pressure.publish_delayed(server.port, "jobs", "workers", due=time.time() + 86_400)
        beside = rate(server.port)
        grown = server.resident() - before
    with servers.slot_router() as server:
        longest = pressure.fall_due(server.port)
    return [{US: grown / 1e6}, {US: beside, "without": alone}, {US: longest}]


def postgres_jobs(seconds):
    @contextmanager
    def on_postgres():
        with Postgres.started() as cluster, servers.slot_router("--store", cluster.new_url()) as us:
            yield us

    redis = servers.durable_redis, clients.redis_publisher, clients.redis_subscriber, 60_000
    ours = on_postgres, clients.router_publisher, clients.router_subscriber, 200_000
    return _through_clients(seconds, {US: ours, REDIS: redis})


def tls_jobs(seconds):
    ends = clients.router_publisher, clients.router_subscriber
    rate = partial(clients.rate, ends, count=int(300_000 * seconds))
    with servers.slot_router() as server:
        plain = rate(server.port)
    with TemporaryDirectory() as folder:
        certificates.make(Path(folder))
        options = "--tls-cert", f"{folder}/cert.pem", "--tls-key", f"{folder}/key.pem"
        trusting = patch.dict(os.environ, ROUTER_TLS_CA=f"{folder}/ca.pem")
        with servers.slot_router(*options) as server, trusting:
            return [{US: rate(f"tls://localhost:{server.port}"), "without": plain}]


def celery(seconds):
    figures = {}
    for name, start, scheme in (
        (US, servers.slot_router, "slotrouter"),
        ("Redis", servers.durable_redis, "redis"),
    ):
        with start() as server:
            url = f"{scheme}://127.0.0.1:{server.port}"
            figures[name] = frameworks.celery_rate(url, int(3_000 * seconds))
    return [figures]


def _tasks(title, function, rows=0, library="router", bounds=(1.25, 2), peers=TASK_PEERS):
    def measure(seconds):
        count, together, worked = int(seconds * (1_000 if rows else 5_000)), {}, {}
        for name in (US, *peers):
            with servers.slot_router() if name == US else servers.durable_redis() as server:
                its = library if name == US else name.lower()
                times = tasks.seconds_for(its, server.port, count, function, rows)
            together[name], worked[name] = count / sum(times), count / times[1]
        return [together, worked]

    halves = zip(("enqueued and worked off", "worked off"), bounds, strict=True)
    return Workload(
        measure, [Row(f"{title}, {half}", "/s", [Target(bound, peers)]) for half, bound in halves]
    )


def clearing(seconds):
    figures = []
    for clear in (pressure.purge_a_million, pressure.requeue_a_million):
        with servers.slot_router() as server:
            longest, rate = clear(server.port)
        figures += [{US: longest}, {US: rate}]
    return figures


def stalled(seconds):
    ends = clients.router_large_publisher, clients.router_large_subscriber
    rate = partial(clients.rate, ends, count=int(200 * seconds))
    with servers.slot_router() as server:
        alone = rate(server.port)
        with pressure.stalled_uploads(server.port):
            return [{US: rate(server.port), "without": alone}, {US: server.resident() / 1e6}]


def crowd(seconds):
    rate = partial(driver.throughput, SlotRouter(), seconds=2 * seconds)
    with servers.slot_router() as server:
        alone = rate(server.port)
    with pressure.crowded_server() as (server, url):
        crowded = rate(server.port)
        with pressure.beside(pressure.fetch, url, pressure.POLLED, 1):
            watched = rate(server.port)
        paths = pressure.POLLED + pressure.OTHER_PATHS
        held = pressure.longest_round_trip(server.port, seconds, pressure.fetch, url, paths, 0)
    return [{US: crowded, "without": alone}, {US: watched, "without": crowded}, {US: held}]


def growth(seconds):
    sizes = {"subscriptions": 100, "names": 1_000, "backlog": 100_000}
    return [
        {
            US: pressure.delivery_cost(seconds, **{what: 10 * size}),
            "a tenth": pressure.delivery_cost(seconds, **{what: size}),
        }
        for what, size in sizes.items()
    ]


def bystander(seconds):
    figures = []
    for attack in (pressure.nack_storm, pressure.subscribe_flood, pressure.fan_out):
        with servers.slot_router() as server:
            longest = pressure.longest_round_trip(server.port, 2 * seconds, attack, server.port)
        figures.append({US: longest})
    return figures


def memory(seconds):
    with_page = partial(servers.slot_router, "--admin", free_port())
    starts = {US: with_page, "NATS": servers.nats, "Redis": servers.redis}
    figures = {}
    for name, start in starts.items():
        with start() as server:
            figures[name] = server.resident() / 1e6
    return [figures]


def _direct(title, bound, **shape):
    return Workload(
        partial(direct, **shape), [Row(title, "/s", [Target(bound, ("NATS", "Redis"))])]
    )


WORKLOADS = {
    "pairs": _direct("Direct, four pairs, 16 to 256 B", 1.25),
    "scatter": _direct("Direct, one sender to 16 at random", 0.9, senders=1, receivers=16),
    "large": _direct("Direct, four pairs, 8 to 16 kB", None, sizes=(8_000, 16_000)),
    "round-trip": Workload(
        round_trip,
        [
            Row(f"Round trip, {p}", " µs", [Target(1, ("NATS",))])
            for p in ("median", "99th percentile")
        ],
    ),
    "queue": Workload(
        queue,
        [
            Row(
                "Plain subscription, confirmed and acked, in memory",
                "/s",
                [Target(3, (REDIS,)), Target(15, ("JetStream",))],
            )
        ],
    ),
    "saturated": Workload(
        saturated_jobs,
        [
            Row(f"Saturated{what}", "/s", [Target(bound, (other,))])
            for what, bound, other in (
                ("", 0.5, REDIS),
                (", slow disk", 1, REDIS),
                (", each job with a key", 0.3, REDIS),
                (", in 1,000 partitions", 0.25, REDIS),
                (", with a backlog of a million", 0.7, "without"),
                (", with a `keep` of half a second", 0.7, "a day"),
                (", on PostgreSQL", 2.5, "0.3.0"),
            )
        ],
    ),
    "fleet": Workload(
        fleet_jobs,
        [
            Row(
                "A fleet, for each second of the server's processor time",
                "/s",
                [Target(2, (RABBIT,)), Target(None, (REDIS,))],
            )
        ],
    ),
    "bulk-jobs": bulk_jobs,
    "postgres-jobs": Workload(
        postgres_jobs,
        [Row("The same bulk jobs on PostgreSQL", "/s", [Target(2, (REDIS,))])],
    ),
    "tls-jobs": Workload(
        tls_jobs, [Row("The same bulk jobs over TLS", "/s", [Target(0.7, ("without",))])]
    ),
    "task-jobs": task_jobs,
    "single-jobs": single_jobs,
    "keyed-jobs": Workload(
        keyed_jobs, [Row("Jobs with keys from 64 asyncio tasks", "/s", [Target(1, (REDIS,))])]
    ),
    "lookups": Workload(
        lookups,
        [
            *(
                Row(f"{verb} one job among ten million", " µs", [Target(2, ("a thousand",))])
                for verb in ("Looking up", "Replacing", "Cancelling")
            ),
            Row("Memory that ten million keys add", " MB", []),
        ],
        is_long=True,
    ),
    "partitions": Workload(
        partitions,
        [
            Row("Jobs in 1,000 partitions, 16 workers", "/s", [Target(0.7, ("without",))]),
            Row("Jobs in one partition", "/s", [Target(1_000)]),
        ],
    ),
    "many-partitions": Workload(
        lambda _: [{US: named.memory_of_partitions(pressure.MILLION)}],
        [Row("Memory that a million partitions add", " MB", [Target(20)])],
        is_long=True,
    ),
    "control": Workload(
        job_control,
        [
            Row("From a cancel to its idle asyncio handler, at most", " ms", [Target(50)]),
            Row("From a batch's last Ack to its step", " ms", [Target(20)]),
            Row("Bulk jobs in a batch", "/s", [Target(0.7, ("without",))]),
        ],
    ),
    "millions": Workload(
        millions,
        [Row("Longest round trip while a million jobs expire at once", " ms", [Target(50)])]
        + [
            row
            for what in (
                "a batch of a million",
                "a million batches",
                "a million partitions with a rate",
            )
            for row in (
                Row(f"Memory added by {what}", " MB", [Target(20)]),
                Row(f"Longest round trip beside {what}", " ms", [Target(50)]),
            )
        ],
        is_long=True,
    ),
    "rate": Workload(
        rate_limit,
        [
            Row("Jobs under a rate of 1,000 a second", "/s", [Target(950)]),
            Row("The most in any one second of that", " jobs", [Target(1_000)]),
        ],
    ),
    "http": Workload(
        http,
        [
            Row("Single publishes over HTTP", "/s", [Target(0.6, ("an empty route",))]),
            Row("Jobs over HTTP, in batches of 100", "/s", [Target(50_000)]),
            Row("Longest round trip beside 1,000 takes and an HTTP flood", " ms", [Target(50)]),
        ],
    ),
    "accounts": Workload(
        accounts,
        [
            Row(f"{what} under an account", "/s", [Target(0.95, ("without",))])
            for what in ("Bulk jobs", "Single jobs", "Requests")
        ],
    ),
    "half-load": Workload(
        half_load,
        [
            Row(f"A durable publish at half load, {p}", " µs", [Target(None, (REDIS,))])
            for p in ("median", "99th percentile")
        ],
    ),
    "tasks": _tasks("Plain tasks", "plain"),
    "async-tasks": _tasks("Async tasks", "awaited"),
    "large-tasks": _tasks("Plain tasks with 50 kB of arguments", "plain", rows=500),
    "django-tasks": _tasks("Django's tasks", "plain", library="django", bounds=(None, None)),
    "dramatiq": _tasks(
        "Dramatiq's tasks", "plain", 0, "dramatiq-router", (None, None), ("Dramatiq",)
    ),
    "celery": Workload(celery, [Row("Empty Celery tasks", "/s", [Target(1.1, ("Redis",))])]),
    "large-jobs": large_jobs,
    "writes": Workload(
        writes,
        [
            Row("Written for a job of 1 MiB to ten groups", " kB", [Target(1.1, ("one group",))]),
            Row("Written for each retry of that job", " kB", [Target(100)]),
        ],
    ),
    "delayed": Workload(
        delayed,
        [
            Row("Memory that a million delayed jobs add", " MB", [Target(20)]),
            Row("Other jobs of the same group meanwhile", "/s", [Target(0.9, ("without",))]),
            Row("Longest round trip while a million delayed jobs fall due", " ms", [Target(50)]),
        ],
        is_long=True,
    ),
    "clearing": Workload(
        clearing,
        [
            Row("Longest round trip while a million jobs are purged", " ms", [Target(50)]),
            Row("Jobs purged, each with a row of its own", "/s", [Target(50_000)]),
            Row("Longest round trip while a million are requeued", " ms", [Target(50)]),
            Row("Dead letters requeued", "/s", [Target(None)]),
        ],
        is_long=True,
    ),
    "stalled": Workload(
        stalled,
        [
            Row("Jobs of 1 MiB, beside 100 stalled uploads", "/s", [Target(0.9, ("without",))]),
            Row("Resident memory meanwhile", " MB", [Target(None)]),
        ],
    ),
    "request": Workload(
        request,
        [Row("Request and reply", "/s", [Target(None, ("pyzmq",)), Target(1, ("nats-py",))])],
    ),
    "threads": Workload(
        threads,
        [
            Row(
                "Client time for a request, 100 threads on one",
                " µs",
                [Target(2, ("a client each",))],
            )
        ],
    ),
    "client": Workload(
        client_time,
        [
            Row(f"Client time for {what}", " µs", [Target(0.6, ("0.3.0",))])
            for what in ("a publish", "a job taken and acked")
        ],
    ),
    "patterns": Workload(
        patterns, [Row("Server time for a publish, 10,000 patterns", " µs", [Target(2, ("100",))])]
    ),
    "crowd": Workload(
        crowd,
        [
            Row("Four pairs, with 10,000 idle connections", "/s", [Target(0.9, ("without",))]),
            Row("The same, with the page and a scrape", "/s", [Target(0.95, ("without",))]),
            Row("Longest round trip beside any HTTP request", " ms", [Target(20)]),
        ],
    ),
    "status": Workload(
        lambda _: [dict(zip((US, "unwatched"), status.longest_round_trips(20), strict=True))],
        [
            Row(
                "Longest round trip beside any page, 10,000,000 jobs in 10,000 groups",
                " ms",
                [Target(20)],
            )
        ],
        is_long=True,
    ),
    "scrape": Workload(
        lambda _: [{US: status.scrape_seconds()}],
        [Row("A scrape with 1,000 groups", " s", [Target(1)])],
    ),
    "growth": Workload(
        growth,
        [
            Row(f"Server time for a delivery, {what}", " µs", [Target(1.2, ("a tenth",))])
            for what in ("1,000 subscriptions", "10,000 queue names", "backlog of 1,000,000")
        ],
    ),
    "bystander": Workload(
        bystander,
        [
            Row(f"Longest round trip beside {what}", " ms", [Target(50)])
            for what in ("a Nack storm", "a flood of subscribes", "a fan-out to 1,000")
        ],
    ),
    "memory": Workload(memory, [Row("Resident memory when idle", " MB", [Target(60)])]),
}
