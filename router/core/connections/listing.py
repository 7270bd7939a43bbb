"""Answers that carry messages, and so may be too large for one frame."""

from router.core.connections.connection import Connection
from router.core.connections.downloads import Download
from router.wire import frames
from router.wire.errors import Code, Refusal
from router.wire.frames import Status
from router.wire.limits import MAX_SERVER_BODY


def answer_listing(source: Connection, tag: int, listing: bytes, count: int = 0) -> None:
    """Give an answer that is owed."""

    def on_end(is_written: bool) -> None:
        if not is_written:
            source.answer(tag, Status.BUSY, 0, b"the memory for large messages is in use")
        source.end_owed()

    head = frames.ANSWER.head(len(listing), tag, Status.ACCEPTED, count)
    if len(head) + len(listing) <= MAX_SERVER_BODY:
        source.answer_owed(tag, count=count, detail=listing)
    elif not source.takes_large:
        source.refuse(tag, Refusal(Code.TOO_LARGE, "the answer is too large for one frame"))
        source.end_owed()
    elif not source.output.download(Download(None, head, listing, on_end), may_drop=True):
        on_end(False)
