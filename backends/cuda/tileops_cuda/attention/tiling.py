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
    cluster: int = 1
    """So many blocks take the same rows of heads that share their keys, and load those once."""
    heads: int = 1
    """A tile holds the same queries of so many heads that share their keys, one after another."""
    chained: bool = False
    """Whether the next tile's first scores run while this one's output is stored. It takes a `q`
    that is held in registers, since the next must be there by then."""

    @property
    def queries(self) -> int:
        return self.block_m // self.heads

    @property
    def block_m(self) -> int:
        return 64 * self.consumers
