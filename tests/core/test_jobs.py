"""The rules of groups, delays, priorities, policies and headers, on a clock that the test moves."""

import pytest

from router.wire import frames
from router.wire.headers import pack_headers
from router.wire.policy import pack_changes
from router.wire.vocabulary import Status
from tests.core.rig import Rig, numbered, payloads
from tests.support import raw
from tests.support.raw import pack_bundle

YEAR_MS = 366 * 86_400_000


pytestmark = pytest.mark.usefixtures("each_engine")


@pytest.fixture
def rig():
    return Rig(groups=["q=g"])


@pytest.fixture
def publisher(rig):
    return rig.client()


def seconds_until_a_job(rig, worker):
    began = rig.now
    while not (jobs := worker.jobs()):
        rig.sleep(0.1)
    return round(rig.now - began), jobs[0]


def test_a_groups_job_is_its_workers_for_30_minutes_and_a_plain_ones_for_10_seconds(rig):
    peer = rig.client()
    assert '"retry_timeout": 1800.0' in peer.try_subscribe(b"q", b"g").detail
    assert '"retry_timeout": 10.0' in peer.try_subscribe(b"q").detail
    peer = Rig(subscriber_retry_timeout=7).client()
    assert '"retry_timeout": 7' in peer.try_subscribe(b"q", b"g").detail


def test_frozen_members_get_nothing_more_and_kill_no_job(rig, publisher):
    frozen = [rig.member(timeout=1) for _ in range(2)]
    live = rig.member(timeout=600)
    publisher.publish(b"q", *numbered(9))
    assert [len(member.jobs()) for member in frozen] == [1, 1]
    rig.sleep(1.5)
    assert [member.jobs() for member in frozen] == [[], []]
    rig.sleep(30)
    assert [member.jobs() for member in frozen] == [[], []]
    assert (sorted(live.work_off()), rig.dead_letters()) == (numbered(9), [])
    publisher.publish(b"q", b"a", b"b", b"c")
    frozen[0].ask(frames.PING)
    rig.sleep(0.1)
    assert [len(member.jobs()) for member in frozen] == [1, 0]


def test_a_member_holds_one_suspect_beside_its_other_jobs(rig, publisher):
    doomed = rig.member(window=2)
    publisher.publish(b"q", b"s1", b"s2")
    survivor = rig.member(window=100)
    doomed.crash()
    publisher.publish(b"q", *numbered(3))
    suspect, *rest = survivor.jobs()
    assert payloads([suspect, *rest]) == [b"s1", *numbered(3)]
    survivor.crash()
    worker = rig.member()
    attempts = {}
    while jobs := worker.jobs():
        attempts[jobs[0].payload] = jobs[0].attempt
        worker.ack(*jobs)
    assert attempts == {b"s1": 2, b"s2": 1, b"0": 1, b"1": 1, b"2": 1}


def test_one_failure_in_a_hundred_slows_nothing():
    rig = Rig(store_size=2**24)
    publisher, worker, done = rig.client(), rig.member(window=128), 0
    for _ in range(20):
        publisher.publish(b"q", *numbered(1_000))
    while jobs := worker.jobs():
        worker.ack(*(good := [job for job in jobs if job.number % 100]))
        for job in jobs:
            if job.number % 100 == 0:
                worker.nack(job, delay=60)
        done += len(good)
    assert (done, rig.now, rig.row()["delayed"]) == (19_800, 0, 200)


def test_a_reject_is_not_a_failure(rig, publisher):
    worker = rig.member()
    publisher.publish(b"q", *numbered(200))
    while jobs := worker.jobs():
        worker.reject(jobs[0])
    assert rig.row()["dead"] == 200


def test_a_worker_that_recovers_is_at_full_speed_in_seconds_while_its_peer_is_busy(rig, publisher):
    _busy, worker = rig.member(timeout=3_600), rig.member()
    publisher.publish(b"q", *numbered(1_000))
    for _ in range(128):
        worker.fail(*worker.jobs())
    rig.sleep(1.1)
    done = len(worker.work_off())
    rig.sleep(1.1)
    assert done + len(worker.work_off()) == 999


def test_a_delayed_job_is_never_early_even_across_a_restart_and_goes_only_to_groups(rig, publisher):
    reader = rig.client()
    reader.subscribe(b">")
    assert publisher.publish(b"plain", b"x", delay=1) == (
        5,
        1,
        "no group takes it, and a delayed message needs one",
    )
    for delay in (30, 10):
        publisher.publish(b"q", b"%d" % delay, delay=delay)
    rig.sleep(5)
    assert reader.jobs() == []
    rig.restart()
    rig.now += 4  # while it was down
    worker = rig.member(window=9, timeout=600)
    assert (rig.row()["delayed"], rig.row()["oldest"]) == (2, None)
    for wanted in (10, 30):
        _, job = seconds_until_a_job(rig, worker)
        assert job.payload == b"%d" % wanted and wanted <= rig.now < wanted + 2.2
    assert rig.row()["delayed"] == 0


def test_higher_priorities_go_first_and_equal_ones_in_order(rig, publisher):
    for name, priority in ((b"a", 0), (b"b", 5), (b"c", 9), (b"d", 5), (b"e", 0)):
        publisher.publish(b"q", name, priority=priority)
    rig.restart()
    rig.sleep(2.1)
    worker = rig.member()
    (first,) = worker.jobs()
    rig.client().publish(b"q", b"late", priority=7)
    worker.nack(first)
    assert worker.work_off() == [b"c", b"late", b"b", b"d", b"a", b"e"]


def test_a_policy_is_stored_and_a_value_that_is_left_out_stays(rig, publisher):
    for policy in ({"retries": 1, "backoff": [5]}, {"retries": 3}, {"backoff": [2, 7]}, {}):
        assert publisher.ask(frames.DECLARE_GROUP, b"q", b"g", pack_changes(policy)).status == 3
    rig.restart()
    worker, delays = rig.member(), []
    worker.publish(b"q", b"x")
    for _ in range(4):
        delay, job = seconds_until_a_job(rig, worker)
        delays.append(delay)
        worker.fail(job, b"KeyError: 1")
    assert delays == [0, 2, 7, 7]
    assert [(d.attempt, d.reason) for d in rig.dead_letters()] == [(4, "KeyError: 1")]


def test_headers_reach_every_subscriber_and_a_base_client_gets_the_payload_alone(rig):
    sender, headers = rig.client(), {"a": "b"}
    worker, reader, base = rig.member(window=2), rig.client(), rig.base()
    reader.subscribe(b"q")
    sender.publish(b"q", b"one", b"", headers=headers)
    sender.ask(frames.SEND_WITH, base.address, pack_bundle([pack_headers(headers) + b"direct"]))
    sender.ask(frames.REQUEST_WITH, base.address, pack_headers(headers) + b"request")
    jobs = worker.jobs()
    for got in (jobs, reader.jobs()):
        assert [(job.payload, job.headers) for job in got] == [(b"one", headers), (b"", headers)]
    assert base.read() == raw.deliver(sender.id, b"direct") + raw.deliver(sender.id, b"request")
    worker.reject(jobs[0])
    assert [(d.payload, d.headers) for d in rig.dead_letters()] == [(b"one", {"a": "b"})]


def header(size):
    return (size + 4).to_bytes(2) + b"\0\1a" + (size - 1).to_bytes(2) + b"x" * (size - 1)


@pytest.mark.parametrize(
    ("under", "over", "words"),
    [
        ((YEAR_MS, 0, 0, b""), (YEAR_MS + 1, 0, 0, b""), "it must be 0 to 31,622,400 s"),
        ((0, 9, 0, b""), (0, 10, 0, b""), "the priority is 10; it must be 0 to 9"),
        ((0, 0, 1, header(8_192)), (0, 0, 1, header(8_193)), "8,193 bytes; the limit is 8,192"),
        ((0, 0, 1, header(1)), (0, 0, 1, header(1).replace(b"a", b"\xff")), "not valid UTF-8"),
    ],
    ids=["delay", "priority", "headers", "text"],
)
def test_the_server_checks_a_publish_too(publisher, under, over, words):
    def ask(*options):
        return publisher.ask(
            frames.PUBLISH, 0, 1, 0, 0, *options[:3], b"q", pack_bundle(options[3:])
        )

    refusal = ask(*over)
    assert (refusal.status, words in refusal.detail) == (Status.REFUSED, True), refusal
    assert ask(*under).status == Status.ACCEPTED


@pytest.mark.parametrize(
    ("under", "over"),
    [
        ({"retries": 1_000_000}, {"retries": 1_000_001}),
        ({"backoff": [86_400]}, {"backoff": [86_401]}),
        ({"backoff": [1] * 32}, {"backoff": [1] * 33}),
        ({"backoff": None}, {"backoff": 1}),
        ({"keep": 0}, {"keep": "0"}),
        ({"keep": 366 * 86_400}, {"kept": 1}),
        ({"rate": 1e-7}, {"rate": 0}),
        ({"rate": 1_000_000}, {"rate": float("nan")}),
        ({"concurrency": 1}, {"concurrency": 0}),
        ({"per_partition": 1_000}, {"per_partition": 1_001}),
    ],
)
def test_the_server_checks_a_policy_too(publisher, under, over):
    answers = [
        publisher.ask(frames.DECLARE_GROUP, b"q", b"g", pack_changes(p)) for p in (under, over)
    ]
    assert [answer.status for answer in answers] == [Status.ACCEPTED, Status.REFUSED]
