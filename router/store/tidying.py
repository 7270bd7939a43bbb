"""What the store does in spare moments, a step at a time: giving room back, and finding damage."""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

from router.store import sql
from router.store.database import Damaged, Database
from router.store.reads import BAD_INDEX
from router.store.records import DEAD, ORPHANS, GroupRow, Totals, state_of
from router.store.rows import ROW_BYTES, JobRow, Row, is_sealed, mend, unpack
from router.store.schema import (
    DAMAGED_LANE,
    DEAD_LANE,
    EXPIRES,
    FAILURE_LANE,
    HAS_ENDED,
    HISTORY_LANES,
    IS_DEAD,
    IS_IN_PARTITION,
    IS_OWED,
    IS_STEP,
    JOBS,
    KEYS,
)
from router.store.tables import SUMMARY, TALLY_BYTES, Edit, Summary

MOST_ROWS, STEP_BYTES = 256, 2**20

# For each index that is checked, the rows that it has, and its columns.
_INDEXED = (
    ("1 = 1", "group_id lane due turn"),
    ("1 = 1", "block group_id high low"),
    (IS_DEAD, "turn"),
    (IS_IN_PARTITION, "group_id part lane turn"),
    (EXPIRES, "expires id"),
    (IS_OWED, "batch is_extra id"),
    (IS_STEP, "awaits batch id"),
)


def _indexed_id(condition: str, columns: str) -> str:
    """Neither way of asking lets the database go to the row by its id."""
    names, its = ", ".join(columns.split()), ", ".join(f"its.{it}" for it in columns.split())
    where = f"({names}) = ({its}) AND id + 0 = its.id"
    if columns.endswith(" id"):
        where = f"({names}) >= ({its}) ORDER BY {names} LIMIT 1"
    found = f"SELECT id FROM jobs WHERE {condition} AND {where}"
    return f"CASE WHEN NOT ({condition}) THEN id ELSE ({found}) END"


# After each row's columns, the ids that the indexes have in its place.
_NEXT_ROWS = f"""
    SELECT {JOBS.columns}, {", ".join(_indexed_id(*each) for each in _INDEXED)}
    FROM jobs AS its WHERE id > ? ORDER BY its.id LIMIT ?
"""
_NEXT_KEYS = f"""
    SELECT {KEYS.columns} FROM keys WHERE (name, group_id) > (?, ?)
    ORDER BY name, group_id LIMIT {MOST_ROWS}
"""
_FIRST_ROW, _FIRST_KEY = -(2**63), (b"", 0)
# In one step.
ROWS, MOST_KEYS, SWEPT_BYTES, EVICTIONS = 512, 2_048, 4 * 2**20, 16

_OLDEST = f"group_id = a AND lane = b AND due < 1e18 ORDER BY due, turn LIMIT {ROWS}"
_OF_GROUP = f"group_id = a AND lane >= b AND lane < c LIMIT {ROWS}"
_KEYS_BETWEEN = "FROM keys WHERE group_id = ? AND ended_at > ? AND ended_at <= ?"


class Forgotten(NamedTuple):
    jobs: int = 0
    results: int = 0
    is_more: bool = False


def expire(edit: Edit, group: GroupRow, now: float) -> bool:
    """Forget the history and the keys that are past the group's `keep`. True if more are."""
    until, totals = now - group.keep, edit.totals_of(group.id)
    if group.id == ORPHANS:
        _forget_batches(edit, until, ROWS)
        return totals.oldest <= until
    rows = _oldest_history(edit, group.id)
    expired = [row for row in rows[: ROWS - 1] if row.due <= until]
    for row in expired:
        edit.delete(row)
    _delete_keys(edit, group.id, 0.0, until)
    first_key = f"SELECT ended_at {_KEYS_BETWEEN} ORDER BY ended_at LIMIT 1"
    oldest_key = sql.value(edit.database, first_key, group.id, 0.0, 1e18) or math.inf
    totals.oldest = min([oldest_key, *(row.due for row in rows[len(expired) :])])
    return totals.oldest <= until


def evict(edit: Edit, limit: int) -> Forgotten:
    """While there is more history than `limit`, the group that has most loses its oldest."""
    jobs = results = 0
    for _ in range(EVICTIONS):
        history = edit.history()
        if (excess := sum(history.values()) - limit) <= 0:
            return Forgotten(jobs, results)
        group, second = heapq.nlargest(2, history, history.__getitem__)
        room = min(excess, max(history[group] - history[second], limit // 64, ROW_BYTES))
        if group == ORPHANS and _forget_batches(edit, math.inf, min(ROWS, room // TALLY_BYTES + 1)):
            continue
        dropped = []
        for row in _oldest_history(edit, group)[:ROWS]:
            if room > 0:
                edit.delete(row)
                dropped.append(row)
                room -= row.size
        if not dropped:  # damage has left its totals too high
            for lane in HISTORY_LANES:
                edit.totals_of(group).lanes.pop(lane, None)
        dropped = [row for row in dropped if row.lane != FAILURE_LANE]
        jobs += sum(row.count for row in dropped)
        results += _count_results(edit, dropped)
        edit.write()
    return Forgotten(jobs, results, is_more=True)


def sweep(edit: Edit, groups: list[int]) -> list[int]:
    """Delete some of what deleted groups had, but for their dead letters. Return those now gone."""
    gone, room = [], SWEPT_BYTES
    for group in groups:
        wanted = (group, 0, DEAD_LANE), (group, DEAD_LANE + 1, 2**31 - 1)
        rows = sql.select_jobs(edit.database, SUMMARY, _OF_GROUP, wanted)
        for row in map(Summary._make, rows):
            if room > 0:
                edit.delete(row)
                room -= row.size + SWEPT_BYTES // ROWS
        if (room := room - _delete_keys(edit, group, -1.0, 1e18) * SWEPT_BYTES // MOST_KEYS) <= 0:
            break
        if letters := edit.totals_of(group).lanes.get(DEAD_LANE):
            count, size = edit.totals_of(ORPHANS).lanes.get(DEAD_LANE, (0, 0))
            edit.totals[ORPHANS].lanes[DEAD_LANE] = count + letters[0], size + letters[1]
        edit.totals[group] = Totals()
        gone.append(group)
    edit.write()
    for table in ("groups", "totals"):
        sql.with_list(edit.database, f"DELETE FROM {table} WHERE id IN ({{}})", gone)
    return gone


def _oldest_history(edit: Edit, group: int) -> list[Summary]:
    """The first ROWS of these are the oldest of all kinds."""
    rows = sql.select_jobs(edit.database, SUMMARY, _OLDEST, [(group, it) for it in HISTORY_LANES])
    return sorted(map(Summary._make, rows), key=lambda row: row.due)


def _forget_batches(edit: Edit, until: float, most: int) -> int:
    """Of those that ended before some time, the oldest. Return how many."""
    statement = f"SELECT name, changed_at FROM tallies WHERE {HAS_ENDED} AND changed_at < 1e18"
    rows = list(edit.database.execute(f"{statement} ORDER BY changed_at LIMIT ?", (most + 1,)))
    names = [name for name, changed_at in rows[:most] if changed_at <= until]
    sql.with_list(edit.database, "DELETE FROM tallies WHERE name IN ({})", names)
    totals = edit.count_ended_batches(-len(names))
    totals.oldest = rows[len(names)][1] if rows[len(names) :] else math.inf
    return len(names)


def _count_results(edit: Edit, rows: list[Summary]) -> int:
    statement = f"SELECT {JOBS.columns} FROM jobs WHERE id IN ({{}})"
    found = sql.with_list(edit.database, statement, [row.id for row in rows])
    sound = filter(None, (mend(JobRow._make(row)) for row in found))
    return sum(
        bool(job.result or (job.body and not job.has_payload))
        for row in sound
        for job in unpack(row)
    )


def _delete_keys(edit: Edit, group: int, after: float, until: float) -> int:
    """Some of those that ended between two times, oldest first. Return how many."""
    statement = f"SELECT name {_KEYS_BETWEEN} ORDER BY ended_at LIMIT {MOST_KEYS}"
    values = group, after, until
    count = sql.value(edit.database, f"SELECT count(*) FROM ({statement}) AS oldest", *values)
    if count:
        delete = f"DELETE FROM keys WHERE group_id + 0 = ? AND name IN ({statement})"
        edit.database.execute(delete, (group, *values))
        totals = edit.totals_of(group)
        totals.keys = max(0, totals.keys - count)
    return int(count)


class Scrub:
    """It goes through all the jobs and the keys, and starts over when it reaches the end.

    A row is checked whenever it is read. But one whose group, lane or due time is damaged, in the
    table or in an index, may never be read.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._after_row, self._rows = _FIRST_ROW, 32
        self._after_key: Row | None = _FIRST_KEY  # None once one is damaged
        self.is_first_round = True

    def check_jobs(self) -> list[int]:
        """Return the ids of the next rows that are damaged. Raises Damaged for an index."""
        found = list(self._database.execute(_NEXT_ROWS, (self._after_row, self._rows)))
        damaged, size, width = [], 1, len(JOBS.types)
        for each in found:
            row = JobRow._make(each[:width])
            if is_sealed(row):
                size += len(row.packed)
                if set(each[width:]) != {row.id}:
                    raise Damaged(BAD_INDEX)
            elif row.lane != DAMAGED_LANE:
                damaged.append(row.id)
        is_more = len(found) == self._rows
        self.is_first_round &= is_more
        self._after_row = found[-1][0] if is_more else _FIRST_ROW
        self._rows = max(16, min(MOST_ROWS, STEP_BYTES * len(found) // size))
        return damaged

    def check_keys(self) -> str:
        """Return what is damaged, if one of the next keys is."""
        if self._after_key is None:
            return ""
        found = list(self._database.execute(_NEXT_KEYS, self._after_key))
        if not all(map(is_sealed, found)):
            self._after_key = None
            return "a row of its table `keys` fails its checksum"
        self._after_key = found[-1][:2] if len(found) == MOST_ROWS else _FIRST_KEY
        return ""


def set_aside(edit: Edit, ids: Iterable[int]) -> list[Summary]:
    """Mend those rows whose jobs are sound, and take the others out of use. Return the others."""
    statement = f"SELECT {JOBS.columns}, {SUMMARY} FROM jobs WHERE id IN ({{}})"
    lost, width = [], len(JOBS.types)
    for found in sql.with_list(edit.database, statement, ids):
        row, summary = JobRow._make(found[:width]), Summary._make(found[width:])
        if mended := mend(row):
            sql.put(edit.database, JOBS, [mended])
        elif state_of(summary.lane) > DEAD:  # it is only history
            edit.delete(summary)
        else:
            edit.count(summary, -1)
            update = f"UPDATE jobs SET lane = {DAMAGED_LANE}, part = ? WHERE id = ?"
            edit.database.execute(update, (b"", row.id))
            lost.append(summary)
    return lost
