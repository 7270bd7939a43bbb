"""Looking a job up, waiting for it and cancelling it, and what a group remembers."""

import pytest

from router import NewJob
from router.core.protocol import job_calls, named_commands
from router.wire import frames
from router.wire.errors import Code
from router.wire.limits import MAX_RESULT
from router.wire.vocabulary import Status
from soak.invariants import check_store
from tests.core.rig import Rig, ack_frame, payloads

pytestmark = pytest.mark.usefixtures("each_engine")


@pytest.fixture
def rig():
    return Rig(groups=["q=g"])


def find(peer, state, **filters):
    found, cursor = [], b""
    while True:
        terms = {"pattern": "q", "group": "g", "state": state, "limit": 1_000, "cursor": cursor}
        page = peer.command("find_jobs", **terms, **filters)
        found, cursor = found + [job["id"] for job in page["jobs"]], page["cursor"]
        if not cursor:
            return found


def test_a_job_is_found_in_every_state_and_after_a_crash(rig):
    worker = rig.member(window=4, name=b"ann")
    ids = worker.publish_jobs(b"q", *"abcdef", NewJob("g", delay=60, headers={"h": "é"}))
    done, dead, retried, running = worker.jobs()
    worker.ask(frames.RESIZE, worker.subscriber, 0)
    worker.ack_with(done, b"17"), worker.reject(dead, b"bad"), worker.nack(retried, 9, b"later")
    worker.write(frames.PROGRESS.pack(worker.subscriber, running.number, b"40%"))
    assert worker.command("cancel", id=ids[5]) is True

    def facts(peer):
        wanted = "state", "attempt", "payload", "reason", "worker", "progress", "result"
        return [tuple(map(peer.command("job", id=id).get, wanted)) for id in ids]

    expected = [
        ("done", 1, None, None, "ann", None, b"17"),
        ("dead", 1, b"b", "bad", "ann", None, None),
        ("delayed", 2, b"c", "later", "ann", None, None),
        ("in_flight", 1, b"d", None, "ann", "40%", None),
        ("waiting", 1, b"e", None, None, None, None),
        ("cancelled", 1, None, "cancelled", None, None, None),
        ("delayed", 1, b"g", None, None, None, None),
    ]
    assert facts(worker) == expected
    for state in ("done", "dead", "delayed", "in_flight", "waiting", "cancelled"):
        assert find(worker, state) == [
            id for id, its in zip(ids, expected, strict=True) if its[0] == state
        ]
    rig.restart()
    expected[3] = "waiting", 1, b"d", None, None, None, None
    peer = rig.client()
    assert facts(peer) == expected
    last = peer.command("job", id=ids[6].upper())
    assert (last["headers"], last["due_at"]) == ({"h": "é"}, rig.epoch + 60)
    assert [peer.state(id) for id in ("0" * 32, "f" * 32, "1" + ids[0][1:][::-1])] == [None] * 3


def test_the_oldest_group_answers_and_a_cancel_acts_on_all(rig):
    worker = rig.member(window=1)
    worker.declare(b">", b"a-later-one")
    running, waiting = worker.publish_jobs(b"q", "a", "b")
    assert worker.command("job", id=running)["group"] == "g"
    assert [worker.command("cancel", id=id) for id in (running, waiting, waiting)] == [
        False,
        True,
        True,
    ]
    states = [worker.command("job", id=running, group=name) for name in ("g", "a-later-one", "no")]
    assert [each and each["state"] for each in states] == ["in_flight", "cancelled", None]
    assert worker.work_off() == [b"a"]
    assert rig.status()["discards"]["cancelled"] == 3


def test_a_job_that_is_done_or_dead_cannot_be_cancelled(rig):
    worker = rig.member(window=2)
    ids = worker.publish_jobs(b"q", "a", "b")
    done, dead = worker.jobs()
    worker.ack(done), worker.reject(dead)
    assert [worker.command("cancel", id=id) for id in (*ids, "0" * 32)] == [False] * 3


def test_after_a_start_a_cancel_waits_for_reclaims_and_a_late_ack_makes_the_job_done(rig):
    worker = rig.member(window=2, id=7)
    reclaimed, cut_off = worker.publish_jobs(b"q", "a", "b")
    first, second = worker.jobs()
    rig.restart()
    operator, worker = rig.client(), rig.member(id=7)
    operator.start_command("cancel", id=reclaimed), operator.start_command("cancel", id=cut_off)
    worker.write(frames.RECLAIM.pack(worker.subscriber, first.number, 1, 1))
    rig.sleep(1.9)
    assert operator.command_answers() == [False]
    rig.sleep(0.3)
    assert (operator.command_answers(), operator.state(cut_off)) == ([True], "cancelled")
    worker.ack_with(second, b"after all")
    assert operator.command("job", id=cut_off)["result"] == b"after all"
    assert worker.jobs() == []


def test_a_wait_ends_with_the_job_or_at_its_time_and_holds_up_no_other_question(rig):
    worker, waiter = rig.member(window=2), rig.client()
    ids = worker.publish_jobs(b"q", "a", "b")
    for id in ids * 200:
        waiter.start_command("job", id=id, wait=5)
    assert waiter.ask(frames.PING).status == Status.ACCEPTED
    first, _ = worker.jobs()
    worker.nack(first)
    assert waiter.command_answers() == []
    worker.ack_with(*worker.jobs(), b"r")
    assert [each["result"] for each in waiter.command_answers()] == [b"r"] * 200
    rig.sleep(5.01)
    assert [each["state"] for each in waiter.command_answers()] == ["in_flight"] * 200
    assert not rig.broker.engine.groups[b"q", b"g"].backlog.watchers


@pytest.mark.parametrize("limit", ["MAX_WAITS", "MAX_JOB_WAITS"])
def test_waits_are_bounded_and_cost_other_calls_nothing(monkeypatch, limit):
    monkeypatch.setattr(named_commands, limit, 2)
    monkeypatch.setattr(job_calls, "MAX_LOOKUPS", 1)
    peer = Rig(groups=["q=g"]).client()
    (id,) = peer.publish_jobs(b"q", "a")
    assert peer.command("job", id=id, wait=61).status == Status.REFUSED
    peer.start_command("job", id=id, wait=1), peer.start_command("job", id=id, wait=1)
    assert peer.command("job", id=id, wait=1)[:2] == (Status.REFUSED, Code.LIMIT)
    assert peer.state(id) == "waiting"
    peer.crash()
    heir = peer.rig.client()
    heir.start_command("job", id=id, wait=9), heir.start_command("job", id=id, wait=9)
    assert (heir.command_answers(), peer.rig.client().command("cancel", id=id)) == ([], True)
    assert [each["state"] for each in heir.command_answers()] == ["cancelled"] * 2


def test_a_wait_makes_no_query_until_its_job_ends(rig):
    worker, waiter = rig.member(), rig.client()
    (id,) = worker.publish_jobs(b"q", "a")
    waiter.start_command("job", id=id, wait=30, with_payload=False)
    reads, rig.store.reads._select = rig.store.reads, None
    rig.sleep(3)
    worker.nack(*worker.jobs())
    del reads._select  # for its failures, at the end
    worker.ack_with(*worker.jobs(), b"r")
    assert [each["result"] for each in waiter.command_answers()] == [b"r"]


def test_of_groups_with_one_name_the_copy_that_has_got_furthest_answers(rig):
    waiter, worker = rig.client(), rig.client()
    waiter.declare(b"jobs.*", b"g")
    worker.subscribe(b"jobs.>", b"g")
    (id,) = waiter.publish_jobs(b"jobs.a", "a")
    assert waiter.state(id) == "in_flight"
    waiter.start_command("job", id=id, wait=30)
    worker.ack_with(*worker.jobs(), b"r")
    assert [each["result"] for each in waiter.command_answers()] == [b"r"]
    assert waiter.state(id) == "done"


@pytest.mark.parametrize("crashes", [False, True])
def test_history_lasts_for_keep_and_then_leaves_nothing(rig, crashes):
    worker = rig.member(window=9)
    worker.declare(keep=5)
    ids = worker.publish_jobs(b"q", "a", "b", NewJob("c", key="k"), NewJob("d", key="l"))
    for job, result in zip(worker.jobs(), (b"", b"r", b"", b"r"), strict=True):
        worker.ack_with(job, result)
    rig.sleep(4.9)
    if crashes:
        rig.restart()
        worker = rig.client()
    assert find(worker, "done") == ids[::-1]
    rig.sleep(0.2)
    assert ([worker.state(id) for id in ids], find(worker, "done")) == ([None] * 4, [])
    rig.sleep(1.2)
    assert len(check_store(rig.store)) == 0
    assert rig.status()["store"]["history_dropped"] == 0


def test_with_a_keep_of_0_nothing_is_remembered(rig):
    worker = rig.member()
    worker.declare(keep=0)
    (id,) = worker.publish_jobs(b"q", NewJob("a", key="k"))
    worker.ack_with(*worker.jobs(), b"r")
    assert worker.state(id) is None
    rig.sleep(1.1)
    assert (check_store(rig.store), rig.status()["store"]["used_bytes"]) == ({}, 0)
    (id,) = worker.publish_jobs(b"q", NewJob("b", delay=9))
    assert [worker.command("cancel", id=id) for _ in range(2)] == [True, False]


def test_past_an_eighth_of_the_store_the_group_with_most_loses_its_oldest_and_keys_stay():
    rig = Rig(groups=["q=g", "quiet=g"], store_size=2**20)
    worker, other = rig.member(window=1_024), rig.client()
    other.subscribe(b"quiet", b"g")
    (quiet,) = other.publish_jobs(b"quiet", "x")
    other.ack_with(*other.jobs(), b"the oldest of all")
    ids = worker.publish_jobs(b"q", NewJob("a", key="k"), "b", "c", "d")
    for job in worker.jobs():
        worker.ack_with(job, bytes(MAX_RESULT))
        rig.sleep(1.1)
        assert rig.status()["store"]["history_bytes"] <= 2**17
    assert [worker.state(id) for id in ids] == [None, None, "done", "done"]
    for _ in range(100):
        *_, newest = worker.publish_jobs(b"q", *[b""] * 1_024)
        worker.write(ack_frame(worker.jobs()[0], 1_024))
        rig.sleep(0.1)
    rig.sleep(1)
    assert [worker.state(id) for id in (*ids, newest)] == [None] * 4 + ["done"]
    assert other.command("job", id=quiet)["result"] == b"the oldest of all"
    assert worker.publish_jobs(b"q", NewJob("again", key="k")) == ids[:1]
    store = rig.status()["store"]
    assert 2**17 - 5_000 < store["history_bytes"] <= 2**17
    assert store["results_dropped"] == 4


def test_on_a_full_disk_acks_and_cancels_commit_without_history_but_a_key_stays_taken(rig):
    worker = rig.member(window=2)
    plain, keyed, waiting = worker.publish_jobs(
        b"q", "a", NewJob("b", key="k"), NewJob("c", delay=9)
    )
    first, second = worker.jobs()
    rig.store.disk.is_full = True
    worker.ack_with(first, b"r"), worker.ack_with(second, b"r")
    assert worker.command("cancel", id=waiting) is True
    rig.sleep(0.3)
    assert [worker.state(id) for id in (plain, keyed, waiting)] == [None, None, None]
    store = rig.status()["store"]
    assert (store["history_dropped"], store["results_dropped"]) == (3, 2)
    rig.restart()
    rig.store.disk.is_full = False
    worker = rig.member()
    assert worker.publish_jobs(b"q", NewJob("again", key="k"), "new")[0] == keyed
    rig.sleep(2.1)
    assert payloads(worker.jobs()) == [b"new"]


def test_results_that_wait_for_a_slow_disk_are_bounded(rig):
    worker = rig.member(window=400)
    worker.publish(b"q", *[b""] * 400)
    jobs, rig.commits = worker.jobs(), False
    for job in jobs:
        worker.ack_with(job, bytes(MAX_RESULT))
    assert 2**23 <= rig.broker.engine.journal.next.size < 2**23 + MAX_RESULT
    rig.commits = True
    rig.sleep(0.2)
    assert rig.row()["acked"] == 400


def test_a_search_goes_through_many_steps_and_filters(rig):
    worker = rig.member(window=0)
    worker.ask(frames.RESIZE, worker.subscriber, 0)
    worker.declare(per_partition=300)
    jobs = [NewJob(bytes(200), partition="ab"[n % 2]) for n in range(200)]
    ids = worker.publish_jobs(b"q", *jobs) + worker.publish_jobs(b"q", *jobs)
    assert find(worker, "waiting", partition="b") == ids[1::2]
    assert find(worker, "waiting", queue="other") == []
    worker.ask(frames.RESIZE, worker.subscriber, 400)
    assert (find(worker, "In Flight"), find(worker, "waiting")) == (ids, [])
    worker.work_off()
    assert find(worker, "done") == ids[::-1]


@pytest.mark.parametrize(
    ("command", "arguments", "why"),
    [
        ("jobs", {}, "there is no command 'jobs'"),
        ("job", {}, "by its id, or else"),
        ("job", {"id": "17"}, "32 hexadecimal digits"),
        ("job", {"id": 17}, "got `int` - at `$.id`"),
        ("job", {"id": "0" * 32, "wiat": 1}, "wiat"),
        ("job", {"source": 1}, "source"),
        ("cancel", {"key": "k"}, "both its queue and its key"),
        (
            "find_jobs",
            {"pattern": "q", "group": "g", "state": "gone", "limit": 1},
            "the states are",
        ),
        (
            "schedule",
            {"queue": "q", "name": "n", "payload": b"", "every": 1, "headers": {"a": 1}},
            "str",
        ),
    ],
)
def test_a_bad_command_is_refused_with_its_cause(rig, command, arguments, why):
    answer = rig.client().command(command, **arguments)
    assert (answer.status, why in answer.detail) == (Status.REFUSED, True), answer
