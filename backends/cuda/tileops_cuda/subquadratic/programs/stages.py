"""What the warps of a scan share: their sequence, and the slots that its chunks pass through."""

from dataclasses import dataclass, replace
from math import prod

import tilelang.language as T

from tileops_cuda.hopper import SWIZZLE_BYTES, WARP, WARPGROUP
from tileops_cuda.pipeline import Ring, alloc_ring
from tileops_cuda.subquadratic.delta import CHUNK, WIDTH, Variant
from tileops_cuda.subquadratic.programs.blocks import PANEL_BYTES, Tile, alloc_tiles
from tileops_portable.language import Buffer, Expr, opaque

WHOLE = 2 * CHUNK
"""A chunk's factors are those of its keys' readings, its queries', and from here the state's."""
SCRATCH = (CHUNK, 20)
"""A solver's floats. The padding spreads their rows over the banks."""
_SOLVED_SLOTS, _VALUE_SLOTS, _MOST_KEY_SLOTS = 4, 4, 8
_ROOM = 219 << 10  # The rest is for factors, barriers and alignment.


@dataclass(frozen=True)
class Walk:
    """One head of one sequence, a chunk in each turn."""

    batch: Expr
    head: Expr
    first: Expr
    end: Expr
    turns: Expr
    backwards: bool

    def chunk(self, turn: Expr) -> Expr:
        return self.turns - 1 - turn if self.backwards else turn

    def row(self, turn: Expr) -> Expr:
        return self.first + self.chunk(turn) * CHUNK

    def count(self, turn: Expr) -> Expr:
        """The tokens from the chunk's first to the sequence's last."""
        return self.end - self.row(turn)


@dataclass(frozen=True)
class _Room:
    """Slots of each kind, and the panels in one."""

    keys: tuple[int, int]
    solved: tuple[int, int]
    values: tuple[int, int]
    spare: tuple[int, int]

    def panels_before(self, kind: str | None) -> int:
        kinds = [*vars(self), None]
        return sum(n * size for n, size in [*vars(self).values()][: kinds.index(kind)])


def _room(variant: Variant) -> _Room:
    """Keys get what the others leave."""
    recalls = variant.task == "recall"
    spare = (variant.scanners * (variant.task != "output"), 4)
    spare = (variant.solvers, 2) if variant.channels else spare
    values = _VALUE_SLOTS * variant.scanners, 1 + recalls
    others = _Room((0, 0), (_SOLVED_SLOTS, 3), values, spare)
    left = (_ROOM - variant.solvers * 4 * prod(SCRATCH)) // PANEL_BYTES - others.panels_before(None)
    size = 2 * variant.readers // CHUNK
    return replace(others, keys=(min(left // size, _MOST_KEY_SLOTS), size))


@dataclass(frozen=True)
class Stages:
    variant: Variant
    start: Expr
    keys: Ring
    solved: Ring
    values: Ring
    """Each scanner has its own slots, which its results leave in."""
    factors: Buffer
    """For each slot of keys."""

    def _tile(self, kind: str, slot: Expr, panel_bytes: int = PANEL_BYTES) -> Tile:
        room = _room(self.variant)
        panels = room.panels_before(kind) + slot * getattr(room, kind)[1]
        return Tile(opaque(self.start + panels * PANEL_BYTES), panel_bytes)

    def key_tile(self, turn: Expr) -> Tile:
        """Any queries lie below the keys."""
        return self._tile("keys", self.keys.slot(turn), self.variant.readers * SWIZZLE_BYTES)

    def solved_tile(self, turn: Expr) -> Tile:
        """Two panels of writing keys, and then one of weights."""
        return self._tile("solved", self.solved.slot(turn))

    def value_step(self, turn: Expr, scanner: Expr) -> Expr:
        return turn * self.variant.scanners + scanner

    def value_tile(self, step: Expr) -> Tile:
        return self._tile("values", self.values.slot(step))

    def spare_tile(self, index: Expr) -> Tile:
        """A scanner's, for its records, or a solver's, for keys that it has faded."""
        return self._tile("spare", index, _room(self.variant).spare[1] // 2 * PANEL_BYTES)


@T.macro
def alloc_stages(variant: Variant) -> Stages:
    room = T.meta_var(_room(variant))
    start = alloc_tiles(room.panels_before(None) * PANEL_BYTES)
    factors = T.alloc_shared((room.keys[0], WHOLE + (WIDTH if variant.channels else 4)), "float32")
    keys = alloc_ring(room.keys[0], 1, variant.scanners * WARPGROUP)
    solved = alloc_ring(_SOLVED_SLOTS, WARP, variant.scanners * WARPGROUP)
    values = alloc_ring(room.values[0], 1, WARPGROUP)
    return Stages(variant, start, keys, solved, values, factors)
