"""Softmax or its logarithm, and their gradients. Memory is the bound: softmax reads a row that
fits a tile once, and all else reads it twice."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.language import INF, when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.running_softmax import RunningSoftmax
from tileops_ascend.authoring.streams import Reader, Writer
from tileops_ascend.authoring.walk import Walk, add_rows


def softmax(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    X, Out = program.matrix("x", dtype), program.matrix("out", dtype)
    walk, (logarithm,) = Walk(program, tile_rows, tile_width), program.integers("logarithm")
    (lowest,) = program.reals("lowest")  # The compiler would print it with too few digits.

    with program.kernel():
        reader = Reader(program, "x_in", walk.shape, dtype)
        writer = Writer(program, "y", walk.shape, dtype)
        (values,) = program.floats("values", *walk.shape)
        softmax = RunningSoftmax(program, tile_rows)
        program.will_reduce(values)

        with program.core("vector"):
            for band in walk.bands():
                softmax.start(lowest)
                for place in walk.across(band):
                    reader.read(values, *place.of(X), -INF)
                    softmax.add(values)
                with when(logarithm > 0):
                    vector.log(softmax.total, softmax.total)

                for place in walk.across(band):
                    with when(logarithm > 0):
                        reader.read(values, *place.of(X))
                        vector.sub_by_row(values, values, softmax.peak)
                        vector.sub_by_row(values, values, softmax.total)
                    with when(logarithm == 0):
                        with when(walk.width > tile_width):
                            reader.read(values, *place.of(X), -INF)
                            softmax.weigh(values)
                        vector.div_by_row(values, values, softmax.total)
                    writer.write(values, *place.of(Out))


def softmax_backward(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    Grad, Out, DX = (program.matrix(name, dtype) for name in ("grad", "out", "dx"))
    walk, (logarithm,) = Walk(program, tile_rows, tile_width), program.integers("logarithm")

    with program.kernel():
        reader = Reader(program, "x_in", walk.shape, dtype)
        writer = Writer(program, "y", walk.shape, dtype)
        grads, values = program.floats("grads values", *walk.shape)
        total, part = program.floats("total piece", tile_rows)
        program.will_reduce(grads)

        with program.core("vector"):
            for band in walk.bands():
                vector.fill(total, 0.0)
                for place in walk.across(band):
                    reader.read(grads, *place.of(Grad))
                    with when(logarithm == 0):
                        reader.read(values, *place.of(Out))
                        vector.mul(grads, grads, values)
                    add_rows(total, grads, part)

                for place in walk.across(band):
                    reader.read(grads, *place.of(Grad))
                    reader.read(values, *place.of(Out))
                    with when(logarithm == 0):
                        vector.sub_by_row(grads, grads, total)
                        vector.mul(grads, grads, values)
                    with when(logarithm > 0):
                        vector.exp(values, values)
                        vector.mul_by_row(values, values, total)
                        vector.sub(grads, grads, values)
                    writer.write(grads, *place.of(DX))
