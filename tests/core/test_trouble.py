"""What the status says is wrong, and how rows are found."""

import pytest
from msgspec import structs

from router.core.queues.groups.figures import Figures
from router.wire import frames
from router.wire.frames import split_frame
from router.wire.vocabulary import Status, Sweep
from tests.core.rig import Rig, numbered
from tests.core.test_when import part
from tests.support import questions, raw


@pytest.fixture
def rig():
    return Rig(groups=["q=g"])


def told(rig):
    return rig.row()["state"], rig.status()["trouble"]


def test_a_paused_group_is_named_with_a_command_that_a_shell_reads_rightly():
    rig = Rig(groups=["a.*=-it's"])
    rig.client().ask(frames.PAUSE, 1, b"a.*", b"-it's")
    line = """is paused, with 0 waiting: `routerctl resume -- 'a.*' '-it'"'"'s'`"""
    assert told(rig) == ("paused", [f"The group -it's on a.* {line}"])


def test_a_long_job_is_no_trouble_until_it_has_timed_out(rig):
    member = rig.member(timeout=120)
    rig.client().publish(b"q", *numbered(3))
    for _ in range(11):
        rig.sleep(10)
        member.ask(frames.HEARTBEAT)
    assert told(rig) == ("ok", [])
    rig.sleep(11)
    member.ask(frames.HEARTBEAT)
    rig.sleep(0.1)  # until it is given the retry
    assert told(rig)[0] == "hung"
    member.ack(member.jobs()[-1])
    assert told(rig) == ("ok", [])


def test_a_member_that_is_silent_for_a_minute_is_named_while_jobs_wait(rig):
    member = rig.member(timeout=600, name=b"w")
    rig.client().publish(b"q", *numbered(3))
    rig.sleep(59)
    member.ack(*member.jobs())
    rig.sleep(59)
    assert told(rig) == ("ok", [])
    rig.sleep(2)
    id = member.address.decode()
    line = f"Client w ({id}) has settled no job of group g on q for 61 s, with 1 waiting"
    assert told(rig) == ("hung", [f"{line}. If it is hung: `routerctl kick {id}`"])


@pytest.mark.parametrize("has_member", [False, True])
def test_a_group_is_named_if_no_member_has_room_for_its_jobs(rig, has_member):
    member = rig.member()
    member.ask(frames.RESIZE, member.subscriber, 0)
    if not has_member:
        member.ask(frames.UNSUBSCRIBE, member.subscriber)
    rig.client().publish(b"q", b"x")
    rig.sleep(2.9)
    assert told(rig) == ("unattended", [])
    rig.sleep(1.1)
    line = "Nobody works on group g on q: it holds 1 message, and its oldest message is 4 s old"
    assert told(rig) == ("unattended", [f"{line}: `routerctl peek q g`"])
    rig.member()
    assert told(rig) == ("ok", [])


def test_a_member_that_is_finishing_its_last_job_is_working(rig):
    member = rig.member()
    rig.client().publish(b"q", b"x", b"y")
    member.ask(frames.RESIZE, member.subscriber, 0)
    rig.sleep(5)
    assert told(rig) == ("ok", [])
    member.ack(*member.jobs())
    assert told(rig)[0] == "unattended"


def test_a_member_is_working_for_as_long_as_it_says_that_it_is_busy_elsewhere(rig):
    member = rig.member()
    member.ask(frames.RESIZE, member.subscriber, 0)
    rig.client().publish(b"q", b"x")
    for _ in range(5):
        member.ask(frames.RESIZE, member.subscriber, 0)
        rig.sleep(1)
        assert told(rig) == ("ok", [])
    rig.sleep(2.5)
    assert told(rig)[1][0].startswith("Nobody works on group g on q")


def test_an_optional_publish_that_nobody_takes_is_not_counted_as_a_refusal(rig):
    client = rig.client()
    for is_optional in (True, False):
        flags = frames.IS_OPTIONAL * is_optional
        client.write(frames.PUBLISH.pack(1, 0, 1, 0, 0, 0, 0, flags, b"x", raw.pack_bundle([b""])))
        assert client.answer().status == Status.UNAVAILABLE
        assert rig.status()["messages"]["unavailable"] == (not is_optional)


def test_only_the_group_whose_letters_are_kept_is_named():
    rig = Rig(groups=["a=A", "b=B"])
    client = rig.client()
    for queue, count in ((b"a", 2), (b"b", 1)):
        client.ask(frames.SWEEP_DEAD, Sweep.PURGE, 0, 0, 10, b"", b"", b"", b"")
        client.subscribe(queue, queue.upper(), window=2)
        client.publish(queue, *numbered(count))
        for job in client.jobs():
            client.reject(job)
    status = rig.status(by_name=True)
    rows = [(row["group"], row["state"], row["dead"]) for row in status["subscriptions"]["rows"]]
    assert rows == [("B", "dead", 1), ("A", "ok", 0)]
    line = "1 dead letter of group B on b to look at: `routerctl dead --pattern b --group B`"
    assert status["trouble"] == [line]


def test_a_group_that_has_drained_is_not_blamed_when_another_fills():
    rig = Rig(groups=["q=g", "r=h"], store_size=2**20)
    rig.client().fill(b"q")
    rig.member().work_off()
    rig.client().fill(b"r")
    status = rig.status()
    assert [line[:26] for line in status["trouble"]] == [
        "Busy on r: group h is full",
        "--store-size is the limit:",
    ]
    assert status["subscriptions"]["full"] == 1


def too_large(rig):
    rig.client().publish(b"q", bytes(5 * 2**20))


def needs_a_group(rig):
    client = rig.client()
    client.subscribe(b"plain")
    client.publish(b"plain", b"x", delay=1)


def outruns_the_disk(rig):
    rig.commits, client = False, rig.client()
    for tag in range(150):
        client.write(questions.publish(100 + tag, b"q", raw.LARGEST))
    rig.commits = True
    rig.member().work_off()


def crowds_the_large_memory(rig):
    frame = questions.publish(1, b"q", bytes(4 * 2**20))
    for _ in range(5):
        rig.client().write(next(iter(split_frame(1, frame[:4], frame[4:]))))


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        (
            lambda rig: rig.client().publish(b"typo", b"x"),
            "Publishes to typo are Unavailable: no s",
        ),
        (needs_a_group, "Publishes to plain are Unavailable: a delay"),
        (too_large, "A publish was refused (the frame is 5,242,"),
        (outruns_the_disk, "Publishers get Busy, because they send more than the store's disk"),
        (crowds_the_large_memory, "Large messages get Busy"),
    ],
)
def test_a_refusal_is_named_beside_publishes_that_work_and_for_five_seconds(cause, line):
    rig = Rig(groups=["q=g"], store_size=2**28)
    member = rig.member()
    assert rig.status()["trouble"] == []
    cause(rig)
    rig.client().publish(b"q", b"x")
    member.work_off()
    assert [each[: len(line)] for each in rig.status()["trouble"]] == [line]
    rig.sleep(5.1)
    assert rig.status()["trouble"] == []


def test_a_queue_that_has_gained_a_group_is_no_longer_named(rig):
    rig.client().publish(b"new", b"x")
    rig.client().declare(b"new")
    assert rig.status()["trouble"] == []


def test_a_commit_that_hangs_is_named_and_logged_until_commits_are_quick_again(rig):
    member, client = rig.member(), rig.client()
    rig.commits = False
    client.write(questions.publish(9, b"q", b"x"))
    transaction = rig.broker.engine.journal.begin()
    rig.sleep(0.9)
    assert rig.status()["trouble"] == []
    rig.sleep(1.1)
    (line,) = rig.status()["trouble"]
    assert "disk is slow or hangs" in line and "has taken 2.0 s so far" in line
    assert rig.status()["store"]["recent_commit_seconds"] == pytest.approx(2)
    rig.broker.engine.journal.finish(structs.replace(rig.store.run(transaction), commit_seconds=2))
    rig.commits = True
    assert "one took 2.0 s" in rig.status()["trouble"][0]
    for _ in range(4):
        rig.client().publish(b"q", b"x")
    member.work_off()
    rig.sleep(0.1)
    assert rig.status()["trouble"] == []
    assert rig.log[-2:] == [
        "the store's disk is slow or hangs, which holds up publishes to groups",
        "the store commits as usual again",
    ]


def test_a_store_that_many_groups_have_filled_is_named_in_their_place():
    rig = Rig(groups=[f"q=g{n}" for n in range(40)] + ["small=s"], store_size=2**20)
    client = rig.client()
    client.publish(b"small", b"x")
    client.fill(b"q", bytes(100))
    status = rig.status()
    (line,) = status["trouble"]
    assert line.startswith("--store-size is the limit: 9") and "so 41 groups can take no" in line
    assert (status["subscriptions"]["states"]["full"], status["store"]["is_full"]) == (41, True)
    for n in range(40):
        client.ask(frames.DELETE_GROUP, 0, b"q", b"g%d" % n)
    assert (rig.status()["trouble"], rig.status()["store"]["is_full"]) == ([], False)


def test_a_disk_that_is_smaller_than_the_store_is_named_as_the_limit(rig):
    rig.store.disk.free = 2 * 2**20
    rig.sleep(1.1)
    rig.client().fill(b"q")
    assert rig.status()["trouble"][1].startswith("The store's disk is the limit: it has 2 MiB free")


def test_every_hung_worker_is_named_even_if_nothing_waits(rig):
    members = [rig.member(timeout=600, name=b"w%d" % n) for n in range(6)]
    rig.client().publish(b"q", *numbered(6))
    for _ in range(7):
        rig.sleep(10)
        members[0].ask(frames.HEARTBEAT)
    assert [line.split()[1] for line in rig.status()["trouble"]] == ["w1", "w2", "w3", "w4", "w5"]


def test_jobs_that_a_limit_or_a_delay_holds_back_are_no_trouble(rig):
    client, member = rig.client(), rig.member(window=9, timeout=600)
    client.declare(rate=0.1, concurrency=1)
    client.publish(b"q", *numbered(5))
    client.declare(b"later")
    client.publish(b"later", b"x", delay=600)
    for _ in range(12):
        rig.sleep(10)
        member.ask(frames.HEARTBEAT)
        assert rig.status()["health"] == "ok"


def test_a_client_is_named_once_it_has_been_behind_for_a_second(rig):
    deaf = rig.client(b"deaf")
    deaf.appetite = 0
    rig.client().send(b"deaf", b"x")
    assert rig.status()["trouble"] == []
    rig.sleep(1.1)
    assert "is stalled" in rig.status()["trouble"][0]
    deaf.read()
    assert rig.status()["trouble"] == []


def test_the_hosts_that_hold_all_the_slots_are_named():
    rig = Rig(slots=2)
    rig.client()
    assert rig.status()["trouble"] == []
    rig.client().connection.host = "leaky"
    assert "1 by leaky): new clients are refused" in rig.status()["trouble"][0]


def test_a_shutdown_is_named(rig):
    rig.broker.drain()
    assert rig.status()["trouble"][0].startswith("The server is shutting down")


def test_deleting_a_dead_letter_is_counted_and_requeueing_one_is_not(rig):
    member, client = rig.member(window=2), rig.client()
    client.publish(b"q", b"a", b"b")
    for job in member.jobs():
        member.reject(job)
    for action in (Sweep.REQUEUE, Sweep.PURGE):
        client.ask(frames.SWEEP_DEAD, action, 0, 0, 1, b"", b"", b"", b"")
    assert rig.status()["discards"]["dead_letter_deleted"] == 1


def test_a_cause_that_has_become_common_is_found_among_many_rare_ones(rig):
    figures = Figures(rig.broker.counters)
    for n in range(1_200):
        figures.note_failure(b"q", b"Old%dError" % (n % 12))
    for n in range(1_000):
        figures.note_failure(b"q", b"order %d is missing" % n)
        figures.note_failure(b"q", b"Rare%dError: why" % n)
    causes = figures.causes()
    assert (len(causes), max(causes, key=causes.get)) == (12, b"order N is missing")
    assert causes[b"order N is missing"] > 700


def test_figures_for_each_queue_are_bounded_in_a_group_and_in_all(rig, monkeypatch):
    monkeypatch.setattr("router.core.queues.groups.figures.MAX_QUEUES_IN_ALL", 250)
    first, second, third = (Figures(rig.broker.counters) for _ in range(3))
    for figures in (first, second, third):
        for n in range(300):
            figures.note_failure(b"q.%d" % n, b"")
        assert sum(each.failed for each in figures.queues.values()) == 300
        if figures is second:
            first.close()
    assert (len(second.queues), len(third.queues)) == (50, 201)


def take_to_commit(rig, seconds):
    health = rig.broker.engine.journal.health
    health.begin()
    rig.broker.scheduler.now += seconds
    health.tick()
    health.end(seconds, "")
    health.tick()


def test_an_alarm_about_the_disk_is_about_now_and_does_not_flap(rig):
    take_to_commit(rig, 3)
    rig.sleep(60)
    take_to_commit(rig, 0.004)
    for seconds in [0.004] * 99 + [0.2] * 9:
        take_to_commit(rig, seconds)
        assert rig.status()["trouble"] == []
    assert rig.status()["store"]["recent_commit_seconds"] == pytest.approx(0.2)
    for seconds in [0.3, 0.3, 0.3, 0.2, 0.2, 0.2] * 3:
        take_to_commit(rig, seconds)
    assert [line[:17] for line in rig.log[-3:]] == [
        "the store's disk ",
        "the store commits",
        "the store's disk ",
    ]


@pytest.mark.parametrize(
    ("policy", "options", "why"),
    [
        ({}, {"delay": 600}, "of its jobs are delayed, and not due yet: `routerctl jobs --state"),
        ({"rate": 0.01}, {}, "of its jobs are held back by its rate, and its oldest"),
        ({"concurrency": 1}, {}, "of its jobs are held back by its concurrency, and its oldest"),
    ],
)
def test_the_line_of_a_full_group_names_what_holds_its_jobs(policy, options, why):
    rig = Rig(groups=["q=g"], store_size=2**20)
    (client := rig.client()).declare(**policy)
    rig.member(window=9)
    while client.publish(b"q", bytes(9_000), **options).status == Status.ACCEPTED:
        pass
    assert why in rig.status()["trouble"][0]


def test_jobs_in_partitions_are_held_back_only_while_more_workers_would_not_help(rig):
    for name in range(4):
        rig.client().publish_jobs(b"q", *part(str(name), *numbered(10)))
    counts = [(rig.row()["waiting"], rig.row()["held_back"])]
    for _ in range(2):
        rig.member(window=2)
        counts.append((rig.row()["waiting"], rig.row()["held_back"]))
    assert counts == [(40, 0), (20, 18), (0, 36)]


def test_it_says_when_messages_are_being_discarded():
    rig = Rig()
    rig.client().subscribe(b"logs.*", mode=frames.Mode.LOSSY, window=1)
    for _ in range(8):
        rig.client().publish(b"logs.a", bytes(60_000))
    line = "Messages to logs.* were discarded: a lossy subscriber is behind: `routerctl stats`"
    assert rig.status()["trouble"] == [line]


@pytest.mark.parametrize(
    ("filter", "name"),
    [("1001", "1001"), ("Alice (1:…)", "Alice"), (" CAFE", "café"), ("slot 2", "café")],
)
def test_a_client_is_found_by_what_a_person_would_type(rig, filter, name):
    for text in ("1001", "Alice", "café"):
        rig.client(text.encode())
    assert [row["name"] for row in rig.status(filter=filter)["slots"]["rows"]] == [name]


def test_rows_by_name_keep_their_places_and_can_be_filtered():
    rig = Rig(groups=["a=one", "b=two", "c=Café"])
    rig.client().publish(b"b", b"x")

    def groups(**query):
        return [row["group"] for row in rig.status(**query)["subscriptions"]["rows"]]

    assert (groups()[0], groups(by_name=True)) == ("two", ["one", "two", "Café"])
    assert groups(queue_filter="cafe") == ["Café"]


@pytest.mark.parametrize(
    "filter",
    [
        "jobs.Mail",
        "JOBS.mail",
        "worker-7",
        "jobs.*\tgroup Mailers",
        "group Mailers on jobs.*",
        "dead",
    ],
)
def test_a_group_is_found_by_its_queue_its_worker_its_text_or_any_of_its_states(filter):
    rig = Rig(groups=["other=g"])
    worker = rig.client(b"Worker-7")
    worker.subscribe(b"jobs.*", b"Mailers")
    worker.publish(b"jobs.Mail", b"x")
    worker.reject(*worker.jobs())
    worker.ask(frames.PAUSE, 1, b"jobs.*", b"Mailers")
    rows = rig.status(queue_filter=filter)["subscriptions"]["rows"]
    assert [row["group"] for row in rows] == ["Mailers"]
