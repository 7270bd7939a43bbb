"""Windows, retries, groups and pages, on a clock that the test moves."""

import tracemalloc

import pytest

from router.client.queries import read_dead_letters
from router.wire import frames
from router.wire.frames import Status
from tests.core.rig import Rig, numbered, payloads
from tests.support import raw
from tests.support.raw import LARGEST


@pytest.fixture
def rig():
    return Rig()


@pytest.fixture
def publisher(rig):
    return rig.client()


def dead_letters(rig):
    listing = rig.broker.queues.dead_letters.listing(0, 2**30)
    return read_dead_letters(0, listing)


def member(rig, window=0, timeout=0):
    peer = rig.client()
    peer.subscriber = peer.subscribe(b"q", b"g", window, timeout)
    return peer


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
    narrow, wide = member(rig), member(rig, window=3)
    publisher.publish(b"q", *numbered(10))
    assert len(narrow.jobs()) == 1
    _, second, _ = wide.jobs()
    wide.ack(second)
    assert len(wide.jobs()) == 1


@pytest.mark.parametrize("group", [b"", b"g"])
@pytest.mark.parametrize("reason", ["nacked", "timed out"])
def test_an_unsettled_message_comes_four_times_and_then_dies(rig, publisher, group, reason):
    reader = rig.client()
    reader.subscribe(b"q.*", group, window=1)
    publisher.publish(b"q.a", b"bad", b"good")
    for attempt in (1, 2, 3, 4):
        (job,) = reader.jobs()
        assert (job.payload, job.attempt) == (b"bad", attempt)
        if reason == "nacked":
            reader.nack(job)
        else:
            rig.sleep(10 * attempt - 0.1 - rig.now)
            assert reader.jobs() == []
            rig.sleep(0.5)
    assert [(job.payload, job.attempt) for job in reader.jobs()] == [(b"good", 1)]
    assert dead_letters(rig) == [(0, "q.a", "q.*", group.decode() or None, 4, reason, b"bad")]


def test_a_hold_puts_off_the_timeout(rig, publisher):
    worker = member(rig, timeout=1)
    publisher.publish(b"q", b"x")
    (job,) = worker.jobs()
    for _ in range(5):
        rig.sleep(0.8)
        worker.write(frames.HOLD.pack(job.subscriber, job.number, 1))
    assert worker.jobs() == []


def test_a_pause_of_the_server_times_nothing_out(rig, publisher):
    worker = member(rig, timeout=1)
    publisher.publish(b"q", b"x")
    worker.jobs()
    rig.now += 3_600
    rig.sleep(0.5)
    assert worker.jobs() == []


def test_a_late_nack_or_ack_leaves_the_retry_alone(rig, publisher):
    a, b = member(rig), member(rig)
    publisher.publish(b"q", b"x")
    (stale,) = a.jobs()
    rig.sleep(10.2)
    (retry,) = b.jobs()
    a.nack(stale)
    a.ack(stale)
    assert a.jobs() == b.jobs() == []
    assert rig.status()["subscriptions"]["rows"][0]["in_flight"] == 1
    b.ack(retry)
    assert rig.status()["messages"]["acked"] == 1


def test_a_member_that_nacks_everything_kills_no_job(rig, publisher):
    bad, *healthy = (member(rig) for _ in range(4))
    publisher.publish(b"q", *numbered(300))
    done = []
    while len(done) < 300:
        while jobs := bad.jobs():  # it is much quicker than the others
            bad.nack(*jobs)
        for worker in healthy:
            done += payloads(jobs := worker.jobs())
            worker.ack(*jobs)
        assert dead_letters(rig) == []
    assert sorted(done) == sorted(numbered(300))


def test_a_slow_member_holds_up_only_its_own_job(rig, publisher):
    slow, *fast = (member(rig) for _ in range(8))
    publisher.publish(b"q", *numbered(500))
    assert sum(len(worker.work_off()) for worker in fast) == 499
    assert len(slow.jobs()) == 1


def test_a_clean_restart_spends_no_attempt_and_keeps_the_order(rig, publisher):
    for restart in range(6):
        worker = member(rig, window=4)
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
        worker = member(rig, window)
        while (jobs := worker.jobs()) and b"poison" not in payloads(jobs):
            done += payloads(jobs)
            worker.ack(*jobs)
        worker.crash()
    assert sorted(done) == sorted(numbered(40))
    assert [(d.payload, d.attempt, d.reason) for d in dead_letters(rig)] == [
        (b"poison", 4, "connection lost")
    ]


def test_delayed_retries_come_later_and_128_of_them_pause_the_group(rig, publisher):
    worker = member(rig)
    publisher.publish(b"q", *numbered(200))
    failed = 0
    while jobs := worker.jobs():
        worker.nack(*jobs, delay=5)
        failed += 1
    assert failed == 128
    rig.sleep(4.8)
    assert worker.jobs() == []
    rig.sleep(0.4)
    assert worker.work_off() == numbered(200)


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


def test_fifty_stuck_groups_do_not_stop_a_healthy_queue():
    rig = Rig(pages=128, groups=[f"stuck.{n}=g" for n in range(50)])
    publisher = rig.client()
    for n in range(50):
        assert publisher.fill(b"stuck.%d" % n)
    worker = member(rig)
    for _ in range(20):
        assert publisher.publish(b"q", LARGEST).count == 1
        assert worker.work_off() == [LARGEST]
    trouble = rig.status()["trouble"]
    assert trouble[0].startswith("Busy on stuck.0: group g is full, has no members, and its oldest")
    assert trouble[-1] == "… and 47 more full subscriptions"


def test_a_lossy_subscriber_never_causes_busy_and_keeps_the_newest(rig, publisher):
    reader = rig.client()
    reader.subscribe(b"q", window=1, lossy=True)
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
    clumsy = member(rig, window=3)
    publisher.publish(b"q", *numbered(3))
    clumsy.write(raw.frame(bytes([frames.ACK.type, 0])))
    assert clumsy.read().endswith(raw.error(1))
    assert member(rig).work_off() == numbered(3)


def test_bad_terms_are_refused_and_the_connection_lives_on(rig):
    member(rig, timeout=2)
    peer = rig.client()
    refusals = [
        (peer.try_subscribe(b"jobs*"), "misplaces a wildcard"),
        (peer.try_subscribe(b"a.>.b"), "misplaces a wildcard"),
        (peer.try_subscribe(b"q", b"1:2"), "looks like an id"),
        (peer.try_subscribe(b"q", b"g", lossy=True), "either lossy or a group"),
        (peer.try_subscribe(b"q", b"g", timeout=3), "of 2 s; this one asks for 3 s"),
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


def test_dead_letters_that_overflow_are_counted_and_logged():
    rig = Rig(pages=16, max_subscriber_retries=0)
    publisher, worker = rig.client(), member(rig)
    for _ in range(3):
        publisher.publish(b"q", LARGEST)
        worker.nack(*worker.jobs())
    rig.sleep(0.1)
    assert len(dead_letters(rig)) == 1
    assert rig.status()["discards"]["dead_letters_full"] == 2
    assert rig.log == ["the dead letters are full; discarded 2"]


def test_progress_is_logged_every_100000_messages_but_once_a_second_at_most():
    rig = Rig(groups=["q=g"])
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
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_two_million_waiting_messages_are_no_objects_and_every_page_comes_back():
    rig, batch = Rig(pages=400, groups=["q=g"]), [b"", b"x"] * 500
    publisher = rig.client()
    assert (
        growth(lambda: all(publisher.publish(b"q", *batch).count for _ in range(2_000))) < 100_000
    )
    assert rig.status()["subscriptions"]["backlog"] == 2_000_000
    worker = member(rig, window=4_000)
    for first in range(0, 2_000_000, 4_000):
        worker.write(frames.ACK.pack(worker.subscriber, first, 4_000))
        worker.read()
    status = rig.status()
    assert (status["messages"]["acked"], status["region"]["pages_used"]) == (2_000_000, 0)
    assert status["region"]["shared_pages_used"] == 0


def test_retries_do_not_wait_for_a_slow_member_while_a_good_one_is_idle(rig, publisher):
    slow, flaky = member(rig), member(rig)
    for _ in range(3):
        publisher.publish(b"q", *numbered(1_000))
    done = 0
    while jobs := flaky.jobs():
        fails = jobs[0].attempt == 1 and jobs[0].number % 10 == 5
        flaky.nack(*jobs) if fails else flaky.ack(*jobs)
        done += not fails
    assert (done, len(slow.jobs())) == (2_999, 1)


def test_a_slow_job_does_not_use_up_a_groups_only_page():
    rig = Rig(groups=["old=abandoned"])
    publisher, slow, fast = rig.client(), member(rig), member(rig)
    publisher.fill(b"old")
    for payload in numbered(500):
        assert publisher.publish(b"q", payload.ljust(1_000)).count == 1
        fast.work_off()
    slow.nack(*slow.jobs())
    assert fast.work_off() == [b"0".ljust(1_000)]


def test_trouble_names_who_has_the_shared_room():
    rig = Rig(groups=["old=abandoned", "q=g"])
    publisher = rig.client()
    for _ in range(31):
        publisher.publish(b"old", LARGEST)
    publisher.fill(b"q")
    assert "most of all by group abandoned on old, with 2.1 MiB" in rig.status()["trouble"][1]


def test_a_publisher_to_two_full_groups_gets_its_turn(rig):
    workers, publishers = (
        [rig.client(), rig.client()],
        {q: rig.client() for q in (b"a.x", b"y.b", b"a.b")},
    )
    workers[0].subscribe(b"a.*", b"g")
    workers[1].subscribe(b"*.b", b"g")
    accepted = dict.fromkeys(publishers, 0)
    for turn in range(300):
        for queue, publisher in publishers.items():
            if not turn or publisher.take(frames.ROOM):
                while publisher.publish(queue, LARGEST, tag=1).count:
                    accepted[queue] += 1
        for worker in workers:
            worker.ack(*worker.jobs())
    assert min(accepted.values()) > 50, accepted


def test_a_new_first_member_gets_the_default_timeout_again(rig):
    member(rig, timeout=0.05).crash()
    assert '"retry_timeout": 10.0' in rig.client().try_subscribe(b"q", b"g").detail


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
