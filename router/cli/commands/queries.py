"""`routerctl peers`, `stats`, `ping` and `new-token`."""

import secrets

import click

from router.cli.connecting import Target, command, timeout_option
from router.cli.terminal.stdout import print_json, write
from router.wire.names import hash_token
from router_admin.trouble import aimed_at

answer_timeout_option = timeout_option(
    "Wait this long for the server, from 1s to 5s.  [default: 5s]"
)


@command
@answer_timeout_option
def peers(target: Target, timeout: float | None, as_json: bool) -> None:
    """List the other connected clients.

    \b
    Example:
      routerctl peers --json
    """
    with target.connect(timeout=timeout) as client:
        others = [peer for peer in client.peers() if peer.id != client.id]
    if as_json:
        for peer in others:
            print_json(peer._asdict() | {"id": str(peer.id)})
    else:
        from router.cli.terminal.tables import print_peers

        print_peers(others)


@command
@answer_timeout_option
def stats(target: Target, timeout: float | None, as_json: bool) -> None:
    """Show the server's health, trouble, queues and counters.

    \b
    Example:
      routerctl stats --server router.internal:9003
    """
    with target.connect(timeout=timeout) as client:
        status = client.stats()
    status["trouble"] = [aimed_at(target.addr, line) for line in status["trouble"]]
    if as_json:
        print_json(status)
    else:
        from router.cli.terminal.tables import print_status

        print_status(status)


@command
@click.option("--count", type=click.IntRange(1), default=1, help="Round trips.  [default: 1]")
@answer_timeout_option
def ping(target: Target, count: int, timeout: float | None, as_json: bool) -> None:
    """Time a round trip to the server.

    \b
    Example:
      routerctl ping --count 3
    """
    with target.connect(timeout=timeout) as client:
        for _ in range(count):
            seconds = client.ping()
            if as_json:
                print_json({"seconds": round(seconds, 6)})
            else:
                write(f"answered in {seconds * 1000:.3f} ms\n".encode())


@click.command("new-token")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def new_token(as_json: bool) -> None:
    """Print a new token, and then its line for the accounts file. It needs no server.

    \b
    Example:
      routerctl new-token
    """
    token = secrets.token_hex(32)
    if as_json:
        print_json({"token": token, "hash": hash_token(token.encode())})
    else:
        write(f'{token}\ntokens = ["{hash_token(token.encode())}"]\n'.encode())
