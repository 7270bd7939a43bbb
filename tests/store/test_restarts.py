"""A real server on a real store, stopped and killed."""

import itertools
import os
import shutil
import signal
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

import router
from tests.support.processes import free_port, until
from tests.support.slow_disk import SlowDisk

SAMPLES = Path(__file__).with_name("samples")


def take(jobs, count):
    return [jobs.receive(30) for _ in range(count)]


def folder_size(folder):
    return sum(file.stat().st_size for file in folder.glob("store.db*"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_by_default_every_job_attempt_dead_letter_and_group_outlasts_it(serve, connect, number):
    server = serve(port=free_port())
    folder = Path(os.environ["XDG_STATE_HOME"], "slot-router", str(server.port))
    until(lambda: f"the store is in {folder}" in server.notice())
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}
    with connect(server) as client:
        client.subscribe("nothing", group="empty").close()
        jobs = client.subscribe("q.*", group="g", window=3)
        client.publish_many("q.a", ["done", "retried", "rejected", "untouched"])
        done, retried, rejected = take(jobs, 3)
        done.ack(), retried.nack(), rejected.reject("why")
        jobs.close()
    server.send_signal(number)
    server.finish()

    client = connect(serve(port=server.port))
    assert {row["group"] for row in client.stats()["subscriptions"]["rows"]} == {"empty", "g"}
    assert [letter[:7] for letter in client.list_dead_letters()] == [
        (0, "q.a", "q.*", "g", 1, "why", b"rejected")
    ]
    jobs = client.subscribe("q.*", group="g", window=9)
    assert {job.payload: job.attempt for job in take(jobs, 2)} == {b"retried": 2, b"untouched": 1}
    assert client.stats()["subscriptions"]["backlog"] == 2


@pytest.mark.parametrize("options", [["--ephemeral"], ["--store", " Temporary "]])
def test_a_temporary_store_leaves_nothing_even_when_killed(serve, connect, tmp_path, options):
    server = serve("--group", "q=g", *options, port=free_port(), env={"TMPDIR": str(tmp_path)})
    client = connect(server)
    client.publish_many("q", [bytes(60_000)] * 300)
    assert client.stats()["store"]["location"] == "temporary"
    server.end()
    assert list(tmp_path.iterdir()) == []


def test_two_groups_miss_nothing_when_it_restarts_under_a_publisher(serve, connect, store):
    server = serve("--store", store, port=free_port())
    client = connect(server)
    for name in "ab":
        client.subscribe("q", group=name).close()
    client.publish("q", "before")
    server.end()
    serve("--store", store, port=server.port)
    client.publish("q", "after")
    for name in "ab":
        jobs = client.subscribe("q", group=name, window=2)
        assert [job.payload for job in take(jobs, 2)] == [b"before", b"after"]


def test_accepted_waits_for_the_disk_and_nothing_else_does(serve, connect, background, tmp_path):
    disk = SlowDisk(tmp_path)
    client = connect(serve("--store", tmp_path / "store", "--group", "q=g", env=disk.env))
    plain = client.subscribe("plain")
    disk.set(seconds=0.5)
    publishing, passed = background(client.publish, "q", "x"), 0
    while not publishing.done():
        client.send(client.id, "direct")
        client.publish("plain", "in memory")
        client.receive(30), plain.receive(30).ack()
        passed += 1
    store = client.stats()["store"]
    assert publishing.result() and store["commit_seconds"] >= 0.5
    assert passed > 3  # behind the commit, there would be one


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_torn_last_write_loses_nothing_that_was_answered(
    serve, connect, background, tmp_path, damage
):
    disk, log = SlowDisk(tmp_path), tmp_path / "store/store.db-wal"
    server = serve("--store", log.parent, "--group", "q=g", env=disk.env)
    client = connect(server)
    for n in range(20):
        client.publish("q", str(n))
    answered = log.stat().st_size
    disk.set(seconds=60)
    background(client.publish, "q", b"x" * 60_000)
    until(lambda: log.stat().st_size > answered + 60_000)
    server.end()
    with log.open("r+b") as file:
        file.seek(-30_000, os.SEEK_END)
        file.truncate() if damage == "cut" else file.write(bytes(30_000))

    client = connect(serve("--store", log.parent))
    assert client.stats()["subscriptions"]["backlog"] == 20
    jobs = client.subscribe("q", group="g", window=20)
    assert [int(job.payload) for job in take(jobs, 20)] == list(range(20))


def test_the_files_follow_the_live_data_and_shrink_after_a_burst(embed, connect, tmp_path):
    client = connect(embed(store=tmp_path, store_size=2**30))
    jobs = client.subscribe("q", group="g", window=100)
    client.publish("q", "tomorrow")
    jobs.receive(30).nack(delay=86_000)

    def pass_through(count):
        client.publish_many("q", [bytes(60_000)] * count)
        size = folder_size(tmp_path)
        for job in itertools.islice(jobs, count):
            job.ack()
        return size

    assert max(pass_through(50) for _ in range(30)) < 20 * 2**20  # of 90 MB
    assert pass_through(1_000) > 60e6
    until(lambda: folder_size(tmp_path) < 16 * 2**20)
    assert client.stats()["subscriptions"]["backlog"] == 1


@pytest.mark.parametrize("sample", sorted(SAMPLES.iterdir()), ids=lambda path: path.stem)
def test_the_sample_of_each_format_opens_whole(embed, spawn, connect, tmp_path, store, sample):
    """make_sample.py says what is in them. It is copied to each engine, and back."""
    shutil.copy(sample, tmp_path / "store.db")
    embed(store=tmp_path).shutdown()
    for old, new in ((tmp_path, store), (store, tmp_path / "back")):
        code, _, said = spawn(["slot-router", "--store", old, "--copy-to", new]).finish()
        assert (code, said.partition(" to ")[0]) == (0, "copied 2 groups and 7 messages")
    for copy in (tmp_path, store, tmp_path / "back"):
        check_sample(connect(embed(store=copy)))


def check_sample(client):
    rows = {row["group"]: row for row in client.stats()["subscriptions"]["rows"]}
    facts = {name: (row["backlog"], row["dead"]) for name, row in rows.items()}
    assert facts == {"workers": (6, 1), "empty": (0, 0)}
    assert [letter[:7] for letter in client.list_dead_letters()] == [
        (0, "jobs.é", "jobs.*", "workers", 1, "no good", b"rejected")
    ]
    jobs = client.subscribe("jobs.*", group="workers", window=9)
    taken = take(jobs, 6)
    assert [(job.queue, job.payload, job.attempt) for job in taken] == [
        ("jobs.large", bytes(range(256)) * 300, 1),
        ("jobs.é", b"retried", 2),
        ("jobs.later", b"due", 1),
        ("jobs.é", b"delayed", 2),
        ("jobs.é", b"", 1),
        ("jobs.é", b"\0\xff", 1),
    ]
    assert (taken[0].headers, len({job.id for job in taken})) == ({"a": "é"}, 6)
    taken[1].nack()  # its group allows one retry
    assert len(list(client.list_dead_letters())) == 2


def test_todays_format_has_a_sample_with_the_same_tables(embed, tmp_path):
    def describe(file):
        with closing(sqlite3.connect(file)) as database:
            tables = database.execute("SELECT sql FROM sqlite_master ORDER BY name").fetchall()
            return tables, database.execute("SELECT format FROM store").fetchone()[0]

    embed(store=tmp_path).shutdown()
    tables, format = describe(tmp_path / "store.db")
    shutil.copy(SAMPLES / f"format-{format}.db", tmp_path / "sample.db")
    assert describe(tmp_path / "sample.db") == (tables, format)


def test_an_embedded_server_on_a_fixed_port_keeps_its_groups(connect):
    address = f"127.0.0.1:{free_port()}"
    for held in (0, 1):
        config = router.ServerConfig(groups=["q=g"])
        with router.start_server(address, config) as server, router.connect(address) as client:
            assert server.snapshot()["subscriptions"]["backlog"] == held
            client.publish("q", "x")
