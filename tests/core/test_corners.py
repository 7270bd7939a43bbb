"""Orders of events, and sizes, that the simulation seldom reaches."""

import pytest

from router import NewJob
from router.core.queues.groups import partitions
from router.store import sql
from router.wire import frames
from router.wire.vocabulary import Sweep
from tests.core.rig import Rig, numbered, payloads
from tests.support import questions


@pytest.fixture
def rig():
    return Rig(pages=2_048, slots=64, store_size=2**30, max_payload=2**20)


def test_a_long_letter_is_whole_when_it_is_requeued_into_a_group_that_was_made_again(rig):
    worker = rig.member()
    worker.publish(b"q", b"x" * 5_000)
    worker.reject(*worker.jobs())
    worker.ask(frames.DELETE_GROUP, 0, b"q", b"g")
    worker = rig.member()
    rig.client().write(frames.SWEEP_DEAD.pack(9, Sweep.REQUEUE, 0, 0, 9, b"", b"", b"", b""))
    assert payloads(worker.jobs()) == [b"x" * 5_000]


def test_a_partition_that_must_be_read_while_too_many_others_must_is_not_stranded(rig, monkeypatch):
    monkeypatch.setattr(partitions, "MAX_WANTED", 8)
    worker = rig.member(window=99)
    for _ in range(6):
        worker.publish_jobs(b"q", NewJob(bytes(40_000), partition="p"))
    (group,), (job,) = rig.broker.engine.groups.values(), worker.jobs()
    while group.backlog.partitions.known[b"p"].head:
        worker.ack(job)
        (job,) = worker.jobs()
    publisher, rig.commits = rig.client(), False
    others = (NewJob("x", partition=str(n)) for n in range(20))
    publisher.write(questions.publish_jobs(1, b"q", *others))
    rig.commit()
    worker.ack(job)
    rig.commits = True
    rig.run()
    worker.work_off()
    assert len(group) == 0


def test_a_partition_moves_on_though_its_next_job_was_being_sought(rig):
    worker, other = rig.member(), rig.member(window=1)
    other.ask(frames.RESIZE, other.subscriber, 0)
    worker.publish_jobs(b"q", NewJob("a", partition="p"), NewJob("b", partition="p"))
    (first,), rig.commits = worker.jobs(), False
    other.write(frames.RECLAIM.pack(other.subscriber, first.number + 1, 1, 1))
    other.crash()
    worker.ack(first)
    rig.commits = True
    rig.run()
    assert payloads(worker.jobs()) == [b"b"]


def test_reclaiming_thousands_of_jobs_takes_few_transactions(rig):
    worker = rig.member(window=3_000, id=7)
    for _ in range(4):
        worker.publish(b"q", *numbered(1_000))
    held = worker.jobs()
    rig.restart()
    worker = rig.member(window=3_000, id=7)
    reclaims = (
        frames.RECLAIM.pack(worker.subscriber, job.number, 1_000, 1) for job in held[::1_000]
    )
    worker.write(b"".join(reclaims))
    assert (rig.row()["in_flight"], rig.broker.engine.journal.begun < 30) == (3_000, True)


def test_a_window_that_is_shut_while_its_bytes_are_nearly_full_gets_nothing(rig):
    worker = rig.member(window=16)
    for size in [2**20 - 2_000] * 16 + [1_000] * 100:
        worker.publish(b"q", bytes(size))
    assert len(worker.jobs()) == 16
    worker.ask(frames.RESIZE, worker.subscriber, 0)
    assert worker.jobs() == []


def test_many_small_groups_are_swept_away_in_a_step(rig):
    client = rig.client()
    for queue in numbered(60):
        client.declare(queue), client.publish(queue, b"x")
    rig.sleep(1.1)
    for queue in numbered(60):
        client.ask(frames.DELETE_GROUP, 0, queue, b"g")
    rig.sleep(1.2)
    assert [sql.value(rig.store.disk, f"SELECT count(*) FROM {t}") for t in ("groups", "jobs")] == [
        0,
        0,
    ]


def test_replaces_do_not_wait_for_each_other_long_after_a_crash(rig):
    client, keys = rig.client(), "abcdef"
    client.declare()
    client.publish_jobs(b"q", *(NewJob("old", key) for key in keys))
    rig.restart()
    rig.sleep(3)
    publishers = [rig.client() for _ in keys]
    for key, publisher in zip(keys, publishers, strict=True):
        publisher.unsent += questions.publish_jobs(1, b"q", NewJob("new", key, replace=True))
    rig.run()
    assert [publisher.answer().count for publisher in publishers] == [1] * len(keys)


def test_after_a_crash_a_job_that_is_not_yet_due_is_cancelled_at_once(rig):
    client = rig.client()
    client.declare()
    (id,) = client.publish_jobs(b"q", NewJob("later", delay=600))
    rig.restart()
    assert rig.client().command("cancel", id=id) is True


def test_a_job_counts_as_delayed_after_the_clock_was_put_back_while_none_was(rig):
    worker = rig.member()
    worker.publish(b"q", b"early", delay=1)
    rig.sleep(2), worker.work_off()
    rig.epoch -= 3_600
    rig.sleep(0.3)
    worker.publish(b"q", b"late", delay=600)
    assert (rig.row()["delayed"], worker.jobs()) == (1, [])
