"""Attention's backward for any GPU, with no atomics: the bits repeat, whatever the batch.

The tensor cores are the bound. Each gradient has one owner that keeps it in registers. One launch
gives a block a tile of keys, and walks the queries of all the heads that see it, for `dk` and
`dv`. Another gives it a tile of queries, and walks their keys, for `dq`. Both recompute the
weights, which makes seven products where five would do with atomics.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import gradients, halves, transfers
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.attention.programs.mask import Reach, key_tile, mask_keys, query_tile
from tileops_portable.attention.programs.scoring import bias_tensor, broadcast
from tileops_portable.attention.programs.sequences import KEYS, QUERIES, Sequences, Span
from tileops_portable.attention.programs.softmax import (
    LARGE,
    Scales,
    add_to_totals,
    alloc_totals,
    any_large,
    clear_padding,
)
from tileops_portable.attention.variant import (
    DELTA,
    LSE,
    MOST_CHANNELS,
    NORM,
    OWNED,
    STAT_ROWS,
    AttentionVariant,
    half_width,
    tile_width,
)
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    divide,
    opaque,
    warp_size,
)


@dataclass(frozen=True)
class _Problem:
    sequences: Sequences
    tensors: tuple[Buffer, ...]
    """`grad`, `q`, `k`, `v` and `stats`."""
    widths: tuple[int, int]
    """Those that a block owns."""
    halved: bool
    owned: int
    walked: int
    scale: Expr
    scales: Scales
    reach: Reach
    bias: Buffer

    def bias_at(
        self, corner: tuple[Expr, ...], key: Expr, axis: int
    ) -> Callable[[Expr, Expr], Expr] | None:
        """For a block of pairs whose queries start at the corner, and run along `axis`."""
        if self.sequences.variant.bias is None:
            return None
        batch, row, head = corner
        return lambda *at: broadcast(self.bias, batch, head, row + at[axis], key + at[1 - axis])

    @property
    def threads(self) -> int:
        return self.owned // 16 * warp_size()


def _any_large(shared: Buffer, held: Buffer) -> Expr:
    """Of the same values in both. A warp that votes needs each thread to look at only two."""
    if warp_size() != 32:
        return any_large(held)
    lane, count = T.get_thread_binding() % 32, int(shared.shape[0])
    mine = [T.abs(shared[(start + lane) % count]) >= LARGE for start in range(0, count, 32)]
    return opaque(T.any_sync(reduce(T.Or, mine))) != 0


@T.macro
def key_gradients(problem: _Problem, dk: Buffer, dv: Buffer) -> None:
    """Either may be None: with wide heads, registers hold only one."""
    sequences, owned, walked = problem.sequences, problem.owned, problem.walked
    variant, (width, v_width) = sequences.variant, problem.widths
    grad, q, k, v, stats = problem.tensors
    kv_heads = k.shape[2]
    halved, dtype = T.meta_var(problem.halved), T.meta_var(variant.dtype)
    # On AMD's chips, the tiles of the widest heads fill the shared memory.
    staged = T.meta_var(not halved or warp_size() == 32)
    blocks = sequences.slots(KEYS, owned) * kv_heads * (1 + halved)
    with T.Kernel(blocks, threads=problem.threads) as block_number:
        assume_aligned(grad, q, k, v, stats, *[d for d in (dk, dv) if d is not None])
        item, half = halves.split_item(block_number, halved)
        k_tile = halves.alloc_tile(owned, width, dtype, half, halved, v_width)
        v_tile = None if dk is None else halves.alloc_tile(owned, v_width, dtype, half, halved)
        q_tile = halves.alloc_tile(walked, width, dtype, half, halved)
        grad_tile = halves.alloc_tile(walked, v_width, dtype, half, halved and dk is not None)
        alloc_statistic = T.meta_var(T.alloc_shared if staged else T.alloc_fragment)
        lse_shared = alloc_statistic((walked,), "float32")
        lse = T.alloc_fragment((walked,), "float32")
        delta = alloc_statistic((walked,), "float32")
        norm = alloc_statistic((walked,), "float32") if variant.biased else None
        weights = T.alloc_fragment((owned, walked), "float32")
        rounded = T.alloc_fragment((owned, walked), variant.dtype)
        slopes = T.alloc_fragment((owned, walked), "float32") if variant.softcap else None
        dots = None if dk is None else T.alloc_fragment((owned, walked), "float32")
        k_sums = None if dk is None else T.alloc_fragment((owned, width), "float32")
        v_sums = None if dv is None else T.alloc_fragment((owned, v_width), "float32")

        slot = divide(item, kv_heads)
        kv_head, group = opaque(item - slot * kv_heads), divide(q.shape[2], kv_heads)
        span, key = sequences.find(KEYS, owned, slot)
        tile = key_tile(span, problem.reach, key, owned, walked)
        first_stat = gradients.first_stat(sequences, span)
        corner = (span.batch, key, kv_head)

        halves.start_loading(k, corner, k_tile)
        if v_tile is not None:
            halves.start_loading(v, corner, v_tile)
        for sums in (k_sums, v_sums):
            if sums is not None:
                T.clear(sums)
        transfers.finish_loading()
        if variant.ragged_keys:
            halves.zero_unused_rows(k_tile, tile.live_start, tile.live_end)
            if v_tile is not None:
                halves.zero_unused_rows(v_tile, tile.live_start, tile.live_end)
        for member in T.serial(group):
            for block in T.serial(tile.blocks):
                head = opaque(kv_head * group + member)
                offset = opaque(tile.first_block + block) * walked
                row = opaque(span.queries.start + offset)
                T.assume(T.And(row >= 0, head >= 0))
                T.sync_threads()
                halves.start_loading(q, (span.batch, row, head), q_tile)
                halves.start_loading(grad, (span.batch, row, head), grad_tile)
                for i in T.Parallel(walked):
                    lse_shared[i] = stats[head, LSE, first_stat + offset + i]
                    delta[i] = stats[head, DELTA, first_stat + offset + i]
                    if variant.biased:
                        norm[i] = stats[head, NORM, first_stat + offset + i]
                transfers.finish_loading()
                if variant.ragged_queries:
                    halves.zero_unused_rows(q_tile, 0, span.queries.end - row)
                    halves.zero_unused_rows(grad_tile, 0, span.queries.end - row)

                halves.dot_products(k_tile, q_tile, weights)
                T.copy(lse_shared, lse)
                bias = problem.bias_at((span.batch, row, head), key, 1)
                gradients.recompute_weights(variant, weights, slopes, lse, 1, problem.scales, bias)
                gradients.cap_and_mask(tile, weights, row, _any_large(lse_shared, lse))
                if variant.biased:
                    for j, i in T.Parallel(owned, walked):
                        weights[j, i] *= norm[i]
                if dv is not None:
                    T.copy(weights, rounded)
                    T.gemm(rounded, grad_tile.own, v_sums, policy=BY_ROWS)
                if dk is not None:
                    halves.dot_products(v_tile, grad_tile, dots)
                    gradients.score_gradients(variant, weights, slopes, dots, delta, 1)
                    T.copy(dots, rounded)
                    T.gemm(rounded, q_tile.own, k_sums, policy=BY_ROWS)
        if dk is not None:
            gradients.scale_tile(k_sums, problem.scale)
            transfers.store_tile(k_sums, k_tile.own, dk, corner, tile.owned_rows, k_tile.first)
        if dv is not None:
            transfers.store_tile(v_sums, k_tile.own, dv, corner, tile.owned_rows, grad_tile.first)


def _first_stat(problem: _Problem, span: Span, slot: Expr, row: Expr) -> Expr:
    if problem.owned == STAT_ROWS:
        return slot * STAT_ROWS
    return gradients.first_stat(problem.sequences, span) + row - span.queries.start


@T.macro
def query_gradients(problem: _Problem, dq: Buffer) -> None:
    sequences, owned, walked = problem.sequences, problem.owned, problem.walked
    variant, (width, v_width) = sequences.variant, problem.widths
    grad, q, k, v, stats = problem.tensors
    slots, heads = sequences.slots(QUERIES, owned), q.shape[2]
    halved, dtype = T.meta_var(problem.halved), T.meta_var(variant.dtype)
    with T.Kernel(slots * heads * (1 + halved), threads=problem.threads) as block_number:
        assume_aligned(grad, q, k, v, dq)
        item, half = halves.split_item(block_number, halved)
        q_tile = halves.alloc_tile(owned, width, dtype, half, halved)
        grad_tile = halves.alloc_tile(owned, v_width, dtype, half, halved)
        k_tile = halves.alloc_tile(walked, width, dtype, half, halved)
        v_tile = halves.alloc_tile(walked, v_width, dtype, half, halved)
        lse = T.alloc_fragment((owned,), "float32")
        delta = T.alloc_fragment((owned,), "float32")
        weights = T.alloc_fragment((owned, walked), "float32")
        slopes = T.alloc_fragment((owned, walked), "float32") if variant.softcap else None
        dots = T.alloc_fragment((owned, walked), "float32")
        rounded = T.alloc_fragment((owned, walked), variant.dtype)
        sums = T.alloc_fragment((owned, width), "float32")
        totals = alloc_totals(owned) if variant.biased else None

        rank = divide(item, heads)
        slot, head = opaque(slots - 1 - rank), opaque(item - rank * heads)
        kv_head = divide(head, divide(heads, k.shape[2]))
        span, row = sequences.find(QUERIES, owned, slot)
        tile = query_tile(span, problem.reach, row, owned, walked)
        corner = (span.batch, row, head)

        halves.start_loading(q, corner, q_tile)
        halves.start_loading(grad, corner, grad_tile)
        for i in T.Parallel(owned):
            lse[i] = stats[head, LSE, _first_stat(problem, span, slot, row) + i]
            delta[i] = stats[head, DELTA, _first_stat(problem, span, slot, row) + i]
        large = any_large(lse)
        T.clear(sums)
        if variant.biased:
            T.clear(totals)
        for block in T.serial(tile.blocks):
            key = opaque(tile.first_key + block * walked)
            T.assume(T.And(key >= 0, kv_head >= 0))
            T.sync_threads()
            halves.start_loading(k, (span.batch, key, kv_head), k_tile)
            halves.start_loading(v, (span.batch, key, kv_head), v_tile)
            transfers.finish_loading()
            if variant.ragged_keys:
                halves.zero_unused_rows(k_tile, 0, tile.key_end - key)
                halves.zero_unused_rows(v_tile, 0, tile.key_end - key)

            halves.dot_products(q_tile, k_tile, weights)
            halves.dot_products(grad_tile, v_tile, dots)
            bias = problem.bias_at(corner, key, 0)
            gradients.recompute_weights(variant, weights, slopes, lse, 0, problem.scales, bias)
            if large:
                gradients.cap_weights(weights)
            mask_keys(tile, weights, key, T.float32(0), None)
            if variant.biased:
                add_to_totals(totals, weights)
            gradients.score_gradients(variant, weights, slopes, dots, delta, 0)
            T.copy(dots, rounded)
            T.gemm(rounded, k_tile.own, sums, policy=BY_ROWS)
        if variant.biased:
            total = T.alloc_fragment((owned,), "float32")
            T.reduce_sum(totals, total, dim=1)
            for i in T.Parallel(owned):
                total[i] = 1 / T.max(total[i], 1)  # A sink takes the rest of a smaller sum.
            for i in T.Parallel(owned):
                if T.And(i < tile.owned_rows, half == 0):
                    stats[head, NORM, _first_stat(problem, span, slot, row) + i] = total[i]
            for i, d in T.Parallel(owned, width):
                sums[i, d] *= total[i]
        gradients.scale_tile(sums, problem.scale)
        clear_padding(variant, tile, sums)
        transfers.store_tile(sums, q_tile.own, dq, corner, tile.owned_rows, q_tile.first)


def flash_attention_backward(
    variant: AttentionVariant,
    has_grad_lse: bool,
    dim: int,
    v_dim: int,
    walked: int,
    owned: int = OWNED,
    warpgroups: bool = False,
) -> Any:
    Grad, Q, K, V, Out, Lse, GradLse, Sinks, QBounds, KBounds, KVLen, DQ, DK, DV, DSinks, Stats = (
        gradients.backward_signature(variant, has_grad_lse, dim, v_dim)
    )
    Bias, halved = bias_tensor(variant), max(dim, v_dim) > MOST_CHANNELS
    widths = (
        (half_width(dim), half_width(v_dim)) if halved else (tile_width(dim), tile_width(v_dim))
    )
    passes = transfers.PASS_CONFIGS | ({"tl.disable_wgmma": False} if warpgroups else {})

    @T.prim_func
    def program(
        grad: Grad,
        q: Q,
        k: K,
        v: V,
        out: Out,
        lse: Lse,
        grad_lse: GradLse,
        sinks: Sinks,
        q_bounds: QBounds,
        k_bounds: KBounds,
        kv_len: KVLen,
        bias: Bias,
        dq: DQ,
        dk: DK,
        dv: DV,
        dsinks: DSinks,
        stats: Stats,
        scale_log2: T.float32,
        cap_scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
        scale: T.float32,
    ) -> None:
        T.annotate_pass_configs(passes)
        sequences = Sequences(variant, q, k, (q_bounds, k_bounds, kv_len, None))
        tensors, scales = (grad, q, k, v, stats), (scale_log2, cap_scale)
        reach = (behind, ahead)
        problem = _Problem(
            sequences, tensors, widths, halved, owned, walked, scale, scales, reach, bias
        )
        sources = (grad, out, lse, grad_lse if has_grad_lse else None, sinks, stats)
        gradients.write_statistics(sequences, sources, tile_width(v_dim))
        if variant.biased:  # The keys' gradients then need what this adds up.
            query_gradients(problem, dq)
        if sum(widths) <= 256:
            key_gradients(problem, dk, dv)
        else:
            key_gradients(problem, dk, None)
            key_gradients(problem, None, dv)
        if not variant.biased:
            query_gradients(problem, dq)
        gradients.add_up_sinks(variant, stats, dsinks)

    return program
