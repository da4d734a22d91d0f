"""The matrix product. The cube is the bound for many rows, and reading `b` for few.

A 128×256 tile of sums fills L0C. Operands reach L1 in two stages, 256 deep so that each row of a
load is 512 bytes, and go on to L0 in steps of 64. So loading from memory, loading from L1 and
multiplying all overlap. With no bias or activation the sums are rounded on their way out of L0C.
Otherwise they go through a workspace to the two vector cores, while the cube starts the next tile.

A grouped product is the same walk, once for each group of the rows or of the depth.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.activations import activate
from tileops_ascend.authoring.channels import Channel, Ring
from tileops_ascend.authoring.cube import Cube
from tileops_ascend.authoring.language import (
    Buffer,
    Expr,
    ceil_div,
    divide,
    every,
    least,
    let,
    select,
    when,
)
from tileops_ascend.authoring.program import Dealer, Program, nbytes
from tileops_ascend.authoring.streams import Reader, Writer
from tileops_ascend.matmul.programs.groups import Groups

DEPTH, STEP, STAGES = 256, 64, 2
STRIP = 32
"""The most rows that a vector core finishes at a time."""


class _Operand:
    """`a` or `b`, whose other dimension, of `size` in a tile, is M or N."""

    def __init__(self, program: Program, name: str, dtype: str, size: int, k_last: bool) -> None:
        self._matrix = program.matrix(name, dtype)
        (self._batch_step,) = program.integers(f"{name}_batch")
        self._program, self._name, self._dtype = program, name, dtype
        self._size, self._k_last = size, k_last

    def allocate(self, stage: int) -> Buffer:
        return self._program.tile("L1", f"{self._name}_{stage}", (self._size, DEPTH), self._dtype)

    def step(self, stage: Buffer, k: int) -> Buffer:
        # L1 holds a tile in strips of 16 columns, so a range of columns is a tile too.
        shape = (self._size, STEP) if self._k_last else (STEP, self._size)
        return self._program.view(stage, shape, skip=nbytes((self._size, k), self._dtype))

    def load(self, stage: Buffer, batch: Expr, at: Expr, size: Expr, k: Expr, depth: Expr) -> None:
        matrix, start = self._matrix, batch * self._batch_step
        if self._k_last:
            matrix.load(stage, start + at * matrix.pitch + k, size, depth)
            return
        for ahead in range(0, DEPTH, STEP):
            with when(depth > ahead):
                offset = start + (k + ahead) * matrix.pitch + at
                matrix.load(self.step(stage, ahead), offset, least(depth - ahead, STEP), size)


class _Tile(NamedTuple):
    turn: Expr
    batch: Expr
    row: Expr
    column: Expr
    rows: Expr
    columns: Expr
    offset: Expr
    """Of its corner, in the output."""
    first_k: Expr
    k: Expr


def gemm(
    program: Program,
    dtype: str,
    out_dtype: str,
    trans_a: bool,
    trans_b: bool,
    tile_m: int,
    tile_n: int,
    epilogue: bool,
) -> None:
    A = _Operand(program, "a", dtype, tile_m, k_last=not trans_a)
    B = _Operand(program, "b", dtype, tile_n, k_last=trans_b)
    Out = program.matrix("out", out_dtype)
    batches, m, n, k, out_batch = program.integers("batches m n k out_batch")
    groups = Groups(program)
    if epilogue:
        Bias = program.matrix("bias", dtype, tile_n)
        biased, activation = program.integers("biased activation")
        ring = Ring(program, "unfinished", "cube", (tile_m, tile_n), "float32", depth=2)

    def tiles() -> Iterator[_Tile]:
        dealer, across = Dealer(program), ceil_div(n, tile_n)
        for group, start, size in groups.each(select(groups.of_depth, k, m)):
            first_row, rows = select(groups.of_depth, 0, start), select(groups.of_depth, m, size)
            depth = select(groups.of_depth, start, 0), select(groups.of_depth, size, k)
            count = select(size > 0, ceil_div(rows, tile_m) * across, 0)
            for index, turn in dealer.share(batches * count):
                batch, within = divide(index, count)
                i, j = divide(within, across)
                batch, row, column = (
                    let(batch + group),
                    let(first_row + i * tile_m),
                    let(j * tile_n),
                )
                shape = least(rows - i * tile_m, tile_m), least(n - column, tile_n)
                offset = let(batch * out_batch + row * Out.pitch + column)
                yield _Tile(turn, batch, row, column, *shape, offset, *depth)

    def multiply() -> None:
        cube = Cube(program, dtype)
        stages = [
            Channel(program, "mte2", "mte1", A.allocate(stage), B.allocate(stage))
            for stage in range(STAGES)
        ]
        result = cube.in_l0c("sums", (tile_m, tile_n))

        def accumulate(sums: Buffer, tile: _Tile, stage: Channel, at: Expr) -> None:
            a, b = stage.tiles
            depth = least(tile.k - at, DEPTH)
            with stage.fill():
                A.load(a, tile.batch, tile.row, tile.rows, tile.first_k + at, depth)
                B.load(b, tile.batch, tile.column, tile.columns, tile.first_k + at, depth)
            with stage.drain():
                for ahead in range(0, DEPTH, STEP):
                    with when(depth > ahead):
                        steps = A.step(a, ahead), B.step(b, ahead)
                        cube.multiply(sums, *steps, at + ahead == 0, trans_a, trans_b)

        with program.core("cube"):
            for tile in tiles():
                with result.fill() as sums:
                    for start in every(0, tile.k, STAGES * DEPTH):
                        for index, stage in enumerate(stages):
                            with when(start + index * DEPTH < tile.k):
                                accumulate(sums, tile, stage, start + index * DEPTH)
                with result.drain() as sums:
                    if epilogue:
                        with ring.fill() as workspace:
                            workspace.store(sums, ring.offset(tile.turn), tile_m, tile_n)
                    else:
                        Out.store(sums, tile.offset, tile.rows, tile.columns)

    def finish() -> None:
        half = tile_m // 2
        shape = (min(half, STRIP), tile_n)
        reader = Reader(program, "sums_in", shape, "float32")
        writer = Writer(program, "finished", shape, out_dtype)
        biases = Reader(program, "bias_in", (1, tile_n), dtype)
        values, other, scratch = program.floats("values other scratch", *shape)
        (bias,) = program.floats("bias_row", 1, tile_n)

        with program.core("vector"):
            for tile in tiles():
                with when(biased > 0):
                    biases.read(bias, Bias, tile.column, 1, tile.columns)
                first = program.half * half
                with ring.drain() as workspace:
                    for row in every(first, least(first + half, tile.rows), shape[0]):
                        reader.read(values, workspace, ring.offset(tile.turn, row), *shape)
                        with when(biased > 0):
                            vector.repeat_row(other, bias)
                            vector.add(values, values, other)
                        activate(activation, values, other, scratch)
                        rows = least(tile.rows - row, shape[0])
                        writer.write(values, Out, tile.offset + row * Out.pitch, rows, tile.columns)

    with program.kernel():
        multiply()
        if epilogue:
            finish()
