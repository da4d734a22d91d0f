"""Flash attention. Reading the keys is the bound for few rows, and the vector cores for many.

The cube and the vector cores share no memory on chip, so tiles go between them through rings in
global memory, which are small enough to stay in L2. Each vector core has half of a tile's rows.
For block `j` of keys, each side works on one block while the other side works on the next:

    vector   gather(j+1)   weights(j) = softmax(products(j))   sums += parts(j-1)
    cube                   products(j+1) = q·k                 parts(j) = weights(j)·v

The running sums stay in UB, because they shrink when a row's peak rises and L0C cannot do that.
"""

from collections.abc import Iterator
from itertools import cycle

from tileops_ascend.attention.programs.bias import Bias
from tileops_ascend.attention.programs.keys import GatheredKeys, Keys, Load
from tileops_ascend.attention.programs.problem import KEYS, Heads, Problem, Tile
from tileops_ascend.attention.programs.results import Results
from tileops_ascend.attention.programs.scores import Scores
from tileops_ascend.attention.programs.staging import Stager
from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import Channel, Ring
from tileops_ascend.authoring.cube import Cube
from tileops_ascend.authoring.language import Buffer, Expr, Run, clamp, least, let, serial, when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.running_softmax import RunningSoftmax

CHANNELS = 128
"""The most channels in one product: half of L0B."""


def _slices(width: int) -> Iterator[tuple[int, int]]:
    return ((start, min(CHANNELS, width - start)) for start in range(0, width, CHANNELS))


class _Attention:
    def __init__(
        self,
        program: Program,
        dtype: str,
        rows: int,
        dim: int,
        v_dim: int,
        gathered: bool,
        shared: bool,
    ) -> None:
        self.program, self.dtype, self.rows, self.dim, self.v_dim = program, dtype, rows, dim, v_dim
        (self.sparse,) = program.integers("sparse")
        self.problem = problem = Problem(program, rows)
        self.q = Heads(program, "q", dtype)
        width = max(dim, v_dim)
        self.stager = Stager(program, dtype, width)
        self.keys = (
            GatheredKeys(program, problem, self.stager, dtype, width, shared)
            if gathered
            else Keys(program, problem, self.stager, dtype)
        )
        self.stages = 2 if gathered and not shared else 1
        self.scores, self.results = Scores(program, problem), Results(program, problem, dtype)
        self.bias = Bias(program, problem)
        self.queries = Ring(program, "query_ring", "vector", (rows, dim), dtype, depth=1)
        self.products = Ring(program, "product_ring", "cube", (rows, KEYS), "float32", depth=2)
        self.weights = Ring(program, "weight_ring", "vector", (rows, KEYS), dtype, depth=2)
        self.parts = Ring(program, "part_ring", "cube", (rows, v_dim), "float32", depth=2)

    def cube_side(self) -> None:
        program, problem, dtype, rows = self.program, self.problem, self.dtype, self.rows
        cube = Cube(program, dtype)

        queries = cube.in_l1("q_slice", *((rows, size) for _, size in _slices(self.dim)))
        weights = cube.in_l1("weights_l1", (rows, KEYS))
        feeds = cycle([cube.in_l1(f"feed_{n}", (KEYS, CHANNELS)) for n in range(3)])
        outputs = cycle([cube.in_l0c(f"sums_{n}", (rows, KEYS)) for n in range(2)])

        def fetch(load: Load, width: Expr, start: int, size: int) -> Channel:
            feed = next(feeds)
            with feed.fill() as whole:
                load(program.view(whole, (KEYS, size)), start, least(width - start, size))
            return feed

        def score(tile: Tile, turn: Expr) -> None:
            output = next(outputs)
            with output.fill() as sums, self.keys.reading("k", tile, turn) as load:
                for q, (start, size) in zip(queries.tiles, _slices(self.dim), strict=True):
                    with fetch(load, problem.dim, start, size).drain() as whole:
                        k = program.view(whole, (KEYS, size))
                        cube.multiply(sums, q, k, start == 0, trans_b=True)
            with output.drain() as sums, self.products.fill() as ring:
                ring.store(sums, self.products.offset(turn), rows, KEYS)

        def weigh(tile: Tile, turn: Expr) -> None:
            with weights.fill() as p, self.weights.drain() as ring:
                ring.load(p, self.weights.offset(turn), rows, KEYS)
            values, offset = self.keys.reading("v", tile, turn), self.parts.offset(turn)
            with weights.drain() as p, self.parts.fill() as ring, values as load:
                for start, size in _slices(self.v_dim):
                    output = next(outputs)
                    sums = program.view(output.tiles[0], (rows, size))
                    with fetch(load, problem.v_dim, start, size).drain() as whole, output.fill():
                        cube.multiply(sums, p, program.view(whole, (KEYS, size)), True)
                    with output.drain():
                        ring.store(sums, offset + start, rows, size)

        with program.core("cube"):
            for tile in problem.tiles():
                offset = self.queries.offset(0)
                with queries.fill(), self.queries.drain() as ring:
                    for q, (start, size) in zip(queries.tiles, _slices(self.dim), strict=True):
                        columns = least(problem.dim - start, size)
                        ring.load(q, offset + start, rows, columns)
                with queries.drain():
                    for step in serial(tile.blocks + 1):
                        with when(step < tile.blocks):
                            score(tile, step)
                        with when(step > 0):
                            weigh(tile, step - 1)

    def vector_side(self) -> None:
        program, problem, rows = self.program, self.problem, self.rows // 2
        self.stager.allocate(self.stages)
        products = Channel(program, "mte2", "v", *program.floats("products", rows, KEYS))
        narrow = program.tile("ub", "weights", (rows, KEYS), self.dtype)
        weights = Channel(program, "v", "mte3", narrow)
        (sums,) = program.floats("sums", rows, self.v_dim)
        # UB is full, so one tile holds in turn a part, a mask and the rounded result.
        (spare,) = program.floats("spare", rows, max(self.v_dim, KEYS))
        parts = Channel(program, "mte2", "v", program.view(spare, (rows, self.v_dim)))
        softmax, (earlier_shrink,) = RunningSoftmax(program, rows), program.floats("earlier", rows)
        program.will_reduce(products.tiles[0])
        self.scores.allocate(program.view(spare, (rows, KEYS)))
        rounded = program.view(spare, (rows, self.v_dim), self.dtype)
        self.results.allocate(rounded, softmax, self.scores.row_numbers)

        def soften(tile: Tile, turn: Expr, skipped: Expr) -> None:
            """`skipped` is the number of rows that the other vector core has before these."""
            with products.fill() as values, self.products.drain() as ring:
                ring.load(values, self.products.offset(turn, skipped), rows, KEYS)
            with products.drain() as values:
                self._to_scores(values, tile, turn, tile.row + skipped)
                softmax.add(values)
                with weights.fill() as p:
                    vector.convert(p, values)
            with weights.drain() as p, self.weights.fill() as ring:
                ring.store(p, self.weights.offset(turn, skipped), rows, KEYS)

        def accumulate(turn: Expr, skipped: Expr) -> None:
            vector.mul_by_row(sums, sums, earlier_shrink)
            with parts.fill() as part, self.parts.drain() as ring:
                ring.load(part, self.parts.offset(turn, skipped), rows, self.v_dim)
            with parts.drain() as part:
                vector.add(sums, sums, part)

        with program.core("vector"):
            self.stager.write_zeros()
            self.scores.start()
            skipped = let(program.half * rows)
            for tile in problem.tiles():
                self._stage_queries(tile, skipped)
                softmax.start(self.results.lowest)
                vector.fill(sums, 0.0)
                for step in serial(tile.blocks + self.keys.lead + 1):
                    turn = let(step - self.keys.lead)
                    with when(step < tile.blocks):
                        self.keys.prepare(tile, step)
                    with when(turn >= 0, turn < tile.blocks):
                        soften(tile, turn, skipped)
                    with when(turn > 0):
                        accumulate(turn - 1, skipped)
                    vector.convert(earlier_shrink, softmax.shrink)
                self.results.store(sums, tile, let(tile.row + skipped))

    def _stage_queries(self, tile: Tile, skipped: Expr) -> None:
        """Padding may hold NaN, so it is staged as zeros."""
        problem, first = self.problem, tile.row + skipped

        def locate(run: Run) -> tuple[Expr, Expr]:
            head = tile.head * problem.group + run.within
            return self.q.offset(tile.sequence, run.unit, head), let(1)

        with self.queries.fill() as ring:
            self.stager.copy(
                self.q.matrix,
                locate,
                first=first,
                count=clamp(tile.sequence.live_rows - first, 0, self.rows // 2),
                unit=problem.group,
                columns=problem.dim,
                target=ring,
                offset=self.queries.offset(0, skipped),
                rows=self.rows // 2,
            )

    def _to_scores(self, values: Buffer, tile: Tile, turn: Expr, first_row: Expr) -> None:
        block = self.problem.block(tile, turn)
        self.scores.scale(values)
        self.bias.apply(values, self.scores.scratch, tile, block, first_row)
        self.scores.mask(values, tile, block, first_row)
        if isinstance(self.keys, GatheredKeys):
            last = block.start + block.count - 1
            with when(self.sparse > 0):  # Then a row outside the pool is ignored.
                self.scores.mask_each(
                    values, lambda key: self.keys.page(tile, least(block.start + key, last))[1]
                )


def attention(
    program: Program, dtype: str, rows: int, dim: int, v_dim: int, gathered: bool, shared: bool
) -> None:
    """`dim` and `v_dim` are the head sizes, rounded up to 64. `shared` is for `GatheredKeys`."""
    attention = _Attention(program, dtype, rows, dim, v_dim, gathered, shared)
    with program.kernel():
        attention.cube_side()
        attention.vector_side()
