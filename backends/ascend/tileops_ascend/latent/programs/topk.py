"""The columns of each row's largest scores. A core has a whole row.

The search for the threshold is on the vector unit. Then the scalar unit lists the columns that pass
it, and skips eight at a time where none does.
"""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import (
    Buffer,
    Expr,
    assign,
    ceil_div,
    divide,
    every,
    integer,
    least,
    let,
    narrow,
    real,
    select,
    serial,
    variable,
    when,
)
from tileops_ascend.authoring.mask import Mask
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.threshold import LOWEST_KEY, PIECE, Search


def topk(program: Program) -> None:
    search, Out = Search(program, "scores"), program.matrix("out", "int32", PIECE)
    table = program.indices("block_table")
    k, page, table_step = program.integers("k page table_step")

    with program.kernel():
        search.allocate()
        above, picks = (
            Mask(program, PIECE, "above"),
            program.tile("ub", "picks", (1, PIECE), "int32"),
        )

        def slot(row: Expr, column: Expr) -> Expr:
            """With no table, the row is one page."""
            entry, within = divide(column, page)
            named = table.read(row * table_step + entry)
            return narrow(select(named < 0, -1, named * page + within))

        def flush(row: Expr, done: Expr, count: Expr) -> None:
            with when(count > 0):
                Out.store(picks, row * k + done, 1, count)
                order("mte3", "s")

        def list_piece(row: Expr, first: Expr, done: Buffer, ties: Buffer) -> None:
            search.mask.compare(search.values, "GE", search.threshold)
            above.compare(search.values, "GT", search.threshold)
            order("v", "s")
            count = variable("listed")
            for byte in serial(ceil_div(least(search.width - first, PIECE), 8)):
                reach, exceed = (let(vector.get_one(m.bits, byte)) for m in (search.mask, above))
                with when(reach > 0):
                    for bit in serial(8):
                        tie = let(1 - (exceed >> bit & 1))
                        with when(let(reach >> bit & 1) > 0, let(ties[0]) >= tie):
                            found = slot(row, first + 8 * byte + bit)
                            vector.set_one(program.view(picks, (PIECE,)), count[0], found)
                            assign(count, count[0] + 1)
                            assign(ties, ties[0] - tie)
            order("s", "mte3")
            flush(row, done[0], let(count[0]))
            assign(done, done[0] + count[0])

        with program.core("vector"):
            search.start()
            for row in program.share(search.count):
                key, done, ties = map(variable, ("key", "done", "ties"))
                assign(key, LOWEST_KEY)
                search.raise_key(key, row, search.ones, real(least(k, search.width + 1)))
                search.set_threshold(key[0])
                sure = integer(narrow(search.total(row, search.ones, "GT")))
                assign(ties, select(let(key[0]) > LOWEST_KEY, k - sure, 0))
                for first in search.pieces(row):
                    list_piece(row, first, done, ties)
                vector.fill(picks, narrow(-1))
                order("v", "mte3")
                for at in every(let(done[0]), k, PIECE):
                    flush(row, at, least(k - at, PIECE))
