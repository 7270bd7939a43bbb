"""Which rows of a long table are wanted."""

from dataclasses import dataclass

from router.wire.limits import MAX_NUMBER
from router.wire.text import searchable

MAX_ROWS = 200
MAX_WORDS = 12


@dataclass(frozen=True, kw_only=True)
class Query:
    """Pages count from 1."""

    page: int = 1
    filter: str = ""
    unused: bool = True  # whether to list slots that never had a connection
    queue_page: int = 1
    queue_filter: str = ""
    by_name: bool = False  # so that rows keep their places; or else the largest backlog is first
    rows: int = 100


def paging(matching: int, page: int, rows: int) -> tuple[dict[str, int], slice]:
    """What to tell the reader, and which rows are on the page."""
    rows = max(0, min(rows, MAX_ROWS))
    pages = max(1, -(-matching // rows)) if rows else 1
    page = max(1, min(page, pages))
    wanted = slice((page - 1) * rows, page * rows)
    return {"matching": matching, "page": page, "pages": pages}, wanted


def read_number(place: str) -> int:
    """A part of the place that a step through the store gave. Raises ValueError."""
    if not (place.isdecimal() and len(place) <= 19 and int(place) <= MAX_NUMBER):
        raise ValueError("the place is not one that the server gave")
    return int(place)


def words_of(filter: str) -> list[str]:
    """A row must match them all. What is pasted may end where something cut it short."""
    return searchable(filter.partition("…")[0]).split()[:MAX_WORDS]
