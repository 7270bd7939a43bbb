"""When and where to connect."""

import random

from router.wire.tcp import Endpoint


class Dialer:
    """The first attempt is at once. After that it backs off with jitter, up to a second."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.due_at = 0.0
        self.in_use = False  # a socket is being opened, or is open
        self._attempts = 0

    def start(self, now: float) -> Endpoint | None:
        """Where to connect, if it is time to."""
        if self.in_use or now < self.due_at:
            return None
        self.in_use, self._attempts = True, min(self._attempts + 1, 6)
        self.due_at = now + random.uniform(0.5, 1) * min(1.0, 0.02 * 2**self._attempts)
        return self.endpoint

    def succeeded(self) -> None:
        self._attempts = 0

    def ended(self) -> None:
        self.in_use = False
