"""A store with one value of one row damaged, or one bit of one of its files."""

import random
import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from router import NewJob
from router.store.copying import copy_store
from router.store.database import StoreError
from router.store.store import LOST_COMMITS
from router.wire import frames
from router.wire.vocabulary import Status
from tests.core.rig import Rig
from tests.support.stores import QuickStore

TABLES = ("jobs", "jobs", "jobs", "bodies", "groups", "receipts", "totals", "keys", "log")
VALUES = st.one_of(
    st.sampled_from([0, 1, 2, -1, 1_025, 2**31, 2**63 - 1, -(2**63), 0.5, 1e300, "", "text"]),
    st.binary(max_size=20),
)
SINGLES = [b"single %d" % n for n in range(70)]
LARGE = bytes(range(256)) * 70
LIVE = {b"waits", b"with it", b"retried", b"delayed", LARGE, *SINGLES}
KEPT = LIVE | {b"dead"}
MOST_IN_A_ROW = 30  # of the jobs that are kept


@cache
def filled():
    """The files of a store with a row of every kind: after a crash, and after a clean stop."""
    with tempfile.TemporaryDirectory() as name:
        rig = Rig(store=QuickStore(folder=(folder := Path(name))), groups=["q=g", "other=g"])
        worker = rig.member(window=3)
        worker.publish(b"q", b"acked", b"retried", b"dead", b"waits", b"with it")
        acked, retried, dead = worker.jobs()
        assert worker.ask(frames.RESIZE, worker.subscriber, 0).status == Status.ACCEPTED
        worker.ack(acked), worker.nack(retried), worker.reject(dead)
        worker.publish(b"q", b"delayed", delay=1)
        for n, payload in enumerate(SINGLES[:-5]):
            worker.publish_jobs(b"q", NewJob(payload, str(n) if n < 3 else None))
            rig.sleep(1.1 * (n % 20 == 19))  # which is time for a fold
        rig.store.disk.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        for payload in (*SINGLES[-5:], LARGE):
            worker.publish(b"q", payload)
        crashed = _files(folder)
        rig.store.close()
        return crashed, _files(folder)


def _files(folder):
    names = "store.db", "store.db-wal", "mark"
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def flipped(value, bit):
    if isinstance(value, bytes) and value:
        return (int.from_bytes(value) ^ 1 << bit % (8 * len(value))).to_bytes(len(value))
    return value ^ 1 << bit % 63 if isinstance(value, int) else None


@example("jobs", 0, 0, 2**63 - 1, 0)  # the highest row id
@example("jobs", 1, 0, -1, 0)  # a negative row id
@example("jobs", 384, 10, 1e300, 0)  # a count
@given(
    st.sampled_from(TABLES),
    st.integers(0, 999),
    st.integers(0, 999),
    VALUES | st.none(),
    st.integers(0, 9_999),
)
def stored_rows(table, row_number, column_number, value, bit):
    def spoil(folder):
        with closing(sqlite3.connect(folder / "store.db")) as database, database:
            found = database.execute(f"SELECT * FROM {table}")
            columns, rows = [column[0] for column in found.description], found.fetchall()
            row, index = rows[row_number % len(rows)], column_number % len(columns)
            values = flipped(row[index], bit) if value is None else value, row[0]
            with suppress(sqlite3.IntegrityError):
                database.execute(
                    f"UPDATE {table} SET {columns[index]} = ? WHERE {columns[0]} = ?", values
                )

    assert try_damage(filled()[1], spoil)["lost"] <= MOST_IN_A_ROW


def stored_bits(count, seed):
    """Most of a small file is zeros that nothing reads, so it flips a bit beside something else."""
    figures = Counter()
    for number in range(seed, seed + count):
        rng = random.Random(number)
        files = dict(rng.choice(filled()))
        name = rng.choice([name for name in files if name != "mark"])
        data = files[name] = bytearray(files[name])
        while not any(data[max(0, (at := rng.randrange(len(data))) - 2) : at + 3]):
            pass
        data[at] ^= 1 << rng.randrange(8)
        try:
            outcome = try_damage(files, lambda _: None, is_copied_at_once=number % 2)
        except Exception as error:
            error.add_note(f"seed {number} flipped a bit of byte {at} of {name}")
            raise
        figures["flips"] += 1
        figures[outcome["server"]] += 1
        if outcome["server"] != "lost commits":
            key = "jobs at most that --copy-to could not save"
            figures[key] = max(figures[key], outcome["lost"])
    return dict(sorted(figures.items()))


def try_damage(files, spoil, is_copied_at_once=False):
    """The server delivers everything, or says that it is damaged. A copy saves what it can.

    Unless it is made at once, the copy comes after a server has had a chance to make things worse.
    """
    with tempfile.TemporaryDirectory() as name:
        first, second, copy = (Path(name, each) for each in ("first", "second", "copy"))
        first.mkdir()
        for file, data in files.items():
            (first / file).write_bytes(data)
        spoil(first)
        shutil.copytree(first, second)
        got, server = _serve(first, works=True)
        assert got == KEPT or server != "harmless", f"it lost {len(KEPT - got)} in silence"

        told = None if is_copied_at_once else _serve(second, works=False)[1]
        copied = copy_store(second, 0, copy, lambda _: None)
        saved, verdict = _serve(copy, works=True)
        assert verdict == "harmless", "the copy is damaged"
        lost = len(KEPT - saved)
        assert copied.jobs == len(saved), "the copy is miscounted"
        is_told = told == "lost commits" or LOST_COMMITS in copied.notes
        is_counted = copied.lost == lost or (copied.notes and not lost)
        assert is_counted or is_told, f"the copy lost {lost}, and counted {copied.lost}"
        return {"server": server, "lost": lost}


def _serve(folder, works):
    """Return the jobs that a server on it gives, and what it says of damage."""
    store, got = None, []
    try:
        rig = Rig(store=(store := QuickStore(folder=folder)))
        rig.sleep(2.2)
        for group in list(rig.broker.engine.groups.values()) if works else ():
            worker = rig.client()
            worker.ask(frames.PAUSE, 0, group.pattern, group.name)
            worker.subscribe(group.pattern, group.name, 99)
            rig.sleep(0.2)
            got += worker.work_off()
        got += [letter.payload for letter in rig.dead_letters()] if works else []
        rig.sleep(1.1)
        trouble = " ".join(rig.status()["trouble"])
        verdict = "reported" if "--copy-to" in trouble else "harmless"
        verdict = "lost commits" if "commits were lost" in trouble else verdict
    except StoreError as error:
        assert "--copy-to" in str(error), error
        verdict = "refused"
    finally:
        if store:
            store.close()
    assert set(got) <= KEPT and len(set(got)) == len(got), (
        "it delivered something damaged, or twice"
    )
    return set(got), verdict
