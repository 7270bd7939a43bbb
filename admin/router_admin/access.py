"""Who may read the status."""

import ipaddress
import re
from collections.abc import Callable
from typing import Protocol

from flask import g, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, MethodNotAllowed, Unauthorized

LACKS_CERTIFICATE = "router.lacks_certificate"  # in the WSGI environment: one is due, and missing

_PROBES = "/healthz", "/readyz"
_PORT = re.compile(r":[0-9]*\Z")


class Reader(Protocol):
    """An account."""

    @property
    def is_monitor(self) -> bool: ...

    def may_use(self, pattern: bytes, group: bytes) -> bool: ...


FindReader = Callable[[bytes], Reader | None]  # by its token


def guard(find_reader: FindReader | None, loopback: bool) -> None:
    if request.environ.get(LACKS_CERTIFICATE) and request.path not in _PROBES:
        raise Forbidden("Show a client certificate. Only /healthz and /readyz need none.")
    if request.method not in ("GET", "HEAD"):
        raise MethodNotAllowed(["GET", "HEAD"], "This server only reads: use GET or HEAD.")
    if find_reader is None:
        if not is_own_host(request.headers.get("Host", "localhost"), loopback):
            raise Forbidden("That Host is foreign. Use localhost or an address, or set a token.")
    elif request.path not in _PROBES:
        g.reader = find_reader(_offered())
        if g.reader is None:
            why = "Give the token: as a Bearer token, or as the password with any user name."
            raise Unauthorized(why, www_authenticate=_challenge())
        if not g.reader.is_monitor:
            why = "That account lacks the role monitor."
            if request.authorization and request.authorization.type == "basic":
                raise Unauthorized(why, www_authenticate=_challenge())  # so a browser asks again
            raise Forbidden(why)


def may_see_payloads(pattern: str, group: str) -> bool:
    """A traceback can quote one."""
    return "reader" not in g or bool(g.reader.may_use(pattern.encode(), group.encode()))


def _challenge() -> WWWAuthenticate:
    """Basic opens a browser's password dialog, which the page's polling must not do.

    A poll that timed out would close the dialog while someone typed in it.
    """
    if "X-Requested-With" in request.headers:
        return WWWAuthenticate("bearer", {"realm": "Slot Router"})
    return WWWAuthenticate("basic", {"realm": "Slot Router", "charset": "UTF-8"})


def _offered() -> bytes:
    scheme, _, rest = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return rest.encode("latin-1").strip()
    basic = request.authorization
    return (basic.password or basic.username or "").strip().encode() if basic else b""


def is_own_host(host: str, loopback: bool) -> bool:
    """A web page can point a public name at this port, and then read it as its own.

    A name without a dot, such as a Docker service's, cannot be public.
    """
    name = _PORT.sub("", host).strip("[]").lower()
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.removesuffix(".") == "localhost" or not (loopback or "." in name)
    return address.is_loopback or not loopback
