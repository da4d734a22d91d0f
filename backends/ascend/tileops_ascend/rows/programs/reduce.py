"""Each row's sum or extreme, and the gradient of an extreme. Memory is the bound."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.language import INF, when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import Reader, Writer
from tileops_ascend.authoring.walk import Tail, Walk, add_rows


def reduce(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    """`sign` is 1 for the greatest, -1 for the least, and 0 for the sum. `scale` comes last."""
    X, Out = program.matrix("x", dtype), program.matrix("out", dtype, tile_rows)
    walk, (sign,) = Walk(program, tile_rows, tile_width), program.integers("sign")
    (scale,) = program.reals("scale")

    with program.kernel():
        reader = Reader(program, "x_in", walk.shape, dtype)
        writer = Writer(program, "y", (1, tile_rows), dtype)
        values, scratch = program.floats("values scratch", *walk.shape)
        total, peak, part = program.floats("total peak piece", tile_rows)
        flat, tail = program.view(total, (1, tile_rows)), Tail(program, walk)
        program.will_reduce(values)

        with program.core("vector"):
            tail.prepare(sign < 0)
            for band in walk.bands():
                vector.fill(total, 0.0)
                vector.fill(peak, -INF)
                for place in walk.across(band):
                    with when(sign <= 0):
                        reader.read(values, *place.of(X))
                    with when(sign > 0):
                        reader.read(values, *place.of(X), -INF)
                    with when(sign < 0):
                        vector.mul(values, values, -1.0)
                        tail.lower(values, scratch, place)
                    with when(sign != 0):
                        vector.row_max(part, values)
                        vector.maximum(peak, peak, part)
                        vector.keep_only_nan(values)
                    add_rows(total, values, part)
                with when(sign != 0):
                    vector.add(total, total, peak)
                vector.mul(total, total, scale)
                writer.write(flat, *band.of(Out))


def reduce_backward(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    X, DX = program.matrix("x", dtype), program.matrix("dx", dtype)
    Grad, Out = (program.matrix(name, dtype, tile_rows) for name in ("grad", "out"))
    walk, (lowest, highest) = Walk(program, tile_rows, tile_width), program.reals("lowest highest")

    with program.kernel():
        reader = Reader(program, "x_in", walk.shape, dtype)
        own = Reader(program, "row_in", (1, tile_rows), dtype)
        writer = Writer(program, "y", walk.shape, dtype)
        values, peaks, chosen, *spare = program.floats("values peaks chosen a b", *walk.shape)
        share, ties, part = program.floats("share ties piece", tile_rows)
        flat, tail = program.view(share, (1, tile_rows)), Tail(program, walk)
        program.will_reduce(chosen)

        with program.core("vector"):
            tail.prepare(walk.width > 0)
            for band in walk.bands():
                own.read(flat, *band.of(Out))
                vector.repeat_column(peaks, share)
                vector.keep_only_nan(share)
                vector.convert(ties, share)
                for place in walk.across(band):
                    reader.read(values, *place.of(X))
                    vector.one_if_equal(chosen, values, peaks, spare, (lowest, highest))
                    tail.clear(chosen, values, place)
                    add_rows(ties, chosen, part)
                own.read(flat, *band.of(Grad))
                vector.div(share, share, ties)

                for place in walk.across(band):
                    reader.read(values, *place.of(X))
                    vector.one_if_equal(chosen, values, peaks, spare, (lowest, highest))
                    vector.mul_by_row(chosen, chosen, share)
                    writer.write(chosen, *place.of(DX))
