"""When a job runs: partitions, a group's limits, and schedules."""

from datetime import UTC, datetime
from itertools import pairwise
from types import SimpleNamespace

import pytest
from msgspec.msgpack import encode

from router import NewJob
from router.core.queues import schedules
from router.core.queues.groups import partitions
from router.wire import frames
from router.wire.errors import Code
from router.wire.options import HANDLE, JobOptions
from router.wire.timetable import Timetable
from router.wire.vocabulary import Status, Sweep
from tests.core.rig import Rig, numbered, payloads
from tests.support import questions
from tests.support.raw import pack_bundle


@pytest.fixture
def rig():
    return Rig(groups=["q=g"])


@pytest.fixture
def either_rig(each_engine):
    return Rig(groups=["q=g"])


def part(name, *texts, **options):
    return [NewJob(text, partition=name, **options) for text in texts]


def test_a_retry_a_release_and_a_suspect_keep_their_place_and_a_dead_job_loses_it(either_rig):
    rig = either_rig
    worker = rig.member(window=9)
    worker.publish_jobs(b"q", *part("p", "a", "b"), *part("p", "c", priority=9))
    for settle in (worker.nack, worker.release, lambda job: worker.release(job, 0.5)):
        (job,) = worker.jobs()
        assert job.payload == b"a"
        settle(job)
        rig.sleep(0.6)
    worker.crash()
    worker = rig.member(window=9)
    (job,) = worker.jobs()
    assert (job.payload, job.attempt) == (b"a", 3)
    worker.reject(job)
    rig.client().ask(frames.SWEEP_DEAD, Sweep.REQUEUE, 0, 0, 9, b"", b"", b"", b"")
    assert worker.work_off() == [b"b", b"c", b"a"]


def test_a_tenant_has_only_per_partition_ahead_of_another(either_rig):
    peer = either_rig.client()
    peer.declare(per_partition=3)
    peer.publish_jobs(b"q", *part("large", *numbered(500)))
    peer.publish_jobs(b"q", *part("small", "mine"))
    assert (either_rig.row()["waiting"], either_rig.row()["held_back"]) == (501, 0)
    done = either_rig.member().work_off()
    assert done == [*numbered(3), b"mine", *numbered(500)[3:]]


def test_jobs_with_a_partition_and_without_take_turns(rig):
    peer = rig.client()
    peer.publish_jobs(b"q", *"abc", *(NewJob(name, partition=name) for name in "XYZ"))
    assert [each.isupper() for each in rig.member().work_off()] in (
        [True, False] * 3,
        [False, True] * 3,
    )


@pytest.mark.parametrize("how", ["cancel", "replace", "purge", "limit", "crash", "full", "many"])
def test_no_partition_is_stranded(either_rig, how, monkeypatch):
    rig, names = either_rig, [str(n) for n in range(300)]
    monkeypatch.setattr(partitions, "MAX_WANTED", 9 if how == "many" else 999)
    peer, expected = rig.client(), [b"1st"] * 300 + [b"2nd"] * 300
    ids = peer.publish_jobs(b"q", *(NewJob("1st", partition=name, key=name) for name in names))
    peer.publish_jobs(b"q", *(NewJob("2nd", partition=name) for name in names))
    if how == "cancel":
        assert peer.command("cancel", id=ids[0]) is True
        expected.pop(0)
    elif how == "replace":
        peer.publish_jobs(b"q", NewJob("2nd", key="0", replace=True))
        expected[0] = b"2nd"
    elif how == "purge":
        cursor, purged = b"", 0
        while not purged or cursor:
            peer.write(frames.PURGE.pack(1, 0, b"q", b"g", b"", cursor))
            ((_, _, count, detail),) = peer.take(frames.ANSWER)
            cursor, purged = bytes(detail), purged + count
        assert purged == 600
        peer.publish_jobs(b"q", *part("0", "1st", "2nd"))
        expected = [b"1st", b"2nd"]
    elif how == "limit":
        peer.declare(per_partition=2)
        assert rig.row()["held_back"] == 0
    elif how in ("crash", "full"):
        worker = rig.member(window=300)
        jobs, expected = worker.jobs(), [b"2nd"] * 300
        worker.ask(frames.RESIZE, worker.subscriber, 0)
        rig.commits, rig.store.disk.is_full = how == "full", how == "full"
        worker.ack(*jobs)
        if how == "crash":
            rig.commit()  # of the Acks, and not of what they let through
            rig.restart()
        rig.sleep(0.3)
        rig.commits, rig.store.disk.is_full = True, False
    worker = rig.member(window=600)
    rig.sleep(2.1)
    assert sorted(worker.work_off()) == sorted(expected)


def test_a_tenant_that_keeps_failing_or_saying_not_now_slows_nobody(rig):
    worker = rig.member()
    worker.declare(retries=999)
    worker.publish_jobs(b"q", *part("bad", "x"))
    for _ in range(200):
        worker.nack(*worker.jobs())
    worker.release(*worker.jobs(), 60)
    worker.publish(b"q", *numbered(200))
    for _ in range(200):
        worker.release(*worker.jobs(), 1)
    rig.sleep(1.1)
    assert (worker.jobs()[0].attempt, rig.row()["failing"]) == (1, False)


def test_concurrency_holds_over_all_members_and_the_emptiest_gets_the_next(rig):
    one, other = rig.member(window=9), rig.member(window=9)
    one.declare(concurrency=4)
    one.publish(b"q", *numbered(9))
    ones, others = one.jobs(), other.jobs()
    assert (len(ones), len(others), rig.row()["waiting"], rig.row()["held_back"]) == (2, 2, 0, 5)
    other.ack(*others)
    assert (len(one.jobs()), len(other.jobs())) == (0, 2)
    one.declare(concurrency=None)
    assert len(one.jobs() + other.jobs()) == 3


def times_of_jobs(rig, worker, seconds, step):
    times = []
    for _ in range(round(seconds / step)):
        rig.sleep(step)
        jobs = worker.jobs()
        times += [rig.now] * len(jobs)
        worker.ack(*jobs)
    return times


def test_a_rate_spaces_jobs_evenly_and_saves_none_up(rig):
    worker = rig.member(window=99)
    worker.declare(rate=10)
    rig.sleep(5)
    worker.publish(b"q", *numbered(50))
    assert (len(worker.jobs()), rig.row()["waiting"], rig.row()["held_back"]) == (1, 0, 49)
    times = times_of_jobs(rig, worker, 3, 0.002)
    assert len(times) == 29
    assert all(0.099 < later - earlier < 0.105 for earlier, later in pairwise(times))


def test_a_restart_gives_no_extra_job_and_loses_no_turn(rig):
    worker = rig.member(window=9)
    worker.declare(rate=1 / 20)
    worker.publish(b"q", *numbered(3))
    assert len(worker.jobs()) == 1
    for _ in range(2):
        rig.restart()
        worker = rig.member(window=9)
        assert times_of_jobs(rig, worker, 8, 1) == []
    assert times_of_jobs(rig, worker, 7, 1) == [22]


def at(rig, text):
    """Set the time of day."""
    rig.epoch = datetime.fromisoformat(text).timestamp() - rig.now
    rig.sleep(0.3)


def schedule(peer, **terms):
    return peer.command("schedule", **{"queue": "q", "name": "n", "payload": b"x"} | terms)


def scheduled_for(worker):
    jobs = worker.jobs()
    worker.ack(*jobs)
    return [job.headers["scheduled-for"] for job in jobs]


@pytest.mark.parametrize(
    ("evening", "expected"),
    [
        ("2027-03-27T22:00Z", ["2027-03-28T03:00:00+02:00", "2027-03-29T02:30:00+02:00"]),
        ("2027-10-30T22:00Z", ["2027-10-31T02:30:00+02:00", "2027-11-01T02:30:00+01:00"]),
    ],
)
def test_half_past_two_comes_once_on_the_nights_when_the_clocks_change(rig, evening, expected):
    at(rig, evening)
    worker, found = rig.member(window=9), []
    assert schedule(worker, cron="30 2 * * *", timezone=" europe/berlin") is None
    for _ in range(30 * 6):
        rig.epoch += 600
        rig.sleep(0.1)
        found += scheduled_for(worker)
    assert found == expected


def test_a_crash_neither_repeats_nor_skips_a_time_and_missed_times_make_one_job(either_rig):
    rig = either_rig
    at(rig, "2027-01-01T00:00:30Z")
    schedule(rig.client(), every=60)
    for minute, commits in (("01", 0), ("02", 1), ("09", 0)):
        rig.commits = False
        at(rig, f"2027-01-01T00:{minute}:01Z")
        for _ in range(commits):
            rig.commit()
        rig.commits = True
        rig.restart()
        rig.sleep(0.3)
        schedule(rig.client(), every=60.0)
    worker = rig.member(window=9)
    rig.sleep(2.1)
    assert [time[14:16] for time in scheduled_for(worker)] == ["01", "02", "09"]
    (listed,) = worker.command("schedules")
    assert datetime.fromtimestamp(listed["next_at"], UTC).minute == 10
    assert [worker.command("unschedule", queue="q", name="n") for _ in range(2)] == [True, False]
    rig.restart()
    assert rig.client().command("schedules") == []


def test_a_schedule_whose_queue_takes_nothing_is_trouble_and_then_makes_one_job(rig):
    peer = rig.client()
    schedule(peer, queue="new", every=1)
    rig.sleep(5.5)
    assert rig.status()["trouble"] == [
        "The schedule n on new is late: no subscription takes it: `routerctl schedules`"
    ]
    peer.subscribe(b"new", b"g", 9)
    rig.sleep(0.8)
    assert (len(peer.jobs()), rig.status()["trouble"]) == (1, [])


def test_with_replace_only_one_of_its_jobs_waits(rig):
    schedule(rig.client(), every=1, replace=True)
    rig.sleep(5.5)
    assert payloads(rig.member(window=9).jobs()) == [b"x"]
    assert rig.status()["discards"]["cancelled"] == 4


def test_a_clock_that_was_wrong_neither_silences_a_schedule_nor_repeats_a_time(rig):
    worker = rig.member(window=9)
    at(rig, "2027-01-01T00:30Z")
    schedule(worker, cron="@hourly")
    found = []
    for time in (
        "2027-01-01T01:00:05Z",
        "2027-01-01T00:59:50Z",
        "2027-01-01T01:00:01Z",
        "2030-01-01T00:10Z",
        "2027-01-01T01:10Z",
        "2027-01-01T02:00Z",
    ):
        at(rig, time)
        found += [time[:13] for time in scheduled_for(worker)]
    assert found == ["2027-01-01T01", "2030-01-01T00", "2027-01-01T02"]


@pytest.mark.parametrize(
    ("terms", "why"),
    [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "daily"}, "wrong number of fields"),
        ({"cron": "0 3 * * *", "timezone": "../../etc/passwd"}, "there is no time zone"),
        ({"cron": "0 3 * * *", "every": 5}, "either cron or every"),
        ({"cron": "*/90 * * * *"}, "the minute starts again after 60, so it has no step of 90"),
        ({"cron": "0 */36 * * *"}, "the hour starts again after 24, so it has no step of 36"),
        ({"cron": "0 0 1,2-31/45 * *"}, "the day starts again after 31"),
        ({"cron": "0 0 1 */18 *"}, "the month starts again after 12"),
        ({"cron": "0 0 * * mon/14"}, "the weekday starts again after 7"),
        ({"cron": "0 0 3 * * *"}, "write five: minute, hour, day, month, weekday"),
        ({"cron": "@reboot"}, "the names are @hourly, "),
        ({"every": 86_400, "timezone": "Europe/Berlin"}, "a time zone needs cron"),
        ({"cron": "0 3 * * *", "timezone": "localtime"}, "there is no time zone 'localtime'"),
        ({"every": 0}, "every is 0 s"),
        ({"every": 1, "priority": 10}, "the priority is 10"),
        ({"every": 1, "payload": bytes(61_441)}, "the limit is 61,440"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(rig, terms, why):
    answer = schedule(rig.client(), **terms)
    assert (answer.status, why in answer.detail) == (Status.REFUSED, True), answer


@pytest.mark.parametrize(
    ("timetable", "time"),
    [
        (("*/90 * * * *", None, "UTC"), "2027-01-01T01:00:00+00:00"),
        (("5 0 1 * * *", None, "UTC"), "2027-01-01T01:00:05+00:00"),
        ((None, 3_600, "Europe/Berlin"), "2027-01-01T02:00:00+01:00"),
    ],
)
def test_a_stored_schedule_goes_on_though_it_would_now_be_refused(
    rig, monkeypatch, timetable, time
):
    at(rig, "2027-01-01T00:30Z")
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(Timetable, "read", lambda *_: Timetable(*timetable))
        schedule(rig.client())
    rig.restart()
    worker = rig.member(window=9)
    at(rig, "2027-01-01T01:00:10Z")
    rig.sleep(2.1)
    assert (scheduled_for(worker), rig.status()["trouble"]) == ([time], [])


@pytest.mark.parametrize(
    ("definition", "why"),
    [
        ([["0 * * * *", None, "Gone/Zone"], b"", {}], "this host has no time zone 'Gone/Zone'"),
        ([[None, 60, "Gone/Zone"], b"", {}], "this host has no time zone 'Gone/Zone'"),
        ([["@later", None, "UTC"], b"", {}], "its times cannot be read"),
        ("something else", "its times cannot be read"),
    ],
)
def test_a_stored_schedule_that_cannot_be_read_is_trouble_until_it_is_set_again(
    rig, monkeypatch, definition, why
):
    at(rig, "2027-01-01T00:30Z")
    schedule(rig.client(), name="sound", cron="@hourly")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(
            schedules, "msgpack", SimpleNamespace(encode=lambda _: encode(definition))
        )
        schedule(rig.client(), cron="@hourly")
    rig.restart()
    worker = rig.member(window=9)
    at(rig, "2027-01-01T01:00:10Z")
    rig.sleep(2.1)
    problem = f"{why}, so set it again"
    line = f"The schedule n on q is late: {problem}: `routerctl schedules`"
    assert (rig.status()["trouble"], len(scheduled_for(worker))) == ([line], 1)
    assert [each["problem"] for each in worker.command("schedules")] == [problem, None]
    schedule(worker, cron="@hourly")
    at(rig, "2027-01-01T02:00:10Z")
    assert (rig.status()["trouble"], len(scheduled_for(worker))) == ([], 2)


def release_with(peer, job, payload, queue=b"q", delay=0):
    message = JobOptions(delay=delay).pack() + payload + HANDLE.pack(job.identity, job.number)
    fields = 0, 0, 0, 0, 0, 0, frames.HAS_OPTIONS | frames.IS_RELEASE, queue
    peer.write(frames.PUBLISH.pack(99, *fields, pack_bundle([message])))


@pytest.mark.parametrize("fault", ["none", "crash before", "crash after", "full disk"])
def test_a_job_with_a_new_payload_keeps_its_id_and_place_and_a_repeat_does_nothing(fault):
    rig = Rig()
    member, other = rig.member(window=5), rig.client()
    jobs = NewJob(b"old", "key", partition="p"), NewJob(b"next", partition="p")
    id, _ = other.publish_jobs(b"q", *jobs)
    (job,) = member.jobs()
    rig.commits, rig.store.disk.is_full = fault != "crash before", fault == "full disk"
    release_with(other, job, b"new", delay=5)
    if fault == "full disk":
        rig.sleep(1)
        assert other.take(frames.ANSWER) == []
        rig.store.disk.is_full = False
        rig.sleep(1)
    if fault.startswith("crash"):
        rig.commits = True
        rig.restart()
        member, other = rig.member(window=5), rig.client()
    else:
        assert other.answer().count == 1
    release_with(other, job, b"new", delay=5)
    assert other.answer().count == 1
    member.ack(job)
    rig.sleep(2.5)
    found = other.command("job", queue="q", key="key")
    assert (found["id"], found["state"], found["payload"], member.jobs()) == (
        id,
        "delayed",
        b"new",
        [],
    )
    rig.sleep(3)
    release_with(other, job, b"stale")
    assert member.work_off() == [b"new", b"next"]


def test_a_new_payload_is_refused_for_a_dead_job_or_under_another_queues_name():
    rig = Rig()
    member = rig.member()
    member.publish(b"q", b"x")
    (job,) = member.jobs()
    release_with(member, job, b"y", queue=b"other")
    assert member.answer()[:2] == (Status.REFUSED, Code.NOT_HELD)
    member.reject(job)
    release_with(member, job, b"y")
    assert member.answer()[:2] == (Status.REFUSED, Code.NOT_HELD)
    assert [letter.payload for letter in rig.dead_letters()] == [b"x"]


def test_a_group_that_goes_into_another_gives_it_each_job_once_while_that_one_exists():
    rig = Rig()
    member, client = rig.member(window=9), rig.client()
    for pattern in (b"a.*", b"*.b"):
        client.declare(pattern, into="q")
    client.publish(b"a.b", b"once")
    assert member.work_off() == [b"once"]
    client.ask(frames.DELETE_GROUP, 0, b"q", b"g")
    client.publish(b"a.c", b"kept")
    client.subscribe(b"a.*", b"g")
    assert client.work_off() == [b"kept"]


def test_a_release_is_checked_as_a_publish_is(rig):
    member = rig.member()
    (id,) = member.publish_jobs(b"q", NewJob(b"old"))
    (job,) = member.jobs()
    release_with(member, job, b"new", queue=b"\xff")
    assert member.answer()[:2] == (Status.REFUSED, Code.BAD_VALUE)
    # Its headers are whole only if the handle counts as part of them.
    message = b"\0\6\0\1a\0\1" + HANDLE.pack(1, job.number)
    fields = 0, 0, 0, 0, 0, 0, frames.HAS_HEADERS | frames.IS_RELEASE, b"q"
    member.write(frames.PUBLISH.pack(99, *fields, pack_bundle([message])))
    assert member.take(frames.PROTOCOL_ERROR)
    assert rig.client().command("job", id=id)["payload"] == b"old"


def test_a_new_partition_is_noticed_while_memory_has_too_many_to_ask_about(rig, monkeypatch):
    monkeypatch.setattr(partitions, "MAX_WANTED", 4)
    member = rig.member(window=9)
    member.publish_jobs(b"q", *(NewJob("x", partition=name) for name in "abcd"))
    jobs, rig.commits = member.jobs(), False
    member.ack(*jobs)
    member.write(questions.publish_jobs(9, b"q", NewJob("new", partition="e")))
    rig.commits = True
    rig.sleep(0.1)
    assert payloads(member.jobs()) == [b"new"]


def test_a_pause_of_the_server_and_then_a_crash_give_no_extra_job(rig):
    member = rig.member(window=9)
    member.declare(rate=0.1)
    rig.commits = False
    member.write(questions.publish(9, b"q", b"a", b"b"))
    rig.commit()
    assert member.jobs() == []  # the store has yet to be told that the group is handing out
    rig.now, rig.commits = rig.now + 60, True
    rig.sleep(0.1)
    member.ack(*member.jobs())
    rig.sleep(0.2)
    rig.restart()
    member = rig.member(window=9)
    rig.sleep(9)
    assert member.jobs() == []
    rig.sleep(3)
    assert payloads(member.jobs()) == [b"b"]
