"""The output tiles of Hopper's products, and the shared memory that they pass through."""

from collections.abc import Sequence
from typing import NamedTuple

from tileops_cuda.hopper import BARRIER_BYTES, CONSUMERS, SWIZZLE_BYTES

BLOCK_M = 64 * CONSUMERS
BLOCK_K = 64
BOX_BYTES = 64 * SWIZZLE_BYTES
SUM_BYTES = 64 * 4
"""A consumer's sums, for each step along the wide side."""
MOST_SLOTS = 24
SHARED_BYTES = 225 << 10
"""For `dense_loop.py`. It leaves room for the next launch to start."""
STORE_BYTES = 256
"""How much of each output row passes through `product_loop.py`'s shared memory at a time."""
_MAX_STAGES = 12


def most_stages(shared_bytes: int, block_n: int) -> int:
    ring_bytes = shared_bytes - BLOCK_M * STORE_BYTES - BARRIER_BYTES
    return min(ring_bytes // (2 * BLOCK_K * (BLOCK_M + block_n)), _MAX_STAGES)


class Build(NamedTuple):
    """What a program of `dense_loop.py` is compiled for, beside its operands' types."""

    consumers: int
    widths: Sequence[int]
    swaps: tuple[bool, ...]
    """The values that `Choice.swapped` may have."""
    cluster: int = 1
    """So many blocks share their tiles of `b`."""
    halves: bool = False
    """Whether two blocks share a tile, and each takes half of K."""
    loaders: int = 4
    """So many warps take turns to fill a slot. The ring must have as many slots."""
    boxes: int = 1
    """How many of its output's a consumer may have on their way out."""
    spare_bytes: int = 0
    """For the program's own use."""
    rehearses: bool = False
    """Whether a consumer first takes a negative item, which lies outside the output. It so fetches
    a long program's code while the first loads are on their way."""

    @property
    def blocks(self) -> int:
        """In a cluster, of either kind."""
        return 2 if self.halves else self.cluster

    @property
    def joining_bytes(self) -> int:
        return self.halves * max(self.widths) * SUM_BYTES

    @property
    def ring_bytes(self) -> int:
        others = self.consumers * self.boxes * BOX_BYTES + self.spare_bytes + self.joining_bytes
        return SHARED_BYTES - BARRIER_BYTES - others

    def choice(self, block_m: int, block_n: int, swapped: bool, slices: int) -> "Choice":
        return Choice(block_n, slices, block_m, swapped, self.cluster, self.halves)

    def has(self, choice: "Choice") -> bool:
        tall, wide = choice.sides
        alike = (self.cluster, self.halves) == (choice.cluster, choice.halves)
        return alike and tall <= 64 * self.consumers and wide in self.widths


class Choice(NamedTuple):
    block_n: int
    slices: int
    block_m: int
    swapped: bool = False
    """Whether the columns of the output are the tall side."""
    cluster: int = 1
    halves: bool = False

    @property
    def sides(self) -> tuple[int, int]:
        """The tall one and the wide one."""
        return (self.block_n, self.block_m) if self.swapped else (self.block_m, self.block_n)
