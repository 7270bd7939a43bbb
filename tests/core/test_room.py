"""A job is charged for all that it must ever store, and history takes only what is spare."""

from router import NewJob
from router.store import sql
from router.store.records import KEY_BYTES
from router.wire import frames
from router.wire.vocabulary import Status
from soak.invariants import check_store, unfinished
from tests.core.rig import Rig, numbered


def used(rig):
    return rig.status()["store"]["used_bytes"]


def test_large_results_never_pass_their_share_though_no_time_passes():
    rig, most = Rig(store_size=32 * 2**20), 0
    worker = rig.member(window=10)
    for _ in range(60):  # which is seven times their share
        worker.publish(b"q", *numbered(10))
        for job in worker.jobs():
            worker.ack_with(job, bytes(50_000))
        most = max(most, sql.value(rig.store.disk, "SELECT total(length(packed)) FROM jobs"))
    assert 3 * 2**20 < most <= 4 * 2**20


def test_a_keyed_backlog_shrinks_with_every_ack_on_a_full_disk():
    rig = Rig(groups=["q=g"])
    client = rig.client()
    for first in range(0, 3_000, 500):
        client.publish_jobs(b"q", *(NewJob("x", f"order {n}") for n in range(first, first + 500)))
    rig.sleep(1.1)
    rig.store.disk.is_full, sizes, worker = True, [used(rig)], rig.member(window=500)
    while jobs := worker.jobs():
        worker.ack(*jobs)
        rig.sleep(0.2)
        sizes.append(used(rig))
    assert sizes == sorted(set(sizes), reverse=True) and sizes[-1] == 3_000 * KEY_BYTES
    assert not unfinished(check_store(rig.store))


def test_a_key_that_is_replaced_again_and_again_is_charged_once():
    rig = Rig(groups=["q=g"], store_size=2**20)
    client, job = rig.client(), NewJob("edit", "k" * 200, replace=True, delay=3_600)
    client.publish_jobs(b"q", job)
    rig.sleep(1.1)
    once = used(rig)
    for _ in range(1_500):
        assert len(client.publish_jobs(b"q", job)) == 1
    rig.sleep(1.1)
    assert used(rig) == once


def test_a_group_whose_history_expires_steadily_keeps_no_others_from_expiring():
    rig = Rig()
    busy, quiet = rig.member(window=100), rig.client()
    quiet.subscribe(b"quiet", b"g", 1)
    busy.declare(keep=1), quiet.declare(b"quiet", keep=2)
    quiet.publish(b"quiet", b"x"), quiet.work_off()
    for _ in range(50):
        busy.publish(b"q", *numbered(20)), busy.work_off()
        rig.sleep(0.1)
    assert {job.queue for job in check_store(rig.store).values()} == {b"q"}


def test_a_schedule_waits_in_line_with_the_publishers_of_a_full_group():
    rig = Rig(groups=["q=g"], store_size=2**20)
    publisher, got = rig.client(), []
    publisher.fill(b"q", bytes(10_000))
    publisher.command("schedule", queue="q", name="n", payload=b"tick" * 2_500, every=1)
    worker = rig.member()
    for _ in range(150):
        for (tag,) in publisher.take(frames.ROOM):
            while publisher.publish(b"q", bytes(10_000), tag=tag).status == Status.ACCEPTED:
                pass
        got += [job.payload[:4] for job in worker.jobs() if not worker.ack(job)]
        rig.sleep(0.1)
    assert got.count(b"tick") >= 5


def test_a_schedule_of_ten_times_a_second_skips_none_on_a_slow_disk():
    rig = Rig(groups=["q=g"])
    rig.client().command("schedule", queue="q", name="n", payload=b"x", every=0.1)
    rig.commits = False
    for _ in range(100):
        rig.sleep(0.07)
        if rig.broker.engine.journal.ready:
            rig.commit()
    assert 69 <= rig.row()["backlog"] <= 70
