"""The store's queries. Each reads a bounded amount through an index. Most lay the log over that."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from itertools import accumulate, chain
from typing import NamedTuple

from router.store import sql
from router.store.database import Database
from router.store.log import Log
from router.store.records import (
    BEHIND,
    DAMAGED,
    DEAD,
    DONE,
    FAILURE,
    GONE,
    START,
    SUSPECT,
    Job,
    KeyRow,
    Position,
    Tally,
    digest,
    key_name,
    key_prefix,
    newness,
    pace_name,
    position,
)
from router.store.rows import BLOCK, JobRow, Row, is_sealed, mend, unpack
from router.store.schema import (
    BEHIND_LANE,
    DONE_LANE,
    IS_DEAD,
    IS_IN_PARTITION,
    IS_SOUND,
    JOBS,
    KEYS,
    MAY_BE_ACKED,
    TALLIES,
)

MAX_ROWS = 256  # in one scan
PARTITION_ROWS = 32  # for each partition
BAD_INDEX = "an index does not match its table"

_NOT_ACKED = DAMAGED, DONE, FAILURE, GONE
_ALL = "LIMIT 1000000"  # which is never reached, but keeps PostgreSQL to the plan that is meant
_OUTLINE = "jobs.id, due, turn, CAST(size AS BIGINT), CAST(published_at AS DOUBLE PRECISION)"
# In SQLite, damage can turn a number into text, which is greater than any. So ranges have ends.
_IN_LANE = f"""group_id = a AND lane = b AND (due, turn) > (c, d - {BLOCK}) AND due < 1e18
    AND (due, turn + high - low) > (c, d) ORDER BY due, turn LIMIT {MAX_ROWS}"""
_LETTERS = f"""{IS_DEAD} AND turn > d - {BLOCK} AND turn + high - low > d
    ORDER BY turn LIMIT {MAX_ROWS}"""
_OF_PARTITION = f"{IS_IN_PARTITION} AND group_id = a AND part = b"
_BEHIND = f"""{_OF_PARTITION} AND lane = {BEHIND_LANE} AND turn > c - {BLOCK}
    AND turn + high - low > c ORDER BY turn LIMIT {PARTITION_ROWS}"""
_IN_THE_LINE = f"{_OF_PARTITION} AND lane < {BEHIND_LANE} {_ALL}"
_NEXT_PARTITIONS = f"""
    WITH RECURSIVE found (name, step) AS (
        SELECT ?, 0
        UNION ALL
        SELECT (
            SELECT part FROM jobs WHERE {IS_IN_PARTITION} AND group_id = ? AND part > name
            ORDER BY part LIMIT 1
        ), step + 1 FROM found WHERE name IS NOT NULL AND step < {MAX_ROWS}
    )
    SELECT name FROM found WHERE step > 0 AND name IS NOT NULL
"""
_COUNT_PARTITIONS = f"""
    SELECT part, lane, max(turn), CAST(sum(count) AS BIGINT) FROM (
        SELECT part, lane, turn, count FROM jobs WHERE {IS_IN_PARTITION} AND group_id = ?
        AND (part, lane, turn) > (?, ?, ?) ORDER BY part, lane, turn LIMIT 2000
    ) AS stretch GROUP BY part, lane ORDER BY part, lane
"""
_NEWEST = f"""group_id = a AND lane = b AND (due, turn) < (c, d)
    ORDER BY due DESC, turn DESC LIMIT {MAX_ROWS}"""
_SPANNING = f"block = a AND high >= b AND low <= c AND {IS_SOUND}"
_NUMBERED = f"""group_id = a AND {MAY_BE_ACKED} AND number > b - {BLOCK} AND number <= c
    AND number + high - low >= b AND {IS_SOUND} {_ALL}"""


class Scan(NamedTuple):
    """The next jobs of a lane that are due."""

    group: int | None  # or else, for dead letters, all groups
    lane: int
    after: Position = START
    size: int = 1  # about how many bytes. It gives at least one job
    now: float = math.inf
    partition: bytes = b""

    def select(self, jobs: Iterable[Job]) -> list[Job]:
        """Those that are in its lane, and after its start."""
        priority, state = divmod(self.lane, 16)
        return [
            job
            for job in jobs
            if job.state == state
            and (job.priority == priority or state > SUSPECT)
            and self.partition in (b"", job.partition)
            and position(job) > self.after
        ]


class Unread(NamedTuple):
    due: float
    published_at: float


class Page(NamedTuple):
    jobs: list[Job]
    end: Position  # they are all that the lane has up to here
    unread: Unread | None  # what follows


class _Outline(NamedTuple):
    id: int
    due: float
    turn: int
    size: int
    published_at: float


Name = tuple[bytes, bytes]  # a queue and a key
Named = list[tuple[KeyRow, Job | None]]  # each group's entry for a key, with its unfinished job


class Reads:
    """What it gives is the caller's own. A job's message is empty if its body has not been read."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.log = Log()
        self.bytes_read = 0
        self.damaged: set[int] = set()  # rows that it has met, for the store to deal with
        self.fault = ""  # any other damage

    def scan(self, scan: Scan, with_bodies: bool = True) -> Page:
        where = _LETTERS if scan.group is None else _IN_LANE
        wanted = scan.group or 0, scan.lane, float(scan.after[0]), scan.after[1]
        outlines = sql.select_jobs(self.database, _OUTLINE, where, [wanted])
        chosen, following = _choose(scan, outlines, MAX_ROWS)
        page = self._page(scan, self._by_outline(chosen), self.logged(scan.group), following)
        if with_bodies:
            self.read_bodies(page.jobs)
        return page

    def partitions(self, group: int, scans: Sequence[Scan]) -> list[tuple[list[Job], Page]]:
        """For each one's partition: its jobs in the line, and the next that are behind those."""
        wanted = [(group, scan.partition, scan.after[1]) for scan in scans]
        outlines, jobs, logged = defaultdict(list), defaultdict(list), defaultdict(list)
        for name, *outline in sql.select_jobs(self.database, f"b, {_OUTLINE}", _BEHIND, wanted):
            outlines[name].append(outline)
        chosen = [_choose(scan, outlines[scan.partition], PARTITION_ROWS) for scan in scans]
        behind = self._by_outline([each for some, _ in chosen for each in some])
        for job in chain(behind, self._select(_IN_THE_LINE, wanted)):
            jobs[job.partition].append(job)
        for job in self.logged(group):
            if job.state <= BEHIND:
                logged[job.partition].append(job)
        found = []
        for scan, (_, following) in zip(scans, chosen, strict=True):
            older, newer = jobs[scan.partition], logged[scan.partition]
            in_line = [copy(job) for job in older + newer if job.state < BEHIND]
            found.append((in_line, self._page(scan, older, newer, following)))
        return found

    def partitions_after(self, group: int, after: bytes) -> list[bytes]:
        """The next few that may have jobs."""
        found = self.database.execute(_NEXT_PARTITIONS, (after, group))
        names = {name for (name,) in found if isinstance(name, bytes)}
        names |= {job.partition for job in self.logged(group)}
        return sorted(name for name in names if name > after)[:MAX_ROWS]

    def count_partitions(self, group: int, after: tuple[bytes, int, int]) -> list[Row]:
        """The rows after a partition, a lane and a turn, summed as those three and their jobs."""
        return list(self.database.execute(_COUNT_PARTITIONS, (group, *after)))

    def newest(self, group: int, lane: int, before: Position, size: int) -> Page:
        """Backwards through the rows of a lane. It leaves out the log, so it needs a fold first."""
        found = sql.select_jobs(self.database, _OUTLINE, _NEWEST, [(group, lane, *before)])
        outlines = sorted(_checked(found), key=lambda each: each[1:3], reverse=True)
        chosen = outlines[: 1 + bisect_left(list(accumulate(each.size for each in outlines)), size)]
        jobs = sorted(self._by_outline(chosen), key=lambda job: (job.ended_at, job.number))
        return Page(jobs[::-1], chosen[-1][1:3] if chosen else START, None)

    def by_id(self, ids: Collection[bytes]) -> dict[bytes, list[Job]]:
        """Every group's copy of each."""
        found: dict[bytes, list[Job]] = {id: [] for id in ids}
        for job in self._select(f"{_SPANNING} {_ALL}", _spans(ids)):
            if job.id in found:
                found[job.id].append(job)
        for logged in self.log.changes.jobs.values():
            for id in logged.keys() & found.keys():
                if logged[id].state not in (DAMAGED, GONE):
                    found[id].append(copy(logged[id]))
        return found

    def by_number(self, wanted: Collection[tuple[int, int]]) -> dict[tuple[int, int], Job]:
        """By group and number, those that are not done."""
        numbers, blocks = set(wanted), defaultdict(list)
        for group, number in numbers:
            blocks[group, number // BLOCK].append(number)
        spans = [(group, min(some), max(some)) for (group, _), some in blocks.items()]
        logged = chain.from_iterable(map(self.logged, {group for group, _ in blocks}))
        return {
            (job.group, job.number): copy(job)
            for job in chain(self._select(_NUMBERED, spans), logged)
            if (job.group, job.number) in numbers and job.state not in _NOT_ACKED
        }

    def by_key(self, wanted: Collection[Name]) -> dict[Name, Named]:
        """The keys that some group has an entry for."""
        names = {key_name(*each): each for each in wanted}
        entries: dict[Name, dict[int, KeyRow]] = defaultdict(dict)
        for entry in self.key_rows(names):
            entries[names[entry.name]][entry.group] = entry
        for name, each in names.items():
            for group, job in self.log.with_key(*each).items():
                if newer := next_entry(name, entries[each].pop(group, None), job):
                    entries[each][group] = newer
        unfinished = {it.id for its in entries.values() for it in its.values() if it.state <= DEAD}
        copies = self.by_id(unfinished).values() if unfinished else ()
        jobs = {(job.group, job.id): job for job in chain.from_iterable(copies)}
        return {
            each: [(entry, jobs.get((entry.group, entry.id))) for entry in its.values()]
            for each, its in entries.items()
        }

    def with_key_anywhere(self, key: bytes, most: int) -> set[bytes]:
        """The ids of the jobs that a key names, in any queue. It may give a few others."""
        statement = "SELECT job FROM keys WHERE name > ? AND name < ? ORDER BY name LIMIT ?"
        prefix = key_prefix(key)
        ids = {
            id for (id,) in self.database.execute(statement, (prefix, prefix + b"\xff" * 11, most))
        }
        logged = (job for job in self.logged(None) if job.key == key)
        ids |= {it.id for job in logged for it in self.log.with_key(job.queue, key).values()}
        return {id for id in ids if isinstance(id, bytes) and len(id) == 16}

    def key_rows(self, names: Iterable[bytes]) -> list[KeyRow]:
        statement = f"SELECT {KEYS.columns} FROM keys WHERE name IN ({{}})"
        rows = sql.with_list(self.database, statement, names)
        return [KeyRow(*row[:-1]) for row in rows if is_sealed(row)]

    def paces(self, group: int, partitions: Collection[bytes]) -> dict[bytes, float]:
        """When each last started a job, or 0."""
        names, logged = {pace_name(each): each for each in partitions}, self.log.changes.paces
        stored = {names[it.name]: it.ended_at for it in self.key_rows(names) if it.group == group}
        return {each: logged.get((group, each)) or stored.get(each, 0.0) for each in partitions}

    def tally_rows(self, names: Iterable[bytes]) -> dict[bytes, Tally]:
        statement = f"SELECT {TALLIES.columns} FROM tallies WHERE name IN ({{}})"
        rows = sql.with_list(self.database, statement, names)
        if not all(map(is_sealed, rows)):
            self.fault = "a row of its table `tallies` fails its checksum"
        return {row[0]: Tally(*row[1:-1]) for row in rows if is_sealed(row)}

    def rows_with(self, changed: dict[int, Collection[bytes]]) -> list[JobRow]:
        """The rows that may have older versions of these jobs, which are by group and id."""
        spans = [(*span, group) for group, ids in changed.items() for span in _spans(ids)]
        where = f"{_SPANNING} AND group_id = d AND lane <> {DONE_LANE} {_ALL}"
        return self._sound(sql.select_jobs(self.database, JOBS.columns, where, spans))

    def in_rows(self, ids: Iterable[int]) -> list[Job]:
        """Without the jobs that the log has newer versions of."""
        statement = f"SELECT {JOBS.columns} FROM jobs WHERE id IN ({{}})"
        return self._unpack(sql.with_list(self.database, statement, ids))

    def read_bodies(self, jobs: Iterable[Job]) -> None:
        """Fill in their messages. One whose body is missing or fails its checksum stays empty."""
        wanted = [(job, job.body) for job in jobs if job.body]
        statement = "SELECT id, payloads FROM bodies WHERE id IN ({})"
        rows = sql.with_list(self.database, statement, {body.id for _, body in wanted})
        bodies = {(id, digest(data)): data for id, data in rows if isinstance(data, bytes)}
        for job, body in wanted:
            job.message = bodies.get((body.id, body.digest), b"")[body.start :][: body.length]
        self.bytes_read += sum(map(len, bodies.values()))

    def logged(self, group: int | None) -> Iterable[Job]:
        jobs = self.log.changes.jobs
        if group is None:
            return chain.from_iterable(each.values() for each in jobs.values())
        return jobs.get(group, {}).values()

    def _page(
        self, scan: Scan, older: list[Job], logged: Iterable[Job], following: _Outline | None
    ) -> Page:
        """Rows can overlap, so only the jobs before the `following` one are known to be all."""
        jobs = sorted(scan.select(older) + scan.select(logged), key=position)
        known = bisect_left(jobs, following[1:3], key=position) if following else len(jobs)
        due = bisect_left(jobs, (scan.now, math.inf), hi=known, key=position)
        count = min(due, 1 + bisect_left(list(accumulate(job.size for job in jobs)), scan.size))
        end = position(jobs[count - 1]) if count else scan.after
        upcoming = jobs[count] if count < known else following
        if upcoming and upcoming.due <= scan.now:  # the log may have emptied the rows before it
            end = upcoming.due, upcoming.turn - 1
        unread = Unread(upcoming.due, upcoming.published_at or 0) if upcoming else None
        return Page(list(map(copy, jobs[:count])), end, unread)

    def _select(self, where: str, wanted: Sequence[Row]) -> list[Job]:
        return self._unpack(sql.select_jobs(self.database, JOBS.columns, where, wanted))

    def _by_outline(self, outlines: list[_Outline]) -> list[Job]:
        return self.in_rows(each.id for each in outlines)

    def _unpack(self, rows: list[Row]) -> list[Job]:
        found, logged = list[Job](), self.log.changes.jobs
        for row in self._sound(rows):
            jobs, newer = unpack(row), logged.get(row.group_id)
            found += [job for job in jobs if job.id not in newer] if newer else jobs
        return found

    def _sound(self, rows: list[Row]) -> list[JobRow]:
        sound = []
        for row in {each[0]: JobRow._make(each) for each in rows}.values():
            if (mended := mend(row)) is not row:
                self.damaged.add(row.id)
            if mended:
                sound.append(mended)
                self.bytes_read += len(mended.packed)
        return sound


def next_entry(name: bytes, entry: KeyRow | None, job: Job) -> KeyRow | None:
    """What a group's entry for a key becomes, when a job with that key has changed."""
    if entry and newness(entry.id) > newness(job.id):
        return entry
    if job.state in (DAMAGED, GONE):
        return None
    return KeyRow(
        name, job.group, job.id, int(job.state), float(job.ended_at * (job.state >= DEAD))
    )


def _spans(ids: Iterable[bytes]) -> list[tuple[bytes, int, int]]:
    """Each block that they are in, with the last bytes of its first and its last."""
    ordered, spans, start = sorted(ids), [], 0
    while start < len(ordered):
        block = ordered[start][:15]
        stop = bisect_left(ordered, block + b"\xff\0", start)
        spans.append((block, ordered[start][15], ordered[stop - 1][15]))
        start = stop
    return spans


def _checked(rows: Iterable[Row]) -> list[_Outline]:
    """Whatever is wrong with a damaged one shows when its row is read."""
    return [
        _Outline(id, due, turn, size or 0, published_at)
        if isinstance(due, float) and isinstance(turn, int)
        else _Outline(id, *START, 0, 0)
        for id, due, turn, size, published_at in rows
    ]


def _choose(scan: Scan, rows: Sequence[Row], limit: int) -> tuple[list[_Outline], _Outline | None]:
    """Which rows to read, and the one after them. Those that it has begun already are free."""
    outlines, room = sorted(_checked(rows), key=lambda each: each[1:3]), scan.size
    for count, outline in enumerate(outlines):
        if outline.due > scan.now or room <= 0 or count == limit - 1:
            return outlines[:count], outline
        room -= max(1, outline.size) * (outline[1:3] > scan.after)
    return outlines, None
