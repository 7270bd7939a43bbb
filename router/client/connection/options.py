"""What `connect` takes. Each client makes its own from the one here."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from router.client.arguments import File, Timeout, seconds
from router.net.tcp import DEFAULT_ADDRESS, Endpoint, TlsEndpoint
from router.wire.names import check_name, check_token

if TYPE_CHECKING:
    from ssl import SSLContext

DEFAULT_TIMEOUT = 5.0


def read_token(path: File) -> bytes:
    """Raises ValueError, which does not quote it."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            return check_token(file.read(65_536))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None


class TokenFile:
    """Gives the last token that could be read, since the file may be half written."""

    def __init__(self, path: File) -> None:
        self._token, self._path = read_token(path), os.path.abspath(path)

    def __call__(self) -> bytes:
        with suppress(ValueError):
            if os.path.isfile(self._path):  # a pipe can be read only once
                self._token = read_token(self._path)
        return self._token


class TlsOptions(NamedTuple):
    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    context: "SSLContext | None" = None

    def source(self, endpoints: Sequence[Endpoint]) -> "Callable[[], SSLContext] | None":
        """What gives each dial its context."""
        *files, context = self
        if context is not None and not hasattr(context, "wrap_bio"):  # gevent has its own class
            raise TypeError("tls must be an ssl.SSLContext; a tls:// address is what turns TLS on")
        if context and any(files):
            raise ValueError(
                "give tls or tls_ca, tls_cert and tls_key, not both: an SSLContext has its own"
            )
        if self.key and not self.cert:
            raise ValueError("tls_key needs tls_cert as well")
        if not any(isinstance(endpoint, TlsEndpoint) for endpoint in endpoints):
            if any(self):
                raise ValueError(
                    f"TLS options are given, but {endpoints[0]} would be unencrypted: "
                    f"write tls://{endpoints[0]}"
                )
            return None
        from router.client.connection.tls import TlsFiles

        return (lambda: context) if context else TlsFiles(self.ca, self.cert, self.key)


@dataclass(frozen=True)
class Options:
    endpoints: tuple[Endpoint, ...]
    name: bytes = b""
    shared: bool = False
    token: bytes = field(default=b"", repr=False)
    timeout: float = DEFAULT_TIMEOUT
    patience: float = 0.0  # seconds for which the first connection waits for a server to come up
    lazy: bool = False
    token_file: TokenFile | None = None  # in place of `token`
    tls: "Callable[[], SSLContext] | None" = None  # for the tls:// endpoints

    @property
    def dial_timeout(self) -> float:
        """For dialling and for closing, which must end even where the timeout is None."""
        return min(self.timeout, 30)

    def current_token(self) -> bytes:
        return self.token_file() if self.token_file else self.token

    def resolve(self, timeout: Timeout) -> float:
        return self.timeout if timeout is ... else seconds(timeout)


def connect(
    addr: str | int | None = None,
    *,
    name: str | None = None,
    shared: bool = False,
    token: str | None = None,
    token_file: File | None = None,
    timeout: Timeout = ...,
    lazy: bool = False,
    tls_ca: File | None = None,
    tls_cert: File | None = None,
    tls_key: File | None = None,
    tls: "SSLContext | None" = None,
) -> Options:
    """Connect to a server. Raises Unreachable if none answers, and Refused if it says no.

    Args:
        addr: `"host:port"`, or several with commas between them, of which the first that answers
            is used. By default `ROUTER_SERVER`, or else `127.0.0.1:9003`.
            `"tls://host:port"` encrypts the connection, and checks the server's certificate.
        name: An address for this client that outlives its connections.
        shared: Let others hold the same name; a request goes to the least busy.
        token: The server's secret; by default `ROUTER_TOKEN`.
        token_file: A file that has it, and is read again when it changes; by default
            `ROUTER_TOKEN_FILE`, which then counts in place of `ROUTER_TOKEN`.
        timeout: Seconds for which the server may owe an answer, and every call's default: 5 if it
            is left out. If it is given, this call too waits that long for a server to come up.
        lazy: Return at once, and connect in the background.
        tls_ca: A PEM file of the certificates to trust; by default `ROUTER_TLS_CA`, or else the
            system's roots.
        tls_cert, tls_key: PEM files of a client certificate, and of its key if that is apart.
        tls: In place of those three files, for all else that TLS can do.
    """
    if stand_in := os.environ.get("ROUTER_TEST_SERVER"):  # which `router.testing` sets
        addr, token = stand_in, ""
        token_file = tls_ca = tls_cert = tls_key = tls = None
    if addr is None:
        addr = os.environ.get("ROUTER_SERVER", "").strip() or DEFAULT_ADDRESS
    if token is not None and token_file is not None:
        raise ValueError("give token or token_file, not both")
    if token is token_file is None:
        token_file = os.environ.get("ROUTER_TOKEN_FILE", "").strip() or None
    if token is None:
        token = os.environ.get("ROUTER_TOKEN", "")
    if shared and name is None:
        raise ValueError("only a name can be shared: give one")
    if timeout is not ... and not seconds(timeout):
        raise ValueError("a timeout of 0 leaves no time to connect; pass it to a single call")
    endpoints = Endpoint.parse_several(addr)
    return Options(
        endpoints,
        b"" if name is None else check_name(name),
        shared,
        check_token(token) if token.strip() else b"",
        DEFAULT_TIMEOUT if timeout is ... else seconds(timeout),
        0.0 if timeout is ... else seconds(timeout),
        lazy,
        None if token_file is None else TokenFile(token_file),
        TlsOptions(tls_ca, tls_cert, tls_key, tls).source(endpoints),
    )
