"""Batches and their steps, and a rate for each partition."""

from itertools import pairwise

import pytest

from router import NewJob
from router.core.queues import steps
from router.core.queues.groups import limits
from router.wire import frames
from router.wire.errors import Code
from router.wire.vocabulary import Status
from soak.invariants import check_store
from tests.core.rig import Rig, payloads
from tests.support import questions

pytestmark = pytest.mark.usefixtures("each_engine")


@pytest.fixture
def rig():
    return Rig(groups=["q=g", "last=g"])


def parts(count, batch="b", **options):
    return [NewJob(str(n), batch=batch, **options) for n in range(count)]


def counts(peer, name="b"):
    found = peer.command("batch", batch=name)
    return found and tuple(found[it] for it in ("unfinished", "done", "dead", "cancelled"))


def listed(peer, name="b"):
    """The jobs, and how many there should be."""
    jobs, page = [], {"cursor": 0, "total": None}
    while page["total"] is None:
        page = peer.command("batch_jobs", batch=name, cursor=page["cursor"])
        jobs += page["jobs"]
    return jobs, page["total"]


def last_worker(rig):
    worker = rig.client()
    worker.subscribe(b"last", b"g", 999)
    return worker


@pytest.mark.parametrize("pause", [0, 1.5], ids=["in the log", "in the tables"])
def test_a_step_goes_once_when_every_job_has_ended_in_any_way(rig, pause):
    peer, worker, last = rig.client(), rig.member(window=3), last_worker(rig)
    ids = peer.publish_jobs(b"q", *parts(4))
    (step,) = peer.publish_jobs(b"last", NewJob("sum", after="b"))
    peer.command("cancel", id=ids[3])
    done, dead, slow = worker.jobs()
    worker.ack(done), worker.reject(dead), worker.nack(slow)
    rig.sleep(pause)
    assert (counts(peer), peer.state(step), last.jobs()) == ((1, 1, 1, 1), "waiting", [])
    assert rig.broker.engine.groups[b"last", b"g"].held_back() == 1
    worker.ack(*worker.jobs())
    assert (counts(peer), last.work_off()) == ((0, 2, 1, 1), [b"sum"])
    peer.command("retry", id=ids[1])
    assert counts(peer) == (1, 2, 0, 1)
    worker.work_off()
    rig.sleep(pause)
    assert (counts(peer), last.jobs()) == ((0, 3, 0, 1), [])
    check_store(rig.store)


def test_a_step_after_a_batch_with_no_jobs_goes_at_once_and_a_delayed_one_when_it_is_due(rig):
    peer, last = rig.client(), last_worker(rig)
    peer.publish_jobs(b"last", NewJob("later", after="b", delay=5), NewJob("now", after="b"))
    assert (last.work_off(), counts(peer)) == ([b"now"], None)
    rig.sleep(5.2)
    assert last.work_off() == [b"later"]


@pytest.mark.parametrize("how", ["purge", "delete", "expire", "damage"])
@pytest.mark.parametrize("restarts", [False, True])
def test_no_step_is_stranded(rig, how, restarts):
    peer = rig.client()
    peer.publish_jobs(b"q", *parts(300, expires=5 if how == "expire" else None))
    peer.publish_jobs(b"last", NewJob("sum", after="b"))
    rig.sleep(1.5)
    if how == "purge":
        peer.ask(frames.PURGE, 0, b"q", b"g", b"", b"")
    elif how == "delete":
        peer.ask(frames.DELETE_GROUP, 0, b"q", b"g")
    elif how == "damage":
        with rig.store.disk.transaction(True):
            rig.store.disk.execute("UPDATE jobs SET packed = ? WHERE length(batch) > 0", (b"XX",))
    if restarts:
        rig.restart()
    rig.sleep(6)
    assert (last_worker(rig).work_off(), counts(rig.client())) == ([b"sum"], (0, 0, 0, 300))


def test_on_a_full_disk_the_counts_are_exact_and_the_step_goes_when_there_is_room(rig):
    peer, worker, last = rig.client(), rig.member(window=999), last_worker(rig)
    peer.publish_jobs(b"q", *parts(600))
    peer.publish_jobs(b"last", NewJob("sum", after="b"))
    rig.store.disk.is_full = True
    worker.work_off()
    rig.sleep(1)
    assert (counts(peer), last.jobs()) == ((0, 600, 0, 0), [])
    rig.store.disk.is_full = False
    rig.sleep(1)
    assert (counts(peer), last.work_off(), listed(peer)) == ((0, 600, 0, 0), [b"sum"], ([], 600))


def test_more_steps_than_memory_follows_all_go(rig, monkeypatch):
    monkeypatch.setattr(steps, "MAX_TOUCHED", 50)
    peer, last = rig.client(), last_worker(rig)
    peer.publish_jobs(b"q", *(NewJob("", batch=f"b{n}") for n in range(600)))
    peer.publish_jobs(b"last", *(NewJob("", after=f"b{n}") for n in range(600)))
    for _ in range(3):
        peer.publish_jobs(b"last", *[NewJob("", after="b7")] * 1_000)
    rig.sleep(1.5)
    assert (last.jobs(), len(rig.member(window=999).work_off())) == ([], 600)
    assert len(last.work_off()) == 3_600


def test_a_batch_counts_the_oldest_groups_copy_and_no_duplicate(rig):
    peer = rig.client()
    peer.declare(b"*", b"younger")
    peer.publish_jobs(b"q", *parts(2, key="k"))
    peer.publish_jobs(b"last", NewJob("sum", after="b"))
    assert counts(peer) == (1, 0, 0, 0)
    rig.member().work_off()
    assert (counts(peer), last_worker(rig).work_off()) == ((0, 1, 0, 0), [b"sum"])


def test_steps_make_chains_and_one_that_would_close_a_circle_is_refused(rig):
    peer = rig.client()
    peer.publish_jobs(b"q", NewJob("a", batch="a"), NewJob("b", batch="b", after="a"))
    rig.sleep(1.5)
    closing = NewJob("never", batch="a", after="c")
    assert len(peer.publish_jobs(b"q", NewJob("c", batch="c", after="b"), closing)) == 1
    refusal = peer.publish_jobs(b"q", closing)
    assert (refusal.count, "close a circle" in refusal.detail) == (Code.BAD_VALUE, True)
    assert rig.member(window=9).work_off() == [b"a", b"b", b"c"]
    assert len(peer.publish_jobs(b"q", closing)) == 1


def test_of_two_steps_that_would_close_a_circle_between_them_one_is_refused(rig):
    peers, rig.commits = {"ab": rig.client(), "ba": rig.client()}, False
    for (batch, after), peer in peers.items():
        peer.write(
            questions.publish_jobs(
                1, b"q", NewJob("", batch=batch), NewJob("", batch=batch, after=after)
            )
        )
    rig.commits = True
    rig.run()
    assert sorted(peer.answer().count for peer in peers.values()) == [1, 2]


def test_a_check_for_circles_is_bounded(rig, monkeypatch):
    monkeypatch.setattr(steps, "MAX_LINKS", 5)
    peer = rig.client()
    peer.publish_jobs(
        b"q", NewJob("", batch="b"), *(NewJob("", batch=f"c{n}", after="b") for n in range(6))
    )
    assert peer.publish_jobs(b"q", NewJob("", batch="b", after="a"))[:2] == (
        Status.REFUSED,
        Code.BAD_VALUE,
    )


def test_a_step_that_is_retried_waits_for_its_batch_again(rig):
    peer, worker, last = rig.client(), rig.member(), last_worker(rig)
    peer.declare(b"last", keep_payloads=True)
    peer.publish_jobs(b"q", *parts(1))
    (step,) = peer.publish_jobs(b"last", NewJob("step", after="b"))
    peer.command("cancel", id=step), peer.command("retry", id=step)
    assert last.jobs() == []
    worker.work_off()
    assert payloads(last.jobs()) == [b"step"]


def test_cancelling_a_batch_takes_its_steps_and_theirs_before_any_can_go(rig):
    peer, worker, last = rig.client(), rig.member(window=1), last_worker(rig)
    for _ in range(3):
        peer.publish_jobs(b"q", *parts(1_000))
    links = ("b", "c"), ("b", "d"), ("c", "d"), ("d", "e"), ("e", None)
    ids = peer.publish_jobs(
        b"last", *(NewJob("", after=after, batch=batch) for after, batch in links)
    )
    assert peer.command("cancel_batch", batch="typo") is False
    assert (peer.command("cancel_batch", batch="b"), counts(peer)) == (False, (1, 0, 0, 2_999))
    assert peer.command("cancel_batch", batch="b", running=True) is True
    worker.release(*worker.jobs())
    assert ({*map(peer.state, ids)}, last.jobs(), counts(peer)) == (
        {"cancelled"},
        [],
        (0, 0, 0, 3_000),
    )


def test_a_batchs_jobs_are_listed_in_the_order_published_wherever_they_are(rig):
    peer, worker, ids = rig.client(), rig.member(window=700), []
    for queue in (b"q", b"last", b"q"):
        ids += peer.publish_jobs(queue, *parts(400))
        rig.sleep(0.6)
    for job in worker.jobs()[::2]:
        worker.ack_with(job, job.payload * 700)
        rig.sleep(0.01)
    jobs, total = listed(peer)
    assert ([job["id"] for job in jobs], total) == (ids, 1_200)
    assert [job["result"] for job in jobs[:400:2]] == [b"%d" % n * 700 for n in range(0, 400, 2)]


def test_a_batch_is_forgotten_a_day_after_its_end_and_its_name_then_starts_afresh(rig):
    peer, worker = rig.client(), rig.member()
    peer.declare(keep=7 * 86_400)
    peer.publish_jobs(b"q", *parts(2))
    worker.work_off()
    rig.sleep(2)
    for hours, expected in ((23, (0, 2, 0, 0)), (2, None)):
        rig.epoch += hours * 3_600
        rig.sleep(2)
        assert counts(peer) == expected
    ids = peer.publish_jobs(b"q", *parts(1))
    assert ([job["id"] for job in listed(peer)[0]], counts(peer)) == (ids, (1, 0, 0, 0))


def test_batches_that_have_ended_keep_to_the_share_of_history():
    rig = Rig(groups=["q=g"], store_size=2**20)
    peer, worker = rig.client(), rig.member(window=999)
    for round in range(5):
        peer.publish_jobs(b"q", *(NewJob("", batch=f"b{round}.{n}") for n in range(500)))
        worker.work_off()
        rig.sleep(1.5)
    room = rig.broker.engine.room
    assert (room.used, room.history <= 2**17) == (0, True)
    assert (counts(peer, "b0.0"), counts(peer, "b4.499")) == (None, (0, 1, 0, 0))
    check_store(rig.store)


def test_a_delayed_job_joins_the_back_of_its_partition_when_its_time_comes(rig):
    peer = rig.client()
    peer.publish_jobs(
        b"q", NewJob("delayed", partition="p", delay=3), NewJob("first", partition="p")
    )
    rig.restart()
    rig.sleep(1)
    rig.client().publish_jobs(b"q", NewJob("second", partition="p"))
    assert rig.broker.engine.groups[b"q", b"g"].delayed() == 1
    rig.sleep(2.2)
    rig.client().publish_jobs(b"q", NewJob("last", partition="p"))
    assert rig.member(window=9).work_off() == [b"first", b"second", b"delayed", b"last"]


def starts(rig, worker, seconds, settle=None):
    """Each job's payload, and when it came."""
    found, ends = [], rig.now + seconds
    while rig.now < ends:
        for job in worker.jobs():
            found.append((job.payload, rig.now))
            (settle or worker.ack)(job)
        rig.sleep(0.01)
    return found


@pytest.mark.parametrize("per_partition", [1, 4])
def test_a_partitions_starts_are_spaced_and_in_order_and_hold_up_no_other(rig, per_partition):
    peer, worker = rig.client(), rig.member(window=9)
    peer.declare(partition_rate=5, per_partition=per_partition)
    peer.publish_jobs(
        b"q", *(NewJob(str(n), partition="a") for n in range(9)), NewJob("b", partition="b"), "c"
    )
    found = starts(rig, worker, 2)
    times = [at for payload, at in found if payload.isdigit()]
    assert [payload for payload, _ in found if payload.isdigit()] == [b"%d" % n for n in range(9)]
    assert all(0.19 < b - a < 0.22 for a, b in pairwise(times)), times
    assert {at for payload, at in found if not payload.isdigit()} == {times[0]}


def test_retries_count_towards_a_partitions_rate(rig):
    peer, worker = rig.client(), rig.member()
    peer.declare(partition_rate=1)
    peer.publish_jobs(b"q", NewJob("a", partition="a"))
    assert len(starts(rig, worker, 2.5, worker.nack)) == 3


@pytest.mark.parametrize("how", ["stays", "forgets", "restarts"])
def test_a_rate_holds_when_its_partition_runs_empty(rig, monkeypatch, how):
    monkeypatch.setattr(limits, "MAX_STARTS", 1 if how == "forgets" else 9)
    peer, worker = rig.client(), rig.member()
    peer.declare(partition_rate=0.1, keep=0)
    for name in "ab":
        peer.publish_jobs(b"q", NewJob(name, partition=name))
        assert len(worker.work_off()) == 1
    rig.sleep(3)
    if how == "restarts":
        rig.restart()
        peer, worker = rig.client(), rig.member()
    peer.publish_jobs(b"q", NewJob("again", partition="a"))
    assert starts(rig, worker, 8) == [(b"again", pytest.approx(10.2, abs=0.03))]
    rig.sleep(13)
    assert rig.broker.engine.room.used == 0


def test_after_a_crash_a_job_that_may_have_run_counts_as_started_then(rig):
    peer = rig.client()
    peer.declare(partition_rate=0.2)
    peer.publish_jobs(b"q", NewJob("a", partition="a"))
    rig.sleep(1)
    rig.restart()
    rig.client().publish_jobs(b"q", NewJob("b", partition="b"))
    found = starts(rig, rig.member(), 6)
    assert found == [(b"b", pytest.approx(3, abs=0.12)), (b"a", pytest.approx(6.1, abs=0.03))]


def test_a_purge_can_take_one_partition(rig):
    peer = rig.client()
    jobs = [NewJob(name, partition=name, delay=delay) for name in "ab" for delay in (0, 0, 0.5)]
    peer.publish_jobs(b"q", *jobs, NewJob("a", partition="a", after="none"))
    purge = frames.HAS_PARTITION, b"q", b"g", b"", frames.pack_texts(b"a")
    assert peer.ask(frames.PURGE, *purge).count == 4
    rig.sleep(1)
    assert payloads(rig.member().jobs()) == [b"b"]
    assert len(rig.broker.engine.groups[b"q", b"g"]) == 3
