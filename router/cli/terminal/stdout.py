"""Data on standard output. Nothing is buffered: what has been printed has left the process."""

import json
import os
import re
import select
from typing import Any

from router.cli.connecting import EXIT_FAILED
from router.cli.parsing import say, write_all
from router.wire.text import as_record, printable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Quit(BaseException):
    """Ends a command for a reason of its own."""

    def __init__(self, exit_code: int = 0) -> None:
        self.exit_code = exit_code


def write(data: bytes) -> None:
    try:
        write_all(1, data)
    except BrokenPipeError:
        raise Quit from None
    except OSError as error:
        say(f"routerctl: cannot write to standard output: {error.strerror}")
        raise Quit(EXIT_FAILED) from None


def quit_if_unread() -> None:
    """End now if the pipe's reader has gone, and not at the next message."""
    if not hasattr(select, "poll"):  # on Windows, the next write finds out
        return
    poll = select.poll()
    poll.register(1, select.POLLERR)
    if poll.poll(0):
        raise Quit


def print_json(record: dict[str, Any]) -> None:
    write(json.dumps(record).encode() + b"\n")


def print_payload(payload: bytes, as_json: bool, **facts: Any) -> None:
    if as_json:
        return print_json(as_record(facts | {"payload": payload}))
    if os.isatty(1):  # a payload must not steer the terminal
        text = payload.decode(errors="backslashreplace")
        payload = _CONTROLS.sub(lambda match: printable(match[0]), text).encode()
    return write(payload + b"\n")
