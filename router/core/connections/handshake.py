"""Hello: the token, the version and the name."""

import hmac
import json
from collections.abc import Callable

from router.core.connections.connection import Connection
from router.core.connections.directory import Directory
from router.core.counters import Cause
from router.wire import frames, limits
from router.wire.errors import BadValue, Code, Malformed, Refusal
from router.wire.frames import Feature, Status
from router.wire.names import check_name, check_token, printable

NO_CLIENT_ID = bytes(16)

_LIMITS: dict[str, object] = {
    "version": frames.VERSION,
    "max_payload": limits.MAX_PAYLOAD,
    "max_batch": limits.MAX_BATCH,
    "max_window": limits.MAX_WINDOW,
    "max_calls": limits.MAX_CALLS,
    "max_waits": limits.MAX_WAITS,
}


class HandshakeError(Exception):
    """A Hello was refused, which ends the connection."""

    def __init__(self, cause: Cause, refusal: Refusal) -> None:
        super().__init__(str(refusal))
        self.cause, self.refusal = cause, refusal


class Handshake:
    def __init__(
        self,
        token: str | None,
        directory: Directory,
        describe: Callable[[Connection], dict[str, object]],
        replace: Callable[[Connection], None],
    ) -> None:
        """`describe` gives more for the answer; `replace` ends its old connection."""
        self._directory, self._describe, self._replace = directory, describe, replace
        self._token = check_token(token) if token else None

    def begin(self, connection: Connection) -> None:
        """Tell a new connection its id. Without a token to ask for, it can be sent to at once."""
        connection.output.answer(frames.REGISTER.pack(connection.packed_id))
        if not self._token:
            connection.authenticate()
            self._directory.add(connection)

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
        self.hello_with(
            source, magic, version, 0, shared, credit, NO_CLIENT_ID, 0, name, token, b""
        )

    def hello_with(
        self,
        source: Connection,
        magic: bytes,
        version: int,
        features: int,
        shared: int,
        credit: int,
        client_id: bytes,
        pid: int,
        name: bytes,
        token: bytes,
        host: bytes,
    ) -> None:
        if magic != frames.MAGIC or source.extended:
            raise Malformed("a Hello has the wrong magic, or is not the first")
        source.introduce(Feature(features), printable(host.decode(errors="replace"))[:64], pid)
        if self._token and not hmac.compare_digest(token, self._token):
            why = "the token is wrong" if token else "this server needs a token (ROUTER_TOKEN)"
            raise HandshakeError(Cause.NO_TOKEN, Refusal(Code.BAD_TOKEN, why))
        if version != frames.VERSION:
            why = f"it speaks version {version}, and this server speaks {frames.VERSION}"
            raise HandshakeError(Cause.BAD_HELLO, Refusal(Code.BAD_VERSION, why))
        try:
            if name:
                check_name(name)
        except BadValue as error:
            raise HandshakeError(Cause.BAD_HELLO, error) from None
        if client_id == NO_CLIENT_ID:
            client_id = b""
        elif ghost := self._directory.by_client_id.get(client_id):
            self._replace(ghost)
        if name and not self._directory.name_is_free(name, bool(shared)):
            # Its holder may be on the way out, so the client is free to ask again.
            source.answer(0, Status.BUSY, 0, b"the name %s is taken" % name)
            return

        source.accept_hello(name, bool(shared), credit, Feature(features), client_id)
        self._directory.add(source)
        source.answer(0, detail=json.dumps(_LIMITS | self._describe(source)).encode())
