"""Rotary embedding. Memory is the bound. A tile's rows are one token's heads, which share angles.

A channel becomes x·cos ± partner·sin. In the split form the partners of a tile are another tile.
In the interleaved form they are the same tile, gathered with neighbours exchanged.
"""

from collections.abc import Callable

import tilelang.language as T

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import Channel
from tileops_ascend.authoring.language import (
    Buffer,
    Expr,
    ceil_div,
    divide,
    every,
    floor_div,
    least,
    real,
)
from tileops_ascend.authoring.program import Program, nbytes
from tileops_ascend.authoring.streams import Reader, Writer

HEADS, CHANNELS = SHAPE = (32, 64)


class _Shuffle:
    """Gives place `(row, c)` of a tile the value at `row * row_step + source(c)` of another."""

    def __init__(self, program: Program, name: str) -> None:
        self._program = program
        self._indices = program.tile("ub", f"{name}_indices", SHAPE, "uint32")
        self._first_row = program.tile("ub", f"{name}_first_row", (CHANNELS,), "int32")

    def prepare(self, source: Callable[[Expr], Expr], row_step: int) -> None:
        vector.set_each(self._first_row, lambda c: T.Cast("int32", source(c)))
        for row in range(HEADS):
            skip = nbytes((row, CHANNELS), "int32")
            indices = self._program.view(self._indices, (CHANNELS,), "int32", skip)
            vector.add(indices, self._first_row, row * row_step)

    def apply(self, out: Buffer, tile: Buffer) -> None:
        vector.gather(out, tile, self._indices)


def rope(program: Program, dtype: str, table_dtype: str, interleaved: bool) -> None:
    X, Out = program.matrix("x", dtype), program.matrix("out", dtype)
    Cos, Sin = (program.matrix(name, table_dtype, CHANNELS) for name in ("cos", "sin"))
    batch, length, heads, dim, pairs = program.integers("batch length heads dim pairs")
    strides = {name: program.integers(f"{name}_batch {name}_token") for name in ("x", "cos", "sin")}
    (direction,) = program.reals("direction")
    step = CHANNELS // 2 if interleaved else CHANNELS

    with program.kernel():
        reader, writer = Reader(program, "x_in", SHAPE, dtype), Writer(program, "y", SHAPE, dtype)
        tables = Reader(program, "table_in", (1, CHANNELS), table_dtype)
        kept = Channel(program, "mte2", "mte3", program.tile("ub", "kept", SHAPE, dtype))
        first, second, cos, sin, turned, cross = program.floats(
            "first second cosines sines turned cross", *SHAPE
        )
        (angles,) = program.floats("angles", 1, CHANNELS)
        if interleaved:
            exchange, doubled = _Shuffle(program, "exchange"), _Shuffle(program, "doubled")
            (signs,), (sign_row,) = (
                program.floats("signs", *SHAPE),
                program.floats("sign", CHANNELS),
            )
        spread = doubled.apply if interleaved else vector.repeat_row

        def turn(own: Buffer, partner: Buffer, combine: Callable[..., None]) -> None:
            vector.mul(turned, own, cos)
            vector.mul(cross, partner, sin)
            combine(turned, turned, cross)

        with program.core("vector"):
            if interleaved:
                exchange.prepare(lambda c: c + 1 - 2 * divide(c, 2)[1], CHANNELS)
                doubled.prepare(lambda c: floor_div(c, 2), 0)
                vector.set_each(sign_row, lambda c: real(2 * divide(c, 2)[1] - 1))
                vector.repeat_row(signs, sign_row)

            groups = ceil_div(heads, HEADS)
            for tile in program.share(batch * length * groups):
                token, group = divide(tile, groups)
                b, t = divide(token, length)
                at = {name: b * outer + t * inner for name, (outer, inner) in strides.items()}
                head = group * HEADS
                rows = least(heads - head, HEADS)
                source, target = at["x"] + head * X.pitch, (token * heads + head) * dim

                for pair in every(0, pairs, step):
                    count = least(pairs - pair, step)
                    tables.read(angles, Cos, at["cos"] + pair, 1, count)
                    spread(cos, angles)
                    tables.read(angles, Sin, at["sin"] + pair, 1, count)
                    vector.mul(angles, angles, direction)
                    spread(sin, angles)
                    if interleaved:
                        reader.read(first, X, source + 2 * pair, rows, 2 * count)
                        exchange.apply(second, first)
                        vector.mul(second, second, signs)
                        turn(first, second, vector.add)
                        writer.write(turned, Out, target + 2 * pair, rows, 2 * count)
                    else:
                        reader.read(first, X, source + pair, rows, count)
                        reader.read(second, X, source + pairs + pair, rows, count)
                        turn(first, second, vector.sub)
                        writer.write(turned, Out, target + pair, rows, count)
                        turn(second, first, vector.add)
                        writer.write(turned, Out, target + pairs + pair, rows, count)

                for channel in every(2 * pairs, dim, CHANNELS):
                    count = least(dim - channel, CHANNELS)
                    with kept.fill() as raw:
                        X.load(raw, source + channel, rows, count)
                    with kept.drain() as raw:
                        Out.store(raw, target + channel, rows, count)
