"""Noticing a connection that has gone dead, and keeping track of the server's clock."""

from router.client.connection.channel import Callbacks, Channel
from router.wire import frames

INTERVAL = 5.0
EAGER_INTERVAL = 1.0  # while an answer is owed, or when there are other servers to try
LOOK_ELSEWHERE = 2.0  # seconds of silence after a heartbeat, before a new connection is tried
GIVE_UP = 60.0  # and before this one is closed, even with no new one


class Heartbeat:
    """Silence alone does not close a connection soon, since a server that is merely paused still
    has our subscriptions and our requests. But if a new one is greeted first, the old one is dead.

    On a slow link a heartbeat waits behind what was sent before it. So the patience grows with
    each connection that is replaced, and shrinks again as heartbeats come back quickly.
    """

    def __init__(self, channel: Channel, has_other_servers: bool) -> None:
        self._channel, self._has_other_servers = channel, has_other_servers
        self._sent_at = 0.0
        self._silence_before: float | None = None  # as of the heartbeat that is unanswered
        self._longest_silence = 0.0  # since that one was sent
        self._patience = LOOK_ELSEWHERE

    def restart(self) -> None:
        """For a connection that begins or ends."""
        self._sent_at, self._silence_before = self._channel.now, None

    def await_hello(self) -> None:
        """The answer to Hello is the first heartbeat."""
        self._silence_before = 0.0

    def is_overdue(self) -> bool:
        return self.unanswered_for() >= self._patience

    def note_replaced(self) -> None:
        self._patience = min(2 * self._patience, GIVE_UP / 2)

    def note_new_server(self) -> None:
        """The silence was the old server's, and says nothing of the link."""
        self._patience, self._longest_silence = LOOK_ELSEWHERE, 0.0

    def tick(self, retry_timeout: float) -> None:
        """Beat once in each retry timeout: after one, the server sends no job until it hears us."""
        channel = self._channel
        if self._silence_before is not None:
            self._silence_before = min(self._silence_before, channel.silence)
            self._longest_silence = max(self._longest_silence, self.unanswered_for())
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
        wanted = max(LOOK_ELSEWHERE, 2 * self._longest_silence, 0.75 * self._patience)
        self._patience = min(wanted, GIVE_UP / 2)
        self._silence_before, self._longest_silence = None, 0.0
        self._channel.server = self._channel.server._replace(time=int.from_bytes(detail[:8]))
