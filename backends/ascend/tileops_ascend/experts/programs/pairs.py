"""The steps of a mixture that visit each pair's row, wherever the sort has put it. Memory is the
bound."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.activations import activate, slope
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.fold import Fold
from tileops_ascend.authoring.language import (
    Expr,
    bind,
    ceil_div,
    clamp,
    divide,
    every,
    least,
    let,
    serial,
    when,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import ANY, Place, Reader, Writer

COLUMNS = 2048
SHAPE = (1, COLUMNS)
BAND = 8
"""The pairs whose weights' gradients fill a 32-byte block."""


class _Pairs:
    def __init__(self, program: Program) -> None:
        self._places, self._offsets = program.indices("places"), program.indices("offsets")
        self._weights = program.array("weights", "float32")
        self.count, self.width, self._experts = program.integers("pairs width experts")

    def row(self, pair: Expr) -> Expr:
        return clamp(self._places.read(pair), 0, self.count - 1)

    def live_rows(self) -> Expr:
        return self._offsets.read(self._experts - 1, self.count)

    def weight(self, pair: Expr) -> Expr:
        return bind(self._weights[let(pair)])


def combine(program: Program) -> None:
    Rows, Out, pairs = program.any_floats("rows"), program.any_floats("out"), _Pairs(program)
    tokens, k, weighted = program.integers("tokens k weighted")

    with program.kernel():
        reader, writer = Reader(program, "x_in", SHAPE, ANY), Writer(program, "y", SHAPE, ANY)
        values, sums = program.floats("values sums", *SHAPE)

        with program.core("vector"):
            across, live = ceil_div(pairs.width, COLUMNS), pairs.live_rows()
            for item in program.share(tokens * across):
                token, piece = divide(item, across)
                place = Place(
                    token, piece * COLUMNS, 1, least(pairs.width - piece * COLUMNS, COLUMNS)
                )
                vector.fill(sums, 0.0)
                for pair in every(token * k, (token + 1) * k, 1):
                    row = pairs.row(pair)
                    with when(row < live):
                        reader.read(values, *place._replace(row=row).of(Rows))
                        with when(weighted > 0):
                            vector.mul(values, values, pairs.weight(pair))
                        vector.add(sums, sums, values)
                writer.write(sums, *place.of(Out))


def gate_backward(program: Program) -> None:
    Grad, Both, DBoth, Weighted = map(
        program.any_floats, ("grad", "gate_up", "dgate_up", "weighted")
    )
    DWeights, pairs = program.matrix("dweights", "float32", BAND), _Pairs(program)
    (activation,) = program.integers("activation")

    with program.kernel():
        reader, writer = Reader(program, "x_in", SHAPE, ANY), Writer(program, "y", SHAPE, ANY)
        grads, gate, up, slopes, middle, sums = program.floats(
            "grads gate up slopes middle sums", *SHAPE
        )
        (dweights,), fold = program.floats("by_pair", 1, BAND), Fold(program, COLUMNS)
        results = (slopes, DBoth, 0), (grads, DBoth, pairs.width), (middle, Weighted, 0)

        def differentiate(place: Place, weight: Expr) -> None:
            reader.read(gate, *place.of(Both))
            slope(activation, slopes, gate, up, middle)
            activate(activation, gate, up, middle)
            reader.read(up, *place._replace(column=place.column + pairs.width).of(Both))
            reader.read(grads, *place.of(Grad))
            vector.mul(middle, gate, up)
            vector.mul(slopes, slopes, up)
            vector.mul(slopes, slopes, grads)
            vector.mul(up, middle, grads)
            vector.add(sums, sums, up)
            vector.mul(grads, grads, gate)
            for tile, _, _ in results:
                vector.mul(tile, tile, weight)

        with program.core("vector"):
            live = pairs.live_rows()
            for band in program.share(ceil_div(pairs.count, BAND)):
                count = least(pairs.count - band * BAND, BAND)
                for index in serial(count):
                    row = pairs.row(band * BAND + index)
                    vector.fill(sums, 0.0)
                    for column in every(0, pairs.width, COLUMNS):
                        place = Place(row, column, 1, least(pairs.width - column, COLUMNS))
                        with when(row < live):
                            differentiate(place, pairs.weight(band * BAND + index))
                        for tile, target, skipped in results:
                            with when(row >= live):
                                vector.fill(tile, 0.0)
                            writer.write(tile, *place._replace(column=column + skipped).of(target))
                    vector.set_one(program.view(dweights, (BAND,)), index, fold.sum(sums))
                order("s", "mte3")
                DWeights.store(dweights, band * BAND, 1, count)
                order("mte3", "s")
