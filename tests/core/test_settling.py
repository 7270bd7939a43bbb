"""Receipts, and jobs that are settled or reclaimed across connections."""

import pytest

from router.core.queues import receipts
from router.store.records import Changes, Transaction
from router.store.rows import encode
from router.wire import frames
from router.wire.frames import Mode
from router.wire.vocabulary import Resend, Status, Verdict
from tests.core.rig import Rig, ack_frame, payloads, verdict_frame
from tests.support import questions, raw

pytestmark = pytest.mark.usefixtures("each_engine")


@pytest.fixture
def rig():
    return Rig(groups=["q=g"])


def client(rig, id=1, **options):
    return rig.client(id=id, **options)


def worker(rig, id=1, window=4):
    return rig.member(window, 600, id=id)


def resume(rig, *held, id=1):
    """Reconnect as the worker `id`, reclaim its jobs, and note the numbers that it has lost."""
    peer = client(rig, id)
    peer.subscribe(b"q", b"g", 4, 600, Mode.SHUT | Mode.RESUMING)
    peer.write(b"".join(frames.RECLAIM.pack(1, job.number, 1, job.attempt) for job in held))
    assert peer.ask(frames.RESIZE, 1, 4).status == Status.ACCEPTED
    peer.lost = [first for _, first, _ in peer.take(frames.LOST)]
    return peer


def publish(peer, serial, resend=Resend.NO, stream=0, queue=b"q", sent_after=Rig.epoch * 1000):
    receipt = {"stream": stream, "serial": serial, "resend": resend, "sent_after": sent_after}
    return peer.publish(queue, b"%d" % serial, **receipt)


def test_a_resend_is_answered_from_its_receipt_even_after_a_crash(rig):
    publish(client(rig), 6, stream=1)
    assert publish(client(rig), 6, Resend.SAME_RUN, stream=1).count == 1
    rig.restart()
    peer = client(rig)
    assert publish(peer, 6, Resend.AFTER_RESTART, stream=1).count == 1
    assert publish(peer, 5, Resend.AFTER_RESTART).count == 1  # a lower serial that never arrived
    rig.sleep(2.1)
    assert rig.member().work_off() == [b"6", b"5"]


@pytest.mark.parametrize(("is_full", "status"), [(False, Status.ACCEPTED), (True, Status.BUSY)])
def test_a_resend_during_the_commit_gets_that_commits_outcome(rig, is_full, status):
    rig.commits, rig.store.disk.is_full = False, is_full
    for resend in (Resend.NO, Resend.SAME_RUN):
        peer = client(rig)
        peer.write(questions.publish(1, b"q", b"x", serial=5, resend=resend, sent_after=1))
    assert peer.read() == b""
    rig.commits = True
    rig.run()
    assert (peer.answer().status, rig.row()["backlog"]) == (status, not is_full)


def test_without_a_receipt_the_outcome_may_be_unknown(rig, monkeypatch):
    monkeypatch.setattr(receipts, "MAX_RECEIPTS", 2)
    peer = client(rig)
    for stream in range(2):
        publish(peer, 1, stream=stream)
    assert publish(peer, 1, Resend.SAME_RUN).count == 1
    publish(peer, 1, stream=2)
    rig.restart()
    peer = client(rig)
    assert publish(peer, 1, Resend.AFTER_RESTART) == (7, 0, "its receipt may have expired")
    later = {"sent_after": Rig.epoch * 1000 + 1}
    assert publish(peer, 2, Resend.AFTER_RESTART, queue=b"plain", **later).status == Status.UNKNOWN
    assert publish(peer, 2, Resend.AFTER_RESTART, **later).count == 1
    assert rig.row()["backlog"] == 4


def test_a_new_connection_takes_the_name_and_the_jobs_of_its_ghost(rig):
    ghost = rig.member(4, 600, id=1, name=b"me")
    ghost.publish(b"q", b"held", b"never arrived")
    held, _ = ghost.jobs()
    other = worker(rig, id=2)
    client(rig, name=b"me")
    assert (ghost.closed, other.jobs()) == (True, [])
    heir = resume(rig, held)
    assert heir.lost == []
    assert [(job.payload, job.attempt) for job in other.jobs() + heir.jobs()] == [
        (b"never arrived", 1)
    ]


def test_jobs_that_an_heir_does_not_reclaim_go_back_after_two_seconds(rig):
    worker(rig).publish(b"q", b"x")
    other = worker(rig, id=2)
    client(rig)
    rig.sleep(1.9)
    assert other.jobs() == []
    rig.sleep(0.2)
    assert payloads(other.jobs()) == [b"x"]


def test_a_reclaim_refunds_the_attempt_unless_another_member_has_the_job(rig):
    peer = worker(rig)
    peer.publish(b"q", b"x")
    (job,) = peer.jobs()
    for _ in range(6):
        peer.crash()
        peer = resume(rig, job)
        assert (peer.lost, peer.jobs()) == ([], [])
    peer.crash()
    assert [retry.attempt for retry in worker(rig, id=2).jobs()] == [2]
    assert resume(rig, job).lost == [job.number]


def test_after_a_start_a_group_waits_two_seconds_for_reclaims(rig):
    peer = worker(rig)
    peer.publish(b"q", b"running", b"acked", b"lost on the way")
    running, acked, _ = peer.jobs()
    rig.restart()
    other = worker(rig, id=2, window=9)
    assert other.publish(b"q", b"new").count == 1
    rig.sleep(1.8)
    client(rig).ack(acked)
    resume(rig, running).write(frames.UNSUBSCRIBE.pack(9, 99))
    assert other.jobs() == []
    rig.sleep(0.3)
    assert b"running" not in payloads(jobs := other.jobs()) and b"acked" not in payloads(jobs)
    assert (rig.row()["backlog"], rig.row()["in_flight"]) == (3, 3)


@pytest.mark.parametrize("where", ["waiting", "at another member", "dead"])
def test_a_late_ack_settles_a_job_wherever_it_is(where):
    rig = Rig(max_subscriber_retries=int(where != "dead"))
    peer = worker(rig)
    peer.publish(b"q", b"x")
    (job,) = peer.jobs()
    if where == "at another member":
        worker(rig, id=2)
    peer.crash()
    rig.sleep(2.1)
    assert rig.row()["dead"] == (where == "dead")
    assert rig.row()["backlog"] + rig.row()["dead"] == 1
    heir = client(rig)
    heir.ack(job)
    heir.ask(frames.SYNC)
    rig.restart()
    assert (rig.row()["backlog"], rig.row()["dead"]) == (0, 0)


def test_an_ack_cannot_reach_a_group_that_was_made_again(rig):
    old = worker(rig)
    old.write(frames.DELETE_GROUP.pack(9, 0, b"q", b"g"))
    new = worker(rig, id=2)
    new.publish(b"q", b"x")
    old.ack(new.jobs()[0]._replace(identity=old.identity))
    assert rig.row()["backlog"] == 1


def test_a_reclaim_cannot_reach_a_group_that_was_made_again(rig):
    old = worker(rig)
    old.publish(b"q", b"old")
    (held,) = old.jobs()
    old.crash()
    rig.client().ask(frames.DELETE_GROUP, 0, b"q", b"g")
    rig.sleep(0.1)
    rig.client().ask(frames.DECLARE_GROUP, b"q", b"g", b"")
    rig.client().publish(b"q", b"new")
    heir = resume(rig, held)
    assert (heir.lost, payloads(heir.jobs())) == ([held.number], [b"new"])


def test_thousands_of_repeated_acks_and_nacks_take_a_few_commits(rig):
    peer = worker(rig, window=4_096)
    for _ in range(4):
        peer.publish(b"q", *[b""] * 1_000)
    held, *jobs = peer.jobs()
    peer.reject(jobs.pop())
    rig.sleep(0.1)
    rig.restart()
    rig.commits, heir = False, client(rig)
    acks = map(ack_frame, jobs[::2])
    nacks = (verdict_frame(job, Verdict.NACK, delay=9) for job in jobs[1::2])
    heir.write(b"".join([*acks, *nacks, frames.SYNC.pack(9)]))
    for _ in range(2):  # one to find them, and one to store what became of them
        rig.commit()
    assert heir.answer().status == Status.ACCEPTED
    rig.commits = True
    assert resume(rig, held).lost == []
    assert [rig.row()[count] for count in ("backlog", "delayed", "dead")] == [2_000, 1_999, 1]


def test_numbers_are_not_used_again_after_a_start_that_has_forgotten_some(rig):
    worker(rig).publish(b"q", b"x")
    older = Changes(next_number=0)  # as in a backup
    rig.store.run(Transaction(older, encode(older)))
    rig.sleep(0.1)
    rig.restart()
    peer = worker(rig)
    peer.publish(b"q", b"y")
    rig.sleep(2.1)
    assert len({job.number for job in peer.jobs()}) == 2


@pytest.mark.parametrize("arrived", [False, True])
def test_a_nack_that_is_repeated_counts_once(rig, arrived):
    peer = worker(rig)
    peer.publish(b"q", b"x")
    nack = verdict_frame(*peer.jobs(), Verdict.NACK, delay=9)
    peer.write(nack * arrived)
    peer.crash()
    client(rig).write(nack)
    peer = resume(rig)
    rig.sleep(8.8)
    assert peer.jobs() == []
    rig.sleep(0.4)
    assert [job.attempt for job in peer.jobs()] == [2]


def test_a_shutdown_stores_what_it_can_and_is_then_busy(rig):
    peer, reader, busy = client(rig), rig.client(), (Status.BUSY, 0, "the server is shutting down")
    reader.subscribe(b"plain"), reader.subscribe(b"q", window=1, mode=Mode.LOSSY)
    rig.broker.drain()
    assert publish(peer, 1, queue=b"plain") == busy
    assert publish(peer, 2).count == publish(peer, 3).count == 1
    assert rig.broker.drained()  # it does not wait for the lossy subscriber
    rig.broker.engine.refuse_publishes()
    assert publish(peer, 4) == busy


def test_a_job_on_its_last_attempt_can_be_reclaimed_too():
    rig = Rig(max_subscriber_retries=0)
    peer = worker(rig)
    peer.publish(b"q", b"x")
    (job,) = peer.jobs()
    peer.crash()
    rig.sleep(1.9)
    assert resume(rig, job).lost == []
    rig.sleep(1)
    assert (rig.row()["in_flight"], rig.row()["dead"]) == (1, 0)


def test_a_late_ack_counts_even_while_the_disk_is_full(rig):
    peer = worker(rig)
    peer.publish(b"q", b"x")
    rig.store.disk.is_full = True
    peer.crash()
    client(rig).ack(peer.jobs()[0])
    heir = resume(rig)
    rig.store.disk.is_full = False
    rig.sleep(0.2)
    assert (heir.jobs(), rig.row()["backlog"]) == ([], 0)


def test_one_frame_names_at_most_1024_jobs(rig):
    peer = client(rig)
    peer.write(frames.ACK_JOBS.pack(1, 0, 1_024))
    assert peer.read() == b""
    peer.write(frames.ACK_JOBS.pack(1, 0, 1_025))
    assert peer.read() == raw.error(1)


def test_a_member_that_is_replaced_while_its_resize_waits_keeps_its_jobs_for_its_heir(rig):
    first = worker(rig, window=2)
    first.publish(b"q", b"done", b"held")
    done, held = first.jobs()
    first.ack(done)
    rig.sleep(0.2)
    other, rig.commits = worker(rig, id=2), False
    first.write(ack_frame(done) + frames.RESIZE.pack(9, first.subscriber, 2))
    client(rig)
    rig.commits = True
    rig.sleep(0.1)
    assert (other.jobs(), resume(rig, held).lost) == ([], [])


def test_an_ack_finds_a_job_that_a_nack_in_the_same_lookup_has_moved(rig):
    first = worker(rig)
    first.publish(b"q", b"x")
    (job,) = first.jobs()
    rig.restart()
    peer, rig.commits = client(rig), False
    peer.write(verdict_frame(job, Verdict.NACK) + ack_frame(job))
    rig.commits = True
    rig.sleep(2.1)
    assert worker(rig, id=2).jobs() == []
