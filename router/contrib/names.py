"""Fitting a framework's names into ours."""

from functools import lru_cache
from urllib.parse import quote

MAX_WINDOW = 4_096
MAX_DELAY = 365 * 86_400


@lru_cache(maxsize=256)
def word(text: str) -> str:
    """Any text as one word of a queue's name. Different texts give different words."""
    return quote(text, safe="@").replace(".", "%2E") or "%"
