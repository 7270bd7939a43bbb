"""Hello: the token, the version and the name."""

import json
from collections.abc import Callable, Iterable
from functools import cache

from router.core.accounts import ANYONE, Accounts, Forbidden
from router.core.connections.connection import Connection
from router.core.connections.directory import Directory
from router.core.counters import Cause
from router.core.shares import Shares
from router.wire import frames, limits
from router.wire.errors import BadValue, Code, Malformed, Refusal
from router.wire.names import check_name, hash_token
from router.wire.text import printable
from router.wire.vocabulary import Status

_LIMITS: dict[str, object] = {
    "version": frames.SERVER_VERSION,
    "max_batch": limits.MAX_BUNDLE,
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
        accounts: Accounts,
        directory: Directory,
        slots: Shares,
        describe: Callable[[], dict[str, object]],
        replace: Callable[[Connection], None],
    ) -> None:
        """`describe` gives more for the answer; `replace` ends a client's old connection."""
        self._directory, self._describe, self._replace = directory, describe, replace
        self.accounts, self._slots = accounts, slots

    def begin(self, connection: Connection) -> None:
        """Tell a new connection its id. Without a token to ask for, it can be sent to at once."""
        connection.output.answer(frames.REGISTER.pack(connection.packed_id))
        if not self.accounts.need_token:
            connection.authenticate(ANYONE, "")
            self._directory.add(connection)

    def hello(
        self,
        source: Connection,
        magic: bytes,
        major: int,
        minor: int,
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
        if (account := self.accounts.find(token_hash := hash_token(token))) is None:
            why = "the token is wrong" if token else "this server needs a token (ROUTER_TOKEN)"
            raise HandshakeError(Cause.NO_TOKEN, Refusal(Code.BAD_TOKEN, why))
        if (major, minor) != frames.VERSION:
            ours = "{}.{}".format(*frames.VERSION)
            why = f"its Hello gives version {major}.{minor}, and this server speaks only {ours}"
            raise HandshakeError(Cause.BAD_HELLO, Refusal(Code.BAD_VERSION, why))
        try:
            if not any(client_id):
                raise BadValue("the client id is all zeros: choose 16 random bytes")
            if name:
                check_name(name)
        except BadValue as error:
            raise HandshakeError(Cause.BAD_HELLO, error) from None
        ghost = self._directory.by_client_id.get(client_id)
        if name and not account.serve.has(name):
            raise HandshakeError(Cause.BAD_HELLO, Forbidden(account, f"serve for {name.decode()}"))
        if ghost and ghost.account.name != account.name:
            raise HandshakeError(Cause.BAD_HELLO, Forbidden(account, "the right to this client id"))
        if ghost:
            self._replace(ghost)
        if name and not self._directory.name_is_free(name, bool(shared)):
            # Its holder may be on the way out, so the client is free to ask again.
            source.answer(0, Status.BUSY, 0, b"the name %s is taken" % name)
            return

        try:
            self._slots.take(account)
        except Refusal as refusal:
            raise HandshakeError(Cause.NO_SLOT, refusal) from None
        shown_host = printable(host.decode(errors="replace"))[:64]
        source.authenticate(account, token_hash)
        source.accept_hello(client_id, name, bool(shared), credit, shown_host, pid)
        self._directory.add(source)
        source.answer(0, detail=json.dumps(_LIMITS | self._describe()).encode())

    def change_token(self, source: Connection, token: bytes) -> None:
        """So that the connection outlasts the token that it began with."""
        account = self.accounts.find(token_hash := hash_token(token))
        if account is None or account.name != source.account.name:
            raise Refusal(Code.BAD_TOKEN, "the token is not one of this connection's account")
        source.authenticate(account, token_hash)

    def set_accounts(
        self, accounts: Accounts, connections: Iterable[Connection]
    ) -> list[Connection]:
        """Return the connections whose token or grant has gone."""
        self.accounts, revoked = accounts, []
        still_allow = cache(lambda *its: accounts.still_allow(*its))
        for each in (each for each in connections if each.authenticated):
            if account := still_allow(each.account, each.token_hash):
                each.authenticate(account, each.token_hash)
            else:
                revoked.append(each)
        return revoked
