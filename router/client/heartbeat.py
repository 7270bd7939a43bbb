"""Noticing a connection that has gone dead, and keeping track of the server's clock."""

from router.client.channel import Callbacks, Channel
from router.wire import frames

INTERVAL = 5.0
EAGER_INTERVAL = 1.0  # while an answer is owed, or when there are other servers to try
LOOK_ELSEWHERE = 2.0  # seconds of silence after a heartbeat, before a new connection is tried
GIVE_UP = 60.0  # and before this one is closed, even with no new one


class Heartbeat:
    """One for each connection.

    Silence alone does not close it soon, since a server that is merely paused still has our
    subscriptions and our requests. But if a new connection is greeted first, this one is dead.
    """

    def __init__(self, channel: Channel, has_other_servers: bool) -> None:
        self._channel, self._has_other_servers = channel, has_other_servers
        self._sent_at = channel.now
        self._silence_before: float | None = None  # as of the heartbeat that is unanswered

    def tick(self, retry_timeout: float) -> None:
        """A member that has let a job time out gets no more until it is heard from."""
        channel = self._channel
        if self._silence_before is not None:
            self._silence_before = min(self._silence_before, channel.silence)
            return
        is_eager = self._has_other_servers or (channel.has_asked() and channel.silence > 0.5)
        if channel.now - self._sent_at >= min(
            retry_timeout, EAGER_INTERVAL if is_eager else INTERVAL
        ):
            self._sent_at, self._silence_before = channel.now, channel.silence
            tag = next(channel.tags)
            channel.ask_now(tag, frames.HEARTBEAT.pack(tag), Callbacks(self._answered, timed=False))

    def unanswered_for(self) -> float:
        return 0 if self._silence_before is None else self._channel.silence - self._silence_before

    def _answered(self, status: int, count: int, detail: bytes) -> None:
        self._silence_before = None
        self._channel.set_server_time(int.from_bytes(detail[:8]))
