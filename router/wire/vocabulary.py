"""The words that the client, the protocol and the engine share. The numbers are those in frames."""

from enum import IntEnum, StrEnum

from router.wire.errors import BadValue


class Status(IntEnum):
    """What an Answer says. The first three equal the types of the base protocol's answers."""

    ACCEPTED = 3
    BUSY = 4
    UNAVAILABLE = 5
    REFUSED = 6
    UNKNOWN = 7  # only for a publish that is resent


class Verdict(IntEnum):
    """The ways to settle a job other than an Ack."""

    RELEASE = 0
    NACK = 1
    REJECT = 2
    FAIL = 3  # a Nack with the delay that the group's backoff gives
    CANCEL = 4


class Sweep(IntEnum):
    """What to do with the dead letters that match."""

    LIST = 0
    COUNT = 1
    REQUEUE = 2
    PURGE = 3


class JobState(StrEnum):
    """As a user sees it."""

    WAITING = "waiting"
    DELAYED = "delayed"
    IN_FLIGHT = "in_flight"
    DONE = "done"
    DEAD = "dead"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self in (JobState.DONE, JobState.DEAD, JobState.CANCELLED)


def read_state(text: str) -> JobState:
    """As people write it, so `In flight` and `canceled` will do."""
    word = "_".join(str(text).lower().replace("-", " ").split()).replace("canceled", "cancelled")
    if word not in tuple(JobState):
        raise BadValue(f"there is no state {text!r:.60}; the states are {', '.join(JobState)}")
    return JobState(word)


class Resend(IntEnum):
    """Whether a publish has been sent before, with no answer."""

    NO = 0
    SAME_RUN = 1
    AFTER_RESTART = 2
