"""Messages from an argument or from standard input."""

import codecs
import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import click

from router.cli.connecting import FAILURES, Target, failure
from router.cli.parsing import Parsed, read, say
from router.cli.terminal.stdout import print_json
from router.client.blocking.client import Client
from router.wire.headers import parse_header

_UTF_8 = codecs.getincrementaldecoder("utf-8-sig")

lines_option = click.option(
    "--lines", is_flag=True, help="Each line that is not blank is a message."
)


header_option = click.option(
    "--header",
    "headers",
    type=Parsed("NAME=VALUE", parse_header),
    multiple=True,
    callback=lambda _, __, pairs: dict(pairs),
    help="May be repeated.",
)


def read_messages(text: str | None, lines: bool, limit: int) -> Iterator[list[bytes]]:
    """The messages in groups, each as soon as it has been read."""
    if text is not None:
        return iter([[os.fsencode(text)]])
    if os.isatty(0):
        say("reading standard input; end it with Ctrl-D")
    return _read_lines(limit) if lines else iter([[_read_all(limit)]])


def connect_for_input(
    target: Target, text: str | None, lines: bool, name: str | None, timeout: float | None
) -> Client:
    if lines and text is not None:
        raise ValueError("--lines reads standard input, so it cannot go with TEXT")
    return (
        target.wait_for_server(name, False, timeout)
        if lines
        else target.connect(name, timeout=timeout)
    )


def pour(groups: Iterator[list[bytes]], send: Callable[[list[bytes]], int], lines: bool) -> int:
    """Send every group, and return the count.

    With `lines`, blank ones are left out, and a failure says after which line to go on.
    """
    accepted = passed = 0
    places: list[int] = []  # of the group's messages among its lines
    try:
        for group in groups:
            places = [place for place, line in enumerate(group) if line.strip() or not lines]
            accepted += send([group[place] for place in places]) if places else 0
            passed, places = passed + len(group), []
    except FAILURES as error:
        passed += [*places, len(group)][getattr(error, "accepted", 0)] if places else 0
        raise failure(error, f"; lines accepted: {passed}" if lines else "") from None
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
    **options: Any,
) -> None:
    """All of `send` and of `pub --lines`, which pass different bulk methods of Client."""
    with connect_for_input(target, text, lines, name, timeout) as client:
        groups = read_messages(text, lines, client.max_payload)
        accepted = pour(groups, partial(send_many, client, to, timeout=timeout, **options), lines)
    if as_json:
        print_json({"accepted": accepted})


def _read_all(limit: int) -> bytes:
    payload = bytearray()
    while len(payload) <= limit and (chunk := read(0, 65_536)):
        payload += chunk
    if len(payload) > limit:
        raise ValueError(
            f"standard input is over the limit of {limit:,} bytes for one message; "
            "--lines sends each line as a message"
        )
    return bytes(payload)


def _read_lines(limit: int) -> Iterator[list[bytes]]:
    """They may end in LF, CRLF or CR. Bytes that are not UTF-8 stay as they are."""
    text = io.IncrementalNewlineDecoder(_UTF_8("surrogateescape"), translate=True)
    number, rest, ended = 0, bytearray(), False
    while not ended:
        ended = not (chunk := read(0, 65_536))
        *lines, last = text.decode(chunk, ended).encode(errors="surrogateescape").split(b"\n")
        if lines:
            lines[0], rest = bytes(rest) + lines[0], bytearray()
        rest += last
        if (ended and rest) or len(rest) > limit:
            lines.append(bytes(rest))
        if lines and not number and lines[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ValueError("standard input is UTF-16, and --lines needs it saved as UTF-8")
        for index, line in enumerate(lines):
            if len(line) > limit:
                yield lines[:index]
                raise ValueError(f"line {number + index + 1} is over the limit of {limit:,} bytes")
        number += len(lines)
        yield lines
