"""Reading a file that SQLite calls damaged, a page at a time.

SQLite cannot get past a damaged header, schema or inner page, though every row is still there.
Our files have a pointer map, which tells the pages in use from the free ones, so this needs none of
those three. A table's rows are known by how many columns they have, and then by their checksums.
"""

import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from router.store.rows import Row
from router.store.schema import BODIES, Table
from router.store.sqlite.folder import FILE, LOG, PAGE_BYTES, Folder

_MAPPED = PAGE_BYTES // 5  # the pages that each page of the pointer map describes, after itself
_IN_A_TREE = 1, 5
_LEAF_OF_A_TABLE = 13
_INNER_INDEX, _LEAF_INDEX = 2, 10  # a table with no rowid is kept as an index is, in pages of both
_MOST_ON_PAGE, _LEAST_ON_PAGE = PAGE_BYTES - 35, (PAGE_BYTES - 12) * 32 // 255 - 23  # of a row
_SIZES = 0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0  # of a value, by its type. Beyond these are blobs
_MIGRATED_BODY = 20  # columns, of which only the first and the last are used
_LOG_HEAD, _FRAME_HEAD = 32, 24
_UNREADABLE = IndexError, ValueError, struct.error


class Wreck:
    """A `dump.Source`. It holds the folder's lock, and writes nothing."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as undo:
            self.read_mark = undo.enter_context(closing(Folder(path))).read_mark
            self._file = undo.enter_context((path / FILE).open("rb"))
            self._count = os.fstat(self._file.fileno()).st_size // PAGE_BYTES
            self._in_log: dict[int, int] = {}  # the pages that are newer there, and where
            with suppress(FileNotFoundError):
                self._log = undo.enter_context((path / LOG).open("rb"))
                self._read_log()
            # By whether their rows have rowids, and by how many columns.
            self._pages: dict[tuple[bool, int], array[int]] = defaultdict(lambda: array("I"))
            for number in self._tree_pages():
                has_rowids = self._page(number)[:1] == _LEAF_OF_A_TABLE.to_bytes()
                for width in {len(values) for values in self._records(number, are_whole=False)}:
                    self._pages[has_rowids, width].append(number)
            self.close = undo.pop_all().close

    def rows(self, table: Table) -> Iterator[Row]:
        times = [index for index, its in enumerate(table.types.values()) if its == "{time}"]
        for width in (len(table.types), *[_MIGRATED_BODY] * (table is BODIES)):
            for number in self._pages[table.key == "id", width]:
                for values in self._records(number, are_whole=True):
                    if len(values) == width and (table.key != "id" or type(values[0]) is int):
                        for index in times:  # a whole number is stored as an integer
                            if isinstance(values[index], int):
                                values[index] = float(values[index])
                        yield (values[0], values[-1]) if table is BODIES else tuple(values)

    def _read_log(self) -> None:
        """As SQLite does: up to the last commit before a frame that fails its checksum."""
        head, pending = self._log.read(_LOG_HEAD), {}
        sums = _add_up(head[:24], (0, 0)) if len(head) == _LOG_HEAD else None
        while sums and len(frame := self._log.read(_FRAME_HEAD + PAGE_BYTES)) > _FRAME_HEAD:
            number, count, salt, *wanted = struct.unpack_from(">II8sII", frame)
            sums = _add_up(frame[:8] + frame[_FRAME_HEAD:], sums)
            if salt != head[16:24] or list(sums) != wanted:
                return
            pending[number] = self._log.tell() - PAGE_BYTES
            if count:
                self._in_log, self._count, pending = self._in_log | pending, count, {}

    def _page(self, number: int) -> bytes:
        if number in self._in_log:
            return os.pread(self._log.fileno(), PAGE_BYTES, self._in_log[number])
        return os.pread(self._file.fileno(), PAGE_BYTES, (number - 1) * PAGE_BYTES)

    def _tree_pages(self) -> Iterator[int]:
        for map_number in range(2, self._count, _MAPPED + 1):
            numbers = range(map_number + 1, self._count + 1)
            kinds = self._page(map_number)[: 5 * _MAPPED : 5]
            yield from (n for n, kind in zip(numbers, kinds, strict=False) if kind in _IN_A_TREE)

    def _records(self, number: int, are_whole: bool) -> Iterator[list[Any]]:
        """Unless they `are_whole`, long values are cut short, which is quicker."""
        page = self._page(number)
        if len(page) == PAGE_BYTES and page[0] in (_LEAF_OF_A_TABLE, _INNER_INDEX, _LEAF_INDEX):
            child = 4 * (page[0] == _INNER_INDEX)  # the bytes of a pointer to one
            count = min(int.from_bytes(page[3:5]), PAGE_BYTES // 2 - 6)
            for at in struct.unpack_from(f">{count}H", page, 8 + child):
                with suppress(*_UNREADABLE):
                    size, at = _varint(page, at + child)
                    id, at = _varint(page, at) if page[0] == _LEAF_OF_A_TABLE else (0, at)
                    values = _values(self._gather(page, at, size, are_whole))
                    yield [id if values[0] is None else values[0], *values[1:]]

    def _gather(self, page: bytes, at: int, size: int, is_whole: bool) -> bytes:
        """A long record goes on in a chain of pages, each beginning with the next one's number."""
        if size <= _MOST_ON_PAGE:
            return page[at : at + size]
        here = _LEAST_ON_PAGE + (size - _LEAST_ON_PAGE) % (PAGE_BYTES - 4)
        here = here if here <= _MOST_ON_PAGE else _LEAST_ON_PAGE
        parts, following = [page[at : at + here]], page[at + here : at + here + 4]
        for _ in range(is_whole * min(self._count, -((here - size) // (PAGE_BYTES - 4)))):
            if number := int.from_bytes(following[:4]):
                parts.append((following := self._page(number))[4:])
        return b"".join(parts)[:size]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index in range(at, at + 8):
        value = value << 7 | data[index] & 0x7F
        if data[index] < 0x80:
            return value, index + 1
    return (value << 8 | data[at + 8]) & 2**63 - 1, at + 9


def _values(record: bytes) -> list[Any]:
    at, type_at = _varint(record, 0)
    types_end, values = at, list[Any]()
    while type_at < types_end:
        type, type_at = _varint(record, type_at)
        size = _SIZES[type] if type < len(_SIZES) else (type - 12) // 2
        data, at = record[at : at + size], at + size
        if type >= len(_SIZES) or not type:
            values.append(data if type else None)
        elif type == 7:
            values.append(struct.unpack(">d", data.ljust(8))[0])
        else:
            values.append(int.from_bytes(data, signed=True) if size else type - 8)
    return values


def _add_up(data: bytes, sums: tuple[int, int]) -> tuple[int, int]:
    """The log's running checksum, in this machine's byte order."""
    first, second = sums
    for one, other in struct.iter_unpack("=II", data[: len(data) & -8]):
        first = (first + one + second) & 0xFFFFFFFF
        second = (second + other + first) & 0xFFFFFFFF
    return first, second
