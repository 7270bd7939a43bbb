"""A log that cannot block the loop, however slow its reader is."""

import logging
import queue
from contextlib import suppress

from router.core.counters import Log, LogLine
from router.server.native import new_queue, start_thread
from router.units import plural
from router.wire.text import printable

MAX_WAITING_LINES = 1_000


class BoundedLog:
    """Lines wait in a bounded queue for a real thread. What overflows is dropped and counted."""

    def __init__(self, sink: Log) -> None:
        self.dropped = 0
        self._sink = sink
        self._lines, self._finished = new_queue(), new_queue()
        start_thread(self._write_lines)

    def __call__(self, level: int, line: str) -> None:
        if self._lines.qsize() < MAX_WAITING_LINES:
            self._lines.put((level, line))
        else:
            self.dropped += 1

    def close(self) -> None:
        """Give the last lines a moment to get out."""
        self._lines.put(None)
        with suppress(queue.Empty):
            self._finished.get(timeout=1)

    def _write_lines(self) -> None:
        reported = 0
        for level, line in iter(self._lines.get, None):
            with suppress(OSError):  # nobody reads the log any more
                self._sink(level, LogLine.of(printable(line), getattr(line, "facts", {})))
                if self._lines.empty() and (lost := self.dropped - reported):
                    reported += lost
                    self._sink(
                        logging.WARNING,
                        f"dropped {plural(lost, 'log line')}: it is read too slowly",
                    )
        self._finished.put(None)
