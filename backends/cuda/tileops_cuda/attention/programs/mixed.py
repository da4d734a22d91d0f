"""Attention for any mix of decoding and prefill on Hopper, with any of the options.

A decoding sequence is bound by reading its keys, and a long prompt by the tensor cores. Both become
tasks of about one length (the portable `dealing.py`). One block stays on each SM, and draws tasks
from a counter. Its producer is a whole warpgroup, which gathers the rows (`gather.py`) and runs
ahead into the next task. `consumer.py` has the other side; a consumer that has no rows stands by.
"""

from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda import pipeline
from tileops_cuda.attention.programs import consumer, gather, lazy_softmax
from tileops_cuda.attention.programs.consumer import Consumer, Shared
from tileops_cuda.attention.tiling import Tiling
from tileops_cuda.hopper import WARPGROUP
from tileops_portable.attention.programs import dealing, tasks
from tileops_portable.attention.programs.dealing import Deal
from tileops_portable.attention.programs.scoring import (
    Scoring,
    bias_tensor,
    finish_scores,
    read_scoring,
    scale_tensors,
)
from tileops_portable.attention.programs.sequences import Sequences
from tileops_portable.attention.programs.signature import head_tensors, side_tensors
from tileops_portable.attention.programs.softmax import Scales
from tileops_portable.attention.programs.tasks import Results, Task
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.authoring import round_up
from tileops_portable.language import Buffer, Expr, assume_aligned, divide, opaque

_PRODUCERS_BARRIER = 7


@T.macro
def _hand_over(shared: Shared, turn: Expr, q: Buffer, task: Task | None) -> None:
    """With no task, tell the consumers that the work is done."""
    shared.q_ring.wait_empty(turn)
    shared.post((0,) if task is None else task.values())
    if task is not None:
        gather.start_loading_queries(task, q, shared.q)
    shared.q_ring.commit(turn)
    shared.q_ring.commit_copies(turn)


@T.macro
def _stream(
    shared: Shared, keys: gather.Keys, tensors: tuple[Buffer, ...], turn: Expr, step: Expr
) -> None:
    q, k, v = tensors
    gather.look_up(keys, 0)
    for done in T.serial(keys.task.tile.blocks):
        k_offset, v_offset = keys.offset(k), keys.offset(v)
        gather.look_up(keys, done + 1)
        gather.load(shared.k_ring, step + done, k, k_offset, shared.k)
        if done == 0:  # The keys go first, since `q`'s tile is the last to come free.
            _hand_over(shared, turn, q, keys.task)
        gather.load(shared.v_ring, step + done, v, v_offset, shared.v)


@T.macro
def _stream_codes(
    shared: Shared, keys: gather.Keys, tensors: tuple[Buffer, ...], turn: Expr, step: Expr
) -> None:
    q, k, v, k_staging, v_staging = tensors
    gather.look_up(keys, 0)
    for ahead in T.serial(keys.task.tile.blocks + 1):
        done = opaque(ahead - 1)
        k_offset, v_offset = keys.offset(k), keys.offset(v)
        gather.look_up(keys, ahead + 1)
        if done >= 0:
            gather.widen(shared.k_ring, step + done, k_staging, shared.k)
        gather.stage(k, k_offset, k_staging)
        if done >= 0:
            gather.widen(shared.v_ring, step + done, v_staging, shared.v)
        gather.stage(v, v_offset, v_staging)
        if done == -1:
            _hand_over(shared, turn, q, keys.task)
    T.ptx_wait_group(0)  # Or the last zeros could land on the next task's codes.


@T.macro
def produce(
    deal: Deal, shared: Shared, tensors: tuple[Buffer, ...], grid: tuple[Expr, Expr]
) -> None:
    block, blocks = grid
    drawn = T.alloc_shared((2,), "int32", scope="shared")
    item = T.alloc_var("int32", init=block)
    turn = T.alloc_var("int32", init=0)
    step = T.alloc_var("int32", init=0)
    stream = T.meta_var(_stream_codes if "k" in deal.sequences.variant.fp8 else _stream)
    T.pdl_sync()
    T.pdl_trigger()
    while item < deal.tasks[0, dealing.COUNT] * deal.kv_heads:
        index = divide(item, deal.kv_heads)
        task = tasks.find_task(deal, index, opaque(item - index * deal.kv_heads))[1]
        keys = gather.alloc_keys(deal.sequences, task, deal.block_n)
        stream(shared, keys, tensors, opaque(turn), opaque(step))
        step += task.tile.blocks
        turn += 1
        if T.get_thread_binding() == 0:
            drawn[turn % 2] = T.atomic_add(deal.tasks[0, dealing.DRAWN], 1, return_prev=True)
        pipeline.named_sync(_PRODUCERS_BARRIER, WARPGROUP)
        item = drawn[turn % 2] + blocks
    _hand_over(shared, turn, None, None)


@T.macro
def _weigh(
    me: Consumer,
    task: Task,
    scoring: Scoring,
    bias: Buffer,
    queries: Buffer,
    key: Expr,
    first: bool,
) -> None:
    finish_scores(scoring.unsigned(), me.scores, tasks.bias_of(task, bias, queries, key))
    lazy_softmax.add_block(
        me.softmax, task.tile, me.scores, key, scoring.exponent, queries, scoring.late_sign, first
    )
    consumer.hand_over_weights(me, first)


@T.macro
def consume(results: Results, tensors: tuple[Buffer, ...], scales: Scales, me: Consumer) -> None:
    task = Task.of(me.shared.read_posted())
    if me.index * 64 < task.rows:
        queries = T.alloc_fragment((me.tiling.block_m,), "int32")
        tasks.find_queries(task, queries)
        scoring = read_scoring(results.variant, scales, tensors[1:], task.sequence, task.kv_head)
        weigh = partial(_weigh, me, task, scoring, tensors[0], queries)
        finish = partial(tasks.finish_rows, results, task, scoring, me.softmax, queries)
        consumer.walk_keys(me, task.tile, lambda key, _, first: weigh(key, first), None, finish)
        tasks.store_rows(results, task, me.softmax, queries, me.output)
    else:
        consumer.stand_by(me, task.tile)


def hopper_mixed_attention(variant: AttentionVariant, dim: int, v_dim: int, tiling: Tiling) -> Any:
    Q, K, V, Out, Lse = head_tensors(variant, dim, v_dim)
    Sinks, QBounds, KBounds, KVLen, Table = side_tensors(variant)
    Bias, (QScale, KScale, VScale) = bias_tensor(variant), scale_tensors(variant)
    rows, (width, v_width, block_n, stages) = tiling.block_m, tiling[:4]
    Tasks, Partials = dealing.scratch_types(rows, v_width)
    staged = "k" in variant.fp8
    # Widening is the bound, and takes one instruction to float16 where bfloat16 takes four. Weights
    # fit float16 too, but `q` may not.
    v_dtype = "float16" if staged else variant.dtype
    # For a thread of the producer and of a consumer.
    registers = (56, 224) if staged and v_width <= 128 else (40, 232)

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
        T.annotate_pass_configs(consumer.PASS_CONFIGS)
        sequences = Sequences(variant, q, k, (q_bounds, k_bounds, kv_len, block_table))
        heads, kv_heads = q.shape[2], k.shape[2]
        deal = Deal(sequences, (behind, ahead), rows, block_n, heads, kv_heads, listed, partials)
        results = Results(variant, sinks, out, lse, partials)
        dealing.deal_tasks(deal, workers, overlap=True)
        with T.Kernel(workers, threads=pipeline.THREADS, prelude=gather.PRELUDE) as block:
            assume_aligned(out, partials)
            q_shared = T.alloc_shared((rows, width), variant.dtype)
            k_shared = T.alloc_shared((stages, block_n, width), variant.dtype)
            v_shared = T.alloc_shared((stages, block_n, v_width), v_dtype)
            staging = [
                T.alloc_shared((block_n, round_up(size, 128)), "uint8")
                for size in (width, v_width)
                if staged
            ]
            T.annotate_layout({t: make_swizzled_layout(t) for t in (q_shared, k_shared, v_shared)})
            posted = T.alloc_shared((Task.SIZE,), "int32", scope="shared")
            # Each producer both posts a task and copies `q`.
            q_ring = pipeline.alloc_ring(1, 2 * WARPGROUP)
            k_ring, v_ring = [pipeline.alloc_ring(stages, WARPGROUP) for _ in "kv"]
            rings = (q_ring, k_ring, v_ring)
            shared = Shared(posted, q_shared, k_shared, v_shared, *rings, widened=staged)

            if T.get_thread_binding() < WARPGROUP:
                T.dec_max_nreg(registers[0])
                produce(deal, shared, (q, k, v, *staging), (block, workers))
            else:
                T.inc_max_nreg(registers[1])
                given, scales = (bias, q_scale, k_scale, v_scale), (scale_log2, cap_scale)
                consumer.for_each_tile(tiling, shared, partial(consume, results, given, scales))
        tasks.merge_parts(deal, results, overlap=True)

    return program
