"""Softmax. Memory is the bound: a row that fits a tile is read once, and a wider one twice."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.language import INF, ceil_div, every, least, when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.running_softmax import RunningSoftmax
from tileops_ascend.authoring.streams import Reader, Writer


def softmax(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    shape = (tile_rows, tile_width)
    X, Out = program.matrix("x", dtype), program.matrix("out", dtype)
    count, width = program.integers("count width")
    (lowest,) = program.reals("lowest")  # The compiler would print it with too few digits.

    with program.kernel():
        reader, writer = Reader(program, "x_in", shape, dtype), Writer(program, "y", shape, dtype)
        (values,) = program.floats("values", *shape)
        softmax = RunningSoftmax(program, tile_rows)
        program.will_reduce(values)

        with program.core("vector"):
            for tile in program.share(ceil_div(count, tile_rows)):
                row = tile * tile_rows
                rows = least(count - row, tile_rows)

                softmax.start(lowest)
                for column in every(0, width, tile_width):
                    columns = least(width - column, tile_width)
                    reader.read(values, X, row * X.pitch + column, rows, columns, -INF)
                    softmax.add(values)

                for column in every(0, width, tile_width):
                    columns = least(width - column, tile_width)
                    with when(width > tile_width):
                        reader.read(values, X, row * X.pitch + column, rows, columns, -INF)
                        softmax.weigh(values)
                    vector.div_by_row(values, values, softmax.total)
                    writer.write(values, Out, row * Out.pitch + column, rows, columns)
