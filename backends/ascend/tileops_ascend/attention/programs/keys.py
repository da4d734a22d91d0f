"""Where a block of keys and values lies, and how it reaches the cube's L1.

Dense keys are one page for each sequence, and sparse ones are pages of one row.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tileops_ascend.attention.programs.problem import KEYS, Problem, Tile
from tileops_ascend.attention.programs.staging import Stager
from tileops_ascend.authoring.channels import Ring
from tileops_ascend.authoring.language import Buffer, Expr, Run, clamp, divide, let, select, when
from tileops_ascend.authoring.program import Program

Load = Callable[[Buffer, int, Expr], None]
"""Loads some of a block's columns into L1. Rows past its end become zeros, since 0·NaN is NaN."""


class Keys:
    """Blocks that lie in one page each. The cube loads them where they are."""

    lead = 0
    """How many blocks ahead the vector cores prepare."""

    def __init__(self, program: Program, problem: Problem, stager: Stager, dtype: str) -> None:
        self._program, self._problem, self._stager = program, problem, stager
        self._matrices = {name: program.matrix(name, dtype) for name in "kv"}
        self._steps = {name: program.integers(f"{name}_page {name}_head") for name in "kv"}
        self._table = program.indices("block_table")
        self._pages, self._page, self._table_step = program.integers("pages page table_step")

    def page(self, tile: Tile, entry: Expr) -> tuple[Expr, Expr]:
        """A page in the pool, and 1 if it is the one that the table names."""
        b = tile.sequence.index
        named = self._table.read(b * self._table_step + entry, b)
        page = clamp(named, 0, self._pages - 1)
        return page, select(page == named, 1, 0)

    def _locate(self, name: str, tile: Tile, run: Run) -> tuple[Expr, Expr]:
        (page_step, head_step), (page, found) = self._steps[name], self.page(tile, run.unit)
        row = tile.sequence.first_key + run.within
        return page * page_step + tile.head * head_step + row * self._matrices[name].pitch, found

    def prepare(self, tile: Tile, turn: Expr) -> None:
        """On the vector cores."""

    @contextmanager
    def reading(self, name: str, tile: Tile, turn: Expr) -> Iterator[Load]:
        """On the cube: a block's "k", and later its "v"."""
        block = self._problem.block(tile, turn)
        start, found = self._locate(name, tile, Run(0, *divide(block.start, self._page), 0))
        start = let(start)

        def load(out: Buffer, column: int, columns: Expr) -> None:
            with when(found > 0):
                self._matrices[name].load(out, start + column, block.count, columns)
            with when(found == 0):
                self._stager.load_zeros(out, 2, columns)

        yield load


class GatheredKeys(Keys):
    """Blocks of several pages. Each vector core gathers half of a block into a workspace."""

    lead = 1

    def __init__(
        self,
        program: Program,
        problem: Problem,
        stager: Stager,
        dtype: str,
        width: int,
        shared: bool,
    ) -> None:
        """If `shared`, a value is the start of its key."""
        super().__init__(program, problem, stager, dtype)
        self._first_row = {"k": 0, "v": 0 if shared else KEYS}
        self._columns = {"k": problem.dim} if shared else {"k": problem.dim, "v": problem.v_dim}
        # One block is being gathered, one scored, and one weighted.
        shape = (len(self._columns) * KEYS, width)
        self._ring = Ring(program, "gathered", "vector", shape, dtype, depth=3)

    def prepare(self, tile: Tile, turn: Expr) -> None:
        block, skipped = self._problem.block(tile, turn), self._program.half * (KEYS // 2)
        count = clamp(block.count - skipped, 0, KEYS // 2)
        with self._ring.fill() as workspace:
            for name, columns in self._columns.items():
                self._stager.copy(
                    self._matrices[name],
                    partial(self._locate, name, tile),
                    first=block.start + skipped,
                    count=count,
                    unit=self._page,
                    columns=columns,
                    target=workspace,
                    offset=self._ring.offset(turn, self._first_row[name] + skipped),
                    rows=count,
                )

    @contextmanager
    def reading(self, name: str, tile: Tile, turn: Expr) -> Iterator[Load]:
        ring, count = self._ring, self._problem.block(tile, turn).count
        start = ring.offset(turn, self._first_row[name])
        if name == "k":
            ring.acquire()
        yield lambda out, column, columns: ring.memory.load(out, start + column, count, columns)
        if name == "v":
            ring.release()
