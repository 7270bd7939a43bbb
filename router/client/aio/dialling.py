"""Opening a socket to a server."""

import asyncio
import socket
from contextlib import ExitStack

from router.client.dialer import GREETING_BYTES, Dial, NoGreeting
from router.wire import tcp


async def open_socket(dial: Dial) -> tuple[socket.socket, bytes]:
    """A socket and the first bytes from it. Raises the last address's error."""
    loop, failure = asyncio.get_running_loop(), OSError("the host has no address")
    try:  # without the loop's thread pool if we can, since the program's own work may fill that
        addresses = socket.getaddrinfo(
            *dial.endpoint, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST
        )
    except socket.gaierror:
        addresses = await loop.getaddrinfo(*dial.endpoint, type=socket.SOCK_STREAM)
    for (family, kind, _, _, address), timeout in dial.attempts(addresses):
        try:
            with ExitStack() as undo:
                sock = undo.enter_context(socket.socket(family, kind))
                sock.setblocking(False)
                async with asyncio.timeout(timeout):
                    await loop.sock_connect(sock, address)
                tcp.tune(sock)
                greeting = await _read_greeting(sock, timeout)
                undo.pop_all()
                return sock, greeting
        except OSError as error:
            failure = error
    raise failure


async def _read_greeting(sock: socket.socket, timeout: float) -> bytes:
    try:
        async with asyncio.timeout(timeout):
            return await asyncio.get_running_loop().sock_recv(sock, GREETING_BYTES)
    except TimeoutError:
        raise NoGreeting from None
