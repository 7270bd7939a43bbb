"""Inspecting and changing groups, dead letters and clients, through both shells."""

import os
import platform
import time

import pytest

import router
from tests.support.processes import until


@pytest.fixture
def client(embed, connect):
    client = connect(embed(store_size=2**28))
    client.declare_group("q.*", "g")
    return client


def counts(client):
    (group,) = client.groups()
    return group.waiting, group.in_flight, group.delayed, group.dead


def kill(client, group, *queues):
    with client.subscribe("q.*", group=group, window=128) as jobs:
        for queue in queues:
            client.publish(queue, queue)
            jobs.receive(30).reject("no")


def test_groups_lists_every_group_in_order_with_its_policy(client):
    names = ['"' * 250 + f"{n:03}" for n in range(90)]
    for name in names:
        client.declare_group('"' * 255, name, retries=7, backoff=[86_399.999] * 32)
    *many, last = client.groups()
    assert [group.group for group in many] == names
    assert (many[0].retries, len(many[0].backoff)) == (7, 32)
    assert last == (
        "q.*",
        "g",
        0,
        0,
        0,
        0,
        0,
        False,
        3,
        [1, 10, 60],
        None,
        86_400,
        None,
        None,
        1,
        0,
        None,
        None,
        False,
    )


def test_peek_shows_the_order_of_delivery_and_changes_nothing(client):
    client.publish("q.a", "later", delay=3_600, priority=9)
    client.publish_many("q.a", ["held", "b", "c"])
    jobs = client.subscribe("q.*", group="g")
    held = jobs.receive(30)
    client.publish("q.b", bytes(3 * 2**20), priority=2, headers={"k": "v"})
    first, *rest = seen = client.peek("q.*", "g")
    assert (first.queue, first.priority, first.headers) == ("q.b", 2, {"k": "v"})
    assert (len(first.payload), first.attempt, first.due_at) == (3 * 2**20, 1, None)
    assert [job.payload for job in rest] == [b"b", b"c", b"later"]
    assert rest[-1].due_at == pytest.approx(time.time() + 3_600, abs=60)
    assert client.peek("q.*", "g", limit=2) == seen[:2]
    assert counts(client) == (3, 1, 1, 0)
    held.ack()
    assert jobs.receive(30).id == first.id
    with pytest.raises(ValueError, match="1,000"):
        client.peek("q.*", "g", limit=1_001)


def test_purge_drops_what_waits_or_is_delayed_and_keeps_the_members(client):
    jobs, progress = client.subscribe("q.*", group="g"), []
    client.publish_many("q.a", [bytes(300)] * 5_000)
    client.publish_many("q.b", ["x", "y"], priority=1)
    client.publish("q.b", "later", delay=3_600)
    held = jobs.receive(30)
    assert client.purge("q.*", "g", dry_run=True) == 5_002
    assert client.purge("q.*", "g", "q.b") == 3
    assert client.purge("q.*", "g", progress=progress.append) == 4_999
    assert len(progress) > 3 and progress == sorted(progress)
    assert counts(client) == (0, 1, 0, 0)
    assert client.stats()["discards"]["purged"] == 5_002
    held.ack()
    client.publish("q.a", "new")
    assert jobs.receive(30).payload == b"new"


def test_a_paused_group_collects_and_stays_paused_over_a_restart(embed, connect, tmp_path):
    server = embed(store=tmp_path, groups=["q=g"])
    client = connect(server)
    client.pause("q", "g")
    jobs = client.subscribe("q", group="g")
    server.shutdown()
    embed(server.port, store=tmp_path)
    client.publish("q", "x")
    with pytest.raises(TimeoutError):
        jobs.receive(0.2)
    assert client.groups()[0][2:8] == (1, 0, 0, 0, 1, True)
    client.resume("q", "g")
    assert jobs.receive(30).payload == b"x"


def test_a_tap_sees_what_is_accepted_and_changes_no_answer(client):
    tap = client.subscribe(">", tap=True)
    assert not client.publish("nobody", "lost", optional=True)
    client.publish("q.a", "seen")
    assert tap.receive(30).payload == b"seen"
    assert client.publish_many("q.a", [bytes(1_000)] * 3_000, timeout=5) == 3_000
    status = client.stats()
    assert status["discards"]["tap_behind"] > 0
    assert (status["trouble"], status["region"]["shared_pages_used"]) == ([], 0)


def test_dead_letters_are_filtered_alike_for_listing_requeueing_and_purging(client):
    kill(client, "g", "q.a", "q.b", "q.b")
    client.pause("q.*", "g")
    kill(client, "h", "q.a", "q.b")
    client.purge("q.*", "g")

    def listed(**wanted):
        return [(letter.group, letter.queue) for letter in client.list_dead_letters(**wanted)]

    first = next(iter(client.list_dead_letters()))
    assert listed(group="h") == [("h", "q.a"), ("h", "q.b")]
    assert listed(group="h", pattern="q.>") == []
    assert listed(group="g", queue="q.b") == [("g", "q.b")] * 2
    assert listed(id=f" {first.id.upper()}\n") == [("g", "q.a")]
    assert client.purge_dead_letters(queue="q.b", dry_run=True) == 3
    assert client.purge_dead_letters(queue="q.b", limit=2) == 2
    assert client.requeue_dead_letters(id=first.id) == 1
    assert [job.id for job in client.peek("q.*", "g")] == [first.id]
    assert listed() == [("h", "q.a"), ("h", "q.b")]
    with pytest.raises(ValueError, match="32 hexadecimal"):
        client.purge_dead_letters(id="")


def test_requeueing_says_how_many_had_no_group_to_go_back_to(client):
    kill(client, "gone", "q.a")
    client.delete_group("q.*", "gone")
    client.purge("q.*", "g")
    kill(client, "g", "q.a", "q.a")
    with pytest.raises(router.Unavailable, match="1 dead letter stayed") as failure:
        client.requeue_dead_letters()
    assert (failure.value.accepted, counts(client)) == (2, (2, 0, 0, 0))


def test_letters_that_die_again_are_not_requeued_twice(embed, connect, background):
    server = embed()
    client, jobs = connect(server), connect(server).subscribe("q", group="g", window=128)
    client.publish_many("q", [bytes(500)] * 600)

    def reject(count):
        for _ in range(count):
            jobs.receive(30).reject()

    reject(600)
    until(lambda: client.groups()[0].dead == 600)
    again = background(reject, 600)
    assert client.requeue_dead_letters() == 600
    again.result()


def test_a_kick_frees_the_name_and_the_jobs_at_no_cost(server, connect):
    operator, worker = connect(server), connect(server, name="w")
    jobs = worker.subscribe("q", group="g", window=2)
    operator.publish_many("q", ["a", "b"])
    started, before = jobs.receive(30), worker.id
    operator.pause("q", "g")
    (peer,) = [peer for peer in operator.peers() if peer.name == "w"]
    assert (peer.host, peer.pid) == (platform.node(), os.getpid())
    operator.kick("w")
    until(lambda: worker.id != before and operator.groups()[0].members == 1)
    started.reject("it is no longer its to reject")
    with pytest.raises(TimeoutError):
        jobs.receive(0.2)
    assert counts(operator) == (2, 0, 0, 0)
    assert [job.attempt for job in operator.peek("q", "g")] == [1, 1]


def test_a_refusal_has_a_code_and_suggests_a_near_match(embed, connect):
    server = embed(groups=["jobs.*=workers"], max_payload=70_000)
    client = connect(server, name="me")
    for _ in range(2):
        connect(server, name="pricing", shared=True)
    client.publish("jobs.a", "x")
    for call, code, words in [
        (lambda: client.pause("jobs.*", "Worker"), "no_group", "did you mean workers on jobs.*?"),
        (lambda: client.peek("workers", "jobs.*"), "no_group", "did you mean workers on jobs.*?"),
        (lambda: client.purge("x", "y"), "no_group", "there is no group y on x"),
        (lambda: client.kick("prcing"), "no_client", "no client prcing; did you mean pricing?"),
        (lambda: client.kick("pricing"), "shared_name", "give the id of one"),
        (lambda: client.kick("me"), "bad_value", "itself"),
        (lambda: client.delete_group("jobs.*", "workers", if_empty=True), "not_empty", "1 message"),
        (lambda: connect(server, name="me"), "name_taken", "taken"),
        (lambda: connect(embed(token="a"), token="b"), "bad_token", "wrong"),
        (lambda: connect(embed(queue_memory=0)).subscribe("q"), "no_queues", "is 0"),
    ]:
        with pytest.raises(router.Refused) as failure:
            call()
        assert (failure.value.code, str(failure.value)[-len(words) :]) == (code, words)


def test_a_hung_worker_that_is_kicked_is_not_sent_the_job_again(server, connect):
    operator, worker = connect(server), connect(server, name="w")
    jobs = worker.subscribe("q", group="g")
    operator.publish_many("q", ["a", "b"])
    stuck_on, before = jobs.receive(30), worker.id
    operator.kick("w")
    until(lambda: worker.id != before and operator.groups()[0].members == 1)
    worker.ping(), worker.peek("q", "g"), worker.ping()  # by when its Reclaim has been refused
    assert operator.subscribe("q", group="g").receive(30).id == stuck_on.id
    assert jobs.receive(30).payload == b"b"


def test_a_purge_ends_though_delayed_jobs_keep_coming(embed):
    with router.connect(embed(groups=["q=g"]).addr) as client:
        client.publish("q", "first", delay=600)
        assert client.purge("q", "g", progress=lambda _: client.publish("q", "x", delay=600)) == 1


def test_an_optional_publish_that_nobody_takes_is_no_trouble(client):
    assert not client.publish("events", "x", optional=True, headers={"a": "b"})
    assert client.stats()["trouble"] == []
    with pytest.raises(router.Unavailable):
        client.publish("events", "x")
    assert client.stats()["trouble"][0].startswith("Publishes to ")
