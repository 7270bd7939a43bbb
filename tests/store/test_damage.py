"""Damage is reported, the server goes on if it can, and `--copy-to` saves the rest."""

import sqlite3
from contextlib import closing

import pytest

from router.store.rows import JobRow, unpack
from router.units import plural
from tests.support.processes import free_port, one_line

JOBS = [b"job %03d" % n for n in range(200)]
IN_A_ROW = 20
PAGE = 8_192


@pytest.fixture
def store(embed, connect, tmp_path):
    """The folder of a stopped store, whose jobs share rows by the twenty."""
    for start in range(0, len(JOBS), IN_A_ROW):
        with embed(store=tmp_path / "store", groups=["q=g"]) as server, connect(server) as client:
            client.publish_many("q", JOBS[start : start + IN_A_ROW])
    return tmp_path / "store"


@pytest.fixture
def rescue(spawn, embed, connect, tmp_path):
    """Copy a store. Give what was said after the first line, and a client of the copy."""

    def copy(store):
        command = ["slot-router", "--store", store, "--copy-to", tmp_path / "copy"]
        code, _, said = spawn(command).finish()
        assert code == 0, said
        return said.splitlines()[1:], connect(embed(store=tmp_path / "copy"))

    return copy


def ask(store, query):
    with closing(sqlite3.connect(store / "store.db")) as database:
        return database.execute(query).fetchone()[0]


def row_with(store, payload):
    with closing(sqlite3.connect(store / "store.db")) as database:
        found = database.execute("SELECT * FROM jobs WHERE instr(packed, ?)", [payload])
        return JobRow(*found.fetchone())


def flip(file, at, bit=0x40):
    data = bytearray(file.read_bytes())
    data[at] ^= bit
    file.write_bytes(data)


def spoil(store, text):
    """Wherever it is, since a free page may have an old copy."""
    file = store / "store.db"
    file.write_bytes(file.read_bytes().replace(text, text.upper()))


def flip_in(store, tree, wanted):
    """Flip a bit in the last byte of `wanted`, in a table or an index that fits in one page."""
    root = ask(store, f"SELECT rootpage FROM sqlite_master WHERE name = '{tree}'")
    start = (store / "store.db").read_bytes().index(wanted, (root - 1) * PAGE, root * PAGE)
    flip(store / "store.db", start + len(wanted) - 1)


def waiting(client, group="g"):
    return [job.payload for job in client.peek("q", group, 1_000)]


def work_off(client, count):
    with client.subscribe("q", group="g", window=count) as jobs:
        taken = [jobs.receive(30) for _ in range(count)]
        for job in taken:
            job.ack()
    return [job.payload for job in taken]


def test_a_flipped_payload_costs_the_jobs_of_its_row(store, embed, connect, rescue):
    lost = [job.message for job in unpack(row_with(store, JOBS[50]))]
    spoil(store, JOBS[50])
    sound = [payload for payload in JOBS if payload not in lost]
    with embed(store=store) as server, connect(server) as client:
        with client.subscribe("q", group="g", window=20) as jobs:
            taken = [jobs.receive(30) for _ in range(20)]
        assert [job.payload for job in taken] == sound[:20]
        assert client.stats()["discards"]["store_damaged"] == len(lost) <= IN_A_ROW
        assert "--copy-to" in client.stats()["trouble"][0]
    said, client = rescue(store)
    assert said == [f"could not save {plural(len(lost), 'message')}, damaged or missing"]
    assert (sorted(waiting(client)), client.stats()["trouble"]) == (sound, [])


def test_a_flipped_body_costs_one_job(store, embed, connect, rescue):
    with embed(store=store) as server, connect(server) as client:
        client.publish_many("q", [b"long" * 2_000, b"wide" * 2_000], priority=1)
    spoil(store, b"long" * 100)
    with embed(store=store) as server, connect(server) as client:
        assert work_off(client, 1) == [b"wide" * 2_000]
        assert client.stats()["discards"]["store_damaged"] == 1
    said, client = rescue(store)
    assert (said, sorted(waiting(client))) == (
        ["could not save 1 message, damaged or missing"],
        JOBS,
    )


@pytest.mark.parametrize("column", ["group_id", "lane", "turn", "number", "count", "size"])
def test_a_flipped_column_costs_nothing_though_no_read_may_meet_it(store, embed, connect, column):
    row = row_with(store, JOBS[50])
    with closing(sqlite3.connect(store / "store.db")) as database, database:
        database.execute(f"UPDATE jobs SET {column} = {column} + 64 WHERE id = {row.id}")
    client = connect(embed(store=store))
    assert "fails its checksum" in client.stats()["trouble"][0]
    assert work_off(client, 200) == JOBS
    stats = client.stats()
    assert (stats["discards"]["store_damaged"], stats["subscriptions"]["backlog"]) == (0, 0)


def test_a_flipped_index_costs_nothing(store, embed, connect):
    flip_in(store, "jobs_in_order", row_with(store, JOBS[50]).turn.to_bytes(8))
    client = connect(embed(store=store))
    assert "the indexes were rebuilt" in client.stats()["trouble"][0]
    assert work_off(client, 200) == JOBS


def test_a_damaged_group_stops_the_start_and_its_jobs_are_saved(store, spawn, rescue):
    with closing(sqlite3.connect(store / "store.db")) as database, database:
        database.execute("UPDATE groups SET paused = 7 WHERE id > 1")
    assert "--copy-to" in one_line(
        spawn(["slot-router", "--ephemeral", "--store", store]).finish(), 3
    )
    (said,), client = rescue(store)
    (group,) = client.groups()
    assert f"the paused group {group.group} on q, with 200 jobs" in said
    assert (group.paused, waiting(client, group.group)) == (True, JOBS)


@pytest.mark.parametrize("words", [b"SQLite format", b"due DOUBLE", b"CREATE TABLE jobs"])
def test_a_flipped_header_or_schema_stops_the_start_and_costs_nothing(store, spawn, rescue, words):
    file = store / "store.db"
    flip(file, file.read_bytes().index(words) + 5, 1)
    assert "--copy-to" in one_line(
        spawn(["slot-router", "--ephemeral", "--store", store]).finish(), 3
    )
    said, client = rescue(store)
    assert (said, waiting(client)) == ([], JOBS)


def test_commits_that_vanish_from_the_log_are_reported(serve, connect, tmp_path):
    server = serve("--store", tmp_path, "--group", "q=g", port=free_port())
    with connect(server) as client:
        for payload in JOBS[:20]:
            client.publish("q", payload)
    server.end()
    flip(tmp_path / "store.db-wal", 15 * PAGE)
    server = serve("--store", tmp_path)
    with connect(server) as client:
        assert "its last commits were lost" in client.stats()["trouble"][0]
        assert 0 < client.groups()[0].waiting < 20
    server.terminate()
    assert "ERROR the store is damaged: its last commits were lost" in server.finish()[2]
