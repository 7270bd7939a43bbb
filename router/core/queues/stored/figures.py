"""What a group's jobs have been through since the server started."""

from router.core.counters import Histogram

JOB_BOUNDS = 0.01, 0.1, 1.0, 10.0, 60.0, 600.0, 3600.0
MAX_REASONS, REASON_BYTES = 8, 128


class Figures:
    __slots__ = ("_reasons", "runs", "waits")

    def __init__(self) -> None:
        self.waits, self.runs = Histogram(JOB_BOUNDS), Histogram(JOB_BOUNDS)
        self._reasons: dict[bytes, tuple[int, int]] = {}  # a rank, and the times that it was seen

    def note_failure(self, reason: bytes) -> None:
        """When there is no room, a new reason takes the lowest rank from the one that had it.

        So one that has become common pushes out those that once were.
        """
        reasons, reason = self._reasons, reason[:REASON_BYTES]
        if reason not in reasons and len(reasons) == MAX_REASONS:
            reasons[reason] = reasons.pop(min(reasons, key=reasons.__getitem__))[0], 0
        rank, seen = reasons.get(reason, (0, 0))
        reasons[reason] = rank + 1, seen + 1

    def reasons(self) -> dict[bytes, int]:
        return {reason: seen for reason, (_, seen) in self._reasons.items()}
