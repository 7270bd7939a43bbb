"""Looking for damage that no other read would meet, and dealing with the rows that have it.

A row is checked whenever it is read. But one whose group, lane or due time is damaged, in the
table or in an index, may never be read.
"""

from collections.abc import Iterable

from router.store import sql
from router.store.database import Damaged, Database
from router.store.reads import BAD_INDEX
from router.store.records import DEAD, state_of
from router.store.rows import JobRow, Row, is_sealed, mend
from router.store.schema import DAMAGED_LANE, IS_DEAD, IS_IN_PARTITION, JOBS, KEYS
from router.store.tables import SUMMARY, Edit, Summary

MOST_ROWS, STEP_BYTES = 256, 2**20

# After each row's columns, the ids that the indexes have in its place.
_NEXT_ROWS = f"""
    SELECT {JOBS.columns}, (
        SELECT id FROM jobs WHERE group_id = its.group_id AND lane = its.lane AND due = its.due
            AND turn = its.turn AND id + 0 = its.id
    ), (
        SELECT id FROM jobs WHERE block = its.block AND group_id = its.group_id
            AND high = its.high AND low = its.low AND id + 0 = its.id
    ), CASE WHEN NOT ({IS_DEAD}) THEN id ELSE (
        SELECT id FROM jobs WHERE {IS_DEAD} AND turn = its.turn AND id + 0 = its.id
    ) END, CASE WHEN NOT ({IS_IN_PARTITION}) THEN id ELSE (
        SELECT id FROM jobs WHERE {IS_IN_PARTITION} AND group_id = its.group_id
            AND part = its.part AND lane = its.lane AND turn = its.turn AND id + 0 = its.id
    ) END
    FROM jobs AS its WHERE id > ? ORDER BY its.id LIMIT ?
"""
_NEXT_KEYS = f"""
    SELECT {KEYS.columns} FROM keys WHERE (name, group_id) > (?, ?)
    ORDER BY name, group_id LIMIT {MOST_ROWS}
"""
_FIRST_ROW, _FIRST_KEY = -(2**63), (b"", 0)


class Scrub:
    """It goes through all the jobs and the keys, and starts over when it reaches the end."""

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
