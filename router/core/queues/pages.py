"""The queue memory, as equal pages."""

from dataclasses import dataclass

from router.core.region import Region
from router.core.scheduler import Scheduler
from router.core.wait_queue import WaitQueue


@dataclass(slots=True, eq=False)
class Page:
    index: int
    memory: memoryview
    first: int  # the number of its first message
    end: int = 0  # bytes written
    live: int = 0  # messages not yet settled; at zero the page is free
    has_holes: bool = False  # some are settled


class Pool:
    """Three shares: the dead letters', one guaranteed page for each subscription, and the rest."""

    def __init__(self, region: Region, scheduler: Scheduler) -> None:
        self._region = region
        self.total = region.pages
        self.for_dead_letters = min(self.total, max(1, self.total // 16))
        rest = self.total - self.for_dead_letters
        # Each subscription owns one page, so that a stuck one cannot block the others. That caps
        # how many there can be.
        self.guaranteed = min((rest + 1) // 2, max(1_280, rest // 4))
        self.shared = rest - self.guaranteed
        self.shared_free = self.shared
        # A publisher that needs several pages at once would lose each to one that needs just one.
        self.reservations = WaitQueue(scheduler)
        self._touched = 0
        self._returned: list[int] = []  # taken first, so that few pages ever become resident

    @property
    def used(self) -> int:
        return self._touched - len(self._returned)

    @property
    def unreserved(self) -> int:
        return max(0, self.shared_free - self.reservations.reserved)

    def take(self, first: int, shared: bool) -> Page:
        self.shared_free -= shared
        if self._returned:
            index = self._returned.pop()
        else:
            index = self._touched
            self._touched += 1
        return Page(index, self._region.page(index), first)

    def give_back(self, page: Page, shared: bool) -> None:
        self.shared_free += shared
        self._returned.append(page.index)
