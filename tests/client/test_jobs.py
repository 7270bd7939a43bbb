"""Delays, priorities, headers, policies and large payloads, through both shells."""

import random
import time
from contextlib import suppress
from datetime import timedelta

import gevent
import pytest

import router
from router.client.connection.channel import Channel, ServerInfo
from router.client.consuming.jobs import BaseJob, Delivery
from router.client.consuming.sessions import ConsumerSession
from router.wire import frames
from tests.support.processes import until

LIMIT = 4 * 2**20
HUGE = random.Random(1).randbytes(LIMIT)
HEADERS = {"trace": "abc", "é\0": "🎉\n", "empty": ""}


@pytest.fixture
def server(embed):
    return embed(store_size=2**28)


def nothing_comes(jobs):
    with pytest.raises(TimeoutError):
        jobs.receive(0.1)
    return True


def test_a_delayed_job_comes_later_and_a_higher_priority_first(server, connect):
    client, began = connect(server), time.time()
    client.declare_group("q", "g")
    client.publish("q", "delayed", delay=timedelta(seconds=0.5), priority=9)
    client.publish_many("q", ["a", "b"])
    client.publish_many("q", ["urgent"], priority=1)
    jobs, got = client.subscribe("q", group="g"), {}
    for _ in range(4):
        with jobs.receive(30) as job:
            got[job.payload] = time.time() - began
            assert began - 0.01 < job.published_at < time.time()
    assert [name for name in got if name != b"delayed"] == [b"urgent", b"a", b"b"]
    assert got[b"delayed"] >= 0.5


def test_id_and_headers_last_through_retries_requeues_and_restarts(embed, connect, tmp_path):
    def facts(job):
        return job.id, job.headers, job.published_at, job.payload

    with embed(store=tmp_path) as server, connect(server) as client:
        jobs, plain = client.subscribe("q", group="g", retries=1, window=9), client.subscribe("q")
        client.publish_many("q", ["other", "x"], headers=HEADERS)
        other, job = jobs.receive(30), jobs.receive(30)
        assert [facts(plain.receive(30)) for _ in "12"] == [facts(other), facts(job)]
        assert (job.headers, job.id != other.id, type(job.id)) == (HEADERS, True, str)
        other.ack(), job.nack()
        retry = jobs.receive(30)
        retry.nack(reason="why")
    client = connect(embed(store=tmp_path))
    (listed,), letter = client.list_dead_letters(), client.dead_letters().receive(30)
    assert (letter.reason, letter.died_at) == ("why", listed.died_at)
    letter.requeue()
    requeued = client.subscribe("q", group="g").receive(30)
    assert [facts(copy) for copy in (retry, listed, letter, requeued)] == [facts(job)] * 4


@pytest.mark.parametrize("size", [0, 65_523, 65_524, LIMIT])
@pytest.mark.parametrize("headers", [{}, HEADERS], ids=["bare", "headers"])
def test_every_call_carries_a_payload_up_to_the_limit(server, connect, background, size, headers):
    def serve():
        message = other.receive(30)
        return message.reply(message.payload[::-1], headers=message.headers)

    client, other, payload = connect(server), connect(server, name="other"), HUGE[:size]
    subscriptions = [other.subscribe("q", **terms) for terms in ({}, {"group": "g"}, {"lossy": 1})]
    client.publish("q", payload, headers=headers)
    client.send("other", payload, headers=headers)
    for message in [other.receive(30), *(jobs.receive(30) for jobs in subscriptions)]:
        assert (message.payload == payload, message.headers) == (True, headers)
    serving = background(serve)
    reply = client.request("other", payload, headers=headers)
    assert (reply == payload[::-1], reply.headers, serving.result()) == (True, headers, True)


def test_large_and_small_messages_keep_their_order(server, connect, background):
    client, other = connect(server), connect(server, name="other")
    sent = [HUGE[n : n + size] for n, size in enumerate([9, 900_000, 9, 70_000, 70_000, 0] * 4)]
    jobs = other.subscribe("q", group="g", window=99)
    sending = background(client.send_many, "other", sent)
    assert client.publish_many("q", sent) == len(sent)
    assert [other.receive(30).payload for _ in sent] == sent
    assert [jobs.receive(30).payload for _ in sent] == sent
    assert sending.result() == len(sent)


def test_a_large_job_is_retried_listed_and_requeued_whole(server, connect):
    client = connect(server)
    jobs = client.subscribe("q", group="g", retries=1)
    client.publish("q", HUGE)
    for _ in range(2):
        jobs.receive(30).nack()
    assert [letter.payload == HUGE for letter in client.list_dead_letters()] == [True]
    client.dead_letters().receive(30).requeue()
    assert jobs.receive(30).payload == HUGE


def test_a_value_out_of_range_names_the_limit_before_anything_is_sent(server, connect):
    client = connect(server)
    jobs = client.subscribe("other")
    for kind, words, options in [
        (ValueError, "the delay is -1 s; it must be 0 to 31,622,400 s", {"delay": -1}),
        (ValueError, "it must be 0 to 31,622,400 s", {"delay": timedelta(days=367)}),
        (ValueError, "the delay is nan", {"delay": float("nan")}),
        (ValueError, "the priority is 10; it must be 0 to 9", {"priority": 10}),
        (TypeError, "must be a whole number", {"priority": 1.5}),
        (ValueError, "8,193 bytes; the limit is 8,192", {"headers": {"a": "é" * 4_096}}),
        (TypeError, "must each be a str, not int", {"headers": {"a": 1}}),
        (ValueError, "name is empty", {"headers": {"": "a"}}),
        (ValueError, "4,194,305 bytes; the limit is 4,194,304", {"payload": HUGE + b"!"}),
    ]:
        with pytest.raises(kind, match=words):
            client.publish("q", **{"payload": "x"} | options)
    for words, call in [
        ("retries is -1", lambda: client.declare_group("q", "g", retries=-1)),
        ("backoff is 86,401 s", lambda: client.declare_group("q", "g", backoff=[1, 86_401])),
        ("backoff is empty", lambda: client.declare_group("q", "g", backoff=[])),
        ("give a group", lambda: client.subscribe("q", retries=1)),
        ("the window is -1; it must be 0 to 4,096", lambda: jobs.resize(-1)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert not any(server.snapshot()["messages"].values())


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (KeyError("k"), "KeyError: 'k'"),
        (gevent.Timeout(3), "Timeout: 3 seconds"),
        (SystemExit(2), "SystemExit: 2"),
        (SystemExit(0), None),
        (KeyboardInterrupt(), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_whatever_ends_a_with_block_uses_a_retry_but_ctrl_c_and_a_clean_exit(
    server, connect, error, reason
):
    client = connect(server)
    jobs = client.subscribe("q", group="g", retries=0)
    client.publish("q", "x")
    with pytest.raises(type(error)), jobs.receive(30):
        raise error
    assert [letter.reason for letter in client.list_dead_letters()] == [reason] * bool(reason)
    assert reason or jobs.receive(30).attempt == 1


def test_a_worker_that_reconnects_does_not_undo_a_change_of_policy(embed, connect, tmp_path):
    with embed(store=tmp_path) as server:
        client = connect(server)
        jobs = client.subscribe("q", group="g", retries=9)
        client.declare_group("q", "g", retries=0)
    embed(server.port, store=tmp_path)
    client.publish("q", "x")
    jobs.receive(30).nack()
    assert len(list(client.list_dead_letters())) == 1
    client.close()  # while its server is still there to confirm the Nack


def test_hold_keeps_a_job_and_release_gives_it_back_at_no_cost(server, connect):
    client = connect(server)
    jobs = client.subscribe("q", group="g", retry_timeout=0.6)
    client.publish("q", "x")
    job = jobs.receive(30)
    job.hold()
    with pytest.raises(TimeoutError):
        jobs.receive(1)
    job.release()
    assert [jobs.receive(30).attempt for _ in "12"] == [1, 2]  # the second is not held


@pytest.mark.parametrize(("silence", "is_sent"), [(0.5, False), (2, True)])
def test_a_hold_is_sent_at_once_if_the_job_may_have_waited_in_the_socket(silence, is_sent):
    channel = Channel(5)
    channel.go_online(ServerInfo())
    for now in (100, 100 + silence):
        channel.now = now
        channel.heard()
    session = ConsumerSession(channel, time.monotonic, 1, 1, retry_timeout=100)
    BaseJob(Delivery(None, session, channel.heard_before, b"q", 1, 0, b"", 0), 0, b"")._hold()
    assert channel.outgoing == frames.HOLD.pack(1, 0, 1) * is_sent


@pytest.mark.parametrize("group", ["g", None])
def test_resize_changes_a_live_window_down_to_0(server, connect, group):
    client = connect(server)
    jobs = client.subscribe("q", group=group, window=1)
    client.publish_many("q", list("abcd"))
    held = [jobs.receive(30)]
    jobs.resize(3)
    held += jobs.receive(30), jobs.receive(30)
    jobs.resize(0)
    for job in held:
        job.ack()
    assert nothing_comes(jobs)
    jobs.resize(1)
    assert jobs.receive(30).payload == b"d"


def test_shrinking_gives_back_the_buffer_and_keeps_the_jobs_that_were_taken(server, connect):
    client = connect(server)
    jobs = client.subscribe("q", group="g", window=3)
    client.publish_many("q", ["running", "b", "c"])
    running = jobs.receive(30)
    jobs.resize(0)
    others = connect(server).subscribe("q", group="g", window=9)
    assert [others.receive(30).payload for _ in "12"] == [b"b", b"c"]
    assert nothing_comes(others) and nothing_comes(jobs)
    running.ack()


def test_after_stop_a_member_gets_nothing_and_keeps_the_jobs_in_its_pool(server, connect):
    client, in_pool = connect(server), []
    jobs = client.subscribe("q", group="g", window=3)
    client.publish_many("q", ["a", "b", "buffered", "new"])
    for job in jobs:
        in_pool.append(job)
        if len(in_pool) == 2:
            jobs.stop()
    in_pool[0].ack()
    others = connect(server).subscribe("q", group="g", window=9)
    assert {others.receive(30).payload for _ in "12"} == {b"buffered", b"new"}
    assert nothing_comes(others)
    in_pool[1].ack()
    until(lambda: server.snapshot()["subscriptions"]["subscribers"] == 1)


@pytest.mark.parametrize("window", [0, 1])
def test_joining_a_group_that_exists_changes_its_policy_but_not_its_expiry(server, connect, window):
    client = connect(server)
    client.declare_group("q", "g", retries=1, expires=600)
    client.subscribe("q", group="g", window=window, retries=7, expires=60)
    assert [(group.retries, group.expires) for group in client.groups()] == [(7, 600)]


def test_a_group_that_expires_goes_once_it_has_had_no_member_for_that_long(server, connect):
    client = connect(server)
    jobs = client.subscribe("q", group="g", window=0, expires=0.1)
    client.publish("q", "x")
    assert nothing_comes(jobs) and nothing_comes(jobs) and client.groups()[0].expires == 0.1
    jobs.close()
    until(lambda: not client.groups())
    assert client.stats()["discards"]["group_expired"] == 1


def test_a_follow_up_passes_a_full_group_and_those_who_wait_but_only_so_far(
    embed, connect, background
):
    def fill(queue, **options):
        with suppress(router.Busy):
            while True:
                client.publish(queue, bytes(30_000), timeout=0, **options)
        return client.stats()["store"]["used_bytes"] / (8 * 2**20)

    server = embed(store_size=8 * 2**20, groups=["q=g", "second=g", "third=g"])
    client = connect(server)
    assert fill("q") == pytest.approx(1 / 2, abs=0.01)
    busy, waiting = client.stats()["messages"]["busy"], background(connect(server).publish, "q", "")
    until(lambda: client.stats()["messages"]["busy"] > busy)
    assert fill("q", follow_up=True) == pytest.approx(9 / 16, abs=0.01)
    assert fill("second", follow_up=True) == pytest.approx(31 / 32, abs=0.01)
    assert client.publish("third", "an empty group still has room") and not waiting.done()
    client.purge("q", "g"), client.purge("second", "g")
    assert waiting.result(30)
