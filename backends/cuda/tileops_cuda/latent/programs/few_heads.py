"""Latent attention on Hopper, for up to 16 heads of all queries.

Bringing in the keys is the bound, so shared memory holds three blocks of them and little else.
A WGMMA would be three quarters empty. The warps' own products take 16 rows, keep the queries in
registers, and take any layout, so TMA can copy each key whole. Three warpgroups form a line:

- The loader brings in a share's queries, as if they were a block, and then its keys.
- The scorer takes `q·k`, and posts it.
- The accumulator takes the softmax, and adds `p·v` to the output.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.latent.attention import BLOCK, FEW_HEADS, WIDTHS
from tileops_cuda.latent.programs import whole_rows
from tileops_cuda.latent.programs.whole_rows import Row
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs import shares
from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.merge import merge_shares
from tileops_portable.attention.programs.sequences import Sequences, checked_page
from tileops_portable.attention.programs.shares import Share, Split
from tileops_portable.language import Buffer, Expr, assume_aligned, divide, opaque
from tileops_portable.latent.attention import LatentVariant
from tileops_portable.latent.programs.attention import BY_COLUMNS, scale_rows
from tileops_portable.latent.programs.keys import Keys
from tileops_portable.latent.programs.signature import latent_signature

_SLOTS = 3
_WARPS = WARPGROUP // WARP
_CHAINS = 3
_PAD = 8
"""Elements after each row of scores, which put the next in other banks."""

_PRELUDE = """
// 16 queries by 16 keys. One chain of sums would leave each product waiting for the last.
__device__ __forceinline__ void multiply(float* sums, const int* queries, int row) {
  int keys[36 * 4];
  read_strips(keys, row);
#pragma unroll
  for (int i = 0; i < 2 * 36; ++i) {
    float* d = sums + i % 6 * 4;
    const int *a = queries + i / 2 * 4, *b = keys + 2 * i;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.HALF.HALF.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      "{%8, %9}, {%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] += sums[8 + i] + sums[16 + i];
}
"""


@dataclass(frozen=True)
class _Shared:
    keys: Buffer
    masks: Buffer
    """What is added to each key's scores: 0, or minus infinity."""
    scores: Buffer
    weights: Buffer
    factors: Buffer
    keys_ring: Ring
    scores_ring: Ring


def _copy_rows(
    shared: _Shared, step: Expr, count: int, tensor: Buffer, row: Row, once: bool
) -> Expr:
    """So many in all, of which this thread names one."""
    ring, each = shared.keys_ring, count // _WARPS
    first = whole_rows.address(shared.keys, ring.slot(step), _warp() * each)
    return whole_rows.copy(first, each, tensor, row, ring.barrier(step), once)


def _warp() -> Expr:
    return T.get_thread_binding() % WARPGROUP // WARP


def _row_of(count: int) -> Expr:
    """This thread's among so many. Each warp's first lanes have them all."""
    return _warp() * (count // _WARPS) + T.get_thread_binding() % (count // _WARPS)


def _head_row(share: Share, index: Expr, i: Expr) -> Row:
    query = opaque(share.worker.query(i))
    return index, query, opaque(share.worker.head(i, query))


def _entry_type(keys: Keys) -> str:
    return keys.variant.block_table or "int32"


@T.macro
def _look_up(keys: Keys, share: Share, key: Expr, entry: Buffer, row: Buffer) -> None:
    """A block ahead of its use, so the entry is not checked yet."""
    sequences = keys.sequences
    if sequences.variant.paged:
        index = key if keys.variant.sparse else divide(key, sequences.page)
        entry[0] = sequences.block_table[share.span.batch, index]
        row[0] = 0 if keys.variant.sparse else key - index * sequences.page
    else:
        entry[0] = share.span.batch
        row[0] = key


@T.macro
def load(shared: _Shared, share: Share, count: Buffer, q: Buffer, keys: Keys) -> None:
    entry = T.alloc_local((1,), _entry_type(keys))
    row = T.alloc_local((1,), "int32")
    ring, tile, pages = shared.keys_ring, share.tile, keys.cache.shape[0]

    _look_up(keys, share, opaque(tile.first_key + _row_of(BLOCK)), entry, row)
    first = opaque(count[0])
    ring.wait_empty(first)
    head = T.meta_var(_head_row(share, share.span.batch, _row_of(FEW_HEADS)))
    _copy_rows(shared, first, FEW_HEADS, q, head, once=False)
    for block in T.serial(tile.blocks):
        step = opaque(first + 1 + block)
        key = opaque(tile.first_key + block * BLOCK + _row_of(BLOCK))
        place = T.meta_var((opaque(checked_page(entry[0], pages)), opaque(row[0])))
        present = T.And(place[0] < pages, key < tile.key_end)
        _look_up(keys, share, key + BLOCK, entry, row)
        ring.wait_empty(step)
        if T.get_thread_binding() % WARP < BLOCK // _WARPS:
            shared.masks[ring.slot(step), _row_of(BLOCK)] = T.if_then_else(
                present, T.float32(0), -T.infinity("float32")
            )
        # A missing key must be zeros: a weight of 0 would not cancel a NaN.
        source = T.meta_var((T.if_then_else(present, place[0], -1), place[1]))
        # A dense cache is read once, but many queries choose the same sparse keys.
        _copy_rows(shared, step, BLOCK, keys.cache, source, once=not keys.variant.sparse)
    count[0] = first + 1 + tile.blocks


@T.macro
def score(shared: _Shared, share: Share, count: Buffer) -> None:
    queries = T.alloc_local((WIDTHS[0] // 16, 4), "int32")
    sums = T.alloc_local((_CHAINS, 2, 4), "float32")
    ring, lane = shared.keys_ring, T.get_thread_binding() % WARP

    first = opaque(count[0])
    ring.wait_full(first)
    row = whole_rows.address(shared.keys, ring.slot(first), lane % 16, lane // 16 * 8)
    T.call_extern("handle", "read_strips", queries.access_ptr("w"), row)
    T.sync_warp()
    ring.release(first)
    column = _warp() * 16 + lane % 4 * 2
    for block in T.serial(share.tile.blocks):
        step, posted = opaque(first + 1 + block), opaque(count[1] + block)
        slot = opaque(ring.slot(step))
        ring.wait_full(step)
        T.clear(sums)
        for n, i in T.grid(2, 4):
            sums[_CHAINS - 1, n, i] = shared.masks[slot, column + 8 * n + i % 2]
        key = _warp() * 16 + lane // 16 * 8 + lane % 8
        key_row = whole_rows.address(shared.keys, slot, key, lane // 8 % 2 * 8)
        T.call_extern("handle", "multiply", sums.access_ptr("rw"), queries.access_ptr("r"), key_row)
        shared.scores_ring.wait_empty(posted)
        for n, lower in T.grid(2, 2):
            for i in T.vectorized(2):
                shared.scores[lane // 4 + 8 * lower, column + 8 * n + i] = sums[0, n, 2 * lower + i]
        shared.scores_ring.commit(posted)
    count[0] = first + 1 + share.tile.blocks
    count[1] += share.tile.blocks


def _eight_threads_to_a_row() -> Any:
    return T.Fragment(
        (FEW_HEADS, BLOCK),
        forward_thread_fn=lambda i, j: i * 8 + j % 8,
        forward_index_fn=lambda i, j: j // 8,
    )


@T.macro
def accumulate(shared: _Shared, share: Share, count: Buffer, split: Split, scale: Expr) -> None:
    scores = T.alloc_fragment((FEW_HEADS, BLOCK), "float32")
    output = T.alloc_fragment((FEW_HEADS, WIDTHS[1]), "float32")
    queries = T.alloc_fragment((FEW_HEADS,), "int32")
    softmax = online.alloc_softmax(FEW_HEADS)
    T.annotate_layout({scores: _eight_threads_to_a_row()})
    ring, tile = shared.keys_ring, share.tile

    shares.find_queries(share.worker, queries)
    online.reset_softmax(softmax)
    T.clear(output)
    first = opaque(count[0])
    for block in T.serial(tile.blocks):
        step, posted = opaque(first + 1 + block), opaque(count[1] + block)
        shared.scores_ring.wait_full(posted)
        T.copy(shared.scores[:, 0:BLOCK], scores)
        T.sync_warp()
        shared.scores_ring.release(posted)
        key = opaque(tile.first_key + block * BLOCK)
        online.add_block(softmax, tile, scores, key, scale, queries)
        pipeline.sync_consumer(0)
        T.copy(scores, shared.weights)
        T.copy(softmax.rescale, shared.factors)
        pipeline.sync_consumer(0)
        scale_rows(output, shared.factors)
        values = T.meta_var(shared.keys[ring.slot(step), :, 0 : WIDTHS[1]])
        T.gemm(shared.weights, values, output, policy=BY_COLUMNS)
        if block + 1 < tile.blocks:
            ring.release(step)
    count[0] = first + 1 + tile.blocks
    count[1] += tile.blocks

    shares.finish_rows(split, share, softmax, queries, scale)
    pipeline.sync_consumer(0)
    T.copy(softmax.rescale, shared.factors)
    pipeline.sync_consumer(0)
    scale_rows(output, shared.factors)
    _store_through(shared, opaque(first + tile.blocks), output, share, split)


@T.macro
def _store_through(shared: _Shared, step: Expr, output: Buffer, share: Share, split: Split) -> None:
    """By way of the last block of keys."""
    slot = opaque(shared.keys_ring.slot(step))
    T.copy(output, shared.keys[slot, 0:FEW_HEADS, 0 : WIDTHS[1]])
    pipeline.sync_consumer(0)
    if share.whole:
        _store_rows(shared.keys, slot, share, split.out, share.span.batch)
    else:
        _store_rows(shared.keys, slot, share, split.partials, opaque(share.slot))
    T.fence_proxy_async()  # TMA writes this slot next.
    T.sync_warp()
    shared.keys_ring.release(step)


@T.macro
def _store_rows(slots: Buffer, slot: Expr, share: Share, tensor: Buffer, index: Expr) -> None:
    """Eight threads to a row."""
    i, lane = T.get_thread_binding() // 8, T.get_thread_binding() % 8
    row = T.meta_var(_head_row(share, index, i))
    offset = pipeline.row_offset(tensor, row, row[1] < tensor.shape[1], lane * 8)
    whole_rows.store(tensor, offset, whole_rows.address(slots, slot, i, lane * 8))


def hopper_few_latent_heads(variant: LatentVariant) -> Any:
    Q, Cache, Scales, Rotary, KVLen, Table, Out, Lse, Partials, Directory = latent_signature(
        variant, variant.dtype
    )
    half = "bf16" if variant.dtype == "bfloat16" else "f16"
    prelude = pipeline.PRELUDE + whole_rows.PRELUDE + _PRELUDE.replace("HALF", half)

    @T.prim_func
    def program(
        q: Q,
        cache: Cache,
        scales: Scales,
        rotary: Rotary,
        kv_len: KVLen,
        block_table: Table,
        out: Out,
        lse: Lse,
        partials: Partials,
        directory: Directory,
        scale_log2: T.float32,
        behind: T.int32,
        ahead: T.int32,
    ) -> None:
        T.annotate_pass_configs(
            {**pipeline.PASS_CONFIGS, "tl.disable_wgmma": True, "tl.enable_fast_math": True}
        )
        sequences = Sequences(variant.attention, q, cache, (None, None, kv_len, block_table))
        split = Split(sequences, (behind, ahead), BLOCK, 1, None, out, lse, partials, directory)
        keys = Keys(variant, sequences, cache, scales, rotary)
        with T.Kernel(split.grid(FEW_HEADS), threads=3 * WARPGROUP, prelude=prelude) as item:
            T.pdl_trigger()
            assume_aligned(q, cache, out, partials)
            slots = T.alloc_shared((_SLOTS, BLOCK, WIDTHS[0]), variant.dtype)
            # The rest is static, so that `slots` starts where TMA's swizzle does.
            masks = T.alloc_shared((_SLOTS, BLOCK), "float32", scope="shared")
            scores = T.alloc_shared((FEW_HEADS, BLOCK + _PAD), "float32", scope="shared")
            weights = T.alloc_shared((FEW_HEADS, BLOCK), variant.dtype, scope="shared")
            factors = T.alloc_shared((FEW_HEADS,), "float32", scope="shared")
            T.annotate_layout({slots: whole_rows.layout(slots)})
            shared = _Shared(
                *(slots, masks, scores, weights, factors),
                pipeline.alloc_ring(_SLOTS, _WARPS, WARPGROUP),
                pipeline.alloc_ring(1, WARPGROUP, WARPGROUP),
            )
            worker = shares.find_worker(split, item, FEW_HEADS)
            count = T.alloc_local((2,), "int32")
            T.clear(count)

            thread = T.get_thread_binding()
            if thread < WARPGROUP:
                shares.for_each_share(
                    split, worker, lambda share: accumulate(shared, share, count, split, scale_log2)
                )
            elif thread < 2 * WARPGROUP:
                T.inc_max_nreg(240)
                shares.for_each_share(split, worker, lambda share: score(shared, share, count))
            else:
                T.dec_max_nreg(96)
                shares.for_each_share(
                    split, worker, lambda share: load(shared, share, count, q, keys)
                )
        merge_shares(variant.op, split, overlap=True)

    return program
