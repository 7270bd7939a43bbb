"""Waiting for one socket. `selectors` would do, but adds a tenth to the time of every call."""

import select


def wait_for_socket(descriptor: int, also_writable: bool, seconds: float) -> None:
    """Return when it is readable, or the time is up."""
    if hasattr(select, "poll"):
        poll = select.poll()
        poll.register(descriptor, select.POLLIN | select.POLLOUT * also_writable)
        poll.poll(seconds * 1000)
    else:  # Windows, whose `select` has no limit on the descriptor's number
        select.select([descriptor], [descriptor] * also_writable, [], seconds)
