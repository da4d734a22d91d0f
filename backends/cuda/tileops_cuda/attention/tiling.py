"""The tiles of Hopper's forward attention, which its kernels choose and its programs follow."""

from typing import NamedTuple

from tileops_cuda.hopper import CONSUMERS


class Tiling(NamedTuple):
    width: int
    v_width: int
    """The head sizes rounded up to 64, and padded with zeros."""
    block_n: int
    stages: int
    consumers: int = CONSUMERS
    holds_q: bool = False
    """Whether there are registers for it."""
    out_through_q: bool = False
    """With no shared memory for an output tile, the output leaves through `q`'s, and so delays
    the next."""

    @property
    def block_m(self) -> int:
        return 64 * self.consumers
