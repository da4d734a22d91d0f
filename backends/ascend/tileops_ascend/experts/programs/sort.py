"""Sort (token, choice) pairs by expert, stably. The scalar units are the bound.

Each core has a chunk of the pairs. A first launch counts each chunk's experts. In the second, a
core adds up those counts to find where its own pairs start, and then numbers them.
"""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import (
    Expr,
    assign,
    ceil_div,
    every,
    least,
    let,
    narrow,
    select,
    serial,
    variable,
    when,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import Reader

BUCKETS = 2048
"""One for each expert, and the next for skipped pairs."""


def sort(program: Program) -> None:
    ids = program.indices("ids")
    Counts = program.matrix("counts", "int32")
    Places, Offsets = (program.matrix(name, "int32", BUCKETS) for name in ("places", "offsets"))
    pairs, chunk, experts, counted = program.integers("pairs chunk experts counted")

    with program.kernel():
        reader = Reader(program, "counts_in", (1, BUCKETS), "int32")
        names = ("cursors", "totals", "numbers")
        cursors, totals, numbers = (program.tile("ub", n, (1, BUCKETS), "int32") for n in names)
        cursor_of, total_of, number_of = (
            program.view(tile, (BUCKETS,)) for tile in (cursors, totals, numbers)
        )

        def advance(pair: Expr) -> Expr:
            """Its expert's cursor, which then moves on."""
            named = ids.read(pair)
            bucket = select(named < 0, experts, least(named, experts))
            found = vector.get_one(cursor_of, bucket)
            vector.set_one(cursor_of, bucket, found + 1)
            return found

        def add_counts(own: Expr) -> None:
            vector.fill(totals, narrow(0))
            for other in serial(ceil_div(pairs, chunk)):
                with when(other == own):
                    vector.convert(cursors, totals)
                reader.read(numbers, Counts, other * Counts.pitch, 1, experts + 1)
                vector.add(totals, totals, numbers)
            order("v", "s")
            reached = variable("reached", "int32")
            for bucket in serial(experts + 1):
                vector.set_one(cursor_of, bucket, vector.get_one(cursor_of, bucket) + reached[0])
                assign(reached, reached[0] + vector.get_one(total_of, bucket))
                vector.set_one(total_of, bucket, reached[0])

        with program.core("vector"):
            for own in program.share(ceil_div(pairs, chunk)):
                first = let(own * chunk)
                end = least(first + chunk, pairs)
                with when(counted == 0):
                    vector.fill(cursors, narrow(0))
                    order("v", "s")
                    for pair in every(first, end, 1):
                        advance(pair)
                    order("s", "mte3")
                    Counts.store(cursors, own * Counts.pitch, 1, experts + 1)
                with when(counted > 0):
                    add_counts(own)
                    with when(own == 0):
                        order("s", "mte3")
                        Offsets.store(totals, 0, 1, experts)
                    for start in every(first, end, BUCKETS):
                        count = least(end - start, BUCKETS)
                        for index in serial(count):
                            vector.set_one(number_of, index, advance(start + index))
                        order("s", "mte3")
                        Places.store(numbers, start, 1, count)
                        order("mte3", "s")
                order("mte3", "v")
