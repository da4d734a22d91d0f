"""Latent attention, dense or sparse, for any GPU.

With few heads, reading the cache is the bound; with many, the tensor cores are. Either way a block
of keys is loaded once, and serves as the values too. An output row is too wide for one warp's
registers, so the warps split its columns, and the weights reach them through shared memory. The
next block of keys loads meanwhile, if it has a slot of its own. `shares.py` deals the keys out over
the processors.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import shares, transfers
from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.merge import merge_shares
from tileops_portable.attention.programs.sequences import Sequences
from tileops_portable.attention.programs.shares import Share, Split
from tileops_portable.attention.programs.transfers import Team
from tileops_portable.language import Buffer, Expr, assume_aligned, opaque
from tileops_portable.latent.attention import CODES, LatentVariant
from tileops_portable.latent.programs import keys as gathering
from tileops_portable.latent.programs.keys import LANES, Keys, Places
from tileops_portable.latent.programs.signature import latent_signature

BY_COLUMNS = T.GemmWarpPolicy.FullCol
_CODE_COLUMNS = range(CODES)


def _softmax_layout(rows: int, columns: int) -> Buffer:
    """Eight neighbouring threads to a row."""
    at_once = T.get_thread_extent() // 8
    return T.Fragment(
        (rows, columns),
        forward_thread_fn=lambda i, j: i % at_once * 8 + j % 8,
        forward_index_fn=lambda i, j: i // at_once * (columns // 8) + j // 8,
    )


@T.macro
def _start_loading(keys: Keys, places: Places, slots: Buffer, slot: Expr, team: Team) -> None:
    if keys.variant.packed:
        codes = gathering.read_codes(keys, places[0], _CODE_COLUMNS, team)
        gathering.copy_rotary(keys, places[0], slots, slot, team)
        gathering.write_scaled(keys, places[0], codes, (slots, slot, 0), team)
    else:
        for j, d in transfers.gather(slots.shape[1:], team):
            slots[slot, j, d] = keys.cache[places[0][j], places[1][j], d]
    T.ptx_commit_group()


@T.macro
def attend(
    split: Split, share: Share, q: Buffer, keys: Keys, block_m: int, slots: int, scale: Expr
) -> None:
    variant, tile, block_n = keys.variant, share.tile, split.block_n
    (width, v_width), team = variant.widths, Team(T.get_thread_extent(), LANES)
    q_shared = T.alloc_shared((block_m, width), variant.dtype)
    k_shared = T.alloc_shared((slots, block_n, width), variant.dtype)
    products_shared = T.alloc_shared((block_m, block_n + 8), "float32")
    weights = T.alloc_shared((block_m, block_n), variant.dtype)
    factors = T.alloc_shared((block_m,), "float32")
    products = T.alloc_fragment((block_m, block_n), "float32")
    scores = T.alloc_fragment((block_m, block_n), "float32")
    output = T.alloc_fragment((block_m, v_width), "float32")
    queries = T.alloc_fragment((block_m,), "int32")
    pages = T.alloc_fragment((block_n,), "int32")
    places = transfers.alloc_places(block_n, team)
    softmax = online.alloc_softmax(block_m)
    T.annotate_layout({scores: _softmax_layout(block_m, block_n)})

    T.sync_threads()
    shares.start_loading_rows(share, q, q_shared, team)
    shares.find_queries(share.worker, queries)
    T.clear(output)
    online.reset_softmax(softmax)
    gathering.look_up(keys, share, tile.first_key, places)
    # With two slots, the first turn only loads.
    for turn in T.serial(tile.blocks + (slots - 1)):
        key = opaque(tile.first_key + (turn - (slots - 1)) * block_n)
        if turn > 0:
            transfers.finish_loading()
        if turn < tile.blocks:
            _start_loading(keys, places, k_shared, turn % slots, team)
            gathering.look_up(keys, share, key + slots * block_n, places)
        if slots == 1:
            transfers.finish_loading()
        if turn > slots - 2:
            slot = slots - 1 - turn % slots
            gathering.find_ignored(keys, share, key, pages)
            T.gemm(q_shared, k_shared[slot, :, :], products, transpose_B=True, clear_accum=True)
            T.copy(products, products_shared[:, 0:block_n])
            T.sync_threads()
            T.copy(products_shared[:, 0:block_n], scores)
            gathering.hide_ignored(keys, pages, scores)
            online.softmax_step(variant.attention, softmax, tile, scores, key, (scale, 0), queries)
            T.copy(scores, weights)
            T.copy(softmax.rescale, factors)
            T.sync_threads()
            scale_rows(output, factors)
            T.gemm(weights, k_shared[slot, :, 0:v_width], output, policy=BY_COLUMNS)
    shares.finish_rows(split, share, softmax, queries, scale)
    T.sync_threads()
    T.copy(softmax.rescale, factors)
    T.sync_threads()
    scale_rows(output, factors)
    shares.store_share(split, share, output)


@T.macro
def scale_rows(output: Buffer, factors: Buffer) -> None:
    for i, d in T.Parallel(*output.shape):
        output[i, d] *= factors[i]


def latent_attention(
    variant: LatentVariant, block_m: int, block_n: int, threads: int, overlap: bool, slots: int = 2
) -> Any:
    Q, Cache, Scales, Rotary, KVLen, Table, Out, Lse, Partials, Directory = latent_signature(
        variant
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
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        sequences = Sequences(variant.attention, q, cache, (None, None, kv_len, block_table))
        split = Split(sequences, (behind, ahead), block_n, 1, None, out, lse, partials, directory)
        keys = Keys(variant, sequences, cache, scales, rotary)
        with T.Kernel(split.grid(block_m), threads=threads) as item:
            if overlap:
                T.pdl_trigger()
            assume_aligned(q, cache, scales, rotary, out, partials)
            shares.for_each_share(
                split,
                shares.find_worker(split, item, block_m),
                lambda share: attend(split, share, q, keys, block_m, slots, scale_log2),
            )
        merge_shares(variant.op, split, overlap)

    return program
