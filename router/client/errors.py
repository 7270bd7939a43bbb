"""The ways in which a call can fail."""

import errno
from typing import Any

from router.wire.errors import Code


class RouterError(Exception):
    """The base of all of Slot Router's own errors.

    Attributes:
        accepted: How many messages of the failed call got through; they are always the first ones.
    """

    accepted: int = 0


class Busy(RouterError):
    """The receiver had no room for the whole timeout. The message was not delivered."""


class Unavailable(RouterError):
    """Nobody is there to take the message. It was not delivered."""


class Refused(RouterError):
    """The server said no: it has no free slot, the token is wrong, a name is taken, or a limit.

    Attributes:
        code: Why, for a program to act on: "no_group", "name_taken" and so on.
    """

    def __init__(self, why: str = "", code: str = "other") -> None:
        super().__init__(why)
        self.code = code


class NoReply(RouterError):
    """The request was delivered, and then the time ran out, or the other side left or declined."""


class RemoteError(NoReply):
    """The other side took the request, and reported that it failed.

    Attributes:
        reason: What it said.
    """

    def __init__(self, why: str = "", reason: str = "") -> None:
        super().__init__(why)
        self.reason = reason


class ConnectionLost(RouterError):
    """The connection broke or the server fell silent, so the outcome is unknown."""


class Unreachable(ConnectionLost, ConnectionError):
    """There is no connection to the server, so nothing was sent."""


class Mismatch(Unreachable):
    """Something answers, but we cannot talk to it, and waiting is unlikely to help.

    It is no router, a certificate was not accepted, or only one end uses TLS.
    """


class Closed(RouterError):
    """The client was closed, or stopped, or the subscription was stopped."""


class JobFailed(RouterError):
    """The job whose result you asked for is dead or cancelled.

    Attributes:
        job: Its `router.JobInfo`, with its `state` and its `reason`.
    """

    def __init__(self, why: str = "", job: Any = None) -> None:
        super().__init__(why)
        self.job = job


class UnknownJob(RouterError):
    """No group has or remembers the job, or its result."""


class JobCancelled(RouterError):
    """The job that you are working on has been cancelled. Let this end it."""


class JobTimedOut(BaseException):
    """It is thrown into a handler that has run for too long. `except Exception` lets it through."""


class TlsError(OSError):
    """A socket's failure in TLS, in our own words. A caller sees one of the errors above."""

    def __init__(self, why: str) -> None:
        super().__init__(errno.EPROTO, why)


def code_name(number: int) -> str:
    """For `Refused.code`. A newer server may give a number that is not known here."""
    return next((code for code in Code if code == number), Code.OTHER).name.lower()


def describe_error(error: BaseException) -> str:
    """The reason that an exception gives a job: its type and its text."""
    if isinstance(error, JobTimedOut):
        return "timed out"
    try:
        text = str(error)
    except Exception:  # the job or the call must be ended all the same
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
