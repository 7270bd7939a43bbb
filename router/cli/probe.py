"""The container's health check: exit 0 if the router's loop is turning.

It asks the status server, which costs no slot. Under --no-admin it waits for the router's own
greeting instead.
"""

import os
import socket
import sys
from http.client import HTTPConnection, HTTPException

from router.wire.tcp import Endpoint

TIMEOUT = 2


def is_alive(admin_port: int, port: int) -> bool:
    try:
        status_server = HTTPConnection("127.0.0.1", admin_port, timeout=TIMEOUT)
        status_server.request("GET", "/healthz")
        return status_server.getresponse().status == 200
    except ConnectionRefusedError:
        with socket.create_connection(("127.0.0.1", port), TIMEOUT) as sock:
            return bool(sock.recv(64))


if __name__ == "__main__":
    ports = (Endpoint.parse(os.environ[name]).port for name in ("ROUTER_ADMIN", "ROUTER_LISTEN"))
    try:
        sys.exit(not is_alive(*ports))
    except (OSError, HTTPException) as error:
        sys.exit(f"the router does not answer: {error}")
