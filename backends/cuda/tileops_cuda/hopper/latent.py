"""Latent attention on Hopper, dense or sparse.

With over 64 heads the tensor cores are the bound, and with fewer, reading the cache. A tile of
64 queries and two blocks of 64 keys fill shared memory, and the tile's output fills the registers
of two warpgroups. So four warpgroups form an assembly line, on which the two blocks alternate:

- The loader gathers a block of keys row by row, each part of its channels as it falls free.
- The scorer takes `q·k` and the softmax, and posts the weights.
- Two accumulators add `p·v` to the output, half of its columns at a time. The second half waits
  for the next block's `q·k`, so that it fills the tensor cores during that block's softmax.

Each walks the same shares of `shares.py`, and counts the blocks that have passed.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_cuda.hopper import latent_loader as loader
from tileops_cuda.hopper import pipeline
from tileops_cuda.hopper.latent_loader import BLOCK, Parts
from tileops_cuda.hopper.pipeline import WARP, WARPGROUP, Ring
from tileops_portable.attention import shares
from tileops_portable.attention import softmax as online
from tileops_portable.attention.forward import BY_ROWS
from tileops_portable.attention.merge import merge_shares
from tileops_portable.attention.sequences import Sequences
from tileops_portable.attention.shares import Share, Split
from tileops_portable.language import Buffer, Expr, assume_aligned, opaque
from tileops_portable.latent import keys as gathering
from tileops_portable.latent.keys import LANES, Keys
from tileops_portable.latent.program import BY_COLUMNS, scale_rows
from tileops_portable.latent.variant import LatentVariant

WIDTHS = (576, 512)
_HALF = WIDTHS[1] // 2
_ACCUMULATORS = 2 * WARPGROUP
# What each warpgroup counts: blocks of keys, and shares.
_STEP, _TURN = range(2)
# Weights may reach 2**_SLACK, so that the accumulators seldom rescale.
_SLACK = 6.0


@dataclass(frozen=True)
class _Shared:
    q: Buffer
    k: Buffer
    weights: Buffer
    rescale: Buffer
    factors: Buffer
    """What normalises the output, posted with a share's last weights."""
    q_ring: Ring
    rotary_ring: Ring
    left_ring: Ring
    right_ring: Ring
    weights_ring: Ring
    scoring_ring: Ring
    """Released when a block's `q·k` has been issued; nothing fills it."""

    def parts(self) -> Parts:
        """A block's channels, in the order in which they fall free, are loaded, and are scored."""
        return (
            (self.rotary_ring, range(2 * _HALF, WIDTHS[0])),
            (self.left_ring, range(_HALF)),
            (self.right_ring, range(_HALF, 2 * _HALF)),
        )


@T.macro
def load(shared: _Shared, share: Share, count: Buffer, q: Buffer, keys: Keys) -> None:
    for block in T.serial(share.tile.blocks):
        key = opaque(share.tile.first_key + block * BLOCK)
        loader.load_keys(keys, share, key, shared.k, shared.parts(), opaque(count[_STEP]))
        if block == 0:
            loader.load_queries(share, q, shared.q, shared.q_ring, count[_TURN])
        count[_STEP] += 1
    count[_TURN] += 1


def _ignores_any(keys: Keys, share: Share, key: Expr) -> Expr:
    """Whether any index of the block is outside the cache. Each lane looks at two."""
    if not keys.variant.sparse:
        return False
    pages, lane = keys.cache.shape[0], T.get_thread_binding() % WARP
    mine = [keys.sequences.page_of(share.span.batch, key + lane + i, pages) for i in (0, WARP)]
    return opaque(T.any_sync(T.max(*mine) == pages)) != 0


@T.macro
def score(
    shared: _Shared, share: Share, count: Buffer, split: Split, keys: Keys, scale: Expr
) -> None:
    scores = T.alloc_fragment((BLOCK, BLOCK), "float32")
    queries = T.alloc_fragment((BLOCK,), "int32")
    pages = T.alloc_fragment((BLOCK,), "int32")
    softmax = online.alloc_softmax(BLOCK)
    tile = share.tile

    shares.find_queries(share.worker, queries)
    online.reset_softmax(softmax)
    shared.q_ring.wait_full(count[_TURN])
    for block in T.serial(tile.blocks):
        step, key = opaque(count[_STEP]), opaque(tile.first_key + block * BLOCK)
        for ring, columns in shared.parts():
            ring.wait_full(step)
            T.fence_proxy_async()
            T.wgmma_gemm(
                shared.q[:, columns.start : columns.stop],
                shared.k[ring.slot(step), :, columns.start : columns.stop],
                scores,
                transpose_B=True,
                policy=BY_ROWS,
                clear_accum=ring is shared.rotary_ring,
            )
        shared.scoring_ring.release(step)
        ignores = _ignores_any(keys, share, key)
        pipeline.finish_wgmma(0, scores)
        shared.rotary_ring.release(step)
        if block + 1 == tile.blocks:
            shared.q_ring.release(count[_TURN])
        if ignores:
            gathering.find_ignored(keys, share, key, pages)
            gathering.hide_ignored(keys, pages, scores)
        online.softmax_step(
            keys.variant.attention, softmax, tile, scores, key, (scale, 0), queries, _SLACK
        )
        shared.weights_ring.wait_empty(step)
        T.copy(scores, shared.weights)
        T.copy(softmax.rescale, shared.rescale)
        if block + 1 == tile.blocks:
            shares.finish_rows(split, share, softmax, queries)
            T.copy(softmax.rescale, shared.factors)
        T.fence_proxy_async()
        shared.weights_ring.commit(step)
        count[_STEP] += 1
    count[_TURN] += 1


@T.macro
def _add_product(shared: _Shared, slot: Expr, column: int, half: Buffer) -> None:
    T.wgmma_gemm(
        shared.weights, shared.k[slot, :, column : column + _HALF], half, policy=BY_COLUMNS
    )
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
        step = opaque(count[_STEP])
        slot = shared.left_ring.slot(step)
        shared.weights_ring.wait_full(step)
        row = thread % WARPGROUP // WARP * 16 + thread % 16
        if T.any_sync(shared.rescale[row] != 1) != 0:
            scale_rows(left, shared.rescale)
            scale_rows(right, shared.rescale)
        more = block + 1 < share.tile.blocks
        _add_product(shared, slot, 0, left)
        if more:
            shared.left_ring.release(step)
            # With a single tile of rows memory is the bound, and a block must leave at once.
            if split.row_tiles(BLOCK) > 1:
                shared.scoring_ring.wait_empty(step + 2)
        _add_product(shared, slot, _HALF, right)
        if more:
            shared.right_ring.release(step)
            shared.weights_ring.release(step)
        count[_STEP] += 1

    last = opaque(count[_STEP] - 1)
    scale_rows(left, shared.factors)
    scale_rows(right, shared.factors)
    T.sync_warp()
    shared.weights_ring.release(last)
    if share.whole:
        _store_through((left, right), shared.k, shared.left_ring.slot(last), share, split.out)
        T.sync_warp()
    shared.left_ring.release(last)
    shared.right_ring.release(last)
    if T.Not(share.whole):
        shares.store_rows(share.worker, left, split.partials, opaque(share.slot))
        shares.store_rows(share.worker, right, split.partials, opaque(share.slot), _HALF)


@T.macro
def _store_through(
    halves: tuple[Buffer, Buffer], slots: Buffer, slot: Expr, share: Share, out: Buffer
) -> None:
    """Write whole lines, by way of the last block of keys."""
    pipeline.named_sync(1, _ACCUMULATORS)
    T.copy(halves[0], slots[slot, :, 0:_HALF])
    T.copy(halves[1], slots[slot, :, _HALF : 2 * _HALF])
    pipeline.named_sync(1, _ACCUMULATORS)
    thread, at_once = T.get_thread_binding() % _ACCUMULATORS, _ACCUMULATORS // LANES
    for turn in T.serial(BLOCK // at_once):
        i = turn * at_once + thread // LANES
        query = opaque(share.worker.query(i))
        head = opaque(share.worker.head(i, query))
        for panel in T.unroll(2 * _HALF // (8 * LANES)):
            for d in T.vectorized(8):
                column = (panel * LANES + thread % LANES) * 8 + d
                out[share.span.batch, query, head, column] = slots[slot, i, column]


def hopper_latent_attention(variant: LatentVariant) -> Any:
    Q, Cache, Scales, Rotary, KVLen, Table, Out, Lse, Partials, Directory = variant.signature()
    width = WIDTHS[0]
    loader_registers, scorer_registers, accumulator_registers = (
        (88, 104, 160) if variant.packed else (80, 96, 168)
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
        prelude = pipeline.PRELUDE + pipeline.GATHER_PRELUDE
        with T.Kernel(split.grid(BLOCK), threads=4 * WARPGROUP, prelude=prelude) as item:
            T.pdl_trigger()
            assume_aligned(q, cache, scales, rotary, out, partials)
            q_shared = T.alloc_shared((BLOCK, width), variant.dtype)
            k_shared = T.alloc_shared((2, BLOCK, width), variant.dtype)
            weights = T.alloc_shared((BLOCK, BLOCK), variant.dtype)
            rescale = T.alloc_shared((BLOCK,), "float32", scope="shared")
            factors = T.alloc_shared((BLOCK,), "float32", scope="shared")
            shared = _Shared(
                *(q_shared, k_shared, weights, rescale, factors),
                pipeline.alloc_ring(1, WARPGROUP, WARPGROUP),
                pipeline.alloc_ring(2, WARPGROUP, WARPGROUP),
                pipeline.alloc_ring(2, WARPGROUP, _ACCUMULATORS),
                pipeline.alloc_ring(2, WARPGROUP, _ACCUMULATORS),
                pipeline.alloc_ring(1, WARPGROUP, _ACCUMULATORS),
                pipeline.alloc_ring(1, readers=WARPGROUP),
            )
            worker = shares.find_worker(split, item, BLOCK)
            count = T.alloc_local((2,), "int32")
            T.clear(count)

            thread = T.get_thread_binding()
            if thread < WARPGROUP:
                T.dec_max_nreg(loader_registers)
                shares.for_each_share(
                    split, worker, lambda share: load(shared, share, count, q, keys)
                )
                T.ptx_commit_group()
                T.ptx_wait_group(0)
            elif thread < 2 * WARPGROUP:
                T.dec_max_nreg(scorer_registers)
                shares.for_each_share(
                    split,
                    worker,
                    lambda share: score(shared, share, count, split, keys, scale_log2),
                )
            else:
                T.inc_max_nreg(accumulator_registers)
                shares.for_each_share(
                    split, worker, lambda share: accumulate(shared, share, count, split)
                )
        merge_shares(split, overlap=True)

    return program
