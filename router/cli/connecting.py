"""How every `routerctl` command reaches the server, and turns errors into exit codes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import click

from router.cli.parsing import EXIT_USAGE, TIME, Failure, say
from router.client.arguments import seconds
from router.client.blocking.client import Client
from router.client.connection.options import Options, connect
from router.client.errors import Busy, ConnectionLost, NoReply, Refused, RouterError, Unavailable

EXIT_FAILED = 1
EXIT_NO_CONNECTION = 3
EXIT_UNAVAILABLE = 5

_EXIT_CODES: dict[type[Exception], int] = {
    ValueError: EXIT_USAGE,
    ConnectionLost: EXIT_NO_CONNECTION,
    Busy: 4,
    Unavailable: EXIT_UNAVAILABLE,
    NoReply: 6,
    TimeoutError: 6,
    RouterError: EXIT_FAILED,
    OSError: EXIT_FAILED,
}
FAILURES = tuple(_EXIT_CODES)

server_option = click.option(
    "--server",
    metavar="HOST:PORT",
    help="Or tls://HOST:PORT, or several with commas.  [default: ROUTER_SERVER, or 127.0.0.1:9003]",
)
name_option = click.option("--name", help="Hold this name, which others can send to.")
shared_option = click.option("--shared", is_flag=True, help="Share the name with other replicas.")
count_option = click.option("--count", type=click.IntRange(1), help="Stop after this many.")


def timeout_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option("--timeout", type=TIME, help=help)


@dataclass(frozen=True)
class Target:
    """The server that a command is for."""

    addr: str | None
    token_file: str | None
    tls: dict[str, Any]  # the arguments of `connect` that are about it

    def options(self, name: str | None = None, shared: bool = False) -> Options:
        return connect(self.addr, name=name, shared=shared, token_file=self.token_file, **self.tls)

    def connect(
        self, name: str | None = None, shared: bool = False, timeout: float | None = None
    ) -> Client:
        """With a `timeout`, it waits that long for a server to come up.

        A short one shortens the wait for a silent server too, down to a second.
        """
        options = self.options(name, shared)
        if timeout is not None:
            options = replace(
                options, timeout=min(options.timeout, max(timeout, 1)), patience=timeout
            )
        try:
            return Client(options)
        except Refused as error:
            raise Failure(EXIT_NO_CONNECTION, error) from None

    def wait_for_server(self, name: str | None, shared: bool, timeout: float | None) -> Client:
        """For commands that run for long. They may start before the server, and outlive it."""
        _report_reconnections()
        return self.connect(name, shared, seconds(timeout))


def failure(error: Exception, note: str = "") -> Failure:
    code = next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))
    return Failure(code, f"{error}{note}")


def command(function: Callable[..., Any]) -> click.Command:
    """Make a command of a function that takes a Target first, and `as_json` among the rest."""

    @click.command(function.__name__.replace("_", "-"))
    @server_option
    @click.option(
        "--token-file",
        metavar="FILE",
        help="Read the token here.  [default: ROUTER_TOKEN_FILE, or else use ROUTER_TOKEN]",
    )
    @click.option(
        "--tls-ca",
        metavar="FILE",
        help="Trust these certificates.  [default: ROUTER_TLS_CA, or the system's]",
    )
    @click.option(
        "--tls-client-cert",
        metavar="FILE",
        envvar="ROUTER_TLS_CLIENT_CERT",
        help="Present this certificate to the server.",
    )
    @click.option(
        "--tls-client-key",
        metavar="FILE",
        envvar="ROUTER_TLS_CLIENT_KEY",
        help="Its key, unless that is in the same file.",
    )
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
    @wraps(function)
    def wrapper(
        server: str | None,
        token_file: str | None,
        tls_ca: str | None,
        tls_client_cert: str | None,
        tls_client_key: str | None,
        **rest: Any,
    ) -> Any:
        if server is None:
            server = click.get_current_context().obj  # given before the command's name
        try:
            if tls_client_key and not tls_client_cert:
                raise ValueError("--tls-client-key needs --tls-client-cert as well")
            tls = {"tls_ca": tls_ca, "tls_cert": tls_client_cert, "tls_key": tls_client_key}
            return function(Target(server, token_file, tls), **rest)
        except FAILURES as error:
            raise failure(error) from None

    return wrapper


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def _report_reconnections() -> None:
    log = logging.getLogger("router.client")
    log.setLevel(logging.INFO)
    log.addHandler(_Notices())
