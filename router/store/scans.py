"""Queries that go across groups: for the jobs that have expired, and for batches.

Whether a batch has ended is read from its jobs themselves, so no count can strand a step.
"""

import math
from collections.abc import Callable, Collection, Iterable
from copy import copy
from typing import Any

from router.store import sql
from router.store.reads import Reads
from router.store.records import (
    DEAD,
    EARLY,
    JOB_BYTES,
    STEP,
    Job,
    Tally,
    counted,
    serial_of,
    tally_name,
)
from router.store.rows import BLOCK, unpack
from router.store.schema import EXPIRES, IS_IN_BATCH, IS_OWED, IS_SOUND, IS_STEP

ROWS, STEP_BYTES = 256, 256 * 1024  # in one page

Cursor = tuple[Any, int]  # the value that rows are ordered by, and then the id of one
Found = tuple[list[Job], Cursor | None]  # with where to go on from, if there may be more

FIRST_JOB, FIRST_STEP = (0, 0), (b"", 0)
_LAST_ID = 2**63 - 1
_SIZE = f"CAST(size + {JOB_BYTES} * count AS BIGINT)"  # which is enough for compressed ones too


def expired(reads: Reads, cursor: Cursor, now: float) -> Found:
    """The unfinished jobs that have expired, from some second on."""
    logged = (job for job in reads.logged(None) if 0 < job.expires_at <= now)
    return _page(reads, f"{EXPIRES} AND expires <= ?", int(now), "expires", cursor, logged)


def next_expiry(reads: Reads, after: float) -> float:
    statement = f"SELECT expires FROM jobs WHERE {EXPIRES} AND expires > ? ORDER BY expires LIMIT 1"
    stored = sql.value(reads.database, statement, int(after))
    logged = (
        job.expires_at for job in reads.logged(None) if job.expires_at > after and job.state < DEAD
    )
    return min(min(logged, default=math.inf), stored if isinstance(stored, int) else math.inf)


def unfinished(reads: Reads, batch: bytes, cursor: Cursor) -> Found:
    """Every group's copies of its jobs."""
    logged = reads.log.batches.get(batch, {}).values()
    return _page(reads, f"{IS_OWED} AND batch = ?", batch, "is_extra", cursor, logged)


def steps(reads: Reads, batch: bytes, cursor: Cursor, size: int = STEP_BYTES) -> Found:
    """Those that wait for it."""
    logged = (job for job in reads.log.steps.get(batch, {}).values() if job.state in (EARLY, STEP))
    return _page(reads, f"{IS_STEP} AND awaits = ?", batch, "batch", cursor, logged, size)


def steps_to_go(reads: Reads, wanted: dict[bytes, Cursor]) -> dict[bytes, Found]:
    """For the first few of some batches: their next steps, if they have ended."""
    where = f"{IS_STEP} AND awaits = a LIMIT 1"
    awaited = {name for (name,) in sql.select_jobs(reads.database, "a", where, list(zip(wanted)))}
    found, room = dict[bytes, Found](), STEP_BYTES
    for name, cursor in wanted.items():
        found[name] = [], None
        if (name in awaited or name in reads.log.steps) and _has_ended(reads, name):
            found[name] = steps(reads, name, cursor, room)
            if (room := room - sum(job.size for job in found[name][0])) <= 0:
                break
    return found


def awaited_after(reads: Reads, after: bytes) -> list[bytes]:
    """The next few batches that may have steps."""
    statement = (
        f"SELECT awaits FROM jobs WHERE {IS_STEP} AND awaits > ? ORDER BY awaits LIMIT {ROWS}"
    )
    stored = [name for (name,) in reads.database.execute(statement, (after,))]
    names = sorted({name for name in (*stored, *reads.log.steps) if name > after})
    return [name for name in names if len(stored) < ROWS or name <= stored[-1]][:ROWS]


def waiting_for(
    reads: Reads, batches: Iterable[bytes], most: int
) -> dict[bytes, set[bytes]] | None:
    """For each of these, the batches of the steps that wait for it, and so on for those.

    None if that is over `most` links.
    """
    graph, left = dict[bytes, set[bytes]](), set(batches)
    while left:
        graph[name := left.pop()] = waiting = set[bytes]()
        cursor: Cursor | None = b"", _LAST_ID
        while cursor:
            jobs, cursor = steps(reads, name, cursor, 1)
            new = {job.batch for job in jobs if job.batch} - waiting
            waiting |= new
            if (most := most - len(new)) < 0:
                return None
            if cursor and cursor[0] in waiting:
                cursor = cursor[0], _LAST_ID
        left |= waiting - graph.keys()
    return graph


def tally(reads: Reads, batch: bytes) -> Tally:
    logged, change, ids = reads.log.batches.get(batch, {}), Tally(), dict[int, Any]()
    for group, id in logged:
        ids.setdefault(group, []).append(id)
    older = (job for row in reads.rows_with(ids) for job in unpack(row))
    had = {(job.group, job.id): job.state for job in older}
    for job, is_new in counted(logged.values(), reads.log.changes.joined):
        if state := had.get((job.group, job.id)):
            change.count(state, -1)
        change.count(job.state, 1)
        change.note(job, is_new, bool(state))
    return sum(reads.tally_rows([tally_name(batch)]).values(), Tally()) + change


def members(reads: Reads, batch: bytes, after: int, size: int) -> tuple[list[Job], int]:
    """Its next jobs in the order of their serials, and the serial to go on after, or else 0.

    Rows can overlap, so only the jobs before the first row that is not read are known to be all.
    """
    statement = f"""
        SELECT id, serial, {_SIZE} FROM jobs WHERE {IS_IN_BATCH} AND batch = ? AND is_extra = 0
        AND serial > ? AND serial + high - low > ? AND serial < {_LAST_ID} AND {IS_SOUND}
        ORDER BY serial LIMIT {ROWS}
    """
    rows = list(reads.database.execute(statement, (batch, after - BLOCK, after)))
    count = _within(rows[: ROWS - 1], size, lambda row: row[2] * (row[1] > after))
    end = rows[count][1] if count < len(rows) else math.inf
    logged = (job for job in reads.log.batches.get(batch, {}).values() if not job.is_extra)
    jobs = [*reads.in_rows(row[0] for row in rows[:count]), *logged]
    jobs = sorted((job for job in jobs if after < serial_of(job) < end), key=serial_of)
    if (count := _within(jobs, size, _weight)) < len(jobs):
        end = serial_of(jobs[count])
    return list(map(copy, jobs[:count])), 0 if end == math.inf else int(end - 1)


def _has_ended(reads: Reads, batch: bytes) -> bool:
    """If the rows have more unfinished jobs than the log has changed, none needs to be unpacked."""
    logged = reads.log.batches.get(batch, {})
    if any(job.state < DEAD and not job.is_extra for job in reversed(logged.values())):
        return False
    statement = f"SELECT id, count FROM jobs WHERE {IS_OWED} AND batch = ? AND is_extra = 0 LIMIT ?"
    rows = list(reads.database.execute(statement, (batch, 1)))
    if rows and rows[0][1] <= len(logged):
        rows = list(reads.database.execute(statement, (batch, len(logged) + 1)))
    may_have_ended = sum(count for _, count in rows) <= len(logged)
    return may_have_ended and not reads.in_rows(id for id, _ in rows)


def _page(
    reads: Reads,
    where: str,
    value: object,
    order: str,
    cursor: Cursor,
    logged: Iterable[Job],
    size: int = STEP_BYTES,
) -> Found:
    """The jobs of the next rows, and each time all the unfinished ones of those that are `logged`.

    A row that is written again gets a higher id, so no job is passed over.
    """
    statement = f"""
        SELECT {order}, id, {_SIZE} FROM jobs WHERE {where} AND ({order}, id) > (?, ?)
        AND {IS_SOUND} ORDER BY {order}, id LIMIT {ROWS if size > 1 else 2}
    """
    rows = list(reads.database.execute(statement, (value, *cursor)))
    count = _within(rows[: ROWS - 1], size, lambda row: row[2])
    jobs = reads.in_rows(row[1] for row in rows[:count])
    jobs += [copy(job) for job in logged if job.state < DEAD]
    return jobs, rows[count - 1][:2] if count < len(rows) else None


def _within(items: Collection[Any], size: int, weigh: Callable[[Any], int]) -> int:
    """How many of the first it takes to reach that size."""
    for count, item in enumerate(items, 1):
        if (size := size - weigh(item)) <= 0:
            return count
    return len(items)


def _weight(job: Job) -> int:
    return JOB_BYTES + len(job.result) + (job.body.length if job.body else len(job.message))
