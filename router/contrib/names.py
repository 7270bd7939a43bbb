"""Fitting a framework's names, numbers and errors into ours."""

from functools import lru_cache
from hashlib import sha256
from urllib.parse import quote

MAX_WINDOW = 4_096
MAX_PRIORITY = 9
MAX_DELAY = 365 * 86_400
MAX_WORD = 100  # characters. A queue's name has room for two such words, and a prefix
KEPT = 40  # of a longer one, before its digest, so that people can recognise it


@lru_cache(maxsize=256)
def word(text: str) -> str:
    """Any text as one word of a queue's name. Different texts give different words."""
    full = quote(text, safe="@").replace(".", "%2E") or "%"
    return full if len(full) <= MAX_WORD else f"{full[:KEPT]}%%{digest(text)}"


def priority(theirs: int | None) -> int:
    """The nearest one that the router has."""
    return min(max(int(theirs or 0), 0), MAX_PRIORITY)


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
