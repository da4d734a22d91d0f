"""Attention for a few queries over many keys.

Reading the cache is the bound. So a tile holds the queries of all the heads that share a key
head, and each key is read once; and the keys are dealt out evenly (`shares.py`), so that every
processor streams until the end.
"""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import shares, transfers
from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.forward import walk_keys
from tileops_portable.attention.programs.merge import merge_shares
from tileops_portable.attention.programs.sequences import Sequences
from tileops_portable.attention.programs.shares import Share, Split
from tileops_portable.attention.programs.signature import head_tensors, side_tensors
from tileops_portable.attention.programs.softmax import Scales
from tileops_portable.attention.programs.transfers import KeySource
from tileops_portable.attention.variant import DECODE_SETUP, AttentionVariant, tile_width
from tileops_portable.language import Buffer, assume_aligned, warp_size


@T.macro
def attend(
    split: Split, share: Share, tensors: tuple[Buffer, ...], block_m: int, scales: Scales
) -> None:
    q, k, v = tensors
    variant, kv_head = split.sequences.variant, share.worker.kv_head
    q_shared = T.alloc_shared((block_m, tile_width(int(q.shape[3]))), variant.dtype)
    queries = T.alloc_fragment((block_m,), "int32")
    output = T.alloc_fragment((block_m, tile_width(int(v.shape[3]))), "float32")
    softmax = online.alloc_softmax(block_m)

    T.assume(T.And(kv_head >= 0, kv_head < k.shape[2]))
    shares.start_loading_rows(share, q, q_shared)
    T.ptx_commit_group()
    shares.find_queries(share.worker, queries)
    source = KeySource(split.sequences, share.span, k, v, kv_head)
    weigh = partial(
        online.softmax_step, variant, softmax, share.tile, scales=scales, queries=queries
    )
    walk_keys(source, share.tile, q_shared, split.block_n, weigh, softmax, output)
    transfers.finish_loading()  # A share with no block has not waited for its loads.
    shares.finish_rows(split, share, softmax, queries, scales[0])
    online.rescale_output(softmax, output)
    online.clear_padding(variant, share.tile, output, queries)
    shares.store_share(split, share, output)


def flash_decode(
    variant: AttentionVariant,
    dim: int,
    v_dim: int,
    block_m: int,
    block_n: int,
    overlap: bool,
    early: bool,
) -> Any:
    Q, K, V, Out, Lse = head_tensors(variant, dim, v_dim)
    Sinks, QBounds, KBounds, KVLen, Table = side_tensors(variant)
    Partials, Directory = shares.scratch_types(tile_width(v_dim))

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
        split = Split(
            sequences,
            (behind, ahead),
            block_n,
            k.shape[2],
            sinks,
            out,
            lse,
            partials,
            directory,
            setup=DECODE_SETUP,
            least_cost=1,
        )
        with T.Kernel(split.grid(block_m), threads=block_m // 16 * warp_size()) as item:
            if early:  # Before the trigger, since the merge reads the lengths before it waits.
                T.pdl_sync()
            if overlap:
                T.pdl_trigger()
            assume_aligned(q, k, v, out, partials)
            shares.for_each_share(
                split,
                shares.find_worker(split, item, block_m),
                lambda share: attend(split, share, (q, k, v), block_m, (scale_log2, cap_scale)),
            )
        merge_shares(variant.op, split, overlap)

    return program
