"""The indexer's scores. The trip of the products from the cube to the vector cores is the bound.

A product's rows are keys and its columns are one token's heads, so a score is the sum of a row.
Each vector core has half of the keys. A block of keys never crosses a page.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import Ring, order
from tileops_ascend.authoring.cube import Cube
from tileops_ascend.authoring.language import (
    INF,
    Buffer,
    Expr,
    assign,
    ceil_div,
    clamp,
    divide,
    every,
    least,
    let,
    runs,
    select,
    variable,
    when,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import Reader, Writer
from tileops_ascend.authoring.walk import add_rows

KEYS, HEADS, CHANNELS = 128, 64, 128
STRETCH = 8 * KEYS
"""The columns of one token that a block takes at a time."""


class _Stretch(NamedTuple):
    token: Expr
    first: Expr
    end: Expr
    first_seen: Expr
    end_seen: Expr


class _Block(NamedTuple):
    column: Expr
    count: Expr
    page: Expr
    within: Expr


def index_scores(program: Program, dtype: str) -> None:
    Q, K, Out = (
        program.matrix("q", dtype),
        program.matrix("k", dtype),
        program.matrix("out", "float32"),
    )
    Weights, Scales = (program.matrix(name, "float32", HEADS) for name in ("weights", "k_scale"))
    start, end, table = map(program.indices, ("start", "end", "block_table"))
    tokens, heads, dim, capacity, scaled = program.integers("tokens heads dim capacity scaled")
    q_token, k_page, pages, page, table_step = program.integers(
        "q_token k_page pages page table_step"
    )
    ring = Ring(program, "product_ring", "cube", (KEYS, HEADS), "float32", depth=2)

    def stretches() -> Iterator[_Stretch]:
        for item in every(program.block, tokens * ceil_div(capacity, STRETCH), program.blocks):
            piece, token = divide(item, tokens)
            first = let(piece * STRETCH)
            stop = least(first + STRETCH, capacity)
            first_seen = clamp(start.read(token), first, stop)
            yield _Stretch(
                let(token), first, stop, first_seen, clamp(end.read(token), first_seen, stop)
            )

    def blocks(stretch: _Stretch) -> Iterator[_Block]:
        for run in runs(stretch.first_seen, stretch.end_seen - stretch.first_seen, page):
            which = clamp(table.read(stretch.token * table_step + run.unit), 0, pages - 1)
            for done in every(0, run.count, KEYS):
                column, count = (
                    let(stretch.first_seen + run.done + done),
                    least(run.count - done, KEYS),
                )
                yield _Block(column, count, which, let(run.within + done))

    def turns(counter: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Each product's first head, and its turn in the ring."""
        for head in every(0, heads, HEADS):
            turn = let(counter[0])
            assign(counter, turn + 1)
            yield head, turn

    def multiply() -> None:
        cube = Cube(program, dtype)
        stages = [
            (
                cube.in_l1(f"feed_{n}", (KEYS, CHANNELS), (HEADS, CHANNELS)),
                cube.in_l0c(f"sums_{n}", (KEYS, HEADS)),
            )
            for n in range(2)
        ]

        def product(
            stage: int, held: Buffer, token: Expr, block: _Block, head: Expr, turn: Expr
        ) -> None:
            """`held` says which queries that stage has, since a stretch's products share them."""
            feed, result = stages[stage]
            with result.fill() as sums:
                for channel in every(0, dim, CHANNELS):
                    (k, q), columns = feed.tiles, least(dim - channel, CHANNELS)
                    with feed.fill():
                        keys = block.page * k_page + block.within * K.pitch + channel
                        K.load(k, keys, block.count, columns)
                        wanted = let((token * heads + head) * dim + channel + 1)
                        with when(let(held[0]) != wanted):
                            queries = token * q_token + head * Q.pitch + channel
                            Q.load(q, queries, least(heads - head, HEADS), columns)
                            assign(held, wanted)
                    with feed.drain():
                        cube.multiply(sums, k, q, channel == 0, trans_b=True)
            with result.drain() as sums, ring.fill() as workspace:
                workspace.store(sums, ring.offset(turn), KEYS, HEADS)

        with program.core("cube"):
            counter, *held = map(variable, ("products", "held", "also_held"))
            for stretch in stretches():
                for block in blocks(stretch):
                    for head, turn in turns(counter):
                        for stage in range(len(stages)):
                            with when(let(divide(turn, len(stages))[1]) == stage):
                                product(stage, held[stage], stretch.token, block, head, turn)

    def weigh() -> None:
        shape = (KEYS // 2, HEADS)
        reader, own = (
            Reader(program, "x_in", shape, "float32"),
            Reader(program, "row_in", (1, HEADS), "float32"),
        )
        writer = Writer(program, "y", (1, shape[0]), "float32")
        values, spread = program.floats("values spread", *shape)
        scores, part = program.floats("scores piece", shape[0])
        (unseen,), row = program.floats("unseen", 1, STRETCH), program.view(part, (1, HEADS))
        program.will_reduce(values)

        def score(token: Expr, block: _Block, counter: Expr) -> None:
            half = ceil_div(block.count, 2)
            skipped = let(program.half * half)
            count = least(block.count - skipped, half)
            vector.fill(scores, 0.0)
            for head, turn in turns(counter):
                own.read(row, Weights, token * heads + head, 1, least(heads - head, HEADS))
                vector.repeat_row(spread, row)
                with ring.drain() as workspace:
                    reader.read(values, workspace, ring.offset(turn, skipped), *shape)
                vector.maximum(values, values, 0.0)
                vector.mul(values, values, spread)
                add_rows(scores, values, part)
            with when(count > 0):
                with when(scaled > 0):
                    own.read(row, Scales, block.page * page + block.within + skipped, 1, count)
                    vector.mul(scores, scores, part)
                offset = token * Out.pitch + block.column + skipped
                writer.write(program.view(scores, (1, shape[0])), Out, offset, 1, count)

        with program.core("vector"):
            vector.fill(unseen, -INF)
            order("v", "mte3")
            counter = variable("products")
            for stretch in stretches():
                # One core fills in what is before the keys that are seen, and one what is after.
                first = select(program.half == 0, stretch.first, stretch.end_seen)
                count = let(select(program.half == 0, stretch.first_seen, stretch.end) - first)
                with when(count > 0):
                    Out.store(unseen, stretch.token * Out.pitch + first, 1, count)
                for block in blocks(stretch):
                    score(stretch.token, block, counter)

    with program.kernel():
        multiply()
        weigh()
