"""The ways in which a call can fail."""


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
    """The server said no: it has no free slot, the token is wrong, a name is taken, or a limit."""


class NoReply(RouterError):
    """The request was delivered, and then the time ran out, or the other side left or declined."""


class ConnectionLost(RouterError):
    """The connection broke or the server fell silent, so the outcome is unknown."""


class Unreachable(ConnectionLost, ConnectionError):
    """There is no connection to the server, so nothing was sent."""


class Closed(RouterError):
    """The client was closed, or the subscription was stopped."""
