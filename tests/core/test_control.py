"""Stopping a running job, replacing one, expiry, failures and running a job again."""

import pytest

from router import NewJob
from router.wire import frames
from router.wire.errors import Code
from router.wire.frames import Mode
from router.wire.vocabulary import Status
from soak.invariants import check_store, unfinished
from tests.core.rig import Rig, ack_frame, payloads
from tests.support import questions

pytestmark = pytest.mark.usefixtures("each_engine")


@pytest.fixture
def rig():
    return Rig(groups=["q=g"])


def join(rig, window=9, timeout=10, mode=Mode.STOPPABLE, **client):
    worker = rig.client(**client)
    worker.subscriber = worker.subscribe(b"q", b"g", window, timeout, mode)
    return worker


def stops(worker):
    return [(number, bool(is_cancelled)) for _, number, is_cancelled in worker.take(frames.STOP)]


def ending(peer, id):
    job = peer.command("job", id=id)
    return job["state"], job["reason"]


def newest(payload, **options):
    return NewJob(payload, key="k", replace=True, **options)


@pytest.mark.parametrize("how", ["nack", "release", "reject", "fail", "time out", "crash", "ack"])
def test_a_stopped_job_is_in_flight_until_its_worker_lets_go_and_only_an_ack_makes_it_done(
    rig, how
):
    peer, worker = rig.client(), join(rig)
    (id,), (job,), other = peer.publish_jobs(b"q", "a"), worker.jobs(), join(rig)
    assert peer.command("cancel", id=id) is False
    assert [peer.command("cancel", id=id, running=True) for _ in range(2)] == [True, True]
    assert (stops(worker), ending(peer, id)) == ([(job.number, True)], ("in_flight", "cancelled"))
    assert peer.command("cancel", id=id) is False
    if how == "crash":
        worker.crash()
    elif how != "time out":
        getattr(worker, how)(job)
    rig.sleep(12)
    assert ending(peer, id) == (("done", None) if how == "ack" else ("cancelled", "cancelled"))
    assert (other.jobs(), rig.dead_letters(), rig.status()["trouble"]) == ([], [], [])


def test_a_worker_that_has_not_asked_is_sent_no_new_frame(rig):
    peer, worker = rig.client(), join(rig, mode=0)
    (id,), (job,) = peer.publish_jobs(b"q", "a"), worker.jobs()
    assert (peer.command("cancel", id=id, running=True), worker.read()) == (True, b"")
    worker.nack(job)
    assert (peer.state(id), worker.read()) == ("cancelled", b"")


def test_after_a_crash_a_stopped_job_can_be_reclaimed_and_is_else_cancelled(rig):
    peer, worker = rig.client(), join(rig, id=7)
    ids, (kept, _) = peer.publish_jobs(b"q", "a", "b"), worker.jobs()
    assert all(peer.command("cancel", id=id, running=True) for id in ids)
    rig.restart()
    peer, worker = rig.client(), join(rig, id=7)
    worker.write(frames.RECLAIM.pack(worker.subscriber, kept.number, 1, 1))
    assert (stops(worker), worker.take(frames.LOST)) == ([(kept.number, True)], [])
    rig.sleep(3)
    assert ([*map(peer.state, ids)], worker.jobs()) == (["in_flight", "cancelled"], [])


def test_on_a_full_disk_a_cancel_is_answered_once_the_worker_has_let_go(rig):
    peer, worker = rig.client(), join(rig)
    (id,), (job,) = peer.publish_jobs(b"q", "a"), worker.jobs()
    rig.store.disk.is_full = True
    peer.start_command("cancel", id=id, running=True)
    rig.sleep(1)
    assert (peer.command_answers(), stops(worker)) == ([], [(job.number, True)])
    worker.release(job)
    rig.sleep(0.2)
    assert (peer.command_answers(), unfinished(check_store(rig.store))) == ([True], {})


@pytest.mark.parametrize("restarts", [False, True])
def test_a_job_waits_while_the_one_it_replaced_runs_and_that_is_not_retried(rig, restarts):
    peer, worker = rig.client(), join(rig, id=7)
    (old,), (job,) = peer.publish_jobs(b"q", newest("old")), worker.jobs()
    (middle,), _ = peer.publish_jobs(b"q", newest("middle")), peer.publish_jobs(b"q", newest("new"))
    assert stops(worker) == [(job.number, False)]
    if restarts:
        rig.restart()
        peer, worker = rig.client(), join(rig, id=7)
        worker.write(frames.RECLAIM.pack(worker.subscriber, job.number, 1, 1))
    peer.publish_jobs(b"q", "another")
    rig.sleep(5)
    assert (payloads(worker.jobs()), rig.row()["held_back"]) == ([b"another"], 1)
    worker.nack(job)
    assert payloads(worker.jobs()) == [b"new"]
    assert ending(peer, old) == ending(peer, middle) == ("cancelled", "replaced")


def test_a_replaced_job_is_never_handed_out_after_a_crash_just_after_that_commit(rig):
    peer = rig.client()
    (old,), rig.commits = peer.publish_jobs(b"q", newest("old")), False
    peer.write(questions.publish_jobs(9, b"q", newest("new")))
    rig.commit(), rig.commit()  # the query, and the publish
    assert peer.answer().status == Status.ACCEPTED
    rig.commits = True
    rig.restart()
    worker = join(rig)
    rig.sleep(2.2)
    assert (worker.work_off(), ending(worker, old)) == ([b"new"], ("cancelled", "replaced"))


def test_replacing_a_dead_job_deletes_its_letter_unless_the_commit_fails(rig):
    peer, worker = rig.client(), join(rig, window=1)
    peer.publish_jobs(b"q", newest("old"))
    worker.reject(*worker.jobs())
    rig.store.disk.is_stalled = True
    assert peer.publish_jobs(b"q", newest("refused")).status == Status.BUSY
    rig.store.disk.is_stalled = False
    rig.sleep(1)
    assert len(rig.dead_letters()) == 1
    peer.publish_jobs(b"q", newest("new"))
    assert (worker.work_off(), rig.dead_letters(), rig.row()["dead"]) == ([b"new"], [], 0)


def test_the_key_of_a_stopped_job_is_free_at_once(rig):
    peer, worker = rig.client(), join(rig)
    (old,), (job,) = peer.publish_jobs(b"q", NewJob("old", key="k")), worker.jobs()
    peer.command("cancel", id=old, running=True)
    assert (peer.publish_jobs(b"q", NewJob("new", key="k")) != [old], worker.jobs()) == (True, [])
    worker.ack(job)
    assert payloads(worker.jobs()) == [b"new"]


@pytest.mark.parametrize(("policy", "partition"), [({}, "p"), ({"concurrency": 1}, None)])
def test_a_job_that_a_late_ack_has_settled_keeps_its_place_while_another_worker_holds_it(
    rig, policy, partition
):
    peer, slow = rig.client(), join(rig, window=1, timeout=1)
    peer.declare(**policy)
    id, _ = peer.publish_jobs(b"q", *(NewJob(each, partition=partition) for each in "ab"))
    (late,), second = slow.jobs(), join(rig)
    rig.sleep(1.5)
    (held,) = second.jobs()
    slow.ack(late)
    rig.sleep(0.5)
    assert (peer.state(id), slow.jobs(), second.jobs()) == ("done", [], [])
    assert stops(second) == [(held.number, False)]
    second.nack(held)
    assert (payloads(slow.jobs() + second.jobs()), peer.state(id)) == ([b"b"], "done")


@pytest.mark.parametrize("restarts", [False, True])
def test_jobs_expire_in_every_state_of_waiting_with_no_worker_and_that_is_no_trouble(rig, restarts):
    kinds = (
        {},
        {"delay": 60},
        {"partition": "p"},
        {"partition": "p"},
        {"partition": "p", "delay": 60},
    )
    jobs = [NewJob("", expires=5, batch="b", **each) for each in kinds]
    ids = rig.client().publish_jobs(b"q", *jobs, NewJob("", expires=4, after="b"))
    if restarts:
        rig.restart()
    peer = rig.client()
    rig.sleep(3.9)
    assert "cancelled" not in map(peer.state, ids)
    rig.sleep(2.2)
    assert {ending(peer, id) for id in ids} == {("cancelled", "expired")}
    status = rig.status()
    assert (status["discards"]["expired"], status["store"]["used_bytes"], status["trouble"]) == (
        6,
        0,
        [],
    )


def test_expiry_never_stops_a_running_job_but_ends_its_retries(rig):
    peer, worker = rig.client(), join(rig, timeout=60)
    ids = peer.publish_jobs(b"q", *[NewJob("", expires=1)] * 3)
    done, failed, dead = worker.jobs()
    rig.sleep(5)
    assert ({*map(peer.state, ids)}, stops(worker)) == ({"in_flight"}, [])
    worker.ack(done), worker.nack(failed), worker.reject(dead)
    assert ([*map(peer.state, ids)], worker.jobs()) == (["done", "cancelled", "dead"], [])
    assert peer.command("retry", id=ids[2]) == ids[2]
    assert (len(worker.jobs()), peer.command("job", id=ids[2])["expires_at"]) == (1, None)


def test_a_job_is_not_handed_out_between_its_expiry_and_the_next_sweep(rig):
    rig.client().publish_jobs(b"q", *[NewJob("late", expires=0.2)] * 300, "in time")
    rig.sleep(0.3)
    assert join(rig).work_off() == [b"in time"]


def test_a_schedules_jobs_expire(rig):
    peer = rig.client()
    peer.command("schedule", queue="q", name="n", payload=b"", every=10, expires=1)
    rig.sleep(35)
    assert (rig.status()["discards"]["expired"], rig.row()["backlog"]) == (3, 0)


def test_a_job_remembers_its_last_five_failures_through_a_crash(rig):
    peer, worker = rig.client(), join(rig, name=b"ann")
    peer.declare(retries=6, backoff=(0,))
    (id,) = peer.publish_jobs(b"q", "a")
    for attempt in range(1, 8):
        worker.fail(*worker.jobs(), b"why %d" % attempt, b"trace %d" % attempt)
        rig.sleep(attempt % 2 * 1.5)  # so that some are in the log, and others in the tables
    rig.restart()
    job = rig.client().command("job", id=id)
    assert (job["state"], job["started_at"]) == ("dead", pytest.approx(job["finished_at"], abs=2))
    assert [
        (it["attempt"], it["worker"], it["reason"], it["traceback"]) for it in job["failures"]
    ] == [(n, "ann", f"why {n}", f"trace {n}") for n in range(3, 8)]


def test_tracebacks_are_history_and_take_no_room_from_jobs():
    rig = Rig(groups=["q=g"], store_size=2**20)
    peer, worker = rig.client(), join(rig, window=99)
    peer.declare(retries=99, backoff=(0,))
    peer.publish_jobs(b"q", *"x" * 50)
    used = rig.status()["store"]["used_bytes"]
    for _ in range(4):
        for job in worker.jobs():
            worker.fail(job, b"why", rig.random.randbytes(8_192))
    rig.sleep(2)
    store = rig.status()["store"]
    assert (store["used_bytes"], store["history_dropped"]) == (used, 0)
    assert 2**16 < rig.broker.engine.room.history <= 2**17


def test_retry_requeues_a_dead_job_hurries_a_delayed_one_and_leaves_a_running_one(rig):
    peer, worker = rig.client(), join(rig)
    later = NewJob("later", delay=60, expires=30), NewJob("early", delay=60, partition="p")
    ids = peer.publish_jobs(b"q", "dead", "running", *later)
    worker.reject(worker.jobs()[0])
    assert [peer.command("retry", id=id) for id in ids] == ids
    assert sorted(payloads(worker.jobs())) == [b"dead", b"early", b"later"]
    assert peer.command("job", id=ids[2])["expires_at"] is None


@pytest.mark.parametrize("payload", [b"small", b"large" * 20_000], ids=["small", "large"])
def test_retry_publishes_a_finished_job_anew_if_its_group_keeps_payloads(rig, payload):
    peer, worker = rig.client(), join(rig)
    options = {"priority": 3, "partition": "p", "headers": {"h": "é"}, "batch": "b"}
    (forgotten,) = peer.publish_jobs(b"q", payload)
    worker.work_off()
    assert peer.command("retry", id=forgotten)[:2] == (Status.REFUSED, Code.UNKNOWN_JOB)
    peer.declare(keep_payloads=True)
    (id,) = peer.publish_jobs(b"q", NewJob(payload, key="k", **options))
    worker.ack_with(*worker.jobs(), b"result")
    rig.sleep(2)
    rig.restart()
    old = (peer := rig.client()).command("job", id=id)
    new = peer.command("job", id=peer.command("retry", id=id))
    assert (old["payload"], old["result"], old["state"]) == (payload, b"result", "done")
    assert (new["payload"], new["key"], new["state"]) == (payload, None, "waiting")
    assert {name: new[name] for name in options} == options
    peer.declare(keep=0)
    rig.sleep(3)
    assert join(rig).work_off() == [payload]
    rig.sleep(3)
    assert not check_store(rig.store)


@pytest.mark.parametrize("terms", [{"partition": "p"}, {"key": "k", "replace": True}])
def test_an_ack_that_comes_while_its_reclaim_awaits_the_store_frees_the_jobs_places(rig, terms):
    peer, worker = rig.client(), join(rig, id=7)
    (id,), (job,) = peer.publish_jobs(b"q", NewJob("a", **terms)), worker.jobs()
    rig.restart()
    peer, worker = rig.client(), join(rig, id=7)
    worker.write(frames.RECLAIM.pack(worker.subscriber, job.number, 1, 1) + ack_frame(job))
    peer.publish_jobs(b"q", NewJob("b", **terms))
    rig.sleep(3)
    assert (peer.state(id), stops(worker), payloads(worker.jobs())) == ("done", [], [b"b"])
