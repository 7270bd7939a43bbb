"""Queues, through both shells."""

import gc
import itertools
import time

import pytest

import router
from router.client.consuming import sessions
from tests.support.processes import until
from tests.support.raw import LARGEST


def counters(client):
    return client.stats()["messages"]


def test_publishing_needs_someone_to_take_it(server, connect):
    client = connect(server)
    with pytest.raises(router.Unavailable, match="no subscription takes it"):
        client.publish("q", "x")
    assert client.publish("q", "x", optional=True) is False
    _kept = client.subscribe("q")
    assert isinstance(client.publish("q", "x", optional=True), router.JobId)


def test_a_subscription_is_live_when_subscribe_returns(server, connect):
    subscriber, publisher = connect(server), connect(server)
    for n in range(300):
        with subscriber.subscribe(f"q.{n}") as jobs:
            publisher.publish(f"q.{n}", "x")
            assert jobs.receive(30).queue == f"q.{n}"


def test_odd_names_make_an_exact_round_trip_or_are_refused(server, connect):
    client = connect(server)
    everything = client.subscribe(">")
    for name in ("café.ünï", "cafe\u0301", "🎉.📦", 'it\'s."q"', "a\\b", "<b", "x" * 255):
        client.publish(name, name)
        job = everything.receive(30)
        assert job.queue == job.payload.decode() == name
    for name in ("a b", "a\u00a0b", "a\n", "\udcff", "", "é" * 128):
        with pytest.raises(ValueError, match="the queue name"):
            client.publish(name, "x")


def test_a_stalled_subscriber_gets_all_that_was_accepted(server, connect):
    publisher, jobs = connect(server), connect(server).subscribe("q", window=8)
    sent = (b"%d" % n + bytes(5_000) for n in itertools.count())
    with pytest.raises(router.Busy) as refusal:
        publisher.publish_many("q", sent, timeout=0.2)
    for n in range(refusal.value.accepted):
        with jobs.receive(30) as job:
            assert (job.payload, job.attempt) == (b"%d" % n + bytes(5_000), 1)
    with pytest.raises(TimeoutError):
        jobs.receive(0.1)


def test_consuming_and_publishing_on_one_connection_does_not_deadlock(server, connect, background):
    relay, sink = connect(server), connect(server).subscribe("out", window=1)
    incoming = relay.subscribe("in", window=8)

    def forward():
        for job in itertools.islice(incoming, 150):
            with job:
                relay.publish("out", job.payload)

    tasks = [background(relay.publish_many, "in", [LARGEST] * 150), background(forward)]
    until(lambda: server.snapshot()["subscriptions"]["full"] == 2)
    for _ in range(150):
        sink.receive(30).ack()
    assert [task.result(30) for task in tasks] == [150, None]


def test_slow_handlers_and_buffered_jobs_are_held(server, connect):
    client = connect(server)
    jobs = client.subscribe("q", group="g", window=10, retry_timeout=1)
    client.publish_many("q", map(str, range(10)))
    seen = []
    for job in itertools.islice(jobs, 10):
        time.sleep(1.3 if job.payload == b"3" else 0.1)
        seen.append((job.payload, job.attempt))
        job.ack()
    assert seen == [(b"%d" % n, 1) for n in range(10)]
    assert counters(client)["retries"] == 0


def test_a_job_that_is_not_held_times_out(server, connect):
    client = connect(server)
    jobs = client.subscribe("q", retry_timeout=0.1)
    client.publish("q", "x")
    assert [jobs.receive(30).attempt for _ in "ab"] == [1, 2]


@pytest.mark.parametrize("group", ["g", None])
def test_an_exception_in_a_with_block_retries_later_and_is_raised(
    server, connect, monkeypatch, group
):
    assert sessions.DEFAULT_BACKOFF == (1, 10, 60)
    monkeypatch.setattr(sessions, "DEFAULT_BACKOFF", (0.05, 0.1, 0.2))
    client = connect(server)
    jobs = client.subscribe("q", group=group, backoff=group and [0.05, 0.1, 0.2])
    client.publish("q", "x")
    began = time.monotonic()
    for attempt in (1, 2, 3, 4):
        with pytest.raises(KeyError), jobs.receive(30) as job:
            raise KeyError
        assert job.attempt == attempt
    assert time.monotonic() - began >= 0.35
    assert [letter.reason for letter in client.list_dead_letters()] == ["KeyError"]


def test_only_the_first_settling_counts(server, connect):
    client = connect(server)
    jobs = client.subscribe("q")
    client.publish("q", "x")
    with jobs.receive(30) as job:
        job.reject("é" * 200)
        job.nack()
    assert (counters(client)["acked"], counters(client)["retries"]) == (0, 0)
    assert [letter.reason for letter in client.list_dead_letters()] == ["é" * 127]


def test_stop_ends_the_loop_and_the_rest_go_back_unharmed(server, connect):
    done = []
    for restart in range(5):
        worker = connect(server)
        jobs = worker.subscribe("q", group="g", window=10)
        if not restart:
            worker.publish_many("q", map(str, range(10)))
        for job in jobs:
            with job:
                jobs.stop()
                done.append((job.payload, job.attempt))
        assert server.snapshot()["subscriptions"]["subscribers"] == 0
        worker.close()
    assert done == [(b"%d" % n, 1) for n in range(5)]


def test_a_dead_letter_is_requeued_to_its_own_group_alone(server, connect):
    client = connect(server)
    failing, healthy = (client.subscribe("q.*", group=name) for name in ("failing", "healthy"))
    client.publish("q.a", "x")
    healthy.receive(30).ack()
    failing.receive(30).reject("no good")
    letter = client.dead_letters().receive(30)
    facts = (
        letter.payload,
        letter.queue,
        letter.pattern,
        letter.group,
        letter.attempt,
        letter.reason,
    )
    assert facts == (b"x", "q.a", "q.*", "failing", 1, "no good")
    letter.requeue()
    again = failing.receive(30)
    assert (again.payload, again.queue, again.attempt) == (b"x", "q.a", 1)
    assert list(client.list_dead_letters()) == []
    with pytest.raises(TimeoutError):
        healthy.receive(0.05)


def test_deleting_a_group_tells_its_members_and_counts_its_messages(server, connect):
    client = connect(server)
    jobs = connect(server).subscribe("q", group="g")
    client.publish_many("q", ["a", "b", "c"])
    with pytest.raises(router.Refused, match="holds 3 messages"):
        client.delete_group("q", "g", if_empty=True)
    assert client.delete_group("q", "g") == 3
    with pytest.raises(router.Refused, match="the group g was deleted"):
        list(jobs)
    assert server.snapshot()["discards"]["group_deleted"] == 3


def test_a_lossy_subscription_counts_what_it_missed(server, connect):
    client = connect(server)
    feed = client.subscribe("q", lossy=True, window=2)
    client.publish_many("q", (b"%05d" % n + bytes(1_000) for n in range(2_000)), timeout=0)
    got = []
    while got[-1:] != [1_999]:
        got.append(int(feed.receive(30).payload[:5]))
    assert got == sorted(got)
    assert feed.missed == 2_000 - len(got) > 1_500


def test_concurrent_publishes_share_frames_and_keep_their_own_outcomes(server, connect, background):
    client = connect(server)
    jobs = client.subscribe("q", group="g", window=500)
    calls = [background(client.publish, "q", str(n)) for n in range(200)]
    assert all(call.result() for call in calls)
    assert sorted(int(jobs.receive(30).payload) for _ in calls) == list(range(200))


def test_the_snapshot_counts_what_the_clients_counted(server, connect):
    client, leaver = connect(server), connect(server)
    jobs = client.subscribe("q", group="g")
    seen = dict.fromkeys(("accepted", "busy", "unavailable", "retries", "acked"), 0)
    for n in range(200):
        call, to = (client.publish, "q") if n % 2 else (client.send, leaver.id)
        if n == 150:
            leaver.close()
        try:
            call(to, LARGEST, timeout=0)
            seen["accepted"] += 1
        except (router.Busy, router.Unavailable) as error:
            seen[type(error).__name__.lower()] += 1
        if n % 10 == 9:
            job = jobs.receive(30)
            job.nack() if job.attempt == 1 else job.ack()
            seen["retries" if job.attempt == 1 else "acked"] += 1
    status = client.stats()
    assert all(seen.values())
    assert seen.items() <= status["messages"].items()
    assert {cause: n for cause, n in status["disconnects"].items() if n} == {"closed": 1}


def test_a_job_stays_held_in_a_with_block_after_its_loop_has_moved_on(server, connect):
    client = connect(server)
    jobs = client.subscribe("q", group="g", window=2, retry_timeout=1)
    client.publish_many("q", ["slow", "next"])
    loop = iter(jobs)
    with next(loop):
        next(loop).ack()
        with pytest.raises(TimeoutError):
            jobs.receive(1.3)
    assert (counters(client)["acked"], counters(client)["retries"]) == (2, 0)


def test_a_dropped_member_settles_what_it_took_and_leaves(embed, connect):
    server = embed(groups=["q=g"])
    client = connect(server)
    client.publish_many("q", ["taken", "buffered"])
    job = client.subscribe("q", group="g", window=2).receive(30)
    gc.collect()
    time.sleep(0.3)
    job.ack()
    job = connect(server).subscribe("q", group="g").receive(30)
    assert (job.payload, job.attempt) == (b"buffered", 1)
