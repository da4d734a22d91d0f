"""Rotary embedding. Memory is the bound. A tile's rows are one token's heads, which share angles.

A channel becomes x·cos ± partner·sin. In the split form the partners of a tile are another tile.
In the interleaved form they are the same tile, gathered with neighbours exchanged.
"""

from collections.abc import Callable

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
    narrow,
    real,
    serial,
    when,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import ANY, Reader, Writer
from tileops_ascend.authoring.walk import Walk

HEADS, CHANNELS = SHAPE = (32, 64)


def _neighbour(channel: Expr) -> Expr:
    return narrow(channel + 1 - 2 * divide(channel, 2)[1])


def rope(program: Program, dtype: str, table_dtype: str, interleaved: bool) -> None:
    X, Out = program.matrix("x", dtype), program.matrix("out", dtype)
    Cos, Sin = (program.matrix(name, table_dtype, CHANNELS) for name in ("cos", "sin"))
    batch, length, heads, dim, pairs = program.integers("batch length heads dim pairs")
    strides = {name: program.integers(f"{name}_batch {name}_token") for name in ("x", "cos", "sin")}
    # In whole tables, where the angles for each half of the channels start.
    first_sin, second_cos, second_sin = program.integers("first_sin second_cos second_sin")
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
            exchange, doubled = (
                program.tile("ub", name, SHAPE, "uint32") for name in ("exchange", "doubled")
            )
            (signs,), (sign_row,) = (
                program.floats("signs", *SHAPE),
                program.floats("sign", CHANNELS),
            )

        def read_angles(cos_at: Expr, sin_at: Expr, count: Expr) -> None:
            for out, table, offset in ((cos, Cos, cos_at), (sin, Sin, sin_at)):
                tables.read(angles, table, offset, 1, count)
                if out is sin:
                    vector.mul(angles, angles, direction)
                if interleaved:
                    vector.gather(out, angles, doubled)
                else:
                    vector.repeat_row(out, angles)

        def turn(own: Buffer, partner: Buffer, combine: Callable[..., None]) -> None:
            vector.mul(turned, own, cos)
            vector.mul(cross, partner, sin)
            combine(turned, turned, cross)

        with program.core("vector"):
            if interleaved:
                vector.pattern(program, exchange, _neighbour, lambda row: row * CHANNELS)
                vector.pattern(program, doubled, lambda c: narrow(floor_div(c, 2)), lambda row: 0)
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
                    cos_at, sin_at = at["cos"] + pair, at["sin"] + pair
                    read_angles(cos_at, sin_at + first_sin, count)
                    if interleaved:
                        reader.read(first, X, source + 2 * pair, rows, 2 * count)
                        vector.gather(second, first, exchange)
                        vector.mul(second, second, signs)
                        turn(first, second, vector.add)
                        writer.write(turned, Out, target + 2 * pair, rows, 2 * count)
                    else:
                        reader.read(first, X, source + pair, rows, count)
                        reader.read(second, X, source + pairs + pair, rows, count)
                        turn(first, second, vector.sub)
                        writer.write(turned, Out, target + pair, rows, count)
                        with when(second_cos > 0):
                            read_angles(cos_at + second_cos, sin_at + second_sin, count)
                        turn(second, first, vector.add)
                        writer.write(turned, Out, target + pairs + pair, rows, count)

                for channel in every(2 * pairs, dim, CHANNELS):
                    count = least(dim - channel, CHANNELS)
                    with kept.fill() as raw:
                        X.load(raw, source + channel, rows, count)
                    with kept.drain() as raw:
                        Out.store(raw, target + channel, rows, count)


def table_backward(program: Program) -> None:
    """The tensors are the pairs' members, each `[token, head, pair]`. A tile's rows are tokens."""
    names = ("a", "b", "da", "db")
    sources = [(program.any_floats(name), *program.integers(f"{name}_head")) for name in names]
    results = [program.matrix(name, "float32") for name in ("dcos", "dsin")]
    walk, (heads,) = Walk(program, *SHAPE), program.integers("heads")

    with program.kernel():
        reader, writer = Reader(program, "x_in", SHAPE, ANY), Writer(program, "y", SHAPE, "float32")
        a, b, da, db = members = program.floats("first second dfirst dsecond", *SHAPE)
        dcos, dsin, term = program.floats("cos_sums sin_sums term", *SHAPE)
        terms = [(dcos, da, a, vector.add), (dcos, db, b, vector.add)]
        terms += [(dsin, db, a, vector.add), (dsin, da, b, vector.sub)]

        with program.core("vector"):
            for band in walk.bands():
                for place in walk.across(band):
                    vector.fill(dcos, 0.0)
                    vector.fill(dsin, 0.0)
                    for head in serial(heads):
                        for tile, (source, step) in zip(members, sources, strict=True):
                            _, offset, *size = place.of(source)
                            reader.read(tile, source, offset + head * step, *size)
                        for total, grad, x, join in terms:
                            vector.mul(term, grad, x)
                            join(total, total, term)
                    for tile, target in zip((dcos, dsin), results, strict=True):
                        writer.write(tile, *place.of(target))
