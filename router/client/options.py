"""Checking what a caller passes, before anything is sent."""

import math
import os
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Self, TypeAlias

from router.wire.ids import ID_TEXT, RouterId
from router.wire.limits import check_payload, check_range
from router.wire.names import check_name, check_token
from router.wire.tcp import DEFAULT_ADDRESS, Endpoint

Payload: TypeAlias = bytes | bytearray | memoryview | str
Address: TypeAlias = RouterId | str
Timeout: TypeAlias = float | EllipsisType | None  # `...` is the timeout given to `connect`


@dataclass(frozen=True)
class Options:
    endpoints: tuple[Endpoint, ...]
    name: bytes = b""
    shared: bool = False
    token: bytes = field(default=b"", repr=False)
    timeout: float = 5.0
    lazy: bool = False

    @classmethod
    def read(
        cls,
        addr: str | int | None,
        name: str | None,
        shared: bool,
        token: str | None,
        timeout: float | None,
        lazy: bool = False,
    ) -> Self:
        if addr is None:
            addr = os.environ.get("ROUTER_SERVER", "").strip() or DEFAULT_ADDRESS
        if token is None:
            token = os.environ.get("ROUTER_TOKEN", "")
        if shared and name is None:
            raise ValueError("only a name can be shared: give one")
        if timeout == 0:
            raise ValueError("a timeout of 0 leaves no time to connect; pass it to a single call")
        return cls(
            Endpoint.parse_several(addr),
            b"" if name is None else check_name(name),
            shared,
            check_token(token) if token.strip() else b"",
            seconds(timeout),
            lazy,
        )

    @property
    def dial_timeout(self) -> float:
        """For dialling and for closing, which must end even where the timeout is None."""
        return min(self.timeout, 30)

    def resolve(self, timeout: Timeout) -> float:
        return self.timeout if timeout is ... else seconds(timeout)


def seconds(timeout: float | None, what: str = "the timeout") -> float:
    """A limit on waiting, where None is for ever."""
    if timeout is None:
        return math.inf
    check_range(what, timeout, 0, math.inf, " s")
    return timeout


def to_bytes(payload: Payload) -> bytes:
    if isinstance(payload, str):
        payload = payload.encode()
    elif isinstance(payload, bytearray | memoryview):
        payload = bytes(payload)
    elif not isinstance(payload, bytes):
        raise TypeError(f"a payload must be bytes or str, not {type(payload).__name__}")
    check_payload(len(payload))
    return payload


def to_address(to: Address) -> bytes:
    """The wire form of a name, an id, or an id's text."""
    if isinstance(to, str) and ID_TEXT.fullmatch(to.strip()):
        to = RouterId.parse(to)
    return str(to).encode() if isinstance(to, RouterId) else check_name(to)
