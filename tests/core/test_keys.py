"""A key names one job, across batches, commits that fail, and crashes."""

import pytest

from router import NewJob
from router.wire import frames
from router.wire.options import Ids
from router.wire.vocabulary import Resend, Status, Sweep
from soak.invariants import check_store, unfinished
from tests.core.rig import Rig, payloads
from tests.support import questions

pytestmark = pytest.mark.usefixtures("each_engine")


@pytest.fixture
def rig():
    return Rig(groups=["*=g"])


def keyed(payload, key="k", **options):
    return NewJob(payload, key=key, **options)


def join(rig, window=99):
    worker = rig.client()
    worker.subscriber = worker.subscribe(b"*", b"g", window)
    return worker


def test_a_key_is_taken_in_its_queue_while_its_job_waits_runs_is_dead_or_is_remembered(rig):
    peer, watcher = rig.client(), rig.client()
    watcher.subscribe(b"q")
    ids = peer.publish_jobs(b"q", keyed("a"), keyed("again"), keyed("b", "l"))
    assert ids[0] == ids[1] != ids[2]
    worker, again = join(rig), [keyed("again"), keyed("again", "l")]
    assert peer.publish_jobs(b"q", *again) == ids[1:]
    done, dead = worker.jobs()
    worker.ack(done), worker.reject(dead)
    assert payloads(watcher.jobs()) == [b"a", b"b"]
    rig.sleep(0.1)
    rig.restart()
    peer = rig.client()
    assert peer.publish_jobs(b"q", *again) == ids[1:]
    assert peer.publish_jobs(b"other", keyed("c")) != ids[:1]
    assert peer.command("job", queue="q", key="k")["id"] == ids[0]
    messages = rig.status()["messages"]
    assert (messages["duplicates"], messages["published"]) == (2, 1)


@pytest.mark.parametrize("how", ["cancel", "purge", "letter", "group", "keep"])
def test_what_frees_a_key(rig, how):
    worker = join(rig)
    (older,) = worker.publish_jobs(b"q", keyed("older"))
    worker.ack(*worker.jobs())
    (id,) = worker.publish_jobs(
        b"q", keyed("a", replace=True, delay=9 * (how in ("cancel", "purge")))
    )
    if how == "cancel":
        assert worker.command("cancel", queue="q", key="k") is True
    elif how == "purge":
        worker.ask(frames.PURGE, 0, b"*", b"g", b"", b"")
    elif how == "letter":
        worker.reject(*worker.jobs())
        worker.ask(frames.SWEEP_DEAD, Sweep.PURGE, 0, 0, 9, b"", b"", b"", b"")
    elif how == "group":
        worker.ask(frames.DELETE_GROUP, 0, b"*", b"g"), worker.declare(b"*")
    else:
        worker.ack(*worker.jobs()), worker.declare(b"*", keep=1), rig.sleep(1.05)
    assert worker.publish_jobs(b"q", keyed("b"))[0] not in (older, id)
    rig.sleep(1.2)
    check_store(rig.store)


def test_replace_cancels_a_job_that_waits_but_not_one_that_runs(rig):
    worker = join(rig, window=1)
    ids = [worker.publish_jobs(b"q", keyed(n, replace=True))[0] for n in "abc"]
    assert [worker.state(id) for id in ids] == ["in_flight", "cancelled", "waiting"]
    assert worker.publish_jobs(b"q", keyed("d")) == ids[2:]
    assert worker.work_off() == [b"a", b"c"]


def test_messages_of_a_batch_apply_in_order_so_a_second_replace_ends_the_prefix(rig):
    peer = rig.client()
    batch = [keyed("a"), "plain", keyed("b", replace=True), keyed("c")]
    assert len(peer.publish_jobs(b"q", *batch)) == 2
    assert len(set(peer.publish_jobs(b"q", *batch[2:]))) == 1
    assert join(rig).work_off() == [b"plain", b"b"]


def test_a_receipt_has_few_duplicates_but_a_batch_of_nothing_else_is_answered_whole(rig):
    peer, jobs = rig.client(), [keyed("", str(n)) for n in range(200)]
    ids = peer.publish_jobs(b"q", *jobs)
    assert peer.publish_jobs(b"q", *jobs, "new") == ids
    assert peer.publish_jobs(b"q", "new", *jobs)[1:] == ids[:16]


@pytest.mark.parametrize("is_full", [False, True])
def test_two_publishers_race_for_a_key_whose_commit_may_fail(rig, is_full):
    first, second = rig.client(), rig.client()
    rig.commits = False
    for peer, payload in ((first, "a"), (second, "b")):
        peer.write(questions.publish_jobs(1, b"q", keyed(payload)))
    rig.commit()
    rig.store.disk.is_full = is_full
    rig.commit()
    rig.store.disk.is_full, rig.commits = False, True
    rig.sleep(0.3)
    (one,), (other,) = first.take(frames.ANSWER), second.take(frames.ANSWER)
    if is_full:
        assert (one[1], other[1], join(rig).work_off()) == (Status.BUSY, Status.BUSY, [])
    else:
        assert Ids.unpack(bytes(other[3])).duplicates == {0: Ids.unpack(bytes(one[3])).first}
        assert join(rig).work_off() == [b"a"]


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("options", [{}, {"delay": 0.2}, {"partition": "p"}])
def test_a_replace_that_a_full_disk_refuses_leaves_the_old_job(rig, crashes, options):
    peer = rig.client()
    peer.publish_jobs(b"q", keyed("old", **options), NewJob("next", **options))
    rig.store.disk.is_full = True
    assert peer.publish_jobs(b"q", keyed("new", replace=True)).status == Status.BUSY
    rig.sleep(0.3)
    rig.store.disk.is_full = False
    if crashes:
        rig.restart()
    worker = join(rig)
    rig.sleep(2.1)
    assert worker.work_off() == [b"old", b"next"]
    assert rig.status()["discards"]["cancelled"] == 0


def test_a_resend_gets_its_first_ids_after_a_crash_and_while_its_keys_are_looked_up(rig):
    peer, batch = rig.client(id=7), ["a", keyed("b"), keyed("c", "l", replace=True)]
    peer.publish_jobs(b"q", keyed("first"))
    rig.commits = False
    peer.write(questions.publish_jobs(1, b"q", *batch, serial=99))
    peer = rig.client(id=7)
    peer.write(questions.publish_jobs(1, b"q", *batch, serial=99, resend=Resend.SAME_RUN))
    rig.commits = True
    rig.run()
    assert peer.answer().count == 3
    ids = peer.ids
    rig.restart()
    peer = rig.client(id=7)
    peer.publish_jobs(b"q", *batch, serial=99, resend=Resend.AFTER_RESTART)
    assert (peer.ids, list(ids.duplicates)) == (ids, [1])
    worker = join(rig)
    rig.sleep(2.1)
    assert worker.work_off() == [b"first", b"a", b"c"]


def test_a_duplicate_is_answered_though_its_group_is_full(rig):
    peer = rig.client()
    ids = peer.publish_jobs(b"q", keyed("a"))
    peer.fill(b"q")
    assert peer.publish_jobs(b"q", keyed("a")) == ids


def test_without_a_group_only_the_messages_that_need_one_are_unavailable(rig):
    peer, batch = rig.client(), ["a", keyed("b"), NewJob("c", partition="p"), "d"]
    peer.subscribe(b"no.group")
    assert len(peer.publish_jobs(b"no.group", *batch)) == 1
    assert peer.publish_jobs(b"no.group", *batch[1:]) == (
        Status.UNAVAILABLE,
        2,
        "no group takes it, and a key needs one",
    )


def test_a_publish_that_was_given_up_does_not_take_the_receipt_of_the_next(rig):
    rig.commits = False
    rig.client(id=7).write(questions.publish_jobs(1, b"q", keyed("given up"), serial=1))
    rig.client(id=7).write(questions.publish_jobs(1, b"q", "next", serial=2))
    rig.commits = True
    rig.run()
    rig.restart()
    assert rig.client(id=7).publish_jobs(b"q", "next", serial=2, resend=Resend.AFTER_RESTART)
    assert rig.row()["waiting"] == 2


def test_of_two_that_replace_the_same_job_by_its_id_one_wins(rig):
    peer = rig.client()
    (old,) = peer.publish_jobs(b"q", keyed("old"))
    (new,) = peer.publish_jobs(b"q", keyed("wins", replace=old))
    assert peer.publish_jobs(b"q", keyed("loses", replace=old)) == [new]
    assert (peer.state(old), join(rig).work_off()) == ("cancelled", [b"wins"])


def test_a_cancel_waits_for_an_ack_that_is_only_in_memory(rig):
    worker, other = join(rig), rig.client()
    other.declare(b"q", b"other")
    (id,) = worker.publish_jobs(b"q", keyed("x"))
    rig.store.disk.is_stalled = True
    worker.ack(*worker.jobs())
    other.start_command("cancel", id=id)
    rig.sleep(1)
    assert other.command_answers() == []
    rig.store.disk.is_stalled = False
    rig.sleep(0.3)
    assert other.command_answers() == [True]


def test_a_cancel_does_not_count_on_a_replace_that_a_full_disk_then_refuses(rig):
    replacer, looker, canceller = rig.client(), rig.client(), rig.client()
    (id,) = replacer.publish_jobs(b"q", keyed("old"))
    rig.commits, rig.store.disk.is_full = False, True
    replacer.write(questions.publish_jobs(9, b"q", keyed("new", replace=True)))
    looker.start_command("job", id=id), canceller.start_command("cancel", id=id)
    rig.commits = True
    rig.sleep(0.3)
    assert (replacer.answer().status, canceller.command_answers()) == (Status.BUSY, [True])
    assert (looker.command_answers()[0]["state"], join(rig).work_off()) == ("waiting", [])


def test_a_plain_subscriptions_dead_letter_does_not_keep_a_key_in_the_store(rig):
    watcher = rig.client()
    watcher.subscriber = watcher.subscribe(b"q")
    watcher.publish_jobs(b"q", keyed("a"))
    watcher.reject(*watcher.jobs())
    watcher.ask(frames.PURGE, 0, b"*", b"g", b"", b"")
    rig.sleep(1.1)
    assert len(unfinished(check_store(rig.store))) == 1
    assert not list(rig.store.disk.execute("SELECT name FROM keys"))
