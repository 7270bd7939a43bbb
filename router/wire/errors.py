"""What can be wrong with input. Any other exception is a fault of our own."""


class Malformed(Exception):
    """The peer sent bytes that fit no layout. It ends the connection."""


class Refusal(Exception):
    """A question broke a rule or a limit, and changed nothing. It is answered Refused."""


class BadValue(Refusal, ValueError):
    """A name or a number is not allowed. Both ends make these checks, with the same words."""


class OutOfRange(BadValue):
    """It keeps the value's name apart, so that a command can put its option's name there."""

    def __init__(self, what: str, problem: str) -> None:
        super().__init__(what, problem)
        self.what, self.problem = what, problem

    def __str__(self) -> str:
        return f"{self.what} {self.problem}"
