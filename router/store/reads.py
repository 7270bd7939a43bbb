"""The store's queries. Each reads a bounded amount, through an index."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from router.store.database import POSTGRES, SQLITE, Damaged, Database
from router.store.queries import Lanes
from router.store.records import (
    DEAD_LANE,
    HAS_KEYS,
    HAS_RESULT,
    HISTORY,
    LOW_HALF,
    NO_BODY,
    Found,
    GroupRow,
    Position,
    ReceiptRow,
    ScheduleRow,
    State,
    Unread,
    digest,
    key_name,
)
from router.store.rows import Row, decode_job, guess_job, is_sealed, is_sound_key
from router.store.schema import (
    BODIES,
    GROUPS,
    IS_DEAD,
    IS_DELAYED,
    IS_IN_PARTITION,
    JOBS,
    KEYS,
    MAY_BE_ACKED,
    RECEIPTS,
    SCHEDULES,
    Table,
)
from router.wire.limits import MAX_BATCH, MAX_NUMBER

MAX_ROWS = 256  # in one read
MAX_BODY_BYTES = 4 * 2**20  # likewise. A whole body is read for any of its jobs, for its checksum
MAX_KEY_BYTES = 2**20  # of rows, in one search for keys
MAX_HISTORY_ROWS = 64
MAX_COUNTED = 2_000  # rows in one count

BAD_INDEX = "an index does not match its table"

# A damaged count is left out, since its sum could be any size.
_SUM_OF_JOBS = f"sum(CASE WHEN remaining BETWEEN 1 AND {MAX_BATCH} THEN remaining ELSE 0 END)"
# In SQLite, damage can turn a number into text, which is greater than any. So ranges have ends.
_OUTLINE = (
    "SELECT due, turn, CAST(published_at AS DOUBLE PRECISION), CAST(size AS BIGINT), body, "
    "CAST(body_size AS BIGINT) FROM jobs"
)
_LANE = (
    f"{_OUTLINE} WHERE group_id = ? AND lane = ? AND (due, turn) > (?, ?) "
    f"AND due < 1e18 AND turn < ? ORDER BY due, turn LIMIT {MAX_ROWS + 1}"
)
_LANE_BACKWARDS = (
    f"{_OUTLINE} WHERE group_id = ? AND lane = ? AND (due, turn) < (?, ?) "
    f"ORDER BY due DESC, turn DESC LIMIT {MAX_ROWS}"
)
_LETTERS = f"{_OUTLINE} WHERE {IS_DEAD} AND turn >= ? ORDER BY turn LIMIT {MAX_ROWS}"
_NUMBERED = (
    f"SELECT {JOBS.columns} FROM jobs WHERE group_id = ? AND first > ? AND first < ? "
    f"AND first + count > ? AND {MAY_BE_ACKED} AND state <> {State.DAMAGED}"
)
_SPANNING = (
    f"SELECT id FROM jobs WHERE first_id <= ? AND first_id > ? AND end_id > ? "
    f"AND state <> {State.DAMAGED}"
)
_DELAYED = f"FROM jobs WHERE group_id = ? AND {IS_DELAYED} AND due > ? AND due < 1e18"
# It steps from each lane to the next that has a job, so it reads no more rows than it gives.
_FIRST_OF_EACH_LANE = f"""
    WITH RECURSIVE lanes (group_id, lane, step) AS (
        SELECT id, -1, 0 FROM groups
        WHERE id BETWEEN ? AND ? AND (size > 0 OR history > 0 OR dead > 0)
        UNION ALL
        SELECT group_id, (
            SELECT min(lane) FROM jobs WHERE jobs.group_id = lanes.group_id AND lane > lanes.lane
        ), step + 1 FROM lanes WHERE lane < {DEAD_LANE} AND step <= {DEAD_LANE}
    )
    SELECT group_id, lane, {{due}}, {{published_at}} FROM lanes WHERE lane BETWEEN 0 AND {DEAD_LANE}
""".format_map(
    {
        column: f"""(
            SELECT CAST({column} AS DOUBLE PRECISION) FROM jobs
            WHERE jobs.group_id = lanes.group_id AND jobs.lane = lanes.lane
            ORDER BY jobs.due, turn LIMIT 1
        )"""
        for column in ("due", "published_at")
    }
)
_IN_PARTITIONS = f"FROM jobs WHERE {IS_IN_PARTITION} AND group_id = ?"
_LINE_STATES = ", ".join(str(state) for state in State if State.NEW < state < State.BEHIND)
_IN_THE_LINE = (
    f"SELECT part, {_SUM_OF_JOBS} {_IN_PARTITIONS} AND state IN ({_LINE_STATES}) "
    "AND part IN ({}) GROUP BY part"
)
_BEHIND = f"{_IN_PARTITIONS} AND state = {State.BEHIND}"
_FIRST_BEHIND = f"""
    WITH wanted (name) AS (VALUES {{}})
    SELECT its.id FROM wanted CROSS JOIN {{}} ORDER BY its.first LIMIT {MAX_ROWS}
"""
_OF_EACH = f"{_BEHIND} AND part = name ORDER BY first LIMIT ?"
_EACH_WANTED = {
    SQLITE: f"jobs AS its ON its.id IN (SELECT id {_OF_EACH})",
    POSTGRES: f"LATERAL (SELECT id, first {_OF_EACH}) AS its",
}
_COUNT_BEHIND = f"""
    SELECT part, CAST({_SUM_OF_JOBS} AS BIGINT), max(first) FROM (
        SELECT part, first, remaining {_BEHIND} AND (part, first) > (?, ?)
        ORDER BY part, first LIMIT {MAX_COUNTED}
    ) AS stretch GROUP BY part ORDER BY part
"""
_NEXT_PARTITIONS = f"""
    WITH RECURSIVE found (name, step) AS (
        SELECT (SELECT part {_BEHIND} AND part > ? ORDER BY part LIMIT 1), 1
        UNION ALL
        SELECT (SELECT part {_BEHIND} AND part > name ORDER BY part LIMIT 1), step + 1 FROM found
        WHERE name IS NOT NULL AND step < {MAX_ROWS}
    )
    SELECT name FROM found WHERE name IS NOT NULL
"""


class Reads:
    """`queries.Reader` says what most of the public methods mean."""

    def __init__(self, database: Database) -> None:
        self._execute, self._each_wanted = database.execute, _EACH_WANTED[database.dialect]
        self.bytes_read = 0

    def groups(self) -> list[GroupRow]:
        return [GroupRow(*row) for row in self._all_of(GROUPS)]

    def schedules(self) -> list[ScheduleRow]:
        return [ScheduleRow(*row) for row in self._all_of(SCHEDULES)]

    def receipts(self) -> list[ReceiptRow]:
        """One that is damaged is left out. At worst, its publish is stored twice."""
        rows = self._execute(f"SELECT {RECEIPTS.columns} FROM receipts")
        return [ReceiptRow(*row[:-1]) for row in rows if is_sealed(row)]

    def lanes(self, group_id: int = 0) -> Lanes:
        lanes: Lanes = defaultdict(dict)
        among = group_id, group_id or 2**63 - 1
        for id, lane, due, published_at in self._execute(_FIRST_OF_EACH_LANE, among):
            lanes[id][int(lane)] = Unread(due or 0.0, published_at or 0.0)
        return lanes

    def read_lane(
        self,
        group_id: int,
        lane: int,
        after: Position,
        now: float,
        size: int,
        end_id: int = 2**63 - 1,
        with_payloads: bool = True,
    ) -> tuple[list[Found], Unread | None]:
        outline = self._execute(_LANE, (group_id, lane, *after, end_id))
        found, unread = self._first_of(outline, after, now, size)
        if any((row.group_id, row.lane) != (group_id, lane) for row, _, _ in found):
            raise Damaged(BAD_INDEX)
        return self.with_payloads(found) if with_payloads else found, unread

    def read_letters(self, first_id: int, size: int) -> list[Found]:
        outline = self._execute(_LETTERS, (first_id,))
        found, _ = self._first_of(outline, (0, first_id - 1), math.inf, size)
        if any(row.state != State.DEAD for row, _, _ in found):
            raise Damaged(BAD_INDEX)
        return self.with_payloads(found)

    def find(self, group_id: int, numbers: range) -> list[Found]:
        first, stop = numbers.start, numbers.stop
        rows = self._execute(_NUMBERED, (group_id, first - MAX_BATCH, stop, first))
        return [decode_job(row) for row in rows if is_sealed(row)]

    def find_job(self, id: int) -> list[Found]:
        found = self._spanning(id & LOW_HALF, {})
        return [each for each in found if each.row.envelope.id >> 64 == id >> 64]

    def find_keys(self, queue: bytes, keys: Sequence[bytes]) -> list[tuple[int, list[Found]]]:
        names = [key_name(queue, key) for key in keys]
        statement = f"SELECT {KEYS.columns} FROM keys WHERE name IN ({{}})"
        ids = {row[1]: row[0] for row in self._with_list(statement, names) if is_sound_key(row)}
        found, read, limit = list[tuple[int, list[Found]]](), dict[int, Found](), self.bytes_read
        for name in names:
            id = ids.get(name, 0)
            found.append((id, self._spanning(id, read) if id else []))
            if len(read) >= MAX_ROWS or self.bytes_read - limit >= MAX_KEY_BYTES:
                break
        return found

    def has_any_key(self, names: Collection[bytes]) -> bool:
        return bool(list(self._with_list("SELECT 1 FROM keys WHERE name IN ({}) LIMIT 1", names)))

    def find_key_anywhere(self, key: bytes, most: int) -> list[tuple[int, list[Found]]]:
        statement = "SELECT id FROM keys WHERE name > ? AND name < ? ORDER BY name LIMIT ?"
        ids = self._execute(statement, (key_name(b"", key), key_name(b"\xff", key), most))
        return [(id, self._spanning(id, {})) for (id,) in list(ids)]

    def read_rows(self, ids: Sequence[int], size: int) -> list[Found]:
        found = []
        for id in ids[:MAX_ROWS]:
            if size > 0 and (row := self._by_id(JOBS, [id]).get(id)) and is_sealed(row):
                found.append(decode_job(row))
                size -= found[-1].row.body.size
        return self.with_payloads(found)

    def read_history(self, group_id: int, state: int, before: Position, size: int) -> list[Found]:
        lanes = [state | kind for kind in (0, HAS_KEYS, HAS_RESULT, HAS_KEYS | HAS_RESULT)]
        outlines = (self._execute(_LANE_BACKWARDS, (group_id, lane, *before)) for lane in lanes)
        newest = sorted((row[:2] for outline in outlines for row in outline), reverse=True)
        return self.read_rows([id for _, id in newest[:MAX_HISTORY_ROWS]], size)

    def newest_letters(self, group_id: int) -> list[Found]:
        outline = self._execute(_LANE_BACKWARDS, (group_id, DEAD_LANE, 1e18, 0))
        rows = self._by_id(JOBS, [row[1] for row in outline]).values()
        return [decode_job(row) for row in rows if is_sealed(row)]

    def count_behind(self, group_id: int, after: tuple[bytes, int]) -> list[tuple[bytes, int, int]]:
        return list(self._execute(_COUNT_BEHIND, (group_id, *after)))

    def read_behind(
        self, group_id: int, partitions: Sequence[bytes], limit: int
    ) -> tuple[dict[bytes, int], list[Found], bool]:
        in_line = dict(self._with_list(_IN_THE_LINE, partitions, group_id))
        lacking = {name: limit - int(in_line.get(name, 0)) for name in partitions}
        ids: list[int] = []
        for count in {count for count in lacking.values() if count > 0}:
            names = _padded([name for name in partitions if lacking[name] == count], b"")
            statement = _FIRST_BEHIND.format(", ".join(["(?)"] * len(names)), self._each_wanted)
            if len(ids) < MAX_ROWS:
                ids += [id for (id,) in self._execute(statement, (*names, group_id, count))]
        rows = self._by_id(JOBS, ids)
        found = [decode_job(row) if is_sealed(row) else guess_job(row) for row in rows.values()]
        return lacking, sorted(found, key=lambda each: each.row.first), len(ids) >= MAX_ROWS

    def partitions_behind(self, group_id: int, after: bytes) -> list[bytes]:
        found = self._execute(_NEXT_PARTITIONS, (group_id, after, group_id))
        return [name for (name,) in found if isinstance(name, bytes) and name > after]

    def count_due(self, group_id: int, after: float, now: float) -> tuple[int, float, float]:
        nth = f"SELECT due {_DELAYED} ORDER BY due LIMIT 1 OFFSET ?"
        until = min(now, self.value(nth, group_id, after, MAX_COUNTED) or math.inf)
        between = sorted((after, until))  # the clock may have been put back
        count = self.value(f"SELECT {_SUM_OF_JOBS} {_DELAYED} AND due <= ?", group_id, *between)
        return int(count or 0), until, self.value(nth, group_id, until, 0) or math.inf

    def with_payloads(self, found: list[Found], only_results: bool = False) -> list[Found]:
        """A row whose body is missing, fails its checksum or is not wanted gets None."""
        if only_results:
            found = [
                each if each.row.state in HISTORY else Found(*each[:2], None) for each in found
            ]
        wanted = {row.body for row, _, payloads in found if payloads is not None} - {NO_BODY}
        stored = self._by_id(BODIES, {body.id for body in wanted})
        sound = {NO_BODY: b""}
        for body in wanted:
            payloads = stored.get(body.id, (None,))[-1]
            if isinstance(payloads, bytes) and digest(payloads) == body.digest:
                sound[body] = payloads
                self.bytes_read += body.size
        return [
            Found(row, bits, whole and whole[row.offset : row.offset + sum(row.lengths)])
            for row, bits, payloads in found
            for whole in [None if payloads is None else sound.get(row.body)]
        ]

    def value(self, statement: str, *values: Any) -> Any:
        """The one value that a statement gives, or None if it gives no row."""
        rows = list(self._execute(statement, values))
        return rows[0][0] if rows else None

    def _first_of(
        self, outline: Iterable[Row], after: Position, now: float, size: int
    ) -> tuple[list[Found], Unread | None]:
        """The rows are fetched by id, so that a damaged index cannot make a sound one look bad."""
        positions, bodies, room, unread = [after], set(), MAX_BODY_BYTES, None
        for due, id, published_at, its_size, body, body_size in outline:
            if not (isinstance(due, float) and isinstance(id, int) and (due, id) > positions[-1]):
                raise Damaged(BAD_INDEX)
            if due > now or min(size, room) <= 0 or len(positions) > MAX_ROWS:
                unread = Unread(due, published_at or 0.0)
                break
            size, room = size - (its_size or 0), room - ((body not in bodies and body_size) or 0)
            positions.append((due, id))
            bodies.add(body)
        rows = self._by_id(JOBS, [id for _, id in positions[1:]])
        in_order = [rows[id] for _, id in positions[1:] if id in rows]
        found = [decode_job(row) if is_sealed(row) else guess_job(row) for row in in_order]
        if [row.position for row, _, _ in found] != positions[1:]:
            raise Damaged(BAD_INDEX)
        return found, unread

    def _all_of(self, table: Table) -> list[Row]:
        """Without their checksums."""
        rows = list(self._execute(f"SELECT {table.columns} FROM {table.name}"))
        for row in rows:
            if not is_sealed(row):
                raise Damaged(f"row {row[0]} of its table `{table.name}` fails its checksum")
        return [row[:-1] for row in rows]

    def _spanning(self, low: int, read: dict[int, Found]) -> list[Found]:
        """The rows that span a job, by the low half of its id. `read` has those that were read."""
        if low > MAX_NUMBER:
            return []
        ids = [id for (id,) in self._execute(_SPANNING, (low, low - MAX_BATCH, low))]
        for id, row in self._by_id(JOBS, [id for id in ids if id not in read]).items():
            if is_sealed(row):
                read[id] = found = decode_job(row)
                self.bytes_read += found.row.size - sum(found.row.lengths)
        return [read[id] for id in ids if id in read]

    def _by_id(self, table: Table, ids: Collection[int]) -> dict[int, Row]:
        statement = f"SELECT {table.columns} FROM {table.name} WHERE id IN ({{}})"
        return {row[0]: row for row in self._with_list(statement, ids)}

    def _with_list(self, statement: str, items: Collection[Any], *before: Any) -> Iterable[Any]:
        """Run it with the items in place of its `{}`."""
        if not items:
            return ()
        padded = _padded(items, next(iter(items)))
        return self._execute(statement.format(", ".join("?" * len(padded))), (*before, *padded))


def _padded(items: Collection[Any], filler: object) -> list[Any]:
    """To a power of two, so that few statements have to be prepared."""
    return [*items, *[filler] * ((1 << (len(items) - 1).bit_length()) - len(items))]
