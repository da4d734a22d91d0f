"""Cross entropy and its gradient. Memory is the bound, and each reads the logits once."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.activations import cap, cap_slope
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import (
    INF,
    Buffer,
    Expr,
    bind,
    ceil_div,
    clamp,
    every,
    greatest,
    least,
    real,
    select,
    serial,
    when,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.running_softmax import RunningSoftmax
from tileops_ascend.authoring.streams import ANY, Place, Reader, Writer
from tileops_ascend.authoring.walk import Tail, Walk, add_rows

_PULL_PIECE = 8192


class _Targets:
    """A band's classes. They are compared as float32, which holds each of up to 2²⁴ exactly."""

    def __init__(self, program: Program, walk: Walk) -> None:
        self._program, self._walk, self._given = program, walk, program.indices("target")
        (self._ignored,) = program.integers("ignore_index")

    def allocate(self) -> None:
        rows, columns = self._walk.shape
        self._classes, self._shifted = self._program.floats("classes shifted", rows)
        (self._columns,) = self._program.floats("columns", 1, columns)
        self._flat = self._program.view(self._columns, (columns,))

    def prepare(self) -> None:
        vector.set_each(self._flat, real)

    def _of(self, band: Place, row: Expr) -> Expr:
        return self._given.read(band.column + least(row, band.columns - 1))

    def read(self, band: Place) -> None:
        width = self._walk.width
        vector.set_each(self._classes, lambda row: real(clamp(self._of(band, row), -1, width)))

    def is_ignored(self, band: Place, row: Expr) -> Expr:
        return self._of(band, row) == self._ignored

    def one_hot(self, out: Buffer, place: Place) -> None:
        vector.add(self._shifted, self._classes, real(0 - place.column))
        vector.repeat_row(out, self._columns)
        vector.sub_by_row(out, out, self._shifted)
        vector.absolute(out, out)
        vector.mul(out, out, -1.0)
        vector.add(out, out, 1.0)
        vector.maximum(out, out, 0.0)


class _Change:
    """What a model does to its logits. With a cap, `scale` already holds `2 / softcap`."""

    def __init__(self, program: Program) -> None:
        (self.given,), (self._scale, self.softcap) = (
            program.integers("changed"),
            program.reals("scale softcap"),
        )

    def apply(self, values: Buffer, scratch: Buffer) -> None:
        vector.mul(values, values, self._scale)
        with when(self.softcap > 0):
            cap(values, scratch, self.softcap)


def cross_entropy(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    Logits, walk = program.matrix("logits", dtype), Walk(program, tile_rows, tile_width)
    results = [program.matrix(name, "float32", tile_rows) for name in ("losses", "lse", "counts")]
    targets, change, (lowest,) = _Targets(program, walk), _Change(program), program.reals("lowest")

    with program.kernel():
        reader = Reader(program, "x_in", walk.shape, dtype)
        writer = Writer(program, "y", (1, tile_rows), "float32")
        values, scratch = program.floats("values scratch", *walk.shape)
        picked, part, loss, lse, flag = program.floats("picked found loss sums flag", tile_rows)
        flat = [program.view(tile, (1, tile_rows)) for tile in (loss, lse, flag)]
        softmax, tail = RunningSoftmax(program, tile_rows), Tail(program, walk)
        targets.allocate()
        program.will_reduce(values)

        with program.core("vector"):
            targets.prepare()
            tail.prepare(change.given > 0)
            for band in walk.bands():
                targets.read(band)
                softmax.start(lowest)
                vector.fill(picked, -INF)
                for place in walk.across(band):
                    with when(change.given == 0):
                        reader.read(values, *place.of(Logits), -INF)
                    with when(change.given > 0):
                        reader.read(values, *place.of(Logits))
                        change.apply(values, scratch)
                        tail.lower(values, scratch, place)
                    targets.one_hot(scratch, place)
                    vector.keep_where(scratch, values, scratch)
                    vector.row_max(part, scratch)
                    vector.maximum(picked, picked, part)
                    softmax.add(values)
                vector.log(part, softmax.total)
                vector.add(lse, softmax.peak, part)
                vector.sub(loss, softmax.peak, picked)
                vector.add(loss, loss, part)
                vector.fill(flag, 1.0)

                order("v", "s")  # An ignored row may hold NaN, which no product would clear.
                for row in serial(band.columns):
                    with when(targets.is_ignored(band, row)):
                        for tile in (loss, lse, flag):
                            vector.set_one(tile, row, 0.0)
                order("s", "v")
                for tile, target in zip(flat, results, strict=True):
                    writer.write(tile, *band.of(target))


def loss_total(program: Program, tile_rows: int, tile_width: int) -> None:
    """One core adds up the rows' losses and counts, which are few beside the logits."""
    names = ("losses", "counts", "total", "counted")
    Losses, Counts, Total, Counted = (program.matrix(n, "float32", tile_width) for n in names)
    count, mean = program.integers("count mean")

    with program.kernel():
        reader = Reader(program, "x_in", (1, tile_width), "float32")
        writer = Writer(program, "y", (1, tile_rows), "float32")
        (values,) = program.floats("values", tile_rows, tile_width)
        loss, rows, part = program.floats("loss rows piece", tile_rows)
        first = program.view(values, (1, tile_width))
        flat = [program.view(tile, (1, tile_rows)) for tile in (loss, rows)]
        program.will_reduce(values)

        with program.core("vector"):
            for _ in program.share(1):
                vector.fill(values, 0.0)
                for total, source in (loss, Losses), (rows, Counts):
                    vector.fill(total, 0.0)
                    for start in every(0, count, tile_width):
                        reader.read(first, source, start, 1, least(count - start, tile_width))
                        add_rows(total, values, part)
                with when(mean > 0):
                    vector.div(loss, loss, rows)
                for tile, target in zip(flat, (Total, Counted), strict=True):
                    writer.write(tile, target, 0, 1, least(count, 1))


def cross_entropy_backward(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    Logits, Out = program.matrix("logits", dtype), program.matrix("out", dtype)
    Grad, Lse, Counts = (program.matrix(n, "float32", tile_rows) for n in ("grad", "lse", "counts"))
    walk = Walk(program, tile_rows, tile_width)
    targets, (mean,) = _Targets(program, walk), program.integers("mean")
    change, (inverse_cap,) = _Change(program), program.reals("inverse_cap")

    with program.kernel():
        reader = Reader(program, "x_in", walk.shape, dtype)
        own = Reader(program, "row_in", (1, tile_rows), "float32")
        writer = Writer(program, "y", walk.shape, dtype)
        values, scratch, slopes = program.floats("values scratch slopes", *walk.shape)
        factor, shift = program.floats("factor shift", tile_rows)
        flat = [program.view(tile, (1, tile_rows)) for tile in (factor, shift)]
        lines = [
            program.view(values, (1, tile_width), skip=4 * tile_width * row)
            for row in range(tile_rows)
        ]
        targets.allocate()

        with program.core("vector"):
            targets.prepare()
            for band in walk.bands():
                targets.read(band)
                own.read(flat[0], *band.of(Grad))
                with when(mean > 0):
                    own.read(flat[1], *band.of(Counts))
                    vector.div(factor, factor, shift)
                own.read(flat[1], *band.of(Lse))
                ignored = [select(targets.is_ignored(band, row), 1, 0) for row in range(tile_rows)]
                for place in walk.across(band):
                    reader.read(values, *place.of(Logits))
                    with when(change.given > 0):
                        change.apply(values, scratch)
                        cap_slope(slopes, values, inverse_cap)
                    vector.sub_by_row(values, values, shift)
                    vector.exp(values, values)
                    targets.one_hot(scratch, place)
                    vector.sub(values, values, scratch)
                    with when(change.softcap > 0):
                        vector.mul(values, values, slopes)
                    vector.mul_by_row(values, values, factor)
                    for line, skipped in zip(lines, ignored, strict=True):
                        with when(skipped > 0):
                            vector.fill(line, 0.0)
                    writer.write(values, *place.of(Out))


def scale_pull(program: Program) -> None:
    """`pull · grad · scale / count`, for the backward pass of `linear_cross_entropy`."""
    shape = (1, _PULL_PIECE)
    Pull, Out = (
        program.matrix("pull", "float32", _PULL_PIECE),
        program.any_floats("out", _PULL_PIECE),
    )
    grad, count = program.array("grad", "float32"), program.indices("count")
    (size,), (scale,) = program.integers("size"), program.reals("scale")

    with program.kernel():
        reader, writer = Reader(program, "x_in", shape, "float32"), Writer(program, "y", shape, ANY)
        values, factors = program.floats("values factors", *shape)

        with program.core("vector"):
            vector.fill(factors, bind(grad[0] * scale))
            vector.fill(values, real(greatest(count.read(0, 1), 1)))
            vector.div(factors, factors, values)
            for piece in program.share(ceil_div(size, _PULL_PIECE)):
                place = Place(
                    0, piece * _PULL_PIECE, 1, least(size - piece * _PULL_PIECE, _PULL_PIECE)
                )
                reader.read(values, *place.along(Pull))
                vector.mul(values, values, factors)
                writer.write(values, *place.along(Out))
