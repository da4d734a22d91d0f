"""What the `index_scores` programs share: their tensors, and which keys a block takes.

A block has a few tokens and one chunk of the keys. It computes the blocks of keys that any of its
tokens wants, and writes -inf over the rest, so a chunk past every bound costs only its stores.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import tilelang.language as T
import torch

from tileops.backend import Call, Launcher
from tileops_portable.assertions import require_each, within
from tileops_portable.language import (
    VECTOR_BYTES,
    Buffer,
    Expr,
    clamped,
    divide,
    opaque,
    optional,
    strided,
)
from tileops_portable.operands import adapted, reader
from tileops_portable.target import (
    HALF_DTYPES,
    MAX_EXTENT,
    TileKernel,
    ceil_div,
    dtype_name,
    optional_dtype,
)

MAX_HEADS, MAX_DIM = 128, 256


class ScoresVariant(NamedTuple):
    dtype: str
    dim: int
    heads: int
    """A power of two. The heads that a call lacks read as 0."""
    start: str
    end: str
    scaled: bool
    block_table: str | None

    def signature(self) -> tuple[Buffer, ...]:
        """Keys that are not paged come as one page."""
        tokens, pool = T.dynamic("tokens"), (T.dynamic("pages"), T.dynamic("page"))
        q = strided("q", (tokens, None, self.dim), self.dtype)
        table = self.block_table
        return (
            q,
            strided("k", (*pool, self.dim), self.dtype),
            strided("weights", q.shape[:2], "float32"),
            T.Tensor((tokens,), self.start),
            T.Tensor((tokens,), self.end),
            strided("k_scale", pool, "float32") if self.scaled else optional(1, None),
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


class ScoresKernel(TileKernel):
    arguments = ("q", "k", "weights", "start", "end", "k_scale", "block_table")
    dtypes = (*HALF_DTYPES, torch.float8_e4m3fn)
    asserts_bounds = True
    fewest_heads: int

    def decline(self, call: Call) -> str | None:
        _, heads, dim = call.tensors["q"].shape
        if heads > MAX_HEADS or dim > MAX_DIM:
            return f"it takes up to {MAX_HEADS} heads of {MAX_DIM}, not {heads} of {dim}"
        if (keys := call.outputs["scores"].shape[1]) > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} keys, not {keys}"
        return super().decline(call)

    def variant(self, call: Call) -> ScoresVariant:
        q, start, end = (call.tensors[name] for name in ("q", "start", "end"))
        return ScoresVariant(
            dtype=dtype_name(q.dtype),
            dim=q.shape[2],
            heads=max(1 << (q.shape[1] - 1).bit_length(), self.fewest_heads),
            start=dtype_name(start.dtype),
            end=dtype_name(end.dtype),
            scaled="k_scale" in call.tensors,
            block_table=optional_dtype(call, "block_table"),
        )


def launch_in_chunks(call: Call, program: Launcher, tile_tokens: int, chunk: int) -> Launcher:
    q, k, scores = call.tensors["q"], call.tensors["k"], call.outputs["scores"]
    vector = VECTOR_BYTES // q.dtype.itemsize
    pool = (1, *k.shape[:-1])[-2:]
    adapters = (
        reader(q, None, vector),
        reader(k, (*pool, k.shape[-1]), vector),
        *(reader(call.tensors[name]) for name in ("weights", "start", "end")),
        reader(call.tensors.get("k_scale"), pool),
        reader(call.tensors.get("block_table")),
        reader(scores),
    )
    tokens, keys = scores.shape
    return adapted(program, adapters, chunk, ceil_div(tokens, tile_tokens) * ceil_div(keys, chunk))
