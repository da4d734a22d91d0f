"""The blocks of `programs/team_loop.py`, Hopper's loop for 4-bit weights and short tiles."""

import math
from typing import NamedTuple

from tileops_cuda.hopper import BARRIER_BYTES, WARP, WARPGROUP
from tileops_portable.authoring import ceil_div, round_up

DEPTH = 128
"""The columns in a slot."""
ROWS = 64
"""Of the weight, for each consumer."""
MOST_SLOTS = 24
_SHARED_KIB = 226
_LONGEST_BOX = 256


class Team(NamedTuple):
    """What a program is compiled for, beside its operands' types."""

    tokens: int
    consumers: int
    loaders: int
    """So many warps take turns to load the weight, and as many to load the tokens."""
    resident: int
    """The blocks that share a processor."""

    @property
    def in_warps(self) -> bool:
        """Whether each warp multiplies for itself, which takes fewer instructions than a WGMMA."""
        return self.tokens == 8

    @property
    def widths(self) -> range:
        """A tile with fewer tokens takes the least of these that holds them."""
        step = 8 if self.in_warps else self.tokens // 4
        return range(step, self.tokens + 1, step)

    @property
    def threads(self) -> int:
        return WARPGROUP * self.consumers + 2 * WARP * self.loaders

    @property
    def ring_bytes(self) -> int:
        """The driver keeps 1 KiB for each block."""
        return ((_SHARED_KIB // self.resident - 1) << 10) - BARRIER_BYTES // 2


class Cut(NamedTuple):
    """How a team works on one call."""

    team: Team
    tokens: int
    """Of a tile."""
    parts: int
    span: int | None
    """In INT4, a slot has a word for each such run of each row."""
    groups: int = 0
    """In MXFP4, so many bytes for each row lie after the slots."""

    @property
    def rows(self) -> int:
        return ROWS * self.team.consumers // self.parts

    @property
    def width(self) -> int:
        return round_up(self.tokens, self.team.widths.step)

    @property
    def slot_bytes(self) -> int:
        row_bytes = DEPTH // 2 + (4 * DEPTH // self.span if self.span else 0)
        return 2 * DEPTH * self.width + round_up(self.rows * row_bytes, BARRIER_BYTES)

    @property
    def slots(self) -> int:
        """Each has the same loaders and the same consumers in every lap."""
        room = self.team.ring_bytes - self.rows * self.groups
        fitting = min(room // self.slot_bytes, MOST_SLOTS)
        return fitting - fitting % math.lcm(self.parts, self.team.loaders)

    def partings(self, step: int) -> list["Cut"]:
        """With each number of parts whose rows are a multiple of `step`, and that get two slots."""
        step = step if self.team.in_warps else ROWS
        cuts = (self._replace(parts=parts) for parts in range(1, MOST_SLOTS // 2 + 1))
        return [
            cut
            for cut in cuts
            if ROWS * self.team.consumers % (cut.parts * step) == 0
            and cut.rows <= _LONGEST_BOX
            and cut.slots >= 2 * cut.parts
        ]

    def share(self, n: int) -> dict[str, int]:
        """The arguments that a program gathers in a `Share`, for a weight of so many rows."""
        return {
            "parts": self.parts,
            "rows": self.rows,
            "box": self.tokens,
            "width": self.width,
            "slot_bytes": self.slot_bytes,
            "slots": self.slots,
            "columns": ceil_div(n, self.rows),
        }
