"""Windows, retries and groups, on a clock that the test moves."""

import gc
import tracemalloc

import pytest

from router.wire import frames
from router.wire.frames import Mode
from router.wire.vocabulary import Status
from tests.core.rig import Rig, ack_frame, numbered, payloads
from tests.support import raw
from tests.support.raw import LARGEST


@pytest.fixture
def rig():
    return Rig()


@pytest.fixture
def publisher(rig):
    return rig.client()


def test_a_plain_window_slides_only_past_its_oldest_message(rig, publisher):
    reader = rig.client()
    reader.subscribe(b"q", window=4)
    publisher.publish(b"q", *numbered(10))
    first, *rest = reader.jobs()
    assert payloads([first, *rest]) == numbered(4)
    reader.ack(*rest)
    assert reader.jobs() == []
    reader.ack(first)
    assert payloads(reader.jobs()) == numbered(8)[4:]


def test_a_members_window_counts_and_is_one_by_default(rig, publisher):
    narrow, wide = rig.member(), rig.member(window=3)
    publisher.publish(b"q", *numbered(10))
    assert len(narrow.jobs()) == 1
    _, second, _ = wide.jobs()
    wide.ack(second)
    assert len(wide.jobs()) == 1


@pytest.mark.parametrize("group", [b"", b"g"])
@pytest.mark.parametrize("reason", ["nacked", "timed out"])
def test_an_unsettled_message_comes_four_times_and_then_dies(rig, publisher, group, reason):
    reader = rig.client()
    reader.subscribe(b"q.*", group, window=1, timeout=10)
    publisher.publish(b"q.a", b"bad", b"good")
    for attempt in (1, 2, 3, 4):
        (job,) = reader.jobs()
        assert (job.payload, job.attempt) == (b"bad", attempt)
        if reason == "nacked":
            reader.nack(job)
        else:
            sent_at = rig.now
            while not reader.got and rig.now < sent_at + 11:
                rig.sleep(0.1)
                reader.ask(frames.HEARTBEAT)  # after a timeout, a silent member gets nothing more
            assert 9.9 < rig.now - sent_at < 10.4
    assert [(job.payload, job.attempt) for job in reader.jobs()] == [(b"good", 1)]
    assert [letter[1:7] for letter in rig.dead_letters()] == [
        ("q.a", "q.*", group.decode() or None, 4, reason, b"bad")
    ]


def test_a_hold_puts_off_the_timeout(rig, publisher):
    worker = rig.member(timeout=1)
    publisher.publish(b"q", b"x")
    (job,) = worker.jobs()
    for _ in range(5):
        rig.sleep(0.8)
        worker.write(frames.HOLD.pack(job.subscriber, job.number, 1))
    assert worker.jobs() == []


def test_a_pause_of_the_server_times_nothing_out(rig, publisher):
    worker = rig.member(timeout=1)
    publisher.publish(b"q", b"x")
    worker.jobs()
    rig.now += 3_600
    rig.sleep(0.5)
    assert worker.jobs() == []


def test_a_late_nack_leaves_the_retry_alone_and_a_late_ack_settles_it_once(rig, publisher):
    a, b = rig.member(), rig.member()
    publisher.publish(b"q", b"x")
    (stale,) = a.jobs()
    rig.sleep(10.2)
    (retry,) = b.jobs()
    a.nack(stale)
    assert a.jobs() == b.jobs() == []
    assert (rig.row()["in_flight"], rig.row()["retries"]) == (1, 1)
    a.ack(stale)
    assert rig.row()["backlog"] == 0
    b.ack(retry)
    assert rig.status()["messages"]["acked"] == 1


def test_a_member_that_nacks_everything_kills_no_job(rig, publisher):
    bad, *healthy = (rig.member() for _ in range(4))
    publisher.publish(b"q", *numbered(300))
    done = []
    while len(done) < 300:
        while jobs := bad.jobs():  # it is much quicker than the others
            bad.nack(*jobs)
        for worker in healthy:
            done += payloads(jobs := worker.jobs())
            worker.ack(*jobs)
        assert rig.dead_letters() == []
    assert sorted(done) == sorted(numbered(300))


def test_a_slow_member_holds_up_only_its_own_job(rig, publisher):
    slow, *fast = (rig.member() for _ in range(8))
    publisher.publish(b"q", *numbered(500))
    assert sum(len(worker.work_off()) for worker in fast) == 499
    assert len(slow.jobs()) == 1


def test_a_clean_restart_spends_no_attempt_and_keeps_the_order(rig, publisher):
    for restart in range(6):
        worker = rig.member(window=4)
        if not restart:
            publisher.publish(b"q", *numbered(10))
        assert [(job.payload, job.attempt) for job in worker.jobs()] == [
            (p, 1) for p in numbered(4)
        ]
        worker.ask(frames.UNSUBSCRIBE, worker.subscriber)


@pytest.mark.parametrize("window", [1, 16])
def test_a_job_that_kills_every_worker_dies_alone(window):
    rig, done = Rig(groups=["q=g"]), []
    rig.client().publish(b"q", *numbered(20), b"poison", *numbered(40)[20:])
    while rig.status()["subscriptions"]["backlog"]:
        worker = rig.member(window)
        while (jobs := worker.jobs()) and b"poison" not in payloads(jobs):
            done += payloads(jobs)
            worker.ack(*jobs)
        worker.crash()
        rig.sleep(2.1)  # a job on its last attempt waits that long to be reclaimed
    assert sorted(done) == sorted(numbered(40))
    assert [(d.payload, d.attempt, d.reason) for d in rig.dead_letters()] == [
        (b"poison", 4, "connection lost")
    ]


def test_after_128_failures_in_a_row_a_group_hands_out_one_job_a_second(rig, publisher):
    worker = rig.member()
    publisher.publish(b"q", *numbered(200))
    failed = 0
    while jobs := worker.jobs():
        worker.nack(*jobs, delay=5)
        failed += 1
    assert (failed, rig.row()["delayed"]) == (128, 128)
    for number in (128, 129):
        rig.sleep(0.8)
        assert worker.jobs() == []
        rig.sleep(0.3)
        (job,) = worker.jobs()
        assert job.payload == b"%d" % number
        worker.nack(job, delay=5) if number == 128 else worker.ack(job)
    assert worker.work_off() == numbered(200)[130:]
    rig.sleep(5)
    assert (worker.work_off(), rig.row()["delayed"]) == (numbered(129), 0)


def test_128_pending_retries_pause_a_plain_subscription(rig, publisher):
    reader = rig.client()
    reader.subscribe(b"q", window=200)
    publisher.publish(b"q", *numbered(128))
    for job in reader.jobs():
        reader.nack(job, delay=5)
    publisher.publish(b"q", b"new")
    rig.sleep(4.8)
    assert reader.jobs() == []
    rig.sleep(0.4)
    assert reader.work_off() == [*numbered(128), b"new"]


def test_a_publish_reaches_every_subscription_or_none(rig, publisher):
    healthy, stuck = rig.client(), rig.client()
    assert publisher.publish(b"q.a", b"x").status == Status.UNAVAILABLE
    stuck.subscribe(b"q.*", b"stuck")
    accepted = publisher.fill(b"q.a")
    healthy.subscribe(b"q.>")
    assert publisher.publish(b"q.a", LARGEST, tag=99) == (
        Status.BUSY,
        0,
        "group stuck on q.* is full",
    )
    assert healthy.jobs() == []
    assert stuck.work_off() == [LARGEST] * accepted
    assert publisher.take(frames.ROOM) == [[99]]
    assert publisher.publish(b"q.a", b"x", tag=99).count == 1
    assert healthy.work_off() == stuck.work_off() == [b"x"]


@pytest.mark.parametrize("group", [b"", b"g"])
def test_fifty_stuck_subscriptions_do_not_stop_a_healthy_queue(group):
    rig = Rig(pages=128, store_size=2**27)
    publisher, stuck = rig.client(), rig.client()
    for n in range(50):
        stuck.subscribe(b"stuck.%d" % n, group, window=1)
        assert publisher.fill(b"stuck.%d" % n)
    worker = rig.member()
    for _ in range(20):
        assert publisher.publish(b"q", LARGEST).count == 1
        assert worker.work_off() == [LARGEST]
    trouble = rig.status()["trouble"]
    assert trouble[0].startswith("Busy on stuck.0: ")
    assert ("so 50 groups can take no more" if group else "and 47 more full") in trouble[-1]


def test_a_lossy_subscriber_never_causes_busy_and_keeps_the_newest(rig, publisher):
    reader = rig.client()
    reader.subscribe(b"q", window=1, mode=Mode.LOSSY)
    sent = [payload.ljust(10_000) for payload in numbered(200)]
    assert all(publisher.publish(b"q", payload).count for payload in sent)
    first, *rest = reader.work_off()
    assert [first, *rest] == [sent[0], *sent[-len(rest) :]]
    assert rig.status()["discards"]["lossy_overflow"] == 199 - len(rest) > 150


def test_the_answer_to_unsubscribe_survives_a_full_range(rig, publisher):
    reader = rig.client()
    subscriber = reader.subscribe(b"q")
    reader.appetite = 10
    publisher.fill(b"q")
    reader.write(frames.UNSUBSCRIBE.pack(99, subscriber))
    assert frames.ANSWER.pack(99, Status.ACCEPTED, 0, b"") in raw.split(reader.read())


def test_a_malformed_frame_returns_what_its_connection_held(rig, publisher):
    clumsy = rig.member(window=3)
    publisher.publish(b"q", *numbered(3))
    clumsy.write(raw.frame(bytes([frames.ACK.type, 0])))
    assert clumsy.read().endswith(raw.error(1))
    assert rig.member().work_off() == numbered(3)


def test_bad_terms_are_refused_and_the_connection_lives_on(rig):
    peer = rig.client()
    refusals = [
        (peer.try_subscribe(b"jobs*"), "misplaces a wildcard"),
        (peer.try_subscribe(b"a.>.b"), "misplaces a wildcard"),
        (peer.try_subscribe(b"q", b"1:2"), "looks like an id"),
        (peer.try_subscribe(b"q", b"g", mode=Mode.LOSSY), "either lossy or a group"),
        (peer.publish(b"a b", b""), "has a space"),
        (peer.publish(b"\xff", b""), "not valid UTF-8"),
        (peer.publish(b"a.*", b""), "has a wildcard"),
        (peer.publish(b"_dead", b""), "kept for the server"),
        (peer.publish(b"a..b", b""), "empty word"),
        (peer.ask(frames.DELETE_GROUP, 0, b"q", b"other"), "there is no group other on q"),
    ]
    for answer, words in refusals:
        assert (answer.status, words in answer.detail) == (Status.REFUSED, True), answer
    assert peer.ask(frames.PING).status == Status.ACCEPTED


def test_only_the_dead_letters_of_plain_subscriptions_can_overflow():
    rig = Rig(max_subscriber_retries=0)
    publisher, worker, reader = rig.client(), rig.member(), rig.client()
    reader.subscribe(b"q")
    for _ in range(3):
        publisher.publish(b"q", LARGEST)
        for peer in (worker, reader):
            peer.nack(*peer.jobs())
    rig.sleep(0.1)
    assert [letter.group for letter in rig.dead_letters()] == ["g", None, "g", "g"]
    assert rig.status()["discards"]["dead_letters_full"] == 2
    assert rig.log[1:] == ["the dead letters of plain subscriptions are full; discarded 2"]


def test_progress_is_logged_every_100000_messages_but_once_a_second_at_most():
    rig = Rig(groups=["q=g"], store_size=2**30)
    publisher = rig.client()
    for _ in range(350):
        publisher.publish(b"q", *[b""] * 1_000)
        rig.sleep(0.002)
    assert rig.log == ["published 100,000 messages so far"]
    rig.sleep(0.7)
    assert rig.log[1:] == ["published 350,000 messages so far"]


def growth(action):
    """The bytes of Python objects that `action` leaves behind."""
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("group", "total"), [(b"", 1_000_000), (b"g", 100_000)])
def test_waiting_messages_are_no_objects_and_all_room_comes_back(group, total):
    rig, batch = Rig(pages=400, store_size=2**30), [b"", b"x"] * 500
    publisher, worker = rig.client(), rig.client()
    worker.subscribe(b"q", group, window=4_000)

    def publish(times):
        assert all(publisher.publish(b"q", *batch).count == 1_000 for _ in range(times))
        rig.sleep(1.1)  # until the store has folded its log

    publish(total * 9 // 10_000)
    assert growth(lambda: publish(total // 10_000)) < 50_000
    assert rig.status()["subscriptions"]["backlog"] == total
    job = worker.jobs()[0]
    for first in range(job.number, job.number + total, 4_000):
        runs = (job._replace(number=first + n) for n in range(0, 4_000, 1_000))
        worker.write(b"".join(ack_frame(run, 1_000) for run in runs))
        worker.read()
    status = rig.status()
    assert (status["messages"]["acked"], status["region"]["pages_used"]) == (total, 0)
    assert (status["region"]["shared_pages_used"], status["store"]["used_bytes"]) == (0, 0)


def test_a_retry_is_kept_for_the_other_members_for_a_second(rig, publisher):
    busy, flaky = rig.member(), rig.member()
    publisher.publish(b"q", b"long", b"fails", b"next")
    flaky.nack(*flaky.jobs())
    assert flaky.work_off() == [b"next"]
    rig.sleep(0.8)
    assert flaky.jobs() == []
    rig.sleep(0.3)
    assert (flaky.work_off(), payloads(busy.jobs())) == ([b"fails"], [b"long"])


def test_an_abandoned_group_leaves_the_others_room_for_a_burst():
    rig = Rig(groups=["old=abandoned"])
    publisher, worker = rig.client(), rig.member()
    publisher.publish(b"q", b"much later")
    worker.nack(*worker.jobs(), delay=3_600)
    assert publisher.fill(b"old") == 64  # half of the store
    assert publisher.fill(b"q") == 32  # half of the rest
    assert worker.work_off() == [LARGEST] * 32


@pytest.mark.parametrize("group", [b"", b"g"])
def test_a_publisher_to_two_full_subscriptions_gets_its_turn(rig, group):
    workers = [rig.client(), rig.client()]
    publishers = {q: rig.client() for q in (b"a.x", b"y.b", b"a.b")}
    workers[0].subscribe(b"a.*", group, window=1)
    workers[1].subscribe(b"*.b", group, window=1)
    workers[0].subscribe(b"old", group, window=1)
    workers[0].fill(b"old")
    workers[0].jobs()
    accepted = dict.fromkeys(publishers, 0)
    for turn in range(300):
        for queue, publisher in publishers.items():
            if not turn or publisher.take(frames.ROOM):
                while publisher.publish(queue, LARGEST, tag=1).count:
                    accepted[queue] += 1
        for worker in workers:
            worker.ack(*worker.jobs())
    assert min(accepted.values()) > 50, accepted


def test_each_member_has_its_own_retry_timeout(rig, publisher):
    hasty, patient = rig.member(timeout=1), rig.member(window=2, timeout=60)
    publisher.publish(b"q", b"a", b"b")
    assert (payloads(hasty.jobs()), payloads(patient.jobs())) == ([b"a"], [b"b"])
    rig.sleep(5)
    assert [(job.payload, job.attempt) for job in patient.jobs()] == [(b"a", 2)]


def test_windows_that_were_once_full_leave_nothing_behind(rig):
    peer = rig.client()

    def fill_and_settle():
        for queue in numbered(20):
            subscriber = peer.subscribe(queue, window=4_096)
            for _ in range(4):
                peer.publish(queue, *[b""] * 1_024)
            peer.write(frames.ACK.pack(subscriber, 1, 4_095))
            peer.read()

    assert growth(fill_and_settle) < 1_000_000  # a window's two dicts are 300,000 bytes
