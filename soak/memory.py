"""The server's resident memory with everything full, with large backlogs, and after many names."""

import itertools
import re
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import router
from router.core.region import region_bytes
from router.server.preflight import reserve_descriptors
from router.store.location import open_local
from router.store.records import NEW, Changes, GroupRow, Job, Transaction
from router.store.rows import BLOCK, encode
from router.store.store import Store
from router.wire import frames
from router.wire.frames import Mode
from router.wire.vocabulary import Status
from tests.support import raw
from tests.support.processes import started_server
from tests.support.questions import publish, subscribe
from tests.support.raw import pack_bundle

MIB = 2**20


def documented_sum(slots, queue_memory):
    """The row "The process" in docs/reference/server.md."""
    outside = 64 * MIB + slots * 400 * 1024 + 256 * MIB + 0.03 * queue_memory
    outside += max(4 * MIB, queue_memory / 8) + (96 + 96 + 16 + 64) * MIB
    outside += max(17 * MIB, queue_memory / 4)
    return region_bytes(slots, queue_memory) + outside


def _hello(stack, server, **options):
    client = raw.Raw(server.port, **options)
    stack.callback(client.close)
    client.write(raw.hello(credit=2**30))
    client.frame()
    return client


def _ask(client, questions):
    """Send them all, and return the status of each."""
    client.write(b"".join(questions))
    statuses = []
    while len(statuses) < len(questions):
        if (frame := client.frame())[4] == frames.ANSWER.type:
            statuses.append(frame[13])
    return statuses


def _until_busy(client, question):
    while _ask(client, [question]) == [Status.ACCEPTED]:
        pass


def everything_full(slots=1_024, queue_memory=256 * MIB):
    """Every slot stalled with its waits and calls at the limit, and every backlog full."""
    reserve_descriptors(slots, "slots")
    with ExitStack() as stack:
        options = (
            "--slots",
            slots,
            "--queue-memory",
            queue_memory,
            "--store-size",
            2 * queue_memory,
            "--subscriber-retry-timeout",
            "1h",
        )
        server = stack.enter_context(started_server(*options))
        clients = [_hello(stack, server, receive_buffer=4_096) for _ in range(slots - 1)]
        feeder = _hello(stack, server)
        names = [b"%d" % n + b"x" * 200 for n in range(len(clients))]
        for client, name in zip(clients, names, strict=True):
            _ask(client, [subscribe(t, name, b"g", window=4_096) for t in range(1, 16)])
            _ask(client, [subscribe(16, name + b".p", window=1)])
            # Messages that are published alone make the most records in flight.
            _ask(feeder, [publish(1, name, b"") for _ in range(260)])
            _ask(client, [frames.REQUEST.pack(t, client.address, b"") for t in range(100, 356)])
            _until_busy(feeder, publish(1, name + b".p", raw.LARGEST))
        for name in names:
            _until_busy(feeder, publish(1, name, bytes(16_000)))
        for client, name in zip(clients, names, strict=True):
            payloads = [raw.LARGEST] + [b""] * 255  # behind it in line
            _ask(client, [publish(t, name, p, stream=t) for t, p in enumerate(payloads, 400)])
            _until_busy(
                feeder, frames.SEND_BUNDLE.pack(1, client.address, pack_bundle([raw.LARGEST]))
            )
            client.write(raw.send(raw.pack_id(0, 0)) * 8_000)
        _ask(feeder, [frames.PING.pack(1)])
        resident, bound = server.resident(), documented_sum(slots, queue_memory)
        assert resident < bound, f"{resident:,} bytes are resident"
        return {"MiB resident": round(resident / MIB), "MiB documented": round(bound / MIB)}


def many_names(count):
    with ExitStack() as stack:
        server = stack.enter_context(started_server())
        client = _hello(stack, server)
        _ask(client, [subscribe(1, b"name.*", window=1, mode=Mode.LOSSY)])

        def publish_to(numbers):
            for first in numbers[::500]:
                asked = [publish(2, b"name.%d" % n, b"") for n in range(first, first + 500)]
                assert set(_ask(client, asked)) == {Status.ACCEPTED}
            return server.resident()

        before = publish_to(range(count, count + 20_000))
        grown = publish_to(range(count)) - before
        assert grown < MIB, f"the server grew by {grown:,} bytes"
        return {"queue names": count, "bytes grown": grown}


def large_backlog(size=2 * 10**9):
    """A backlog far larger than memory is taken in, and then worked off."""
    payload = bytes(range(250)) * 4
    count = size // len(payload)
    with started_server("--queue-memory", "16m", "--group", "q=g") as server:
        with router.connect(server.port, timeout=60) as client:
            client.publish_many("q", itertools.repeat(payload, count))
            stored = client.stats()["store"]["used_bytes"]
            with client.subscribe("q", group="g", window=1_024) as jobs:
                for job in itertools.islice(jobs, count):
                    assert job.payload == payload
                    job.ack()
            assert client.stats()["store"]["used_bytes"] == 0
        status = Path(f"/proc/{server.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024
    assert peak < 150e6, f"{peak:,} bytes were resident"
    return {"MB stored": round(stored / 1e6), "MB resident at most": round(peak / 1e6)}


def long_backlog(count=10_000_000):
    """A start with a backlog in which every job has a row of its own."""
    with tempfile.TemporaryDirectory() as folder:
        with closing(Store(open_local(folder, 0))) as store:
            store.load()
            groups = {7: GroupRow(7, b"q", b"g")}
            for first in range(1, count + 1, 50_000):
                numbers = range(first, min(first + 50_000, count + 1))
                jobs = (
                    Job(7, (n * BLOCK).to_bytes(16), n, n, NEW, b"q", 1.0, 258, b"x")
                    for n in numbers
                )
                changes = Changes(
                    numbers.stop, jobs={7: {job.id: job for job in jobs}}, groups=groups
                )
                store.run(Transaction(changes, encode(changes)))
        began = time.monotonic()
        with started_server("--store", folder) as server, router.connect(server.port) as client:
            client.publish("q", "new")
            seconds = time.monotonic() - began
            assert client.stats()["subscriptions"]["backlog"] == count + 1
            resident = server.resident()
    return {
        "jobs": count,
        "ms to the first Accepted": round(seconds * 1e3),
        "MB resident": resident // 10**6,
    }
