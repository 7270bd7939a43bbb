"""Both sides of the limits on what a job carries, and on what the server remembers of clients."""

import gc
import weakref

import pytest
from msgspec import msgpack

from router import NewJob
from router.core.connections.directory import MAX_KICKED
from router.core.queues import subscription
from router.core.queues.messages import Result
from router.core.queues.receipts import MAX_RECEIPTS, Receipts
from router.wire import frames
from router.wire.policy import pack_changes
from router.wire.vocabulary import Status
from soak.invariants import check_store
from tests.core.rig import Rig
from tests.support.raw import pack_bundle

DAY = 86_400


def publish(delay_ms=0, priority=0, header_bytes=None, serial=1):
    message, flags = b"x", 0
    if header_bytes:
        headers = b"\0\1k" + (header_bytes - 1).to_bytes(2) + b"v" * (header_bytes - 1)
        message, flags = len(headers).to_bytes(2) + headers + message, frames.HAS_HEADERS
    fields = 0, serial, 0, 0, delay_ms, priority, flags, b"q", pack_bundle([message])
    return frames.PUBLISH, *fields


def declare(**policy):
    return frames.DECLARE_GROUP, b"q", b"g", pack_changes(policy)


def command(name, **arguments):
    return frames.COMMAND, name.encode(), msgpack.encode(arguments)


def schedule(every=60, payload=b"", name="n"):
    return frames.COMMAND, b"schedule", msgpack.encode(dict(locals(), queue="q"))


# The question for a value, the limit, the least step past it, and a value ten times the limit.
@pytest.mark.parametrize(
    ("question", "limit", "step", "tenfold"),
    [
        (lambda n: publish(delay_ms=n), 366 * DAY * 1000, 1, 3_660 * DAY * 1000),
        (lambda n: publish(priority=n), 9, 1, 90),
        (lambda n: publish(header_bytes=n), 8_192, 1, 65_000),
        (lambda n: publish(serial=n), 2**62, 1, 2**64 - 1),
        (lambda n: declare(retries=n), 1_000_000, 1, 10_000_000),
        (lambda n: declare(backoff=(1,) * n), 32, 1, 320),
        (lambda n: declare(backoff=(n,)), DAY, 0.001, 10 * DAY),
        (lambda n: declare(expires=n), DAY, 0.001, 10 * DAY),
        (lambda n: declare(keep=n), 366 * DAY, 1, 3_660 * DAY),
        (lambda n: declare(rate=n), 1_000_000, 1, 10_000_000),
        (lambda n: declare(rate=1 / n), 366 * DAY, DAY, 3_660 * DAY),
        (lambda n: declare(concurrency=n), 262_144, 1, 2_621_440),
        (lambda n: declare(per_partition=n), 1_000, 1, 10_000),
        (lambda n: command("job", id="1" * 32, wait=n), 60, 0.001, 600),
        (lambda n: schedule(every=n), 366 * DAY, 1, 3_660 * DAY),
        (lambda n: schedule(every=n), 0.1, -0.001, 0.01),
        (lambda n: schedule(payload=bytes(n)), 61_440, 1, 65_000),
        (lambda n: schedule(name="n" * n), 255, 1, 2_550),
    ],
)
def test_a_value_at_its_limit_is_accepted_and_any_past_it_refused(question, limit, step, tenfold):
    peer = Rig(groups=["q=g"]).client()
    statuses = [peer.ask(*question(value)).status for value in (limit + step, tenfold, limit)]
    assert statuses == [Status.REFUSED, Status.REFUSED, Status.ACCEPTED]


@pytest.mark.parametrize(("size", "most"), [(0, 10_000), (61_440, 272)])
def test_schedules(size, most):
    peer = Rig().client()

    def is_set(n):
        return peer.ask(*schedule(payload=bytes(size), name=str(n))).status == Status.ACCEPTED

    assert all(map(is_set, range(most))) and not is_set(most)
    assert peer.command("unschedule", queue="q", name="0") and is_set(most)


def test_a_result():
    worker = (rig := Rig()).member(window=2)
    ids = worker.publish_jobs(b"q", NewJob(b"fits"), NewJob(b"is over"))
    for job, size in zip(worker.jobs(), (61_440, 61_441), strict=True):
        worker.ack_with(job, bytes(size))
    assert worker.take(frames.PROTOCOL_ERROR)
    assert [rig.client().state(id) for id in ids] == ["done", "waiting"]


def test_what_memory_keeps_of_jobs_in_flight_counts_towards_their_limit(monkeypatch):
    monkeypatch.setattr(subscription, "MAX_IN_FLIGHT", 20)
    worker = (rig := Rig()).member(window=20)
    for size in (0, 5_000, 4_000, 4_000, 4_000, 4_000):
        worker.publish(b"q", bytes(size))
    jobs = worker.jobs()
    assert (len(jobs), rig.broker.counters.in_flight) == (5, 1 + 1 + 3 * 8)
    worker.write(frames.PROGRESS.pack(worker.subscriber, jobs[0].number, b"half"))
    assert rig.broker.counters.in_flight == 27
    worker.ack(*jobs)
    assert (worker.work_off(), rig.broker.counters.in_flight) == ([bytes(4_000)], 0)


def test_receipts():
    receipts = Receipts([])

    def add(numbers):
        for n in numbers:
            receipts.add((b"client", n), 7, Result(Status.ACCEPTED, 1), now=n + 1)

    add(range(MAX_RECEIPTS))
    assert (receipts.find((b"client", 0), 7).accepted, receipts.horizon) == (1, 0)
    add([MAX_RECEIPTS])
    assert (receipts.find((b"client", 0), 7), receipts.horizon) == (None, 1_000)
    add(range(MAX_RECEIPTS + 1, 10 * MAX_RECEIPTS))
    kept = [receipts.find((b"client", n), 7) for n in range(10 * MAX_RECEIPTS)]
    assert sorted(row.id for row in kept if row) == list(range(32_768))


def test_kicked_clients_that_are_remembered():
    rig = Rig()
    operator = rig.client()
    for id in range(1, MAX_KICKED + 2):
        assert operator.ask(frames.KICK, rig.client(id=id).address).status == Status.ACCEPTED
    assert [rig.client(id=id).connection.was_kicked for id in (1, 2, 1_025)] == [False, True, True]


def test_abandoned_calls_that_count_against_a_callee():
    rig = Rig()
    callee, caller = rig.client(b"svc"), rig.client()
    counts = []
    for _ in range(2_560):
        caller.ask(frames.REQUEST, b"svc", b"")
        caller.write(frames.CANCEL.pack(caller.tag))
        counts.append(rig.broker.requests.load(callee.connection)[1])
    assert counts[254:257] + counts[-1:] == [255, 256, 256, 256]


def test_a_deleted_group_leaves_nothing_in_memory_or_in_the_store():
    rig = Rig()
    client, groups = rig.client(), weakref.WeakSet()
    for _ in range(100):
        subscriber = client.subscribe(b"q", b"g")
        client.publish(b"q", b"taken"), client.publish(b"q", b"later", delay=60)
        groups.update(rig.broker.engine.groups.values())
        client.ack(*client.jobs())
        client.ask(frames.UNSUBSCRIBE, subscriber)
        client.ask(frames.DELETE_GROUP, 0, b"q", b"g")
    rig.sleep(2)
    gc.collect()
    assert len(groups) == 0
    assert (list(rig.store.disk.execute("SELECT id FROM groups")), check_store(rig.store)) == (
        [],
        {},
    )
    assert rig.broker.engine.journal.dirty == {}
