"""`rope.py`'s turn for two tensors in one launch. A block takes rows of one or the other."""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_portable import overlap
from tileops_portable.assertions import require, within
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    opaque,
    optional,
    quotient,
    strided,
)
from tileops_portable.rows.programs.places import Places, locate
from tileops_portable.rows.programs.rope import Tables, copy_rows, turn_rows
from tileops_portable.rows.programs.tiling import alloc_rows, wide
from tileops_portable.rows.rope import Pairing


def _heads_type(pairing: Pairing, name: str) -> Buffer:
    return strided(name, (None, None, None, pairing.width), pairing.dtype)


def _table_types(dtype: str, width: int) -> list[Buffer]:
    sizes = [T.dynamic(name) for name in ("table_batch", "table_length")]
    return [strided(name, (*sizes, width), dtype) for name in ("cos", "sin")]


@T.macro
def _normalise(
    pairing: Pairing, weight: Buffer, eps: Expr, offset: Expr, first: Buffer, second: Buffer
) -> None:
    """The tile holds all of each head, and then repeats its start."""
    (rows, chunk), pairs = first.shape, T.meta_var(pairing.pairs)
    squares = alloc_rows(pairing.tile, "float32")
    scale = T.alloc_fragment((rows,), "float32")
    for i, j in T.Parallel(rows, chunk):
        both = first[i, j] * first[i, j] + second[i, j] * second[i, j]
        squares[i, j] = T.if_then_else(j < pairs, both, T.float32(0))
    T.reduce_sum(squares, scale, dim=1)
    for i in T.Parallel(rows):
        scale[i] = T.rsqrt(scale[i] / pairing.width + eps)
    for i, j in T.Parallel(rows, chunk):
        first[i, j] *= scale[i] * (wide(weight[j % pairs]) + offset)
        second[i, j] *= scale[i] * (wide(weight[j % pairs + pairs]) + offset)


@T.macro
def _turn(
    pairing: Pairing, x: Buffer, out: Buffer, tables: Tables, norm: tuple[Expr, ...], block: Expr
) -> None:
    places = locate(block, pairing.tile.shape[0], x.shape[1], x.shape[2])
    prepare = partial(_normalise, pairing, *norm) if len(norm) > 0 else None
    turn_rows(pairing, (x, places), (out, places), tables, prepare)


def rope_qk(
    pairing: Pairing, table_dtype: str, weight_dtype: str | None, whole: bool, overlaps: bool
) -> Any:
    Q, K, QOut, KOut = (_heads_type(pairing, name) for name in ("q", "k", "q_out", "k_out"))
    Cos, Sin = _table_types(table_dtype, pairing.pairs * (1 + whole))
    QWeight, KWeight = (optional(pairing.width, weight_dtype) for _ in "qk")
    normed = weight_dtype is not None

    @T.prim_func
    def program(
        q: Q,
        k: K,
        cos: Cos,
        sin: Sin,
        q_weight: QWeight,
        k_weight: KWeight,
        q_out: QOut,
        k_out: KOut,
        sign: T.float32,
        eps: T.float32,
        offset: T.float32,
        q_blocks: T.int32,
        blocks: T.int32,
    ) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(blocks, threads=pairing.tile.threads) as block:
            overlap.pass_through(overlaps)
            if pairing.vector > 1:
                assume_aligned(q, k, cos, sin, q_out, k_out)
            tables = Tables(cos, sin, whole, sign)
            if block < q_blocks:
                _turn(pairing, q, q_out, tables, (q_weight, eps, offset) * normed, block)
            else:
                own = opaque(block - q_blocks)
                _turn(pairing, k, k_out, tables, (k_weight, eps, offset) * normed, own)

    return program


@T.macro
def _in_cache(cache: Buffer, slots: Buffer, places: Places) -> Places:
    """A skipped row goes just past the cache's end, where the write is dropped."""
    rows, capacity = places[0].shape[0], cache.shape[0] * cache.shape[1]
    page = T.alloc_fragment((rows,), "int32")
    row = T.alloc_fragment((rows,), "int32")
    for i in T.Parallel(rows):
        slot = slots[places[1][i]]
        kept = T.And(places[0][i] == 0, within(slot, 0, capacity - 1))
        row[i] = T.if_then_else(kept, T.cast(slot, "int32"), capacity)
        page[i] = quotient(row[i], cache.shape[1])
        row[i] = row[i] - page[i] * cache.shape[1]
        require(within(slot, -1, capacity - 1), "write_rotated_", "slots")
    return page, row, places[2]


def write_rotated(pairing: Pairing, table_dtype: str, slot_dtype: str, overlaps: bool) -> Any:
    """`k` and `v` are one sequence of tokens."""
    Keys, Values, K, V = (_heads_type(pairing, name) for name in ("keys", "values", "k", "v"))
    Cos, Sin = _table_types(table_dtype, pairing.pairs)
    Slots = T.Tensor((T.dynamic("tokens"),), slot_dtype)

    @T.prim_func
    def program(
        keys: Keys, values: Values, k: K, v: V, slots: Slots, cos: Cos, sin: Sin, tiles: T.int32
    ) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(2 * tiles, threads=pairing.tile.threads) as block:
            overlap.pass_through(overlaps)
            if pairing.vector > 1:
                assume_aligned(keys, values, k, v, cos, sin)
            places = locate(block // 2, pairing.tile.shape[0], k.shape[1], k.shape[2])
            stored = _in_cache(keys, slots, places)
            if block % 2 == 0:
                turn_rows(pairing, (k, places), (keys, stored), Tables(cos, sin))
            else:
                copy_rows(pairing, (v, places), (values, stored), 0)

    return program
