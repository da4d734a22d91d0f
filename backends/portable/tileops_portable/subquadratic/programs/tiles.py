"""What the chunked programs share: their tensors' types, and loading a tile of rows."""

from collections.abc import Callable
from functools import reduce
from operator import add

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.attention.programs.transfers import Team
from tileops_portable.attention.variant import ALIGN
from tileops_portable.language import Buffer, Expr, divide, in_vectors, opaque, optional, strided

Place = tuple[Expr, Expr, Expr, Expr]
"""A tile's batch, first row, head and first channel."""


def sequence_types(dtype: str, keys: str, values: str, grouped: bool = False) -> list[Buffer]:
    """`[B, S, H, D]` for each name in `keys`, and then `[B, S, H, Dv]` for each in `values`. If
    they are `grouped`, the first have heads of their own."""
    *rows, heads = (T.dynamic(name) for name in ("batches", "length", "heads"))
    key_shape = (*rows, T.dynamic("key_heads") if grouped else heads, in_vectors("dim", ALIGN))
    sides = ((keys, key_shape), (values, (*rows, heads, in_vectors("v_dim", ALIGN))))
    return [strided(name, shape, dtype) for names, shape in sides for name in names.split()]


def gate_type(name: str, dtype: str | None, axes: int = 3) -> Buffer:
    """One number for each token and head, or with 4 `axes` for each channel. With no dtype, a
    launch passes None."""
    return optional(1, None) if dtype is None else strided(name, (None,) * axes, dtype)


def split(item: Expr, count: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder of a block's number."""
    outer = divide(item, count)
    inner = opaque(item - outer * count)
    T.evaluate(T.assume(T.And(outer >= 0, inner >= 0)))
    return outer, inner


def total(count: int, term: Callable[[int], Expr]) -> Expr:
    """A sum written out as one expression, which needs no accumulator in memory."""
    return reduce(add, map(term, range(int(count))))


@T.macro
def start_loading(
    tensor: Buffer,
    place: Place,
    shared: Buffer,
    slot: Expr = None,
    shape: tuple[int, int] | None = None,
) -> None:
    """Into `shared`, or one of its slots. Slots of a given `shape` are bands of a matrix's rows.
    The caller commits the copies."""
    batch, row, head, channel = place
    tile = T.meta_var(tuple(shared.shape[-2:]) if shape is None else shape)
    for i, d in transfers.gather(tile, Team(T.get_thread_extent(), None)):
        if slot is None:
            shared[i, d] = tensor[batch, row + i, head, channel + d]
        elif shape is None:
            shared[slot, i, d] = tensor[batch, row + i, head, channel + d]
        else:
            shared[slot * shape[0] + i, d] = tensor[batch, row + i, head, channel + d]
