"""Messages from an argument or from standard input."""

import codecs
import os
from collections.abc import Callable, Iterator
from functools import partial

import click

from router.cli.connecting import FAILURES, Target, failure
from router.cli.parsing import say
from router.cli.stdout import print_json
from router.cli.streams import read
from router.wire.limits import MAX_PAYLOAD, check_payload

lines_option = click.option("--lines", is_flag=True, help="Read one message from each input line.")


def read_messages(text: str | None, lines: bool) -> Iterator[list[bytes]]:
    """The messages in groups, each as soon as it has been read."""
    if text is not None:
        if lines:
            raise ValueError("--lines reads standard input, so it cannot go with TEXT")
        check_payload(len(payload := os.fsencode(text)))
        return iter([[payload]])
    if os.isatty(0):
        say("reading standard input; end it with Ctrl-D")
    return _read_lines() if lines else iter([[_read_all()]])


def pour(groups: Iterator[list[bytes]], send: Callable[[list[bytes]], int], lines: bool) -> int:
    """Send every group, and return the count. With `lines`, a failure says how far it got."""
    accepted = 0
    try:
        for group in groups:
            accepted += send(group)
    except FAILURES as error:
        accepted += getattr(error, "accepted", 0)
        raise failure(error, f"; lines accepted: {accepted}" if lines else "") from None
    return accepted


def send_input(
    target: Target,
    send_many: Callable[..., int],
    to: str,
    *,
    text: str | None,
    lines: bool,
    name: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """All of `send` and `pub`, which differ in the bulk method of Client that they pass."""
    groups = read_messages(text, lines)
    client = (
        target.wait_for_server(name, False, timeout)
        if lines
        else target.connect(name, timeout=timeout)
    )
    with client:
        accepted = pour(groups, partial(send_many, client, to, timeout=timeout), lines)
    if as_json:
        print_json({"accepted": accepted})


def _read_all() -> bytes:
    payload = bytearray()
    while len(payload) <= MAX_PAYLOAD and (chunk := read(0, 65_536)):
        payload += chunk
    if len(payload) > MAX_PAYLOAD:
        raise ValueError(
            f"standard input is over the limit of {MAX_PAYLOAD:,} bytes for one message; "
            "--lines sends each line as a message"
        )
    return bytes(payload)


def _read_lines() -> Iterator[list[bytes]]:
    number, rest, ended = 0, b"", False
    while not ended:
        chunk = read(0, 65_536)
        *lines, rest = (rest + chunk).split(b"\n")
        lines = [line.removesuffix(b"\r") for line in lines]
        ended = not chunk
        if (ended and rest) or len(rest) > MAX_PAYLOAD + len(codecs.BOM_UTF8 + b"\r"):
            lines.append(rest)
        if lines and not number:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        for index, line in enumerate(lines):
            if len(line) > MAX_PAYLOAD:
                yield lines[:index]
                limit = f"{MAX_PAYLOAD:,} bytes"
                raise ValueError(f"line {number + index + 1} is over the limit of {limit}")
        number += len(lines)
        yield lines
