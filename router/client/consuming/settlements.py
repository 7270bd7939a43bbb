"""The Acks, Nacks and Rejects of group jobs that the server has not yet reported as stored."""

from functools import partial

from router.client.connection.channel import Callbacks, Channel
from router.wire import frames

MAX_OWED = 16_384  # frames, beyond which the client asks for no more jobs
MAX_OWED_BYTES = 16 * 2**20  # likewise
SYNC_EVERY = 1_024  # frames of a repeat, so that one that is cut off need not start over


class Settlements:
    """They are repeated after a reconnection. A repeat of one that had arrived does nothing."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._frames: list[bytes] = []
        self._confirmed = 0  # frames, over the client's lifetime
        self._bytes = 0
        self.releases: dict[tuple[int, int], int] = {}  # where each is, by its group and its job
        self._syncs = 0  # that await their answers

    def __bool__(self) -> bool:
        return bool(self._frames)

    def is_full(self) -> bool:
        return len(self._frames) >= MAX_OWED or self._bytes >= MAX_OWED_BYTES

    def send(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._bytes += len(frame)
        self._channel.tell(frame)

    def send_release(self, identity: int, number: int, frame: bytes) -> None:
        self.releases[identity, number] = self._confirmed + len(self._frames)
        self.send(frame)

    def withdraw_releases(self, identity: int, numbers: range) -> None:
        """These jobs have come again with the same attempt, so a repeat would take them away."""
        for number in numbers:
            if (place := self.releases.pop((identity, number), None)) is not None:
                self._frames[place - self._confirmed] = b""

    def tick(self) -> None:
        if not self._syncs:
            self.sync()

    def sync(self) -> None:
        """Ask the server to say when all that has been sent is on its disk."""
        if self._frames and self._channel.epoch:
            self._sync(len(self._frames))

    def discard(self) -> bool:
        """Return whether there were any."""
        unconfirmed, self._frames, self.releases = self._frames, [], {}
        self._bytes = 0
        return bool(unconfirmed)

    def resume(self) -> None:
        self._syncs = 0
        for start in range(0, len(self._frames), SYNC_EVERY):
            some = self._frames[start : start + SYNC_EVERY]
            self._channel.tell(b"".join(some))
            self._sync(start + len(some))

    def _sync(self, count: int) -> None:
        self._syncs += 1
        tag = next(self._channel.tags)
        callbacks = Callbacks(partial(self._stored, self._confirmed + count), timed=False)
        self._channel.ask_now(tag, frames.SYNC.pack(tag), callbacks)

    def _stored(self, end: int, *_: object) -> None:
        self._syncs -= 1
        if end > self._confirmed:
            self._frames, self._confirmed = self._frames[end - self._confirmed :], end
            self._bytes = sum(map(len, self._frames))
            self.releases = {job: place for job, place in self.releases.items() if place >= end}
