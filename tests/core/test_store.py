"""What groups keep through a crash, and when their answers come."""

import pytest

from router import NewJob
from router.wire import frames
from router.wire.frames import Mode
from router.wire.vocabulary import Status, Sweep
from soak.invariants import check_store, unfinished
from tests.core.rig import Rig, numbered, payloads
from tests.support import questions, raw
from tests.support.raw import LARGEST

PUBLISH = questions.publish(1, b"q", b"x")


pytestmark = pytest.mark.usefixtures("each_engine")


@pytest.fixture
def rig():
    return Rig()


def tags(peer):
    return [tag for tag, *_ in peer.take(frames.ANSWER)]


def test_a_publish_is_answered_and_delivered_only_after_its_commit(rig):
    publisher, worker, reader = rig.client(), rig.member(), rig.client()
    reader.subscribe(b"q")
    rig.commits = False
    publisher.write(PUBLISH)
    assert (tags(publisher), worker.jobs(), reader.jobs()) == ([], [], [])
    rig.commits = True
    rig.run()
    assert (tags(publisher), worker.work_off(), reader.work_off()) == ([1], [b"x"], [b"x"])


def test_an_answer_passes_one_that_waits_for_the_disk(rig):
    rig.member()
    publisher, rig.commits = rig.client(), False
    publisher.write(PUBLISH + frames.PING.pack(2))
    rig.commits = True
    rig.run()
    assert tags(publisher) == [2, 1]


@pytest.mark.parametrize(("last", "end"), [(b"", b""), (raw.frame(b""), raw.error(1))])
def test_a_closing_connection_gets_the_answer_that_it_is_owed(rig, last, end):
    rig.member()
    publisher, rig.commits = rig.client(), False
    publisher.write(PUBLISH + last)
    publisher.half_close()
    rig.commits = True
    got = publisher.read()
    assert got == frames.ANSWER.pack(1, Status.ACCEPTED, 1, got[18:34]) + end
    assert publisher.closed


@pytest.mark.parametrize(
    "question",
    [
        questions.subscribe(7, b"q", b"new"),
        frames.UNSUBSCRIBE.pack(7, 1),
        frames.DELETE_GROUP.pack(7, 0, b"q", b"g"),
    ],
    ids=["subscribe", "unsubscribe", "delete"],
)
def test_a_change_to_a_group_is_answered_after_its_commit(rig, question):
    worker, rig.commits = rig.member(), False
    worker.write(question)
    assert tags(worker) == []
    rig.commits = True
    rig.run()
    assert tags(worker) == [7]


def test_what_was_acked_stays_acked_and_what_was_never_sent_is_attempt_1(rig):
    a, b = rig.member(timeout=1), rig.member(timeout=60)
    a.publish(b"q", b"slow")
    rig.sleep(1.2)
    b.ack(*b.jobs())
    a.publish(b"q", b"in flight", b"retried", b"never sent")
    b.nack(*[job for job in a.jobs() + b.jobs() if job.payload == b"retried"], delay=30)
    rig.restart()
    worker = rig.member(window=9, timeout=60)
    rig.sleep(29)
    assert [(job.payload, job.attempt) for job in worker.jobs()] == [
        (b"in flight", 1),
        (b"never sent", 1),
    ]
    rig.sleep(1.2)
    assert [(job.payload, job.attempt) for job in worker.jobs()] == [(b"retried", 2)]


def test_a_group_stops_at_what_is_free_on_the_disk_and_says_so():
    rig = Rig(groups=["q=g"])
    publisher = rig.client()
    publisher.publish(b"q", LARGEST)
    rig.store.disk.free = 60_000
    rig.sleep(1.1)
    answer = publisher.publish(b"q", b"x", tag=7)
    assert answer.detail == "group g on q is full: the store's disk is nearly full"
    rig.store.disk.free = 2**30
    rig.sleep(1.2)
    assert publisher.take(frames.ROOM) == [[7]]


def test_a_groups_dead_letters_count_as_its_own(rig):
    publisher, worker = rig.client(), rig.member()
    died = 0
    while publisher.publish(b"q", LARGEST, tag=7).count:
        worker.reject(*worker.jobs())
        died += 1
    rig.restart()
    assert (died, rig.row()["dead"], len(rig.dead_letters())) == (64, 64, 64)
    janitor = rig.client()
    assert janitor.publish(b"q", b"x").status == Status.BUSY
    letters = janitor.subscribe(b"_dead", b"_dead")
    first, *others = janitor.letters()
    assert janitor.ask(frames.REQUEUE, letters, first.number).count == 1  # that needs no more room
    janitor.ack(*others)
    assert rig.member().work_off() == [LARGEST]
    assert (rig.row()["dead"], rig.status()["store"]["used_bytes"]) == (0, 0)


def spoil(column, value):
    """A store with three rows, of which the second has two jobs and a damaged column."""
    rig = Rig(groups=["q=g"])
    publisher = rig.client()
    for batch in ([b"a"], [b"b", b"c"], [b"d"]):
        publisher.publish(b"q", *batch)
        rig.sleep(1.1)
    rig.store.disk.execute(f"UPDATE jobs SET {column} = ? WHERE count = 2", (value,))
    return rig


@pytest.mark.parametrize(("column", "value"), [("packed", b"XX"), ("checksum", 9)])
def test_a_damaged_row_is_set_aside_and_the_rest_are_delivered(column, value):
    rig = spoil(column, value)
    assert rig.member().work_off() == [b"a", b"d"]
    rig.sleep(0.1)  # until the next commit
    status = rig.status()
    assert (status["discards"]["store_damaged"], status["store"]["used_bytes"]) == (2, 0)
    assert status["trouble"][0].startswith("The store is damaged: 2 jobs of group g on q failed")
    assert list(rig.store.disk.execute("SELECT count FROM jobs WHERE lane = 171")) == [(2,)]
    assert "--copy-to" in rig.log[0]


@pytest.mark.parametrize("column", ["group_id", "lane", "due", "turn", "high", "count", "size"])
def test_a_row_whose_jobs_are_sound_is_mended(column):
    rig = spoil(column, 9)
    rig.sleep(1.1)
    assert rig.member().work_off() == [b"a", b"b", b"c", b"d"]
    status = rig.status()
    assert (status["discards"]["store_damaged"], status["store"]["used_bytes"]) == (0, 0)
    assert status["trouble"][0].startswith("The store is damaged: row")


def test_a_fold_that_meets_a_damaged_row_goes_on_and_strands_no_partition():
    rig = Rig()
    worker = rig.member()
    worker.publish_jobs(b"q", *(NewJob(payload, partition="p") for payload in numbered(2)))
    rig.sleep(1.1)
    worker.publish_jobs(b"q", NewJob("later", partition="p"))
    rig.store.disk.execute("UPDATE jobs SET packed = ?", (b"XX",))
    worker.nack(*worker.jobs(), delay=5)
    rig.sleep(5.3)
    assert worker.work_off() == [b"0", b"later"]
    rig.sleep(1.1)
    assert (rig.row()["backlog"], rig.status()["store"]["used_bytes"]) == (0, 0)


@pytest.mark.parametrize("verdict", ["nack", "reject"])
def test_damage_that_comes_after_a_delivery_is_not_delivered(rig, verdict):
    worker = rig.member()
    worker.publish(b"q", LARGEST)
    rig.store.disk.execute("UPDATE bodies SET payloads = ?", (b"X",))
    getattr(worker, verdict)(*worker.jobs())
    assert (worker.jobs(), rig.dead_letters()) == ([], [])
    assert (rig.status()["discards"]["store_damaged"], rig.row()["dead"]) == (1, 0)


def test_an_ack_that_its_client_would_repeat_waits_for_the_tick_and_no_other_does():
    rig = Rig(groups=["q=g"])
    worker = rig.member(window=3)
    worker.publish(b"q", b"a", b"b", b"c")
    first, second, _ = worker.jobs()

    def stored():
        return len(unfinished(check_store(rig.store)))

    worker.write(frames.ACK.pack(first.subscriber, first.number, 1))
    assert stored() == 2
    worker.ack(second)
    assert stored() == 2
    rig.sleep(0.1)
    assert stored() == 1


def test_a_deleted_groups_rows_go_even_across_a_crash_and_a_new_one_starts_empty(rig):
    worker = rig.member()
    worker.publish(b"q", *numbered(5))
    assert worker.ask(frames.DELETE_GROUP, 0, b"q", b"g").count == 5
    rig.restart()
    assert rig.member().jobs() == []
    rig.sleep(0.3)
    assert list(rig.store.disk.execute("SELECT count(*) FROM jobs")) == [(0,)]


def test_many_groups_share_the_read_ahead_and_lose_nothing():
    rig = Rig(store_size=2**30)
    peer, sent = rig.client(), [payload.ljust(60_000) for payload in numbered(12)]
    for name in numbered(20):
        peer.subscribe(b"q", name)
    for payload in sent:
        peer.publish(b"q", payload)
        assert rig.status()["store"]["read_ahead_bytes"] <= 4 * 2**20
    got = {}
    while jobs := peer.jobs():
        for job in jobs:
            got.setdefault(job.subscriber, []).append(job)
        peer.ack(*jobs)
    assert list(map(payloads, got.values())) == [sent] * 20


def test_an_idle_server_does_not_read_the_backlogs_of_many_groups_again_and_again():
    rig = Rig(store_size=2**30, groups=[f"q=g{n}" for n in range(80)])
    peer = rig.client()
    for _ in range(4):
        peer.publish(b"q", LARGEST)
    for n in range(80):
        peer.subscribe(b"q", b"g%d" % n)
    rig.sleep(0.5)
    before = rig.store.reads.bytes_read
    rig.sleep(2)
    assert (len(peer.jobs()), rig.store.reads.bytes_read) == (80, before)


def test_a_dead_letter_of_a_plain_subscription_can_be_requeued(rig):
    reader, janitor = rig.client(), rig.client()
    reader.subscribe(b"q")
    reader.publish(b"q", b"x")
    reader.reject(*reader.jobs())
    letters = janitor.subscribe(b"_dead", b"_dead")
    assert janitor.ask(frames.REQUEUE, letters, janitor.letters()[0].number).count == 1
    assert (reader.work_off(), rig.dead_letters()) == ([b"x"], [])


def test_a_dead_letter_whose_home_is_gone_stays_if_requeued_during_a_shutdown(rig):
    reader, janitor = rig.client(), rig.client()
    subscriber = reader.subscribe(b"q")
    reader.publish(b"q", b"x")
    reader.reject(*reader.jobs())
    reader.ask(frames.UNSUBSCRIBE, subscriber)
    letters = janitor.subscribe(b"_dead", b"_dead")
    rig.broker.drain()
    assert janitor.ask(frames.REQUEUE, letters, janitor.letters()[0].number).status == Status.BUSY


def test_heads_that_do_not_fit_in_the_cache_together_do_not_keep_dropping_each_other():
    rig = Rig(groups=["q=g"])
    rig.broker.engine.commons.heads.limit, publisher = 2_000, rig.client()
    for priority in (0, 1, 2):
        publisher.publish(b"q", b"%d" % priority * 3_000, priority=priority)
    assert [payload[:1] for payload in rig.member().work_off()] == [b"2", b"1", b"0"]


def test_jobs_that_members_keep_up_with_are_never_read_back():
    rig = Rig()
    member, publisher, rig.store.reads.scan = rig.member(), rig.client(), None
    publisher.publish(b"q", b"first")
    publisher.publish(b"q", b"second", LARGEST[:5_000])
    member.nack(*member.jobs())
    assert member.work_off() == [b"first", b"second", LARGEST[:5_000]]


def test_dead_letters_that_are_given_back_come_again_at_their_times(rig):
    worker, janitor = rig.member(window=4), rig.client()
    worker.publish(b"q", *numbered(4))
    for job in worker.jobs():
        worker.reject(job)
    janitor.subscribe(b"_dead", b"_dead")
    later, released, acked, held = janitor.letters()
    janitor.nack(later, delay=5), janitor.release(released), janitor.ack(acked)
    assert janitor.letters() == [released]
    rig.sleep(5.3)
    assert janitor.letters() == [later]
    janitor.crash()
    heir = rig.client()
    heir.subscribe(b"_dead", b"_dead")
    assert payloads(heir.letters()) == payloads([later, released, held])


def test_dead_letters_outlast_their_group_and_go_back_to_its_namesake(rig):
    worker = rig.member()
    worker.publish(b"q", b"x")
    worker.reject(*worker.jobs())
    worker.ask(frames.DELETE_GROUP, 0, b"q", b"g")
    rig.sleep(1.2)
    rig.restart()
    heir = rig.member()
    assert (rig.row()["dead"], rig.status()["dead_letters"]["count"]) == (0, 1)
    assert heir.ask(frames.SWEEP_DEAD, Sweep.REQUEUE, 0, 0, 9, b"", b"", b"", b"").count == 1
    assert (heir.work_off(), rig.status()["store"]["used_bytes"]) == ([b"x"], 0)


def test_a_lookup_holds_up_only_its_own_job(rig):
    old = rig.member(id=1)
    old.publish(b"q", b"acked late", b"next")
    (late,) = old.jobs()
    old.crash()
    worker = rig.client()
    worker.subscriber = worker.subscribe(b"q", b"g", mode=Mode.SHUT)
    rig.sleep(0.1)
    rig.commits = False
    rig.client(id=1).ack(late)
    worker.write(frames.RESIZE.pack(9, worker.subscriber, 9))
    assert payloads(worker.jobs()) == [b"next"]
    rig.commits = True
    rig.run()
    assert (worker.jobs(), rig.row()["backlog"]) == ([], 1)


@pytest.mark.parametrize("restarts", [False, True])
def test_delayed_jobs_are_counted_as_such_after_a_fast_clock_is_put_right(rig, restarts):
    def counts():
        rig.sleep(0.3)
        return rig.row()["waiting"], rig.row()["delayed"]

    rig.client().ask(frames.DECLARE_GROUP, b"q", b"g", b"")
    rig.client().publish(b"q", b"a", b"b", delay=3_600)
    rig.epoch += 86_400
    assert counts() == (2, 0)
    rig.client().publish(b"q", b"c", delay=1)
    rig.epoch -= 86_400
    if restarts:
        rig.restart()
    rig.client().publish(b"q", b"d", delay=60)
    assert (counts(), rig.member().jobs()) == ((0, 4), [])


def test_a_group_that_nobody_works_on_has_no_oldest_job_once_it_is_purged():
    rig = Rig(groups=["q=g"])
    client = rig.client()
    client.publish(b"q", b"x")
    rig.sleep(1)
    assert client.ask(frames.PURGE, 0, b"q", b"g", b"", b"").count == 1
    assert rig.row()["oldest"] is None
