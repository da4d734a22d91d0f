"""Join attention over disjoint sets of keys, and the gradients of that. Memory is the bound."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.language import Buffer, Expr, serial, when
from tileops_ascend.authoring.mask import Mask
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.running_softmax import RunningSoftmax
from tileops_ascend.authoring.streams import ANY, Memory, Place, Reader, Writer
from tileops_ascend.authoring.tensors import Matrix
from tileops_ascend.authoring.walk import Walk, add_rows

ROWS, COLUMNS = SHAPE = (16, 128)


class _Parts:
    """Each part's weight is the softmax of the parts' `lse`."""

    def __init__(self, program: Program, lowest: Expr) -> None:
        self._program, self._lowest = program, lowest
        self.reader, self.writer = (
            Reader(program, "x_in", SHAPE, ANY),
            Writer(program, "y", SHAPE, ANY),
        )
        self._row_reader = Reader(program, "row_in", (1, ROWS), "float32")
        self._row_writer = Writer(program, "row_out", (1, ROWS), "float32")
        self.softmax, self._mask = RunningSoftmax(program, ROWS), Mask(program, ROWS * COLUMNS)
        (self._spread,), (self._total,) = (
            program.floats("spread", *SHAPE),
            program.floats("sum", ROWS),
        )

    def read_row(self, out: Buffer, source: Matrix, band: Place, skipped: Expr = 0) -> None:
        flat = self._program.view(out, (1, ROWS))
        self._row_reader.read(flat, source, skipped + band.column, 1, band.columns)

    def write_row(self, values: Buffer, target: Matrix, band: Place) -> None:
        self._row_writer.write(self._program.view(values, (1, ROWS)), *band.of(target))

    def start(self) -> None:
        self.softmax.start(self._lowest)

    def include(self, lse: Buffer) -> None:
        self.softmax.raise_peak(lse)
        self._raise(self._total, lse)
        vector.add(self.softmax.total, self.softmax.total, self._total)

    def weigh(self, lse: Buffer) -> None:
        """In place. A total is at least 1, or else 0, for which each weight is 0."""
        self._raise(lse, lse)
        vector.maximum(self._total, self.softmax.total, 0.5)
        vector.div(lse, lse, self._total)

    def _raise(self, out: Buffer, lse: Buffer) -> None:
        vector.sub(out, lse, self.softmax.peak)
        vector.exp(out, out)

    def times(self, out: Buffer, values: Buffer, weights: Buffer) -> None:
        """A weight of 0 clears even NaN."""
        vector.repeat_column(self._spread, weights)
        self._mask.compare(self._spread, "GT", 0.0)
        self._mask.choose(out, values, 0.0)
        vector.mul(out, out, self._spread)


def merge(program: Program) -> None:
    Out, First, Others = map(program.any_floats, ("out", "first", "others"))
    Lse, FirstLse, OthersLse = (
        program.matrix(name, "float32", ROWS) for name in ("lse", "first_lse", "others_lse")
    )
    walk, (count,), (lowest,) = (
        Walk(program, *SHAPE),
        program.integers("parts"),
        program.reals("lowest"),
    )

    with program.kernel():
        parts, (weights,) = _Parts(program, lowest), program.floats("weights", ROWS)
        values, sums = program.floats("values sums", *SHAPE)

        def read_lse(part: Expr, band: Place) -> None:
            with when(part == 0):
                parts.read_row(weights, FirstLse, band)
            with when(part > 0):
                parts.read_row(weights, OthersLse, band, (part - 1) * walk.count)

        def read(source: Memory, place: Place, skipped: Expr) -> None:
            parts.reader.read(values, *place._replace(row=place.row + skipped).of(source))

        with program.core("vector"):
            for band in walk.bands():
                parts.start()
                for part in serial(count):
                    read_lse(part, band)
                    parts.include(weights)
                vector.log(weights, parts.softmax.total)
                vector.add(weights, weights, parts.softmax.peak)
                parts.write_row(weights, Lse, band)
                for place in walk.across(band):
                    vector.fill(sums, 0.0)
                    for part in serial(count):
                        read_lse(part, band)
                        parts.weigh(weights)
                        with when(part == 0):
                            read(First, place, 0)
                        with when(part > 0):
                            read(Others, place, (part - 1) * walk.count)
                        parts.times(values, values, weights)
                        vector.add(sums, sums, values)
                    parts.writer.write(sums, *place.of(Out))


def merge_backward(program: Program) -> None:
    Grad, A, B, *douts = map(program.any_floats, ("grad", "out_a", "out_b", "dout_a", "dout_b"))
    GradLse, *lses, DLseA, DLseB = (
        program.matrix(name, "float32", ROWS)
        for name in ("grad_lse", "lse_a", "lse_b", "dlse_a", "dlse_b")
    )
    walk, (lowest,) = Walk(program, *SHAPE), program.reals("lowest")

    with program.kernel():
        parts = _Parts(program, lowest)
        *weights, both, shift, other = program.floats("weight_a weight_b both shift other", ROWS)
        grads, a, b = program.floats("grads a b", *SHAPE)
        program.will_reduce(a)

        with program.core("vector"):
            for band in walk.bands():
                parts.start()
                for weight, source in zip(weights, lses, strict=True):
                    parts.read_row(weight, source, band)
                    parts.include(weight)
                for weight in weights:
                    parts.weigh(weight)
                vector.mul(both, *weights)
                vector.fill(shift, 0.0)
                for place in walk.across(band):
                    parts.reader.read(grads, *place.of(Grad))
                    for weight, target in zip(weights, douts, strict=True):
                        parts.times(a, grads, weight)
                        parts.writer.write(a, *place.of(target))
                    # Weight that moves from b to a changes the output by their difference.
                    parts.reader.read(a, *place.of(A))
                    parts.reader.read(b, *place.of(B))
                    vector.sub(a, a, b)
                    vector.mul(a, a, grads)
                    parts.times(a, a, both)
                    add_rows(shift, a, other)
                parts.read_row(other, GradLse, band)
                signs = (DLseA, vector.add), (DLseB, vector.sub)
                for weight, (dlse, join) in zip(weights, signs, strict=True):
                    vector.repeat_column(a, other)
                    parts.times(a, a, weight)
                    vector.row_max(weight, a)
                    join(weight, weight, shift)
                    parts.write_row(weight, dlse, band)
