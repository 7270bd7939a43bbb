"""TCP addresses as people type them, and the options of every connection."""

import re
import socket
from typing import NamedTuple, Self

DEFAULT_ADDRESS = "127.0.0.1:9003"

_ADDRESS = re.compile(
    r"(?:tcp://)?(?:(?:\[(?P<v6>[^\]\s@]+)\]|(?P<host>[^\s,:/@?#\[\]]*)):)?(?P<port>[0-9]{1,5})/?",
    re.IGNORECASE,
)
_MAY_BE_SECRET = re.compile(r"[@?#=]|(?<![:/])/.")
# A peer that has vanished is noticed after 15 + 3 x 5 seconds of silence.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Endpoint(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, address: str | int) -> Self:
        """Read `host:9003`, `[::1]:9003` or `tcp://host:9003`. Without a host, it is loopback."""
        match = _ADDRESS.fullmatch(str(address).strip())
        if not match and _MAY_BE_SECRET.search(str(address)):
            raise ValueError(
                "an address is only HOST:PORT, and this one has more. It is not shown, in case "
                "that is a secret; a token goes in ROUTER_TOKEN"
            )
        if not match or int(match["port"]) > 65_535:
            raise ValueError(
                f"{address!r} is not an address: write HOST:PORT with a port up to 65535, "
                "as in localhost:9003 or [::1]:9003"
            )
        host = match["v6"] or match["host"] or "127.0.0.1"
        try:
            host.encode("idna")
        except UnicodeError:
            raise ValueError(f"{address!r} is not an address: {host!r} is no host name") from None
        return cls(host, int(match["port"]))

    @classmethod
    def parse_several(cls, addresses: str | int) -> tuple[Self, ...]:
        """Read one address, or several with commas between them."""
        text = str(addresses)
        parts = [text] if _MAY_BE_SECRET.search(text.replace("/,", ",")) else text.split(",")
        return tuple(map(cls.parse, [part for part in parts if part.strip()] or [text]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def tune(sock: socket.socket) -> None:
    """Send small frames at once, and find dead peers."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
