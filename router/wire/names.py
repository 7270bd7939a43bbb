"""The rules for names, queues, patterns and tokens.

Each check takes text from a caller or bytes from the wire, and returns the UTF-8 bytes.
"""

import re
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from router.wire.errors import BadValue
from router.wire.ids import ID_TEXT
from router.wire.limits import MAX_TEXT

DEAD_LETTERS = b"_dead"  # both the pattern and the name of the built-in group

_TEXT = str, bytes
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Wanted(NamedTuple):
    """A job by its id, or else by its queue and its key."""

    id: int = 0
    queue: bytes = b""
    key: bytes = b""

    @classmethod
    def read(cls, id: str | None, queue: str | None, key: str | None) -> "Wanted":
        if id is not None and queue is key is None:
            return cls(check_job_id(id))
        if id is not None or queue is None or key is None:
            raise BadValue("name a job by its id, or else by both its queue and its key")
        return cls(0, check_queue(queue), check_label(key, "key"))


def check_name(name: str | bytes, what: str = "name") -> bytes:
    """Check a client's or a group's name."""
    text = _check_text(what, name)
    if ID_TEXT.fullmatch(text):
        raise BadValue(f"the {what} {text!r} looks like an id (SLOT:GENERATION)")
    return text.encode()


def check_queue(queue: str | bytes) -> bytes:
    """It is called for every publish, so it remembers the last few that were good."""
    return (_recall_queue if isinstance(queue, _TEXT) else _check_queue)(queue)


def check_batch(name: str | bytes) -> bytes:
    return _check_queue(name, "batch name")


def _check_queue(queue: str | bytes, what: str = "queue name") -> bytes:
    text = _check_words(what, queue)
    if "*" in text or ">" in text:
        raise BadValue(f"the {what} {text!r} has a wildcard; only a pattern may have * or >")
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


def check_label(label: str | bytes, what: str) -> bytes:
    """Check a key, a partition or a schedule's name. These are the user's data, spaces and all."""
    return _check_text(what, label, _CONTROL).encode()


def check_job_id(id: str) -> int:
    if not isinstance(id, str):
        raise TypeError(f"a job's id must be a str, not {type(id).__name__}")
    if not re.fullmatch("[0-9a-fA-F]{32}", id.strip()):
        raise BadValue(f"{id!r:.60} is not a job's id, which is 32 hexadecimal digits")
    return int(id, 16)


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


def hash_token(token: bytes) -> str:
    return f"sha256:{sha256(token).hexdigest()}"


def _check_words(what: str, value: str | bytes) -> str:
    text = _check_text(what, value)
    if "" in text.split("."):
        raise BadValue(f"the {what} {text!r} has an empty word; a dot goes between two words")
    if text.startswith("_"):
        raise BadValue(f"the {what} {text!r} starts with _, which is kept for the server")
    return text


def _check_text(what: str, value: str | bytes, banned: re.Pattern[str] = _UNPRINTABLE) -> str:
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
    if banned.search(text):
        space = "a space or " * (banned is _UNPRINTABLE)
        raise BadValue(f"the {what} {text!r} has {space}a control character")
    return text
