"""The norms' gradients. One program goes along the rows, for `dx` and each row's statistics. A
second goes down the columns, for the parameters, so that no sum is shared between cores."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.language import Buffer, ceil_div, every, least, when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import Place, Reader, Writer
from tileops_ascend.authoring.walk import Tail, Walk, add_rows


def norm_backward(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    Grad, X, Extra, DX = (program.matrix(name, dtype) for name in ("grad", "x", "extra", "dx"))
    Weight = program.matrix("weight", "float32", tile_width)
    Means, Scales = (program.matrix(name, "float32", tile_rows) for name in ("means", "scales"))
    walk = Walk(program, tile_rows, tile_width)
    centred, weighted, has_extra = program.integers("centred weighted has_extra")
    inverse_width, eps, weight_offset = program.reals("inverse_width eps weight_offset")

    with program.kernel():
        reader = Reader(program, "x_in", walk.shape, dtype)
        writer = Writer(program, "y", walk.shape, dtype)
        weights = Reader(program, "weight_in", (1, tile_width), "float32")
        statistics = Writer(program, "statistic", (1, tile_rows), "float32")
        values, grads, scratch = program.floats("values grads scratch", *walk.shape)
        (factors,) = program.floats("factors", 1, tile_width)
        mean, scale, along, level, part = program.floats("mean scale along level piece", tile_rows)
        flat = [program.view(tile, (1, tile_rows)) for tile in (mean, scale)]
        tail = Tail(program, walk)
        program.will_reduce(scratch)

        def read(place: Place) -> None:
            """The centred values, and the gradient before the weight."""
            reader.read(values, *place.of(X))
            with when(centred > 0):
                vector.sub_by_row(values, values, mean)
                tail.clear(values, scratch, place)
            reader.read(grads, *place.of(Grad))
            with when(weighted > 0):
                weights.read(factors, *place.along(Weight))
                vector.add(factors, factors, weight_offset)
                vector.repeat_row(scratch, factors)
                vector.mul(grads, grads, scratch)

        with program.core("vector"):
            tail.prepare(centred > 0)
            for band in walk.bands():
                for total in (mean, scale, along, level):
                    vector.fill(total, 0.0)
                with when(centred > 0):
                    for place in walk.across(band):
                        reader.read(values, *place.of(X))
                        add_rows(mean, values, part)
                    vector.mul(mean, mean, inverse_width)

                for place in walk.across(band):
                    read(place)
                    for total, factor in (scale, values), (along, grads):
                        vector.mul(scratch, values, factor)
                        add_rows(total, scratch, part)
                    with when(centred > 0):
                        add_rows(level, grads, part)
                for total in (scale, along, level):
                    vector.mul(total, total, inverse_width)
                vector.add(scale, scale, eps)
                vector.sqrt(part, scale)
                vector.fill(scale, 1.0)
                vector.div(scale, scale, part)
                vector.mul(along, along, scale)
                statistics.write(flat[0], *band.of(Means))
                statistics.write(flat[1], *band.of(Scales))

                for place in walk.across(band):
                    read(place)
                    vector.mul_by_row(values, values, scale)
                    vector.mul_by_row(values, values, along)
                    vector.sub_by_row(grads, grads, level)
                    vector.sub(grads, grads, values)
                    vector.mul_by_row(grads, grads, scale)
                    with when(has_extra > 0):
                        reader.read(values, *place.of(Extra))
                        vector.add(grads, grads, values)
                    writer.write(grads, *place.of(DX))


def norm_parameters(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    shape = (tile_rows, tile_width)
    Grad, X = program.matrix("grad", dtype), program.matrix("x", dtype)
    Means, Scales = (program.matrix(name, "float32", tile_rows) for name in ("means", "scales"))
    DWeight, DBias = (program.matrix(name, "float32", tile_width) for name in ("dweight", "dbias"))
    count, width = program.integers("count width")

    with program.kernel():
        reader = Reader(program, "x_in", shape, dtype)
        statistics = Reader(program, "statistic", (1, tile_rows), "float32")
        writer = Writer(program, "y", (1, tile_width), "float32")
        values, grads, products, sums = program.floats("values grads products sums", *shape)
        (statistic,) = program.floats("row_values", tile_rows)
        flat = program.view(statistic, (1, tile_rows))
        halves = {tile: _halves(program, tile) for tile in (products, sums)}

        with program.core("vector"):
            for strip in program.share(ceil_div(width, tile_width)):
                column = strip * tile_width
                columns = least(width - column, tile_width)
                vector.fill(products, 0.0)
                vector.fill(sums, 0.0)
                for row in every(0, count, tile_rows):
                    place = Place(row, column, least(count - row, tile_rows), columns)
                    reader.read(values, *place.of(X))
                    for source, apply in (Means, vector.sub_by_row), (Scales, vector.mul_by_row):
                        statistics.read(flat, source, row, 1, place.rows)
                        apply(values, values, statistic)
                    reader.read(grads, *place.of(Grad))
                    vector.add(sums, sums, grads)
                    vector.mul(values, values, grads)
                    vector.add(products, products, values)
                for tile, target in (products, DWeight), (sums, DBias):
                    for upper, lower in halves[tile]:
                        vector.add(upper, upper, lower)
                    writer.write(halves[tile][-1][0], target, column, 1, columns)


def _halves(program: Program, tile: Buffer) -> list[tuple[Buffer, Buffer]]:
    """Adding each lower half to its upper one leaves the sum of all the rows in the first."""
    rows, width = map(int, tile.shape)
    shapes = [(rows >> level, width) for level in range(1, rows.bit_length())]
    return [
        (program.view(tile, shape), program.view(tile, shape, skip=4 * shape[0] * width))
        for shape in shapes
    ]
