"""The shared memory through which the warpgroups of `attention.py` hand on their work.

Each has a `count` of the blocks of keys that have passed, and of the shares. These say which slot
holds what.
"""

from dataclasses import dataclass

from tileops_cuda.latent.attention import WIDTHS
from tileops_cuda.latent.programs.loader import Part
from tileops_cuda.pipeline import Ring
from tileops_portable.language import Buffer, Expr, opaque

HALF = WIDTHS[1] // 2


@dataclass(frozen=True)
class Slots:
    by_tma: bool
    q: Buffer
    """The queries' last channels. Any before those pass through `halves`."""
    rotary: Buffer
    """A block's rotary channels, and later its weights."""
    halves: Buffer
    rescale: Buffer
    factors: Buffer
    """What normalises the output, posted with a share's last weights."""
    q_ring: Ring
    rotary_ring: Ring
    halves_ring: Ring
    scorer_ring: Ring
    """Released when a block's `q·k` has been issued, and committed with its weights."""

    @property
    def held(self) -> int:
        """The channels of the queries that the scorer keeps in registers."""
        return WIDTHS[0] - int(self.q.shape[1])

    def _half(self, index: int, count: Buffer) -> Expr:
        return 2 * count[0] + (count[1] if self.held else 0) + index

    def queries(self, count: Buffer) -> tuple[Part, ...]:
        """Of the next share."""
        rest = Part(range(self.held, WIDTHS[0]), self.q, self.q_ring, opaque(count[1]))
        if not self.held:
            return (rest,)
        return Part(range(HALF), self.halves, self.halves_ring, opaque(self._half(0, count))), rest

    def parts(self, count: Buffer) -> tuple[Part, Part, Part]:
        """The next block's channels, in the order in which they are loaded and scored."""
        left = opaque(self._half(0, count))
        return (
            Part(range(2 * HALF, WIDTHS[0]), self.rotary, self.rotary_ring, opaque(count[0])),
            Part(range(HALF), self.halves, self.halves_ring, left),
            Part(range(HALF, 2 * HALF), self.halves, self.halves_ring, left + 1),
        )

    def wait_for_scoring(self, step: Expr) -> Expr:
        """Until that block's `q·k` has been issued."""
        return self.scorer_ring.wait_empty(step + self.scorer_ring.slots)
