"""RMSNorm, and LayerNorm if `centred`. Memory is the bound: a row that fits a tile is read once,
and a wider one again for each pass."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.language import when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import Reader, Writer
from tileops_ascend.authoring.walk import Tail, Walk, add_rows


def norm(program: Program, dtype: str, weight_dtype: str, tile_rows: int, tile_width: int) -> None:
    X, Out = program.matrix("x", dtype), program.matrix("out", dtype)
    Weight, Bias = (program.matrix(name, weight_dtype, tile_width) for name in ("weight", "bias"))
    walk = Walk(program, tile_rows, tile_width)
    centred, weighted, biased = program.integers("centred weighted biased")
    inverse_width, eps, weight_offset = program.reals("inverse_width eps weight_offset")

    with program.kernel():
        reader = Reader(program, "x_in", walk.shape, dtype)
        writer = Writer(program, "y", walk.shape, dtype)
        weights = Reader(program, "weight_in", (1, tile_width), weight_dtype)
        values, scratch = program.floats("values scratch", *walk.shape)
        (factors,) = program.floats("factors", 1, tile_width)
        mean, total, part = program.floats("mean total partial_sum", tile_rows)
        tail = Tail(program, walk)
        program.will_reduce(scratch)

        with program.core("vector"):
            tail.prepare(centred > 0)
            for band in walk.bands():
                vector.fill(mean, 0.0)
                with when(centred > 0):
                    for place in walk.across(band):
                        reader.read(values, *place.of(X))
                        add_rows(mean, values, part)
                    vector.mul(mean, mean, inverse_width)

                vector.fill(total, 0.0)
                for place in walk.across(band):
                    with when(centred * tile_width < walk.width):
                        reader.read(values, *place.of(X))
                    with when(centred > 0):
                        vector.sub_by_row(values, values, mean)
                        tail.clear(values, scratch, place)
                    vector.mul(scratch, values, values)
                    add_rows(total, scratch, part)
                vector.mul(total, total, inverse_width)
                vector.add(total, total, eps)
                vector.sqrt(total, total)  # The chip's rsqrt is a rough estimate.

                for place in walk.across(band):
                    with when(walk.width > tile_width):
                        reader.read(values, *place.of(X))
                        with when(centred > 0):
                            vector.sub_by_row(values, values, mean)
                    vector.div_by_row(values, values, total)
                    with when(weighted > 0):
                        weights.read(factors, *place.along(Weight))
                        vector.add(factors, factors, weight_offset)
                        vector.repeat_row(scratch, factors)
                        vector.mul(values, values, scratch)
                    with when(biased > 0):
                        weights.read(factors, *place.along(Bias))
                        vector.repeat_row(scratch, factors)
                        vector.add(values, values, scratch)
                    writer.write(values, *place.of(Out))
