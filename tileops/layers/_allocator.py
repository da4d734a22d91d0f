"""Which pages of a pool each sequence holds. This knows nothing of tensors."""

from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

# Wiping takes a launch for each pool, so it is done for many pages at once.
_TOKENS_WIPED_TOGETHER = 4096


@dataclass
class Holding:
    length: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))


class Allocator:
    """A free page is dirty until it is wiped, and only wiped pages are handed out.

    So no sequence can read what a page held for its last owner. Forked sequences share pages, and
    one that is about to write in a shared page takes a copy.
    """

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self._wiped: deque[int] = deque()
        self._returned: list[int] = []
        self._never_used = range(num_pages)
        self._sharers: Counter[int] = Counter()
        """For each shared page, its holders beyond the first."""

    @property
    def free_pages(self) -> int:
        return len(self._wiped) + len(self._returned) + len(self._never_used)

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def prepare(self, count: int, wipe: Callable[[list[int]], None]) -> None:
        """Have `count` wiped pages ready. If `wipe` raises, nothing has changed."""
        if count <= len(self._wiped):
            return
        wanted = max(count - len(self._wiped), self.pages_for(_TOKENS_WIPED_TOGETHER))
        returned = self._returned[-wanted:]
        new = self._never_used[: wanted - len(returned)]
        pages = [*reversed(returned), *new]
        wipe(pages)
        del self._returned[-wanted:]
        self._never_used = self._never_used[len(new) :]
        self._wiped.extend(pages)

    def grow(self, holding: Holding, length: int) -> None:
        """Takes pages that `prepare` made ready."""
        while len(holding.pages) * self.page_size < length:
            holding.pages.append(self._wiped.popleft())
        holding.length = length

    def shrink(self, holding: Holding, length: int) -> None:
        kept = self.pages_for(length)
        for page in reversed(holding.pages[kept:]):
            self._release(page)
        del holding.pages[kept:]
        holding.length = length

    def share(self, source: Holding, empty: Holding) -> None:
        empty.length, empty.pages = source.length, source.pages[:]
        self._sharers.update(source.pages)

    def must_copy(self, growing: Iterable[Holding]) -> list[Holding]:
        """Those whose next token lies in a shared page. Its last holder keeps it."""
        copies: Counter[int] = Counter()
        found = []
        for holding in growing if self._sharers else ():
            if holding.length % self.page_size:
                copies[page := holding.pages[-1]] += 1
                if copies[page] <= self._sharers[page]:
                    found.append(holding)
        return found

    def unshare(
        self, holdings: list[Holding], copy: Callable[[list[int], list[int]], None]
    ) -> None:
        """Takes pages that `prepare` made ready. `copy` gets the slots to read and to write."""
        size, pages = self.page_size, [self._wiped.popleft() for _ in holdings]
        sources: list[int] = []
        targets: list[int] = []
        for holding, page in zip(holdings, pages, strict=True):
            rows = holding.length % size
            sources += range(holding.pages[-1] * size, holding.pages[-1] * size + rows)
            targets += range(page * size, page * size + rows)
        try:
            copy(sources, targets)
        except BaseException:
            self._returned += pages
            raise
        for holding, page in zip(holdings, pages, strict=True):
            self._release(holding.pages[-1])
            holding.pages[-1] = page

    def _release(self, page: int) -> None:
        if page not in self._sharers:
            self._returned.append(page)
        elif (others := self._sharers.pop(page) - 1) > 0:
            self._sharers[page] = others

    def forget_wiping(self) -> None:
        """For when the pools have been replaced."""
        self._returned += reversed(self._wiped)
        self._wiped.clear()
