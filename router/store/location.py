"""Which store `--store` means."""

import os
from pathlib import Path

import platformdirs

from router.store.sqlite import TEMPORARY, SqliteDatabase
from router.store.store import Store


def open_store(given: str | os.PathLike[str] | None, port: int) -> Store:
    """`port` is the one that was asked for. With 0, no later start could find the store again."""
    text = "" if given is None else os.fspath(given).strip()
    if "://" in text:  # it is not quoted, since it may hold a password
        raise ValueError(f"the store must be a folder or {TEMPORARY!r}, not a URL")
    if text.lower() == TEMPORARY or not (text or port):
        return Store(SqliteDatabase(None))
    folder = text or platformdirs.user_state_path("slot-router") / str(port)
    return Store(SqliteDatabase(Path(os.path.expanduser(folder)).absolute()))
