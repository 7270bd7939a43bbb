"""The stores of earlier releases, and upgrading a server that is at work."""

import logging
import shutil
import signal
import sqlite3
import textwrap
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import router
from router.store.migrations import dump
from router.store.postgres import lock
from router.store.schema import FORMAT
from router.store.tables import Edit
from soak.crew import at_work
from tests.support import release as released
from tests.support.postgres import as_role, in_database, session
from tests.support.processes import free_port, one_line, python, until

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(params=released.RELEASES, ids="format {}".format)
def format(request):
    return request.param


@pytest.fixture
def release(releases, format):
    return releases(format)


@pytest.fixture
def sample(tmp_path, format):
    """A folder with the sample of that format."""
    (folder := tmp_path / "sample").mkdir()
    shutil.copy(SAMPLES / f"format-{format}.db", folder / "store.db")
    return folder


@pytest.fixture
def make_old(spawn, release, sample):
    """Have the release itself copy the sample to a store, with nothing staged."""

    def copy(store):
        command = released.server("--store", sample, "--copy-to", store)
        assert spawn(command, cwd=release).finish()[0] == 0
        return store

    return copy


@pytest.fixture
def old_client(spawn, release):
    def run(port, source):
        body = textwrap.indent(textwrap.dedent(source), "    ")
        program = f"import router\nwith router.connect({port}, timeout=30) as client:\n{body}"
        code, output, errors = spawn(python(program), cwd=release).finish()
        assert (code, errors) == (0, "")
        return output.decode()

    return run


@pytest.fixture
def serve_old(spawn, release):
    def start(store, port=0):
        server = spawn(released.server("--store", store, "--listen", port), cwd=release)
        server.port = int(server.line())
        return server

    return start


def check_sample(client):
    """make_sample.py says what is in it."""
    rows = {row["group"]: row for row in client.stats()["subscriptions"]["rows"]}
    facts = {name: (row["backlog"], row["dead"]) for name, row in rows.items()}
    assert facts == {"workers": (6, 1), "empty": (0, 0)}
    assert [letter[1:7] for letter in client.list_dead_letters()] == [
        ("jobs.é", "jobs.*", "workers", 1, "no good", b"rejected")
    ]
    jobs = client.subscribe("jobs.*", group="workers", window=9)
    taken = [jobs.receive(30) for _ in range(6)]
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
    assert not any("damaged" in line for line in client.stats()["trouble"])


@pytest.mark.parametrize("file", sorted(SAMPLES.iterdir()), ids=lambda path: path.stem)
def test_the_sample_of_each_format_opens_whole_and_copies_to_each_engine_and_back(
    embed, spawn, connect, postgres, tmp_path, file
):
    shutil.copy(file, tmp_path / "store.db")
    url = postgres.new_url()
    for old, new in ((tmp_path, url), (url, tmp_path / "back")):
        code, _, said = spawn(["slot-router", "--store", old, "--copy-to", new]).finish()
        assert (code, said.partition(" to ")[0]) == (0, "copied 2 groups and 7 messages")
        assert said.count("\n") == 1
    clients = [connect(embed(store=each)) for each in (tmp_path, url, tmp_path / "back")]
    for client in clients:
        check_sample(client)


def test_todays_format_has_a_sample_with_the_same_tables(embed, tmp_path):
    def describe(file):
        with closing(sqlite3.connect(file)) as database:
            tables = database.execute("SELECT sql FROM sqlite_master ORDER BY name").fetchall()
            return tables, database.execute("SELECT format FROM store").fetchone()[0]

    embed(store=tmp_path).shutdown()
    shutil.copy(SAMPLES / f"format-{FORMAT}.db", tmp_path / "sample.db")
    assert describe(tmp_path / "sample.db") == describe(tmp_path / "store.db")


@pytest.mark.parametrize("format", [max(released.RELEASES)])
def test_a_server_is_upgraded_under_the_publishers_and_workers_of_the_release(
    old_client, serve, serve_old, release, format, store
):
    fill = """
        with client.subscribe("idle", group="idle", window=3, retries=7) as jobs:
            client.publish_many("idle", map(str, range(3_000)), priority=2, headers={"a": "b"})
            acked, delayed, dead = (jobs.receive(30) for _ in range(3))
            acked.ack(), delayed.nack(delay=600), dead.reject("why")
    """
    stock = """
        letters = [letter[1:] for letter in client.list_dead_letters()]
        print(client.peek("idle", "idle", 100), letters, client.groups()[1])
    """
    old, figures = serve_old(store, free_port()), Counter()
    port = old.port if isinstance(store, Path) else free_port()
    with at_work(f"127.0.0.1:{old.port},127.0.0.1:{port}", 3, figures, cwd=release) as crew:
        old_client(old.port, fill)
        before = old_client(old.port, stock)
        if port == old.port:
            old.end()
        new = serve("--store", store, port=port)
        old.end()
        crew.await_flow(time.monotonic)
        assert old_client(port, stock) == before and "waiting=2997" in before
    new.terminate()
    assert f"from format {format} to {FORMAT} in " in new.finish()[2]
    assert figures["jobs that each ran once"] > 10


@pytest.mark.parametrize("step", ["write_dump", "delete_unused_bodies"])
def test_a_kill_during_the_migration_leaves_the_old_store(
    spawn, make_old, serve_old, old_client, embed, connect, store, step
):
    source = f"""
        import os, sys, router.store.migrations, router.cli.serve
        router.store.migrations.{step} = lambda *_: os.kill(os.getpid(), 9)
        router.cli.serve.main()
    """
    killed = spawn(python(source, "--ephemeral", "--store", make_old(store)))
    assert killed.finish()[0] == -signal.SIGKILL
    old = serve_old(store)
    count = "print(sum(group.waiting + group.delayed + group.dead for group in client.groups()))"
    assert old_client(old.port, count) == "7\n"
    with pytest.raises(router.Refused, match="upgrade the server first"):
        connect(old)
    old.terminate()
    old.finish()
    check_sample(connect(embed(store=store)))


def test_what_the_release_had_left_half_done_is_carried_over(
    serve_old, old_client, embed, connect, tmp_path
):
    old = serve_old(tmp_path)
    steps = """
        for name in ("deleted", None):
            jobs = client.subscribe("q", group=name)
            client.publish_many("q", [f"died in {name}", "left"])
            jobs.receive(30).reject()
            jobs.close()
        client.declare_group("q", "paused"), client.pause("q", "paused")
        client.publish("q", "kept")
        client.delete_group("q", "deleted")
    """
    old_client(old.port, steps)
    old.end()
    client = connect(embed(store=tmp_path))
    assert [(group.group, group.paused, group.waiting) for group in client.groups()] == [
        ("paused", True, 1)
    ]
    assert [(letter.group, letter.payload) for letter in client.list_dead_letters()] == [
        ("deleted", b"died in deleted"),
        (None, b"died in None"),
    ]
    assert (client.purge_dead_letters(), client.purge("q", "paused")) == (2, 1)
    assert client.stats()["store"]["used_bytes"] == 0
    with closing(sqlite3.connect(tmp_path / "store.db")) as database:
        until(lambda: not database.execute("SELECT * FROM bodies").fetchall())


def test_a_damaged_job_costs_the_migration_only_that_job(sample, embed, connect):
    file = sample / "store.db"
    file.write_bytes(file.read_bytes().replace(bytes(range(256)), bytes(256), 1))
    client = connect(embed(store=sample))
    jobs = client.subscribe("jobs.*", group="workers", window=9)
    assert "jobs.large" not in {jobs.receive(30).queue for _ in range(5)}
    assert "damaged" in client.stats()["trouble"][0]
    assert [(group.waiting, group.dead) for group in client.groups() if group.in_flight] == [(0, 1)]


def test_an_old_store_that_cannot_be_opened_can_be_copied(sample, spawn, embed, connect, tmp_path):
    with (sample / "store.db").open("r+b") as file:
        file.write(bytes(8_192))  # its header and its schema
    assert "--copy-to" in one_line(spawn(["slot-router", "--store", sample]).finish(), 3)
    assert spawn(["slot-router", "--store", sample, "--copy-to", tmp_path / "new"]).finish()[0] == 0
    check_sample(connect(embed(store=tmp_path / "new")))


def test_a_standby_does_not_take_a_slow_migration_for_silence(
    postgres, make_old, embed, background, monkeypatch, caplog
):
    def slowly(*arguments):
        time.sleep(0.5)
        write(*arguments)

    write, url = Edit.write, make_old(postgres.new_url())
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(lock, "SILENT_SECONDS", 2)
    monkeypatch.setattr(dump, "PAGE_BYTES", 1)
    monkeypatch.setattr(Edit, "write", slowly)
    leading = background(embed, store=url)
    until(lambda: "migrating" in caplog.text)
    standby = embed(store=url)
    assert leading.result(30).snapshot()["subscriptions"]["backlog"] == 6
    until(lambda: standby.snapshot()["health"] == "standby")
    assert caplog.text.count("migrating") == 1
    until(lambda: " of 7 jobs" in caplog.text)


def test_a_migration_waits_for_a_backup_and_works_under_a_publication(
    postgres, own_database, make_old, embed, connect, background, caplog
):
    caplog.set_level(logging.INFO)
    make_old(own_database)
    postgres.admin("CREATE PUBLICATION p FOR ALL TABLES", "own")
    with session(own_database) as backup:
        backup.execute("SELECT * FROM groups")
        starting = background(embed, store=own_database)
        until(lambda: "another program has locked the store" in caplog.text)
    check_sample(connect(starting.result(30)))
    truncated = """
        SELECT count(*) FROM pg_class AS own
        JOIN pg_class AS its ON its.oid IN (own.oid, own.reltoastrelid)
        WHERE own.relnamespace = current_schema()::regnamespace AND own.relkind = 'r'
            AND NOT 'vacuum_truncate=off' = ANY(coalesce(its.reloptions, '{}'))
    """
    assert in_database(own_database, truncated) == [(0,)]


def test_a_role_that_could_not_migrate_does_not_start(postgres, make_old, format, embed):
    guest = postgres.new_role("IN ROLE pg_read_all_data, pg_write_all_data")
    with pytest.raises(
        OSError, match=f"it has format {format}, and only its tables' owner can migrate it"
    ):
        embed(store=as_role(guest, make_old(postgres.new_url())))


@pytest.mark.parametrize("format", [2])
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_keys_results_partitions_and_schedules_are_carried_over(
    serve_old, old_client, embed, connect, store, ending
):
    steps = """
        with client.subscribe("q", group="g", window=1) as jobs:
            done = client.publish("q", "done", key="done")
            jobs.receive(30).ack(result=b"its result")
        cancelled = client.publish("q", "cancelled", key="cancelled")
        client.cancel(cancelled)
        client.schedule("q", "tick", name="daily", every=86_400)
        client.publish("q", "replaced", key="moved", delay=600)
        client.publish_many("q", [router.NewJob(str(n), partition="p") for n in range(300)])
        print(done, cancelled, client.publish("q", "new", key="moved", delay=600, replace=True))
    """
    old = serve_old(store)
    done, cancelled, moved = old_client(old.port, steps).split()
    old.send_signal(ending)
    old.finish()
    client = connect(embed(store=store))
    until(lambda: client.stats()["health"] != "standby")
    assert (client.result(done), client.job(cancelled).state) == (b"its result", "cancelled")
    assert [client.publish("q", "again", key=key) for key in ("done", "moved")] == [done, moved]
    assert [each.name for each in client.schedules()] == ["daily"]
    with client.subscribe("q", group="g", window=9) as jobs:
        for n in range(300):
            with jobs.receive(30) as job:
                assert (job.payload, job.partition) == (b"%d" % n, "p")
    (group,) = client.groups()
    assert (group.waiting, group.delayed, client.stats()["trouble"]) == (0, 1, [])
