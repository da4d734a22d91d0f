"""Vector arithmetic on float32 tiles in UB. The result comes first, and may be an operand.

The vector pipe overlaps its own instructions, so each is followed by a barrier.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tilelang.language as T

from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import INF, Buffer, Expr, bind, emit, narrow, serial
from tileops_ascend.authoring.program import Program


def in_order(instruction: Callable[..., Any]) -> Callable[..., None]:
    def run(*operands: Any) -> None:
        emit(instruction(*(T.float32(x) if isinstance(x, float) else x for x in operands)))
        emit(T.pipe_barrier("v"))

    return run


fill = in_order(T.tile.fill)
add = in_order(T.tile.add)
sub = in_order(T.tile.sub)
mul = in_order(T.tile.mul)
div = in_order(T.tile.div)
maximum = in_order(T.tile.max)
minimum = in_order(T.tile.min)
absolute = in_order(T.tile.abs)
exp = in_order(T.tile.exp)
log = in_order(T.tile.ln)
sqrt = in_order(T.tile.sqrt)
# Of unsigned integers.
shift_left = in_order(T.tile.bitwise_lshift)
shift_right = in_order(T.tile.bitwise_rshift)
# By a tile of indices. `T.tile.gather` shifts its offsets and uses them with no barrier between.
gather = in_order(T.tile.gather_mask)

# A value for each of a tile's rows is kept in a tile of one dimension.
row_max = in_order(lambda out, tile: T.reduce_max(tile, out, dim=-1))
row_sum = in_order(lambda out, tile: T.reduce_sum(tile, out, dim=-1))
sub_by_row = in_order(T.tile.row_expand_sub_experiment)
mul_by_row = in_order(T.tile.row_expand_mul_experiment)
div_by_row = in_order(T.tile.row_expand_div_experiment)
repeat_column = in_order(lambda out, values: T.tile.broadcast(out, values, axis=1))
repeat_row = in_order(lambda out, row: T.tile.broadcast(out, row, axis=0))


@in_order
def convert(out: Buffer, tile: Buffer) -> Any:
    """Copy, widen, or round to the nearest."""
    if out.dtype == tile.dtype:
        return T.copy(tile, out)
    mode = "CAST_NONE" if out.dtype == "float32" and tile.dtype != "int32" else "CAST_RINT"
    return T.tile.cast(out, tile, mode, math.prod(out.shape))


def set_each(row: Buffer, value_at: Callable[[Expr], Expr]) -> None:
    """Have the scalar unit write a tile of one dimension, which is slow."""
    order("v", "s")
    for index in serial(int(row.shape[0])):
        set_one(row, index, value_at(index))
    order("s", "v")


def set_one(row: Buffer, index: Expr, value: Expr) -> None:
    """By the scalar unit, which the caller must order."""
    T.buffer_store(row, value, [narrow(index)])


def get_one(row: Buffer, index: Expr) -> Expr:
    """As `set_one`."""
    value = row[narrow(index)]
    return bind(narrow(value) if row.dtype == "uint8" else value)  # Which has no name in C++.


def pattern(
    program: Program, tile: Buffer, of_column: Callable[[Expr], Expr], of_row: Callable[[int], Any]
) -> None:
    """Fill a tile with `of_column(column) + of_row(row)`, where `of_row(0)` is 0."""
    (count, width), dtype = map(int, tile.shape), tile.dtype.replace("uint", "int")
    first, *others = (program.view(tile, (width,), dtype, 4 * width * r) for r in range(count))
    set_each(first, of_column)
    for index, row in enumerate(others, 1):
        add(row, first, of_row(index))


def keep_where(out: Buffer, x: Buffer, mask: Buffer) -> None:
    """-inf where the mask is 0, and `x` where it is 1. The mask is spoilt."""
    add(mask, mask, -0.5)
    mul(mask, mask, INF)
    minimum(out, x, mask)


def one_if_positive(out: Buffer, x: Buffer) -> None:
    """Two factors take even the least float32 past 1."""
    mul(out, x, 1e30)
    mul(out, out, 1e30)
    maximum(out, out, 0.0)
    minimum(out, out, 1.0)


def one_if_equal(
    out: Buffer, x: Buffer, y: Buffer, scratch: Sequence[Buffer], limits: tuple[Expr, Expr]
) -> None:
    """Clamping to float32's `limits` lets infinities be subtracted. Halving first tells them
    from those limits."""
    fill(out, 0.0)
    for factor in (1.0, 0.5):
        for clamped, source in zip(scratch, (x, y), strict=True):
            mul(clamped, source, factor)
            maximum(clamped, clamped, limits[0])
            minimum(clamped, clamped, limits[1])
        sub(scratch[0], *scratch)
        absolute(scratch[0], scratch[0])
        add(out, out, scratch[0])
    one_if_positive(out, out)
    mul(out, out, -1.0)
    add(out, out, 1.0)


def keep_only_nan(x: Buffer) -> None:
    """All else becomes 0, infinities too."""
    absolute(x, x)
    mul(x, x, -1.0)
    exp(x, x)
    mul(x, x, 0.0)
