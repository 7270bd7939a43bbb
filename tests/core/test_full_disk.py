"""A disk with no room for another row. Whatever frees room must still be stored."""

import pytest

from router.wire import frames
from router.wire.vocabulary import Status, Sweep
from soak.invariants import check_store, unfinished
from tests.core.rig import Rig, numbered, payloads

pytestmark = pytest.mark.usefixtures("each_engine")


@pytest.fixture
def rig():
    return Rig()


def holding(rig, count):
    """A worker that holds a batch of that many jobs, on a disk that has since filled."""
    worker = rig.member(window=count, id=1)
    worker.publish(b"q", *numbered(count))
    jobs = worker.jobs()
    worker.ask(frames.RESIZE, worker.subscriber, 0)
    rig.store.disk.is_full = True
    return worker, jobs


def stored(rig):
    """The payloads and attempts that a start would find."""
    check_store(rig.store)
    rig.restart()
    rig.sleep(2.1)
    return [(job.payload, job.attempt) for job in rig.member(window=99).jobs()]


def test_a_publish_is_busy_and_a_retry_waits_for_room(rig):
    publisher, worker, reader = rig.client(), rig.member(), rig.client()
    reader.subscribe(b"q")
    publisher.publish(b"q", b"a", b"b", b"c")
    rig.store.disk.is_full = True
    assert publisher.publish(b"q", b"no", tag=7) == (Status.BUSY, 0, "the store's disk is full")
    worker.ack(*worker.jobs())
    worker.nack(*worker.jobs())
    assert (worker.work_off(), reader.work_off()) == ([b"c"], [b"a", b"b", b"c"])
    assert rig.status()["trouble"][0].startswith("The store's disk is full")
    rig.store.disk.is_full = False
    rig.sleep(0.2)
    assert [(job.payload, job.attempt) for job in worker.jobs()] == [(b"b", 2)]
    assert publisher.take(frames.ROOM) == [[7]]
    rig.sleep(2)
    assert rig.status()["trouble"] == []


def test_acks_are_stored_and_a_job_whose_retry_is_not_stays_as_it_was(rig):
    worker, (retried, acked, dead, _) = holding(rig, 4)
    worker.nack(retried), worker.ack(acked), worker.reject(dead)
    rig.sleep(0.1)
    assert stored(rig) == [(b"0", 1), (b"2", 1), (b"3", 1)]


def test_a_purge_takes_the_retries_that_have_no_rows_and_lets_publishes_back(rig):
    worker, jobs = holding(rig, 3)
    worker.nack(jobs[0]), worker.nack(jobs[1], delay=60), worker.release(jobs[2])
    assert worker.ask(frames.PURGE, 0, b"q", b"g", b"", b"").count == 3
    rig.sleep(0.1)
    assert (rig.broker.engine.journal.error, rig.row()["delayed"]) == ("", 0)
    assert (len(unfinished(check_store(rig.store))), stored(rig)) == (0, [])


def test_dead_letters_that_have_no_rows_can_be_purged(rig):
    worker, jobs = holding(rig, 2)
    worker.reject(jobs[0]), worker.reject(jobs[1])
    everything = 0, 0, 99, b"", b"", b"", b""
    assert worker.ask(frames.SWEEP_DEAD, Sweep.PURGE, *everything).count == 2
    assert (len(unfinished(check_store(rig.store))), rig.row()["dead"]) == (0, 0)


def test_a_group_can_be_paused_and_deleted_while_anothers_retry_waits(rig):
    rig.client().ask(frames.DECLARE_GROUP, b"q", b"other", b"")
    worker, (job,) = holding(rig, 1)
    worker.nack(job)
    assert worker.ask(frames.PAUSE, 1, b"q", b"other").status == Status.ACCEPTED
    assert worker.ask(frames.DELETE_GROUP, 0, b"q", b"other").count == 1
    rig.sleep(0.3)
    assert len(check_store(rig.store)) == 1
    assert stored(rig) == [(b"0", 1)]


def test_a_late_ack_finds_a_job_whose_retry_has_no_row(rig):
    worker, (job, _) = holding(rig, 2)
    worker.crash()
    rig.client(id=1).ack(job)
    rig.sleep(0.1)
    assert stored(rig) == [(b"1", 1)]


def test_retries_do_not_pile_up_and_other_groups_go_on(rig, monkeypatch):
    monkeypatch.setattr("router.core.queues.groups.journal.MAX_UNCOMMITTED", 10 * 1_024)
    worker, other = rig.member(), rig.client()
    other.subscribe(b"q", b"other")
    worker.publish(b"q", *numbered(30))
    rig.store.disk.is_full, nacked = True, 0
    while jobs := worker.jobs():
        worker.nack(*jobs)
        nacked += 1
    assert (nacked, other.work_off()) == (10, numbered(30))
    rig.store.disk.is_full = False
    rig.sleep(0.1)
    assert payloads(worker.jobs()) == [b"0"]


def test_a_purge_drops_nothing_of_a_group_that_is_deleted_meanwhile(rig):
    worker, (job,) = holding(rig, 1)
    worker.nack(job, 60)
    purger, deleter, rig.commits = rig.client(), rig.client(), False
    purger.write(frames.PURGE.pack(1, 0, b"q", b"g", b"", b""))
    journal = rig.broker.engine.journal
    outcome = rig.store.run(journal.begin())
    deleter.write(frames.DELETE_GROUP.pack(1, 0, b"q", b"g"))
    journal.finish(outcome)
    rig.run()
    discards = rig.status()["discards"]
    assert (discards["group_deleted"], discards["purged"]) == (1, 0)
