"""The Acks, Nacks and Rejects of group jobs that the server has not yet reported as stored."""

from functools import partial

from router.client.channel import Callbacks, Channel
from router.wire import frames


class Settlements:
    """They are repeated after a reconnection. A repeat of one that had arrived does nothing."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._frames = bytearray()
        self._confirmed = 0  # bytes, over the client's lifetime
        self._syncs = 0  # that await their answers

    def __bool__(self) -> bool:
        return bool(self._frames)

    def send(self, frame: bytes) -> None:
        self._frames += frame
        self._channel.tell(frame)

    def tick(self) -> None:
        if not self._syncs:
            self.sync()

    def sync(self) -> None:
        """Ask the server to say when all that has been sent is on its disk."""
        if self._frames and self._channel.epoch:
            self._syncs += 1
            tag, end = next(self._channel.tags), self._confirmed + len(self._frames)
            callbacks = Callbacks(partial(self._stored, end), timed=False)
            self._channel.ask_now(tag, frames.SYNC.pack(tag), callbacks)

    def discard(self) -> bool:
        """Return whether there were any."""
        unconfirmed, self._frames = self._frames, bytearray()
        return bool(unconfirmed)

    def resume(self) -> None:
        self._syncs = 0
        self._channel.tell(bytes(self._frames))

    def _stored(self, end: int, *_: object) -> None:
        self._syncs -= 1
        if end > self._confirmed:
            self._frames, self._confirmed = self._frames[end - self._confirmed :], end
