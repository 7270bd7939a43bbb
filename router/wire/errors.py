"""What can be wrong with input. Any other exception is a fault of our own."""

from enum import IntEnum


class Code(IntEnum):
    """Why a question was refused."""

    OTHER = 0
    BAD_VALUE = 1  # a name, a number or a combination is not allowed
    TOO_LARGE = 2  # for the server, or for the receiver
    LIMIT = 3  # there are as many of something as there may be
    NO_GROUP = 4
    NO_CLIENT = 5
    NOT_EMPTY = 6
    NOT_HELD = 7
    NO_QUEUES = 8
    NO_SLOT = 9
    BAD_TOKEN = 10
    BAD_VERSION = 11
    NAME_TAKEN = 12
    SHARED_NAME = 13  # several clients hold it, and the question is about one
    FORBIDDEN = 14  # the account lacks a grant
    UNKNOWN_JOB = 15
    CANCELLED = 16  # only over HTTP


class Malformed(Exception):
    """The peer sent bytes that fit no layout. It ends the connection."""


class Refusal(Exception):
    """A question broke a rule or a limit, and changed nothing. It is answered Refused."""

    def __init__(self, code: Code, why: str) -> None:
        super().__init__(why)
        self.code = code


class BadValue(Refusal, ValueError):
    """A name or a number is not allowed. Both ends make these checks, with the same words."""

    def __init__(self, why: str) -> None:
        super().__init__(Code.BAD_VALUE, why)


class OutOfRange(BadValue):
    """It keeps the value's name apart, so that a command can put its option's name there."""

    def __init__(self, what: str, problem: str) -> None:
        super().__init__(what)
        self.args = self.what, self.problem = what, problem

    def __str__(self) -> str:
        return f"{self.what} {self.problem}"
