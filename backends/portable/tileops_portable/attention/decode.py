"""Attention for a few queries over many keys.

Reading the cache is the bound. So a tile holds the queries of all the heads that share a key
head, and each key is read once; and the keys are cut into shares, so that every processor
streams. Each sequence gets shares in proportion to its length, which is read on the device. A
second launch merges the shares' outputs by their lse, in a fixed order.
"""

from dataclasses import replace
from typing import Any

import tilelang.language as T

from tileops_portable.attention import softmax as online
from tileops_portable.attention import transfers
from tileops_portable.attention.forward import walk_keys
from tileops_portable.attention.mask import QueryTile, Reach, query_tile
from tileops_portable.attention.sequences import Sequences
from tileops_portable.attention.transfers import KeySource
from tileops_portable.attention.variant import AttentionVariant, tile_width
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    divide,
    opaque,
    optional,
    quotient,
    strided,
)

LSE_COLUMNS = 4
"""A share's row is its output and then its lse, padded to a whole vector."""


def _work(sequences: Sequences, sequence: Expr, reach: Reach) -> Expr:
    """How many keys the sequence's queries see."""
    keys = sequences.span(sequence).keys
    return T.cast(T.max(T.min(keys.end - keys.start, reach[0] + sequences.sizes[0]), 0), "int64")


@T.macro
def find_share(sequences: Sequences, reach: Reach, share: Expr, shares: Expr) -> tuple[Expr, ...]:
    """The share's sequence, that sequence's first share, and how many it uses.

    Each is given one, and the spare ones are dealt out by the running sum of work. It uses only
    its proportion of the spare ones, so that equal sequences are cut no finer than was asked for.
    """
    found = T.alloc_local((3,), "int32")
    even = divide(shares, sequences.count)
    found[0] = divide(share, even)
    found[1] = found[0] * even
    found[2] = even
    if sequences.variant.paged:
        # Where the share starts if all sequences are full: this miss then overlaps the lengths'.
        pages = sequences.block_table.shape[1]
        guess = opaque(T.min((share - found[1]) * divide(pages + even - 1, even), pages - 1))
        T.prefetch_l2(sequences.block_table[found[0], guess])
    if sequences.variant.ragged_keys:
        sums = T.alloc_local((4,), "int64")  # In all; so far; before and through the one found.
        spare = T.cast(shares - sequences.count, "int64")
        T.clear(sums)
        if T.And(spare > 0, sequences.count > 1):
            for sequence in T.serial(sequences.count):
                sums[0] += _work(sequences, sequence, reach)
        if sums[0] > 0:
            for sequence in T.serial(sequences.count):
                before = sums[1]
                sums[1] += _work(sequences, sequence, reach)
                reached = before * spare < T.cast(share - sequence + 1, "int64") * sums[0]
                if opaque(T.if_then_else(reached, 1, 0)) > 0:
                    found[0] = sequence
                    sums[2] = before
                    sums[3] = sums[1]
            found[1] = T.cast(sums[2] * spare // sums[0], "int32") + found[0]
            nearest = ((sums[3] - sums[2]) * spare * 2 + sums[0]) // (sums[0] * 2)
            found[2] = T.max(T.cast(nearest, "int32"), 1)
    return opaque(found[0]), opaque(found[1]), opaque(found[2])


def _cut(tile: QueryTile, index: Expr, count: Expr, block_n: int) -> QueryTile:
    """The `index`th of `count` even shares of a tile's blocks; it may have none."""
    each = divide(tile.blocks, count)
    extra = opaque(tile.blocks - each * count)
    first_key = opaque(tile.first_key + (index * each + T.min(index, extra)) * block_n)
    blocks = opaque(each + T.if_then_else(index < extra, 1, 0))
    return replace(tile, first_key=first_key, blocks=blocks)


@T.macro
def merge_shares(
    sequences: Sequences, tensors: tuple[Buffer, ...], kv_heads: Expr, at_once: int, overlap: bool
) -> None:
    """One block for each query and head, which takes `at_once` shares at a time."""
    partials, directory, sinks, out, lse = tensors
    variant, width = sequences.variant, partials.shape[3] - LSE_COLUMNS
    batches, queries, heads, _ = out.shape
    with T.Kernel(batches * queries * heads, threads=8 * at_once) as item:
        assume_aligned(partials, out)
        sums = T.alloc_fragment((at_once, width), "float32")
        peaks = T.alloc_fragment((at_once,), "float32")
        totals = T.alloc_fragment((at_once,), "float32")
        kept = T.alloc_fragment((at_once,), "float32")
        added = T.alloc_fragment((at_once,), "float32")
        peak = T.alloc_fragment((1,), "float32")
        total = T.alloc_fragment((1,), "float32")
        merged = T.alloc_fragment((width,), "float32")

        token = divide(item, heads)
        batch = divide(token, queries)
        head, query = opaque(item - token * heads), opaque(token - batch * queries)
        group = divide(heads, kv_heads)
        kv_head = divide(head, group)
        row = opaque(query * group + head - kv_head * group)
        even = divide(partials.shape[0], batches)
        if overlap:
            T.pdl_sync()
        first = opaque(directory[2 * batch] if variant.ragged_keys else batch * even)
        count = opaque(directory[2 * batch + 1] if variant.ragged_keys else even)

        T.clear(sums)
        T.clear(totals)
        T.fill(peaks, T.min_value("float32"))
        for step in T.serial(T.ceildiv(count, at_once)):
            for i in T.Parallel(at_once):
                index = step * at_once + i
                stored = partials[first + index, kv_head, row, width]
                share_lse = T.if_then_else(index < count, stored, -T.infinity("float32"))
                higher = T.max(peaks[i], share_lse)
                kept[i] = T.exp2(peaks[i] - higher)
                added[i] = T.exp2(share_lse - higher)
                totals[i] = totals[i] * kept[i] + added[i]
                peaks[i] = higher
            for i, d in T.Parallel(at_once, width):
                index = step * at_once + i
                value = T.if_then_else(index < count, partials[first + index, kv_head, row, d], 0.0)
                sums[i, d] = sums[i, d] * kept[i] + value * added[i]

        T.reduce_max(peaks, peak, dim=0)
        for i in T.Parallel(at_once):
            kept[i] = T.exp2(peaks[i] - peak[0])
            totals[i] *= kept[i]
        for i, d in T.Parallel(at_once, width):
            sums[i, d] *= kept[i]
        T.sync_threads()
        T.reduce_sum(totals, total, dim=0)
        T.sync_threads()
        T.reduce_sum(sums, merged, dim=0)
        live = query < sequences.span(batch).queries.end
        sink = None if variant.sinks is None else sinks[head]
        factor, row_lse = online.conclude(peak[0], total[0], live, sink)
        for d in T.Parallel(width):
            out[batch, query, head, d] = T.if_then_else(live, merged[d] * factor, T.float32(0))
        lse[batch, head, query] = row_lse


def flash_decode(
    variant: AttentionVariant,
    dim: int,
    v_dim: int,
    block_m: int,
    block_n: int,
    threads: int,
    overlap: bool,
) -> Any:
    """With `overlap`, the second launch starts early, and waits on the device for the first."""
    Q, K, V, Out, Lse = variant.tensors(dim, v_dim)
    Sinks, QBounds, KBounds, KVLen, Table = variant.side_tensors()
    width, v_width = tile_width(dim), tile_width(v_dim)
    Partials = strided("partials", (None, None, None, v_width + LSE_COLUMNS), "float32")
    Directory = optional(T.dynamic("directory_size"), "int32" if variant.ragged_keys else None)

    @T.prim_func
    def program(
        q: Q,
        k: K,
        v: V,
        sinks: Sinks,
        q_bounds: QBounds,
        k_bounds: KBounds,
        kv_len: KVLen,
        block_table: Table,
        out: Out,
        lse: Lse,
        partials: Partials,
        directory: Directory,
        scale_log2: T.float32,
        cap_scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        sequences = Sequences(variant, q, k, (q_bounds, k_bounds, kv_len, block_table))
        shares, kv_heads, rows, _ = partials.shape
        row_tiles = T.ceildiv(rows, block_m)
        with T.Kernel(shares * kv_heads * row_tiles, threads=threads) as item:
            if overlap:
                T.pdl_trigger()
            assume_aligned(q, k, v, partials)
            q_shared = T.alloc_shared((block_m, width), variant.dtype)
            queries = T.alloc_fragment((block_m,), "int32")
            output = T.alloc_fragment((block_m, v_width), "float32")
            total = T.alloc_fragment((block_m,), "float32")
            softmax = online.alloc_softmax(block_m)

            rank = divide(item, row_tiles)
            turn = divide(rank, kv_heads)
            row, kv_head = opaque(item - rank * row_tiles) * block_m, opaque(rank - turn * kv_heads)
            # Every sequence's first share, then every second one: unused shares come last, and
            # the used ones spread evenly over the processors.
            lap = divide(turn, sequences.count)
            share = opaque((turn - lap * sequences.count) * divide(shares, sequences.count) + lap)
            group = divide(q.shape[2], kv_heads)
            batch, first, count = find_share(sequences, (behind, ahead), share, shares)
            if variant.ragged_keys:
                if T.And(share == first, kv_head + row == 0):
                    directory[2 * batch] = first
                    directory[2 * batch + 1] = count
            if share - first < count:
                span = sequences.span(batch)
                whole = query_tile(span, (behind, ahead), 0, q.shape[1], block_n, variant.piece)
                tile = _cut(whole, share - first, count, block_n)
                T.assume(T.And(kv_head >= 0, kv_head < k.shape[2]))

                query, head = transfers.alloc_places(block_m)
                for i in T.Parallel(block_m):
                    query[i] = quotient(row + i, group)
                    head[i] = (kv_head - query[i]) * group + row + i
                for i, d in transfers.gather(q_shared.shape):
                    q_shared[i, d] = q[batch, query[i], head[i], d]
                T.ptx_commit_group()
                for i in T.Parallel(block_m):
                    queries[i] = quotient(row + i, group)
                source = KeySource(sequences, span, k, v, kv_head)
                walk_keys(
                    source,
                    tile,
                    q_shared,
                    block_n,
                    (scale_log2, cap_scale),
                    softmax,
                    output,
                    queries,
                )
                T.ptx_wait_group(0)  # A share with no block has not waited for its loads.

                T.reduce_sum(softmax.lane_totals, total, dim=1)
                for i in T.Parallel(block_m):
                    softmax.rescale[i] = T.if_then_else(total[i] == 0, T.float32(0), 1 / total[i])
                    total[i] = softmax.shift[i] + T.log2(total[i])
                online.rescale_output(softmax, output)
                T.copy(output, partials[share, kv_head, row : row + block_m, 0:v_width])
                for i in T.Parallel(block_m):
                    partials[share, kv_head, row + i, v_width] = total[i]

        tensors = (partials, directory, sinks, out, lse)
        if shares > 8 * q.shape[0]:
            merge_shares(sequences, tensors, kv_heads, 64, overlap)
        else:
            merge_shares(sequences, tensors, kv_heads, 4, overlap)

    return program
