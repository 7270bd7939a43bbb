"""A payload is written once, and goes when no job needs it."""

import pytest

from router.wire import frames
from router.wire.vocabulary import Sweep
from soak.invariants import check_store, unfinished
from tests.core.rig import Rig, payloads

pytestmark = pytest.mark.usefixtures("each_engine")

BATCH = [bytes([n]) * 5_000 for n in range(10)]


def bodies(rig):
    rig.sleep(1.1)  # until the last Ack is folded
    return list(rig.store.disk.execute("SELECT id, length(payloads) FROM bodies ORDER BY id"))


def test_groups_share_a_body_and_each_counts_it_as_its_own():
    rig = Rig(groups=[f"q=g{n}" for n in range(9)])
    worker = rig.member(window=50)
    worker.publish(b"q", *BATCH)
    before = bodies(rig)
    size = sum(size for _, size in before)
    assert size == 50_000 and rig.status()["store"]["used_bytes"] > 10 * size
    assert (worker.work_off(), bodies(rig)) == (BATCH, before)
    for n in range(9):
        assert bodies(rig) == before
        worker.ask(frames.PURGE, 0, b"q", b"g%d" % n, b"", b"")
    assert bodies(rig) == []


def test_no_change_of_state_writes_the_payload_again():
    rig = Rig()
    worker = rig.member()
    worker.publish(b"q", BATCH[7])
    before = bodies(rig)
    for settle in (worker.nack, worker.release, worker.reject):
        settle(*worker.jobs())
        assert bodies(rig) == before
    assert worker.ask(frames.SWEEP_DEAD, Sweep.REQUEUE, 0, 0, 9, b"", b"", b"", b"").count == 1
    assert (bodies(rig), worker.work_off(), bodies(rig)) == (before, [BATCH[7]], [])


def test_the_survivors_of_a_batch_do_not_keep_its_body():
    rig = Rig()
    worker = rig.member(window=50, timeout=60)
    worker.publish(b"q", *BATCH)
    *done, dead, delayed = worker.jobs()
    worker.reject(dead), worker.nack(delayed, delay=9)
    rig.sleep(3)
    worker.ack(*done)
    rig.sleep(3)
    assert ([size for _, size in bodies(rig)], len(unfinished(check_store(rig.store)))) == (
        [5_000, 5_000],
        2,
    )
    rig.sleep(4)
    assert (worker.work_off(), payloads(rig.dead_letters())) == ([delayed.payload], [dead.payload])


def test_a_survivor_that_is_in_flight_can_still_be_retried():
    rig = Rig()
    worker = rig.member(window=50, timeout=60)
    worker.publish(b"q", *BATCH)
    *done, survivor = worker.jobs()
    worker.ack(*done), worker.nack(survivor)
    rig.sleep(3)
    worker.nack(*worker.jobs())
    assert worker.work_off() == [survivor.payload]
