"""RMSNorm. Memory is the bound: a row that fits a tile is read once, and a wider one twice."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.language import ceil_div, every, least, when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import Reader, Writer


def rms_norm(
    program: Program, dtype: str, weight_dtype: str, tile_rows: int, tile_width: int
) -> None:
    shape = (tile_rows, tile_width)
    X, Out = program.matrix("x", dtype), program.matrix("out", dtype)
    Weight = program.matrix("weight", weight_dtype, tile_width)
    count, width, weighted = program.integers("count width weighted")
    inverse_width, eps, weight_offset = program.reals("inverse_width eps weight_offset")

    with program.kernel():
        reader, writer = Reader(program, "x_in", shape, dtype), Writer(program, "y", shape, dtype)
        weights = Reader(program, "weight_in", (1, tile_width), weight_dtype)
        values, scratch = program.floats("values scratch", *shape)
        (factors,) = program.floats("factors", 1, tile_width)
        total, part = program.floats("total partial_sum", tile_rows)
        program.will_reduce(scratch)

        with program.core("vector"):
            for tile in program.share(ceil_div(count, tile_rows)):
                row = tile * tile_rows
                rows = least(count - row, tile_rows)

                vector.fill(total, 0.0)
                for column in every(0, width, tile_width):
                    columns = least(width - column, tile_width)
                    reader.read(values, X, row * X.pitch + column, rows, columns)
                    vector.mul(scratch, values, values)
                    vector.row_sum(part, scratch)
                    vector.add(total, total, part)
                vector.mul(total, total, inverse_width)
                vector.add(total, total, eps)
                vector.sqrt(total, total)  # The chip's rsqrt is a rough estimate.

                for column in every(0, width, tile_width):
                    columns = least(width - column, tile_width)
                    with when(width > tile_width):
                        reader.read(values, X, row * X.pitch + column, rows, columns)
                    vector.div_by_row(values, values, total)
                    with when(weighted > 0):
                        weights.read(factors, Weight, column, 1, columns)
                        vector.add(factors, factors, weight_offset)
                        vector.repeat_row(scratch, factors)
                        vector.mul(values, values, scratch)
                    writer.write(values, Out, row * Out.pitch + column, rows, columns)
