"""The queue memory, as equal pages."""

from router.core.region import PAGE_BYTES, Region


class Page:
    __slots__ = ("end", "first", "index", "live", "memory")

    def __init__(self, index: int, memory: memoryview, first: int) -> None:
        self.index, self.memory = index, memory
        self.first = first  # the number of its first message
        self.end = 0  # bytes written
        self.live = 0  # messages not yet settled; at zero the page is free

    @property
    def room(self) -> int:
        return PAGE_BYTES - self.end

    def write(self, head: bytes, payloads: bytes | memoryview, count: int) -> None:
        start = self.end + len(head)
        self.memory[self.end : start] = head
        self.end = start + len(payloads)
        self.memory[start : self.end] = payloads
        self.live += count

    def settle(self, count: int) -> None:
        self.live -= count


class Pool:
    """Each subscription owns one page, so that stuck ones cannot block the others.

    That caps how many subscriptions there can be. The rest of the pages are shared: a subscription
    may take another while it holds fewer than are free.
    """

    def __init__(self, region: Region) -> None:
        self._region = region
        self.total = total = region.pages
        self.owned = min((total + 1) // 2, max(1_280, total // 4))
        self.shared = self.shared_free = total - self.owned
        self._touched = 0
        self._returned: list[int] = []  # taken first, so that few pages ever become resident

    @property
    def used(self) -> int:
        return self._touched - len(self._returned)

    def count_shared(self, change: int) -> None:
        self.shared_free -= change

    def take(self, first: int) -> Page:
        if self._returned:
            index = self._returned.pop()
        else:
            index = self._touched
            self._touched += 1
        return Page(index, self._region.page(index), first)

    def give_back(self, page: Page) -> None:
        self._returned.append(page.index)
