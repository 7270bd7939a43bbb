"""Giving room back, a step at a time."""

import heapq
import math
from typing import NamedTuple

from router.store import sql
from router.store.records import ORPHANS, GroupRow, Totals
from router.store.rows import ROW_BYTES, JobRow, mend, unpack
from router.store.schema import DEAD_LANE, HISTORY_LANES, JOBS
from router.store.tables import SUMMARY, Edit, Summary

# In one step.
ROWS, KEYS, SWEPT_BYTES, EVICTIONS = 512, 2_048, 4 * 2**20, 16

_OLDEST = f"group_id = a AND lane = b AND due < 1e18 ORDER BY due, turn LIMIT {ROWS}"
_OF_GROUP = f"group_id = a AND lane >= b AND lane < c LIMIT {ROWS}"
_KEYS_BETWEEN = "FROM keys WHERE group_id = ? AND ended_at > ? AND ended_at <= ?"


class Dropped(NamedTuple):
    jobs: int = 0
    results: int = 0
    is_more: bool = False


def expire(edit: Edit, group: GroupRow, now: float) -> bool:
    """Forget the history and the keys that are past the group's `keep`. True if more are."""
    until, totals = now - group.keep, edit.totals_of(group.id)
    rows = _oldest_history(edit, group.id)
    expired = [row for row in rows[: ROWS - 1] if row.due <= until]
    for row in expired:
        edit.delete(row)
    _delete_keys(edit, group.id, 0.0, until)
    first_key = f"SELECT ended_at {_KEYS_BETWEEN} ORDER BY ended_at LIMIT 1"
    oldest_key = sql.value(edit.database, first_key, group.id, 0.0, 1e18) or math.inf
    totals.oldest = min([oldest_key, *(row.due for row in rows[len(expired) :])])
    return totals.oldest <= until


def evict(edit: Edit, limit: int) -> Dropped:
    """While there is more history than `limit`, the group that has most loses its oldest."""
    jobs = results = 0
    for _ in range(EVICTIONS):
        history = edit.history()
        if (excess := sum(history.values()) - limit) <= 0:
            return Dropped(jobs, results)
        group, second = heapq.nlargest(2, history, history.__getitem__)
        room = min(excess, max(history[group] - history[second], limit // 64, ROW_BYTES))
        dropped = []
        for row in _oldest_history(edit, group)[:ROWS]:
            if room > 0:
                edit.delete(row)
                dropped.append(row)
                room -= row.size
        if not dropped:  # damage has left its totals too high
            for lane in HISTORY_LANES:
                edit.totals_of(group).lanes.pop(lane, None)
        jobs += sum(row.count for row in dropped)
        results += _count_results(edit, dropped)
        edit.write()
    return Dropped(jobs, results, is_more=True)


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
        if (room := room - _delete_keys(edit, group, -1.0, 1e18) * SWEPT_BYTES // KEYS) <= 0:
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
    """The first ROWS of these are the oldest of both kinds."""
    rows = sql.select_jobs(edit.database, SUMMARY, _OLDEST, [(group, it) for it in HISTORY_LANES])
    return sorted(map(Summary._make, rows), key=lambda row: row.due)


def _count_results(edit: Edit, rows: list[Summary]) -> int:
    statement = f"SELECT {JOBS.columns} FROM jobs WHERE id IN ({{}})"
    found = sql.with_list(edit.database, statement, [row.id for row in rows])
    sound = filter(None, (mend(JobRow._make(row)) for row in found))
    return sum(bool(job.message or job.body) for row in sound for job in unpack(row))


def _delete_keys(edit: Edit, group: int, after: float, until: float) -> int:
    """Some of those that ended between two times, oldest first. Return how many."""
    statement = f"SELECT name {_KEYS_BETWEEN} ORDER BY ended_at LIMIT {KEYS}"
    values = group, after, until
    count = sql.value(edit.database, f"SELECT count(*) FROM ({statement}) AS oldest", *values)
    if count:
        delete = f"DELETE FROM keys WHERE group_id + 0 = ? AND name IN ({statement})"
        edit.database.execute(delete, (group, *values))
        totals = edit.totals_of(group)
        totals.keys = max(0, totals.keys - count)
    return int(count)
