"""How `team_loop.py` loads and expands INT4."""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda.hopper import WARP
from tileops_cuda.int4.programs import instructions
from tileops_cuda.int4.programs.team_loop import (
    PANELS,
    Block,
    Reader,
    held,
)
from tileops_cuda.int4.teams import DEPTH
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_portable.int4.kernel import TILE_ROWS, TILE_WORDS
from tileops_portable.language import Buffer, Expr, quotient


@dataclass(frozen=True)
class Int4:
    """A matrix or a stack of them. So many columns as `span` are known to share a scale."""

    dtype: str
    span: int
    codes: Buffer
    scales: Buffer
    group_size: Expr
    rows: Expr
    """Of a tile."""
    halves: int = 1
    prelude: str = ""

    @property
    def row_bytes(self) -> int:
        return DEPTH // 2 + 4 * DEPTH // self.span

    def maps(self) -> list[Expr]:
        run = self.rows // self.halves
        return [
            ptx.tensor_map(self.codes, run // TILE_ROWS, PANELS * TILE_WORDS, swizzle=0),
            ptx.tensor_map(self.scales, 1, run, swizzle=0),
        ]

    def load_once(self, block: Block) -> None:
        """The scales come with the codes."""

    def load(self, block: Block, to: Expr, barrier: Expr, step: Expr) -> None:
        def box(which: int, offset: Expr, x: Expr, y: Expr) -> None:
            place = to + offset, barrier, x, y, block.work.matrix
            T.evaluate(ptx.call("load_box<0>", self.maps()[which], *place))

        for half in range(self.halves):
            row, before = (
                block.work.column + half * (self.scales.shape[-1] >> 1),
                half * (self.rows >> 1),
            )
            box(0, before * (DEPTH // 2), step * (PANELS * TILE_WORDS), row >> 4)
            for index in range(DEPTH // self.span):
                group = quotient(step * DEPTH + index * self.span, self.group_size)
                box(1, self.rows * (DEPTH // 2 + 4 * index) + 4 * before, row, group)

    def consume(self, block: Block, tile: Expr, loop: Callable[[Reader], None]) -> None:
        loop(_Reader.of(self.dtype, self.span, self.rows, tile))


@dataclass(frozen=True)
class _Reader:
    """A thread's share of a slot."""

    dtype: str
    span: int
    rows: Expr
    places: tuple[Expr, Expr]
    """Of its first word among the codes, and among the scales."""
    words: Buffer
    groups: Buffer

    @classmethod
    def of(cls, dtype: str, span: int, rows: Expr, tile: Expr) -> "_Reader":
        words, groups = (T.alloc_local((n,), "int32") for n in (4 * PANELS, 2 * DEPTH // span))
        lane = T.get_thread_binding() % WARP
        places = tile * PANELS * 4 * TILE_WORDS + 16 * lane, 4 * (tile * TILE_ROWS + lane // 4)
        return cls(dtype, span, rows, (held(places[0]), held(places[1])), words, groups)

    def read(self, at: Expr, step: Expr) -> None:
        _read(self, at)

    def expand(self, pairs: Buffer, panel: int) -> None:
        _expand(self, pairs, panel)


@T.macro
def _read(reader: _Reader, at: Expr) -> None:
    for panel in T.unroll(PANELS):
        codes = at + reader.places[0] + panel * (4 * TILE_WORDS)
        ptx.call("load_vector", T.address_of(reader.words[4 * panel]), codes)
    for i in T.unroll(reader.groups.shape[0]):
        scales = at + reader.rows * (DEPTH // 2 + 4 * (i // 2))
        ptx.call(
            "load_word", T.address_of(reader.groups[i]), scales + reader.places[1] + i % 2 * 32
        )


@T.macro
def _expand(reader: _Reader, pairs: Buffer, panel: int) -> None:
    for i in T.unroll(16):
        strip = T.meta_var(4 * panel + i // 4)
        codes = T.meta_var(reader.words[strip] >> i % 4 * 4)
        group = T.meta_var(reader.groups[strip * 16 // reader.span * 2 + i % 2])
        pairs[16 * panel + i] = instructions.weight_pair(codes, group, reader.dtype)
