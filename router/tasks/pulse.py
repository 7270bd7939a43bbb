"""What a worker process shows its supervisor. It is shared memory, so a frozen one shows too."""

import math
import mmap
import os
import time
from enum import IntEnum

SIZE = 24
PATIENCE = 2.0  # seconds that a task has to end in, once its time is up


class Phase(IntEnum):
    STARTING = 0
    WORKING = 1
    RETIRING = 2  # it takes no more jobs, and wants a successor


class Pulse:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, SIZE)
        self._values = memoryview(mmap.mmap(descriptor, SIZE)).cast("d")

    @property
    def phase(self) -> Phase:
        return Phase(int(self._values[0]))

    def beat(self, phase: Phase, deadline: float) -> None:
        """`deadline` is the first by which a running task must have ended."""
        self._values[2], self._values[1], self._values[0] = deadline, time.monotonic(), phase

    def note_deadline(self, deadline: float) -> None:
        if deadline < self._values[2]:
            self._values[2] = deadline

    def is_frozen(self) -> bool:
        """Whether a task is past its time, and keeps the process from doing anything about that."""
        phase, beat_at, deadline = self._values
        since = max(beat_at, deadline) if phase else math.inf
        return time.monotonic() > since + 2 * PATIENCE
