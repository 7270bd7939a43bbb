"""The rules for names, queues, patterns and tokens.

Each check takes text from a caller or bytes from the wire, and returns the UTF-8 bytes.
"""

import re
import unicodedata
from functools import lru_cache

from router.wire.errors import BadValue
from router.wire.ids import ID_TEXT
from router.wire.limits import MAX_TEXT

DEAD_LETTERS = b"_dead"  # both the pattern and the name of the built-in group

_TEXT = str, bytes
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f]")


def check_name(name: str | bytes, what: str = "name") -> bytes:
    """Check a client's or a group's name."""
    text = _check_text(what, name)
    if ID_TEXT.fullmatch(text):
        raise BadValue(f"the {what} {text!r} looks like an id (SLOT:GENERATION)")
    return text.encode()


def check_queue(queue: str | bytes) -> bytes:
    """It is called for every publish, so it remembers the last few that were good."""
    return (_recall_queue if isinstance(queue, _TEXT) else _check_queue)(queue)


def _check_queue(queue: str | bytes) -> bytes:
    text = _check_words("queue name", queue)
    if "*" in text or ">" in text:
        raise BadValue(f"the queue name {text!r} has a wildcard; only a pattern may have * or >")
    return text.encode()


_recall_queue = lru_cache(maxsize=256)(_check_queue)


def check_pattern(pattern: str | bytes) -> bytes:
    text = _check_words("pattern", pattern)
    words = text.split(".")
    if words[-1] == ">":
        words.pop()
    if any(word != "*" and ("*" in word or ">" in word) for word in words):
        raise BadValue(
            f"the pattern {text!r} misplaces a wildcard: * must be a whole word, as in 'jobs.*', "
            "and > the whole last word, as in 'jobs.>'"
        )
    return text.encode()


def check_token(token: str) -> bytes:
    """Check a token, without the white space that files leave around it. No error quotes it."""
    text = token.strip()
    if not text:
        raise BadValue("the token is empty")
    if not text.isprintable():
        raise BadValue("the token has a line break or another unprintable character inside it")
    if (size := len(text.encode())) > MAX_TEXT:
        raise BadValue(f"the token is {size:,} bytes; the limit is {MAX_TEXT}")
    return text.encode()


def printable(text: str) -> str:
    """Escape whatever could start a new line or steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def searchable(text: str) -> str:
    """Without case and accents, so that `cafe` finds Café."""
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _check_words(what: str, value: str | bytes) -> str:
    text = _check_text(what, value)
    if "" in text.split("."):
        raise BadValue(f"the {what} {text!r} has an empty word; a dot goes between two words")
    if text.startswith("_"):
        raise BadValue(f"the {what} {text!r} starts with _, which is kept for the server")
    return text


def _check_text(what: str, value: str | bytes) -> str:
    if not isinstance(value, _TEXT):
        raise TypeError(f"the {what} must be a str, not {type(value).__name__}")
    try:
        raw = value.encode() if isinstance(value, str) else value
        text = raw.decode()
    except UnicodeError:
        raise BadValue(f"the {what} {value[:60]!r} is not valid UTF-8") from None
    if not 1 <= len(raw) <= MAX_TEXT:
        raise BadValue(
            f"the {what} {text[:60]!r} is {len(raw):,} bytes; it must be 1 to {MAX_TEXT}"
        )
    if _UNPRINTABLE.search(text):
        raise BadValue(f"the {what} {text!r} has a space or a control character")
    return text
