"""Users' text, made fit to be stored, shown or searched."""

import base64
import unicodedata
from collections.abc import Mapping
from typing import Any

from router.wire.limits import MAX_TEXT, MAX_TRACEBACK

_CUT = b"\n[...]\n"


def cut_text(text: object) -> bytes:
    """As much of a reason or a progress as is kept."""
    return str(text).encode(errors="replace")[:MAX_TEXT].decode(errors="ignore").encode()


def cut_traceback(text: str) -> bytes:
    """Its middle goes, since the start has the first cause, and the end the error itself."""
    whole, half = text.encode(errors="replace"), (MAX_TRACEBACK - len(_CUT)) // 2
    if len(whole) <= MAX_TRACEBACK:
        return whole
    return (whole[:half] + _CUT + whole[-half:]).decode(errors="ignore").encode()


def printable(text: str) -> str:
    """Escape whatever could start a new line or steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def searchable(text: str) -> str:
    """Without case and accents, so that `cafe` finds Café."""
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def as_record(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Bytes that are not UTF-8 go in base64, under a name that ends in `_base64`."""
    record = {}
    for name, value in facts.items():
        try:
            record[name] = value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError:
            record[f"{name}_base64"] = base64.b64encode(value).decode()
    return record
