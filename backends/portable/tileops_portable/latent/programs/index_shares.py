"""What the `index_scores` programs share: their tensors, and which keys a block takes.

A block has a few tokens and one chunk of the keys. It computes the blocks of keys that any of its
tokens wants, and writes -inf over the rest, so a chunk past every bound costs only its stores.
"""

from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from tileops_portable.assertions import require_each, within
from tileops_portable.language import Buffer, Expr, clamped, divide, opaque, optional, strided
from tileops_portable.latent.index_scores import ScoresVariant


def scores_signature(variant: ScoresVariant) -> tuple[Buffer, ...]:
    """Keys that are not paged come as one page."""
    tokens, pool = T.dynamic("tokens"), (T.dynamic("pages"), T.dynamic("page"))
    q = strided("q", (tokens, None, variant.dim), variant.dtype)
    table = variant.block_table
    return (
        q,
        strided("k", (*pool, variant.dim), variant.dtype),
        strided("weights", q.shape[:2], "float32"),
        T.Tensor((tokens,), variant.start),
        T.Tensor((tokens,), variant.end),
        strided("k_scale", pool, "float32") if variant.scaled else optional(1, None),
        strided("block_table", (tokens, None), table) if table else optional(1, None),
        strided("scores", (tokens, None), "float32"),
    )


@dataclass(frozen=True)
class Share:
    """A block answers for the keys `low..high`, and computes `blocks` blocks from `first_key`."""

    token: Expr
    low: Expr
    high: Expr
    first_key: Expr
    blocks: Expr
    wanted: tuple[Expr, Expr]
    """From the first of its keys that a token wants, to the end of the last."""


@T.macro
def find_share(
    item: Expr, tensors: tuple[Buffer, ...], tile_tokens: int, block_n: int, chunk: Expr
) -> Share:
    start, end, scores = tensors
    tokens, keys = scores.shape
    wanted = T.alloc_local((2,), "int32")
    chunks = divide(keys - 1, chunk) + 1
    rank = divide(item, chunks)
    # Under a causal rule the last tokens have the most keys, so they go first.
    token = opaque((T.ceildiv(tokens, tile_tokens) - 1 - rank) * tile_tokens)
    low = opaque((item - rank * chunks) * chunk)
    high = opaque(low + T.min(chunk, keys - low))
    T.assume(T.And(token >= 0, low >= 0))
    wanted[0] = high
    wanted[1] = low
    for t in T.unroll(tile_tokens):
        left = opaque(T.max(clamped(start, token + t, keys), low))
        right = opaque(T.min(clamped(end, token + t, keys), high))
        wanted[0] = T.if_then_else(left < right, T.min(wanted[0], left), wanted[0])
        wanted[1] = T.if_then_else(left < right, T.max(wanted[1], right), wanted[1])
    some = wanted[0] < wanted[1]
    first_key = opaque(T.if_then_else(some, wanted[0] // block_n * block_n, low))
    blocks = opaque(T.if_then_else(some, T.ceildiv(wanted[1] - first_key, block_n), 0))
    return Share(token, low, high, first_key, blocks, (opaque(wanted[0]), opaque(wanted[1])))


def assert_bounds(start: Buffer, end: Buffer, keys: Expr, first: Expr, tokens: int) -> None:
    """Of so many tokens from the `first`, a thread for each. A token past the last reads 0."""
    for name, bounds in (("start", start), ("end", end)):
        require_each(partial(_in_range, bounds, keys, first, tokens), "index_scores", name)


def _in_range(bounds: Buffer, keys: Expr, first: Expr, tokens: int, t: Expr) -> Expr:
    return T.Or(t >= tokens, within(bounds[first + t], 0, keys))


def unwanted(share: Share, block_n: int) -> tuple[tuple[Expr, Expr], ...]:
    """The two ranges of keys that get -inf without a product."""
    return (share.low, share.first_key), (share.first_key + share.blocks * block_n, share.high)


def twice_relu(x: Expr) -> Expr:
    """As cheap as a maximum, which would turn a NaN into 0. The weights are halved to match."""
    return x + T.abs(x)
