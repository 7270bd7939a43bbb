"""The start of one connection: the server's Register, our Hello, and its answer."""

import json
import os
import platform
from collections.abc import Callable

from msgspec import msgpack

from router.client.connection.channel import Callbacks, Channel, ServerInfo
from router.client.connection.options import Options
from router.client.errors import Mismatch, Refused, code_name
from router.net.tcp import Endpoint
from router.wire import frames
from router.wire.errors import Malformed
from router.wire.limits import MAX_TEXT
from router.wire.vocabulary import Status

TOKEN_SECONDS = 0.25  # between looks at a token's file
NAME_TIMEOUT = 0.5  # a name's last holder may have died a moment ago, unknown to the server

REGISTER_HEAD = frames.REGISTER.pack(bytes(12))[:5]
_GREETINGS = REGISTER_HEAD, frames.PROTOCOL_ERROR.pack(0)[:5]
_TLS_ALERT = b"\x15\x03"


class Greeting:
    """Hello holds the token, so it waits until the other end has shown that it is a router."""

    def __init__(
        self,
        options: Options,
        client_id: bytes,
        endpoint: Endpoint,
        channel: Channel,
        first_credit: Callable[[], int],
        on_accepted: Callable[[ServerInfo], None],
    ) -> None:
        self._options, self._endpoint, self._channel = options, endpoint, channel
        self._first_credit, self._on_accepted = first_credit, on_accepted
        self._client_id = client_id
        self.registered = False
        self._name_wanted_since: float | None = None
        self._hello_due = False
        self._token, self._token_read_at = b"", channel.now  # that the server has been given
        channel.ask_now(0, b"", Callbacks(self._answered))  # so that silence has a timeout

    def check_greeting(self, data: bytes) -> None:
        if data.startswith(_TLS_ALERT):
            raise Mismatch(f"{self._endpoint} takes only TLS: write tls://{self._endpoint}")
        if len(data) >= 5 and data[:5] not in _GREETINGS:
            what = "an HTTP server" if data.startswith(b"HTTP/") else f"what sent {data[:20]!r}"
            raise Mismatch(f"{self._endpoint} is {what}, not a Slot Router")

    def register(self) -> None:
        if self.registered:
            raise Malformed("a second Register")
        self.registered = True
        self._hello()

    def tick(self) -> None:
        if self._hello_due:
            self._hello()
        elif self._options.token_file and self._channel.epoch:
            self._renew_token()

    def _renew_token(self) -> None:
        """Give the server a new one at once, so that the connection outlasts the old one.

        The server may not know it yet, so a refusal only means to try again.
        """
        channel = self._channel
        if channel.now - self._token_read_at < TOKEN_SECONDS:
            return
        self._token_read_at, token = channel.now, self._options.current_token()

        def answered(status: int, *_: object) -> None:
            self._token = token if status == Status.ACCEPTED else self._token

        if token != self._token:
            tag = next(channel.tags)
            frame = frames.COMMAND.pack(tag, b"authenticate", msgpack.encode({"token": token}))
            channel.ask_now(tag, frame, Callbacks(answered))

    def _hello(self) -> None:
        self._hello_due, options, credit = False, self._options, self._first_credit()
        self._token = options.current_token()
        frame = frames.HELLO.pack(
            frames.MAGIC,
            *frames.VERSION,
            options.shared,
            credit,
            self._client_id,
            os.getpid(),
            options.name,
            self._token,
            platform.node().encode(errors="replace")[:MAX_TEXT],
        )
        self._channel.ask_now(0, frame, Callbacks(self._answered))

    def _answered(self, status: int, count: int, detail: bytes) -> None:
        if status == Status.BUSY:
            now = self._channel.now
            self._name_wanted_since = self._name_wanted_since or now
            self._hello_due = now - self._name_wanted_since < NAME_TIMEOUT
            if self._hello_due:
                return
        if status != Status.ACCEPTED:
            why = detail.decode(errors="replace")
            code = "name_taken" if status == Status.BUSY else code_name(count)
            raise Refused(f"{self._endpoint} refused the connection: {why}", code)
        facts = json.loads(detail)
        if facts["version"] < frames.SERVER_VERSION:
            why = "is older than this client: upgrade the server first"
            raise Refused(f"{self._endpoint} {why}", "bad_version")
        time, max_payload = int(facts["time"]) % 2**64, int(facts["max_payload"])
        self._on_accepted(ServerInfo(facts["store"], facts["run"], time, max_payload))
