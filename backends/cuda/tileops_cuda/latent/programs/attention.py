"""Latent attention on Hopper, dense or sparse.

With over 64 heads the tensor cores are the bound, and with fewer, reading the cache. A tile of
64 queries and two blocks of 64 keys fill shared memory, and the tile's output fills the registers
of two warpgroups. So four warpgroups form an assembly line, on which the two blocks alternate:

- The loader brings in a block of keys, each part of its channels as it falls free.
- The scorer takes `q·k` and the softmax, and posts the weights.
- Two accumulators add `p·v` to the output, half of its columns at a time. The second half waits
  for the next block's `q·k`, so that it fills the tensor cores during that block's softmax.

Each walks the same shares of `shares.py`, and counts the blocks that have passed.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.attention.programs import lazy_softmax
from tileops_cuda.attention.programs.transfers import zero_unused_rows
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.latent.attention import BLOCK, WIDTHS
from tileops_cuda.latent.programs import fp8 as latent_fp8
from tileops_cuda.latent.programs import loader
from tileops_cuda.latent.programs.loader import Part
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs import shares
from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.attention.programs.merge import merge_shares
from tileops_portable.attention.programs.sequences import Sequences
from tileops_portable.attention.programs.shares import Share, Split
from tileops_portable.language import Buffer, Expr, assume_aligned, opaque
from tileops_portable.latent.attention import LatentVariant
from tileops_portable.latent.programs import keys as gathering
from tileops_portable.latent.programs.attention import BY_COLUMNS, scale_rows
from tileops_portable.latent.programs.keys import LANES, Keys
from tileops_portable.latent.programs.signature import latent_signature

_HALF = WIDTHS[1] // 2
_ACCUMULATORS = 2 * WARPGROUP
_SCORER = 1
"""Its number for `sync_consumer`. The accumulators meet at the barrier before its own."""

# A thread holds two neighbours of every eight columns, for two rows in turn.
_PRELUDE = """
__device__ __forceinline__ void store_row(
    void* tensor, long long offset, const float* left, const float* right, int first) {
  if (offset < 0) return;
  float2* row = (float2*)((char*)tensor + offset);
#pragma unroll
  for (int i = 0; i < 64; i += 4) {
    row[i] = make_float2(left[first + i], left[first + i + 1]);
    row[128 + i] = make_float2(right[first + i], right[first + i + 1]);
  }
}
"""


@dataclass(frozen=True)
class _Shared:
    by_tma: bool
    q: Buffer
    rotary: Buffer
    halves: Buffer
    weights: Buffer
    rescale: Buffer
    factors: Buffer
    """What normalises the output, posted with a share's last weights."""
    rotary_ring: Ring
    halves_ring: Ring
    weights_ring: Ring
    scoring_ring: Ring
    """Released when a block's `q·k` has been issued; nothing fills it."""

    def parts(self, step: Expr) -> tuple[Part, Part, Part]:
        """A block's channels, in the order in which they fall free, are loaded, and are scored."""
        return (
            Part(range(2 * _HALF, WIDTHS[0]), self.rotary, self.rotary_ring, step),
            Part(range(_HALF), self.halves, self.halves_ring, 2 * step),
            Part(range(_HALF, 2 * _HALF), self.halves, self.halves_ring, 2 * step + 1),
        )


@T.macro
def load(shared: _Shared, share: Share, count: Buffer, keys: Keys) -> None:
    if keys.variant.packed:
        latent_fp8.unpack_share(keys, share, count, shared.parts)
    else:
        for block in T.serial(share.tile.blocks):
            key = opaque(share.tile.first_key + block * BLOCK)
            parts = T.meta_var(shared.parts(opaque(count[0])))
            if shared.by_tma:
                loader.stream_keys(keys, share, key, parts)
            else:
                loader.gather_keys(keys, share, key, parts)
            count[0] += 1


@T.macro
def _fetch_queries(share: Share, q: Buffer, shared: Buffer) -> None:
    pipeline.sync_consumer(_SCORER)  # Every warp has finished with the last share's.
    loader.start_loading_queries(share, q, shared)
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    T.fence_proxy_async()
    pipeline.sync_consumer(_SCORER)


def _ignores_any(keys: Keys, share: Share, key: Expr) -> Expr:
    """Whether any index of the block is outside the cache. Each lane looks at two."""
    if not keys.variant.sparse:
        return False
    pages, lane = keys.cache.shape[0], T.get_thread_binding() % WARP
    mine = [keys.sequences.page_of(share.span.batch, key + lane + i, pages) for i in (0, WARP)]
    return opaque(T.any_sync(T.max(*mine) == pages)) != 0


@T.macro
def score(
    shared: _Shared, share: Share, count: Buffer, split: Split, q: Buffer, keys: Keys, scale: Expr
) -> None:
    scores = T.alloc_fragment((BLOCK, BLOCK), "float32")
    queries = T.alloc_fragment((BLOCK,), "int32")
    pages = T.alloc_fragment((BLOCK,), "int32")
    softmax = online.alloc_softmax(BLOCK)
    tile, packed = share.tile, T.meta_var(keys.variant.packed)
    weigh = T.meta_var(lazy_softmax.add_block_unbranched if packed else lazy_softmax.add_block)

    shares.find_queries(share.worker, queries)
    online.reset_softmax(softmax)
    _fetch_queries(share, q, shared.q)
    for block in T.serial(tile.blocks):
        step, key = opaque(count[0]), opaque(tile.first_key + block * BLOCK)
        parts = T.meta_var(shared.parts(step))
        for part in tuple(parts):
            part.ring.wait_full(part.step)
            if not shared.by_tma:  # For the loader's writes.
                T.fence_proxy_async()
            T.wgmma_gemm(
                shared.q[:, part.columns.start : part.columns.stop],
                part.tile(),
                scores,
                transpose_B=True,
                policy=BY_ROWS,
                clear_accum=part is parts[0],
            )
        shared.scoring_ring.release(step)
        ignores = _ignores_any(keys, share, key)
        pipeline.finish_wgmma(0, scores)
        shared.rotary_ring.release(step)
        if shared.by_tma:
            for part in tuple(parts[1:]):
                zero_unused_rows(part.slots, (part.slot,), 0, tile.key_end - key, _SCORER)
        if ignores:
            gathering.find_ignored(keys, share, key, pages)
            gathering.hide_ignored(keys, pages, scores)
        weigh(softmax, tile, scores, key, scale, queries)
        shared.weights_ring.wait_empty(step)
        T.copy(scores, shared.weights)
        T.copy(softmax.rescale, shared.rescale)
        if block + 1 == tile.blocks:
            shares.finish_rows(split, share, softmax, queries, scale)
            T.copy(softmax.rescale, shared.factors)
        T.fence_proxy_async()
        shared.weights_ring.commit(step)
        count[0] += 1


@T.macro
def _add_product(shared: _Shared, part: Part, half: Buffer) -> None:
    T.wgmma_gemm(shared.weights, part.tile(), half, policy=BY_COLUMNS)
    T.wait_wgmma(0)
    pipeline.pin(half, abreast=2)


@T.macro
def accumulate(shared: _Shared, share: Share, count: Buffer, split: Split) -> None:
    # In a block of 512 threads, ptxas takes no WGMMA over 128 columns wide.
    left = T.alloc_fragment((BLOCK, _HALF), "float32")
    right = T.alloc_fragment((BLOCK, _HALF), "float32")
    thread = T.get_thread_binding()

    T.clear(left)
    T.clear(right)
    for block in T.serial(share.tile.blocks):
        step = opaque(count[0])
        parts = T.meta_var(shared.parts(step)[1:])
        shared.weights_ring.wait_full(step)
        row = thread % WARPGROUP // WARP * 16 + thread % 16
        if T.any_sync(shared.rescale[row] != 1) != 0:
            scale_rows(left, shared.rescale)
            scale_rows(right, shared.rescale)
        more = block + 1 < share.tile.blocks
        _add_product(shared, parts[0], left)
        if more:
            shared.halves_ring.release(parts[0].step)
            # With a single tile of rows memory is the bound, and a block must leave at once.
            if split.row_tiles(BLOCK) > 1:
                shared.scoring_ring.wait_empty(step + 2)
        _add_product(shared, parts[1], right)
        if more:
            shared.halves_ring.release(parts[1].step)
            shared.weights_ring.release(step)
        count[0] += 1

    last = opaque(count[0] - 1)
    scale_rows(left, shared.factors)
    scale_rows(right, shared.factors)
    T.sync_warp()
    shared.weights_ring.release(last)
    spent = T.meta_var(shared.parts(last)[1:])
    if share.whole:
        _store_through((left, right), spent, share, split.out)
        T.fence_proxy_async()
        T.sync_warp()
    for part in tuple(spent):
        part.ring.release(part.step)
    if T.Not(share.whole):
        _store_partial((left, right), share, split.partials)


@T.macro
def _store_partial(halves: tuple[Buffer, Buffer], share: Share, partials: Buffer) -> None:
    """In few instructions, since a short call fetches each from memory."""
    thread = T.get_thread_binding() % _ACCUMULATORS
    column = thread // WARPGROUP * (_HALF // 2) + thread % 4 * 2
    for lower in (0, 1):
        i = thread % WARPGROUP // WARP * 16 + lower * 8 + thread % WARP // 4
        query = opaque(share.worker.query(i))
        row = T.meta_var((share.slot, query, share.worker.head(i, query)))
        offset = pipeline.row_offset(partials, row, query < partials.shape[1], column)
        registers = T.meta_var([half.access_ptr("r") for half in halves])
        T.call_extern("handle", "store_row", partials.data, offset, *registers, 2 * lower)


@T.macro
def _store_through(
    halves: tuple[Buffer, Buffer], parts: tuple[Part, ...], share: Share, out: Buffer
) -> None:
    """Write whole lines, by way of the last block of keys."""
    pipeline.named_sync(1, _ACCUMULATORS)
    for half, part in tuple(zip(halves, parts, strict=True)):
        T.copy(half, part.tile())
    pipeline.named_sync(1, _ACCUMULATORS)
    thread, at_once = T.get_thread_binding() % _ACCUMULATORS, _ACCUMULATORS // LANES
    for turn in T.serial(BLOCK // at_once):
        i = turn * at_once + thread // LANES
        query = opaque(share.worker.query(i))
        head = opaque(share.worker.head(i, query))
        for part in tuple(parts):
            for panel in T.unroll(_HALF // (8 * LANES)):
                for d in T.vectorized(8):
                    column = (panel * LANES + thread % LANES) * 8 + d
                    value = T.meta_var(part.slots[part.slot, i, column])
                    out[share.span.batch, query, head, part.columns.start + column] = value


def hopper_latent_attention(variant: LatentVariant, by_tma: bool) -> Any:
    """`by_tma` needs each block of keys to lie within one page."""
    Q, Cache, Scales, Rotary, KVLen, Table, Out, Lse, Partials, Directory = latent_signature(
        variant
    )
    writers = WARP if by_tma else WARPGROUP
    prelude = pipeline.PRELUDE + pipeline.GATHER_PRELUDE + _PRELUDE
    prelude += latent_fp8.prelude(variant.dtype) if variant.packed else ""
    loader_registers, scorer_registers, accumulator_registers = (
        (40, 120, 168) if by_tma else (96, 96, 160) if variant.packed else (80, 96, 168)
    )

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
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, "tl.enable_fast_math": True})
        sequences = Sequences(variant.attention, q, cache, (None, None, kv_len, block_table))
        split = Split(
            sequences, (behind, ahead), BLOCK, 1, None, out, lse, partials, directory, setup=1
        )
        keys = Keys(variant, sequences, cache, scales, rotary)
        with T.Kernel(split.grid(BLOCK), threads=4 * WARPGROUP, prelude=prelude) as item:
            T.pdl_trigger()
            assume_aligned(q, cache, scales, rotary, out, partials)
            q_shared = T.alloc_shared((BLOCK, WIDTHS[0]), variant.dtype)
            rotary_shared = T.alloc_shared((2, BLOCK, WIDTHS[0] - WIDTHS[1]), variant.dtype)
            halves = T.alloc_shared((4, BLOCK, _HALF), variant.dtype)
            weights = T.alloc_shared((BLOCK, BLOCK), variant.dtype)
            rescale = T.alloc_shared((BLOCK,), "float32", scope="shared")
            factors = T.alloc_shared((BLOCK,), "float32", scope="shared")
            shared = _Shared(
                *(by_tma, q_shared, rotary_shared, halves, weights, rescale, factors),
                pipeline.alloc_ring(2, writers, WARPGROUP),
                pipeline.alloc_ring(4, writers, _ACCUMULATORS),
                pipeline.alloc_ring(1, WARPGROUP, _ACCUMULATORS),
                pipeline.alloc_ring(1, readers=WARPGROUP),
            )
            worker = shares.find_worker(split, item, BLOCK)
            count = T.alloc_local((1,), "int32")
            T.clear(count)

            thread = T.get_thread_binding()
            if thread < WARPGROUP:
                T.dec_max_nreg(loader_registers)
                if thread < writers:
                    shares.for_each_share(
                        split, worker, lambda share: load(shared, share, count, keys)
                    )
                T.ptx_commit_group()
                T.ptx_wait_group(0)
            elif thread < 2 * WARPGROUP:
                T.dec_max_nreg(scorer_registers)
                shares.for_each_share(
                    split,
                    worker,
                    lambda share: score(shared, share, count, split, q, keys, scale_log2),
                )
            else:
                T.inc_max_nreg(accumulator_registers)
                shares.for_each_share(
                    split, worker, lambda share: accumulate(shared, share, count, split)
                )
        merge_shares(variant.op, split, overlap=True)

    return program
