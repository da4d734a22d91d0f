"""Latent attention on Hopper, dense or sparse.

With over 64 heads the tensor cores are the bound, and with fewer, reading the cache. The output of
a tile of 64 queries fills the registers of two warpgroups. So four form an assembly line:

- The loader brings in the queries, and then each part of a block of keys as its slot falls free.
- The scorer takes `q·k` and the softmax, and leaves the weights in place of the rotary channels.
  It keeps 256 of the queries' channels in registers, which makes room for half a block more.
- Two accumulators add `p·v` to the output, half of its columns at a time. Halves that are `late`
  wait for the next block's `q·k`, and so fill the tensor cores during that block's softmax.

Each walks the same shares of `shares.py`.
"""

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
from tileops_cuda.latent.programs.slots import HALF, Slots
from tileops_portable.attention.programs import shares
from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.attention.programs.merge import merge_shares
from tileops_portable.attention.programs.sequences import Sequences, checked_page
from tileops_portable.attention.programs.shares import Share, Split
from tileops_portable.language import Buffer, Expr, assume_aligned, opaque, strided
from tileops_portable.latent.attention import PANEL, LatentVariant
from tileops_portable.latent.programs import keys as gathering
from tileops_portable.latent.programs.attention import BY_COLUMNS
from tileops_portable.latent.programs.keys import Keys
from tileops_portable.latent.programs.signature import latent_signature

_ACCUMULATORS = 2 * WARPGROUP
_SCORER = 1
"""Its number for `sync_consumer`. The accumulators' are 0 and 2."""
_BLOCKS = 3
"""On the line at once, at most."""

# TileLang's copy would work out the swizzle again for each of these stores.
_PRELUDE = """
__device__ __forceinline__ void store_weights(void* tile, const float* weights) {
  unsigned row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16, pairs[4];
  unsigned to = __cvta_generic_to_shared(tile) + row * 128 + (threadIdx.x & 16 ^ row % 8 * 16);
#pragma unroll
  for (int strip = 0; strip < 4; ++strip) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm("cvt.rn.HALFx2.f32 %0, %2, %1;" : "=r"(pairs[i])
        : "f"(weights[8 * strip + 2 * i]), "f"(weights[8 * strip + 2 * i + 1]));
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
      ::"r"(to ^ strip * 32), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
  }
}
"""


@T.macro
def load(shared: Slots, share: Share, count: Buffer, q: Buffer, keys: Keys) -> None:
    if keys.variant.packed:
        latent_fp8.unpack_share(keys, share, count, shared.parts)
    else:
        loader.gather_queries(share, q, shared.queries(count))
        count[1] += 1
        for block in T.serial(share.tile.blocks):
            key = opaque(share.tile.first_key + block * BLOCK)
            parts = T.meta_var(shared.parts(count))
            if shared.by_tma:
                loader.stream_keys(keys, share, key, parts)
            else:
                loader.gather_keys(keys, share, key, parts)
            count[0] += 1


@T.macro
def _read_entries(keys: Keys, share: Share, key: Expr, entries: Buffer) -> None:
    """Two of the block's indices for each lane."""
    if keys.variant.sparse:
        for i in (0, 1):
            index = T.meta_var(key + i * WARP + T.get_thread_binding() % WARP)
            entries[i] = keys.sequences.block_table[share.span.batch, index]


def _ignores_any(keys: Keys, entries: Buffer) -> Expr:
    """Whether any index of the block is outside the cache."""
    if not keys.variant.sparse:
        return False
    pages = keys.cache.shape[0]
    mine = [checked_page(entries[i], pages) for i in (0, 1)]
    return opaque(T.any_sync(T.max(*mine) == pages)) != 0


@T.macro
def _take_queries(parts: tuple[Part, ...], held: Buffer) -> None:
    if held is not None:
        parts[0].ring.wait_full(parts[0].step)
        T.copy(parts[0].tile(), held)
        T.fence_proxy_async()
        T.sync_warp()
        for _ in tuple(range(_ACCUMULATORS // WARPGROUP)):  # In place of each accumulator.
            parts[0].ring.release(parts[0].step)
    parts[-1].ring.wait_full(parts[-1].step)
    T.fence_proxy_async()


def _query_channels(shared: Slots, held: Buffer, columns: range) -> Buffer:
    start = columns.start - shared.held
    return held if start < 0 else shared.q[:, start : start + len(columns)]


@T.macro
def score(
    shared: Slots, share: Share, count: Buffer, split: Split, q: Buffer, keys: Keys, scale: Expr
) -> None:
    held = T.alloc_fragment((BLOCK, shared.held), shared.q.dtype) if shared.held else None
    scores = T.alloc_fragment((BLOCK, BLOCK), "float32")
    queries = T.alloc_fragment((BLOCK,), "int32")
    pages = T.alloc_fragment((BLOCK,), "int32")
    entries = T.alloc_local((2,), keys.variant.block_table if keys.variant.sparse else "int32")
    softmax = online.alloc_softmax(BLOCK)
    tile, packed = share.tile, T.meta_var(keys.variant.packed)
    weigh = T.meta_var(lazy_softmax.add_block_unbranched if packed else lazy_softmax.add_block)

    if packed:  # That loader has no registers to spare.
        loader.gather_queries(share, q, shared.queries(count))
    _read_entries(keys, share, tile.first_key, entries)
    shares.find_queries(share.worker, queries)
    online.reset_softmax(softmax)
    _take_queries(shared.queries(count), held)
    count[1] += 1
    for block in T.serial(tile.blocks):
        key, parts = opaque(tile.first_key + block * BLOCK), T.meta_var(shared.parts(count))
        rotary = T.meta_var(parts[0])
        for part in tuple(parts):
            part.ring.wait_full(part.step)
            if not shared.by_tma:  # For the loader's writes.
                T.fence_proxy_async()
            T.wgmma_gemm(
                _query_channels(shared, held, part.columns),
                part.tile(),
                scores,
                transpose_B=True,
                policy=BY_ROWS,
                clear_accum=part is rotary,
            )
        shared.scorer_ring.release(rotary.step)
        ignores = _ignores_any(keys, entries)
        _read_entries(keys, share, key + BLOCK, entries)
        pipeline.finish_wgmma(0, scores)
        pipeline.sync_consumer(_SCORER)  # Every warp has read the rotary channels.
        if shared.by_tma:
            for part in tuple(parts[1:]):
                zero_unused_rows(part.slots, (part.slot,), 0, tile.key_end - key, _SCORER)
        if block + 1 == tile.blocks:
            shared.q_ring.release(count[1] - 1)
        if ignores:
            gathering.find_ignored(keys, share, key, pages)
            gathering.hide_ignored(keys, pages, scores)
        weigh(softmax, tile, scores, key, scale, queries)
        to = T.meta_var(T.address_of(shared.rotary[rotary.slot, 0, 0]))
        T.call_extern("handle", "store_weights", to, scores.access_ptr("r"))
        T.copy(softmax.rescale, shared.rescale[rotary.slot, :])
        if block + 1 == tile.blocks:
            shares.finish_rows(split, share, softmax, queries, scale)
            T.copy(softmax.rescale, shared.factors[rotary.slot, :])
        shared.scorer_ring.commit(rotary.step)
        count[0] += 1


@T.macro
def _scale_halves(halves: tuple[Buffer, Buffer], factors: Buffer, slot: Expr) -> None:
    for half in tuple(halves):
        for i, d in T.Parallel(BLOCK, HALF):
            half[i, d] *= factors[slot, i]


@T.macro
def _add_product(weights: Part, values: Part, half: Buffer) -> None:
    T.wgmma_gemm(weights.tile(), values.tile(), half, policy=BY_COLUMNS)
    T.wait_wgmma(0)
    pipeline.pin(half, abreast=2)


@T.macro
def accumulate(
    shared: Slots, share: Share, count: Buffer, rows: tuple[Buffer, Buffer], late: Expr
) -> None:
    # In a block of 512 threads, ptxas takes no WGMMA over 128 columns wide.
    left = T.alloc_fragment((BLOCK, HALF), "float32")
    right = T.alloc_fragment((BLOCK, HALF), "float32")
    thread = T.get_thread_binding()

    T.clear(left)
    T.clear(right)
    count[1] += 1
    for block in T.serial(share.tile.blocks):
        parts = T.meta_var(shared.parts(count))
        weights = T.meta_var(parts[0])
        shared.scorer_ring.wait_full(weights.step)
        T.fence_proxy_async()  # For the scorer's writes.
        row = thread % WARPGROUP // WARP * 16 + thread % 16
        if T.any_sync(shared.rescale[weights.slot, row] != 1) != 0:
            _scale_halves((left, right), shared.rescale, weights.slot)
        more = block + 1 < share.tile.blocks
        if T.And(more, late == 2):
            shared.wait_for_scoring(weights.step + 1)
        _add_product(weights, parts[1], left)
        if more:
            shared.halves_ring.release(parts[1].step)
            if late == 1:
                shared.wait_for_scoring(weights.step + 1)
        _add_product(weights, parts[2], right)
        if more:
            shared.halves_ring.release(parts[2].step)
            shared.rotary_ring.release(weights.step)
            count[0] += 1

    spent = T.meta_var(shared.parts(count))
    _scale_halves((left, right), shared.factors, spent[0].slot)
    _store_through((left, right), spent[1:], share, rows)
    for part in tuple(spent):
        part.ring.release(part.step)
    count[0] += 1


@T.macro
def _store_through(
    halves: tuple[Buffer, Buffer],
    parts: tuple[Part, ...],
    share: Share,
    rows: tuple[Buffer, Buffer],
) -> None:
    """By way of the last block of keys, of which each accumulator has read only its own columns."""
    which = opaque(pipeline.consumer_index() - 1)
    pipeline.sync_consumer(2 * which)
    for half, part in tuple(zip(halves, parts, strict=True)):
        T.copy(half, part.tile())
    T.fence_proxy_async()
    pipeline.sync_consumer(2 * which)
    if share.whole:
        _send(parts, which, rows[0], share.span.batch, share.worker.row)
    else:
        _send(parts, which, rows[1], opaque(share.slot), share.worker.row)
    pipeline.wait_for_store(2 * which)


@T.macro
def _send(parts: tuple[Part, ...], which: Expr, tensor: Buffer, index: Expr, row: Expr) -> None:
    for part in tuple(parts):
        for panel in (0, PANEL):
            column = T.meta_var(which * 2 * PANEL + panel)
            to = T.meta_var(part.columns.start + column)
            T.tma_copy(
                part.slots[part.slot, :, column : column + PANEL],
                tensor[index, row : row + BLOCK, to : to + PANEL],
                leader_scope_threads=WARPGROUP,
            )


def hopper_latent_attention(variant: LatentVariant, by_tma: bool) -> Any:
    """`by_tma` needs each block of keys to lie within one page. `out_rows` and `partial_rows` are
    `out` and `partials` with their queries and heads as one axis. `late` halves of `p·v` wait."""
    dtype = variant.dtype
    Q, Cache, Scales, Rotary, KVLen, Table, Out, Lse, Partials, Directory = latent_signature(
        variant, dtype
    )
    OutRows = strided("out_rows", (None, None, WIDTHS[1]), dtype)
    PartialRows = strided("partial_rows", (None, None, WIDTHS[1]), dtype)
    prelude = _PRELUDE + (latent_fp8.PRELUDE if variant.packed else "")
    prelude = prelude.replace("HALF", "bf16" if dtype == "bfloat16" else "f16")
    prelude = pipeline.PRELUDE + pipeline.GATHER_PRELUDE + prelude
    # Unpacking takes the registers that would hold queries.
    held, slots, loader_registers = (0, 4, 96) if variant.packed else (HALF, 5, 48)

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
        out_rows: OutRows,
        partial_rows: PartialRows,
        scale_log2: T.float32,
        behind: T.int32,
        ahead: T.int32,
        late: T.int32,
        even_workers: T.int32,
    ) -> None:
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, "tl.enable_fast_math": True})
        sequences = Sequences(variant.attention, q, cache, (None, None, kv_len, block_table))
        # Every sparse sequence is as long as any other.
        setup = 0 if variant.sparse else 1
        split = Split(
            *(sequences, (behind, ahead), BLOCK, 1, None, out, lse, partials, directory),
            setup=setup,
            least_cost=2 + setup,
            even_workers=even_workers,
        )
        keys = Keys(variant, sequences, cache, scales, rotary)
        with T.Kernel(split.grid(BLOCK), threads=4 * WARPGROUP, prelude=prelude) as item:
            T.pdl_trigger()
            assume_aligned(q, cache, scales, rotary, out, partials, out_rows, partial_rows)
            q_shared = T.alloc_shared((BLOCK, WIDTHS[0] - held), dtype)
            rotary_shared = T.alloc_shared((_BLOCKS, BLOCK, WIDTHS[0] - WIDTHS[1]), dtype)
            halves = T.alloc_shared((slots, BLOCK, HALF), dtype)
            rescale = T.alloc_shared((_BLOCKS, BLOCK), "float32", scope="shared")
            factors = T.alloc_shared((_BLOCKS, BLOCK), "float32", scope="shared")
            shared = Slots(
                *(by_tma, q_shared, rotary_shared, halves, rescale, factors),
                pipeline.alloc_ring(1, WARPGROUP, WARPGROUP),
                pipeline.alloc_ring(_BLOCKS, WARPGROUP, _ACCUMULATORS),
                pipeline.alloc_ring(slots, WARPGROUP, _ACCUMULATORS),
                pipeline.alloc_ring(_BLOCKS, WARPGROUP, WARPGROUP),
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
                (T.inc_max_nreg if held else T.dec_max_nreg)(192 - loader_registers)
                shares.for_each_share(
                    split,
                    worker,
                    lambda share: score(shared, share, count, split, q, keys, scale_log2),
                )
            else:
                T.inc_max_nreg(160)
                shares.for_each_share(
                    split,
                    worker,
                    lambda share: accumulate(shared, share, count, (out_rows, partial_rows), late),
                )
        merge_shares(variant.op, split, overlap=True)

    return program
