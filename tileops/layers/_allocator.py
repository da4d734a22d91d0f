"""Which pages of a pool each sequence holds. This knows nothing of tensors."""

from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

# Wiping takes a launch for each pool, so it is done for many pages at once.
_TOKENS_WIPED_TOGETHER = 4096


@dataclass
class Holding:
    length: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))


class Allocator:
    """A free page is dirty until it is wiped, and only wiped pages are handed out.

    So no sequence can read what a page held for its last owner.
    """

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self._wiped: deque[int] = deque()
        self._returned: list[int] = []
        self._never_used = range(num_pages)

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
        self._returned += reversed(holding.pages[kept:])
        del holding.pages[kept:]
        holding.length = length

    def forget_wiping(self) -> None:
        """For when the pools have been replaced."""
        self._returned += reversed(self._wiped)
        self._wiped.clear()
