"""Hello, and the questions that a client may ask about the server."""

import hmac
import json
from collections.abc import Callable
from itertools import islice
from typing import Any

from router.core.agenda import PASS_EFFORT, Agenda
from router.core.connection import Connection
from router.core.ledger import Cause
from router.core.settings import Settings
from router.core.slots import Directory, SlotTable
from router.wire import frames, limits
from router.wire.frames import Malformed, Status
from router.wire.names import check_name, check_token

PEERS_PER_ANSWER = 100


class Dismissed(Exception):
    """A Hello was refused, which ends the connection."""

    def __init__(self, cause: Cause, why: str) -> None:
        super().__init__(why)
        self.cause = cause


class Greeting:
    """A handler for each frame, named after it."""

    def __init__(
        self, settings: Settings, slots: SlotTable, directory: Directory, agenda: Agenda
    ) -> None:
        self._slots, self._directory, self._agenda = slots, directory, agenda
        self._token = check_token(settings.token) if settings.token else None
        self.summary: Callable[[], dict[str, Any]] = dict  # what Stats is answered with
        self._limits = json.dumps(
            {
                "version": frames.VERSION,
                "max_payload": limits.MAX_PAYLOAD,
                "max_batch": limits.MAX_BATCH,
                "max_window": limits.MAX_WINDOW,
                "max_calls": limits.MAX_CALLS,
                "max_waits": limits.MAX_WAITS,
            }
        ).encode()

    def hello(
        self,
        source: Connection,
        magic: bytes,
        version: int,
        shared: int,
        credit: int,
        name: bytes,
        token: bytes,
    ) -> None:
        if magic != frames.MAGIC or source.extended:
            raise Malformed("a Hello has the wrong magic, or is not the first")
        if self._token and not hmac.compare_digest(token, self._token):
            why = "the token is wrong" if token else "this server needs a token (ROUTER_TOKEN)"
            raise Dismissed(Cause.NO_TOKEN, why)
        if version != frames.VERSION:
            why = f"it speaks version {version}, and this server speaks {frames.VERSION}"
            raise Dismissed(Cause.BAD_HELLO, why)
        try:
            if name:
                check_name(name)
        except ValueError as error:
            raise Dismissed(Cause.BAD_HELLO, str(error)) from None
        if name and not self._directory.name_is_free(name, bool(shared)):
            # Its holder may be on the way out, so the client is free to ask again.
            source.answer(0, Status.BUSY, 0, b"the name %s is taken" % name)
            return

        source.extended = source.admitted = True
        source.output.credit = credit
        self._directory.add(source)
        if name:
            source.name, source.shared = name, bool(shared)
            source.search_text += " " + name.decode().casefold()
            self._directory.add_name(source)
        source.answer(0, detail=self._limits)

    def ping(self, source: Connection, tag: int) -> None:
        source.answer(tag)

    def peers(self, source: Connection, tag: int, first_slot: int) -> None:
        present = (c for c in self._slots.holders[first_slot:] if c and c.admitted and not c.cause)
        rows = [
            {"id": str(c.id), "name": c.name.decode() or None, "shared": c.shared}
            for c in islice(present, PEERS_PER_ANSWER)
        ]
        self._describe(source, tag, rows)

    def stats(self, source: Connection, tag: int) -> None:
        self._describe(source, tag, self.summary())

    def _describe(self, source: Connection, tag: int, value: object) -> None:
        self._agenda.effort += PASS_EFFORT
        source.answer(tag, detail=json.dumps(value, ensure_ascii=False).encode())
