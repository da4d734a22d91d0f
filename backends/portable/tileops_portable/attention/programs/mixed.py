"""Attention for any mix of decoding and prefill, with any of the options, on any GPU.

A decoding sequence is bound by reading its keys, and a long prompt by the tensor cores. Both become
tasks of about one length (`dealing.py`), and a block walks one task's keys as `forward.py` does.
The host cannot know how many there will be, so blocks beyond the last end at once.
"""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import dealing, tasks, transfers
from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.dealing import Deal
from tileops_portable.attention.programs.forward import walk_keys
from tileops_portable.attention.programs.scoring import bias_tensor, read_scoring, scale_tensors
from tileops_portable.attention.programs.sequences import Sequences
from tileops_portable.attention.programs.signature import head_tensors, side_tensors
from tileops_portable.attention.programs.tasks import Results, Task
from tileops_portable.attention.programs.transfers import KeySource
from tileops_portable.attention.variant import AttentionVariant, tile_width
from tileops_portable.language import Buffer, assume_aligned, divide, opaque


@T.macro
def _start_loading_rows(task: Task, q: Buffer, shared: Buffer) -> None:
    query, head = transfers.alloc_places(shared.shape[0])
    for i in T.Parallel(shared.shape[0]):
        head[i] = task.head(i, task.query(i))
        # The rows of other sequences read as zeros, from past the tensor's end.
        query[i] = T.if_then_else(i < task.rows, task.first_query + task.query(i), q.shape[1])
    for i, d in transfers.gather(shared.shape):
        shared[i, d] = q[task.batch, query[i], head[i], d]
    T.ptx_commit_group()


def mixed_attention(
    variant: AttentionVariant,
    dim: int,
    v_dim: int,
    block_m: int,
    block_n: int,
    threads: int,
    overlap: bool,
) -> Any:
    Q, K, V, Out, Lse = head_tensors(variant, dim, v_dim)
    Sinks, QBounds, KBounds, KVLen, Table = side_tensors(variant)
    Bias, (QScale, KScale, VScale) = bias_tensor(variant), scale_tensors(variant)
    Tasks, Partials = dealing.scratch_types(block_m, tile_width(v_dim))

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
        bias: Bias,
        q_scale: QScale,
        k_scale: KScale,
        v_scale: VScale,
        out: Out,
        lse: Lse,
        listed: Tasks,
        partials: Partials,
        scale_log2: T.float32,
        cap_scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
        workers: T.int32,
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        sequences = Sequences(variant, q, k, (q_bounds, k_bounds, kv_len, block_table))
        heads, kv_heads = q.shape[2], k.shape[2]
        deal = Deal(sequences, (behind, ahead), block_m, block_n, heads, kv_heads, listed, partials)
        results = Results(variant, sinks, out, lse, partials)
        dealing.deal_tasks(deal, workers, overlap)
        with T.Kernel((listed.shape[0] - 1) * kv_heads, threads=threads) as item:
            assume_aligned(q, k, v, out, partials)
            q_shared = T.alloc_shared((block_m, tile_width(dim)), variant.dtype)
            queries = T.alloc_fragment((block_m,), "int32")
            output = T.alloc_fragment((block_m, tile_width(v_dim)), "float32")
            softmax = online.alloc_softmax(block_m)
            if overlap:
                T.pdl_sync()
                T.pdl_trigger()

            index = divide(item, kv_heads)
            kv_head = opaque(item - index * kv_heads)
            T.assume(T.And(kv_head >= 0, kv_head < kv_heads))
            if index < listed[0, dealing.COUNT]:
                span, task = tasks.find_task(deal, index, kv_head)
                _start_loading_rows(task, q, q_shared)
                tasks.find_queries(task, queries)
                scales, given = (scale_log2, cap_scale), (q_scale, k_scale, v_scale)
                scoring = read_scoring(variant, scales, given, task.sequence, kv_head)
                weigh = partial(tasks.softmax_step, task, scoring, bias, softmax, queries)
                source = KeySource(sequences, span, k, v, kv_head)
                walk_keys(source, task.tile, q_shared, block_n, weigh, softmax, output)
                tasks.finish_rows(results, task, scoring, softmax, queries)
                tasks.store_rows(results, task, softmax, queries, output)
        tasks.merge_parts(deal, results, overlap)

    return program
