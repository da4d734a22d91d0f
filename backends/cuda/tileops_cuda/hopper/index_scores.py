"""The lightning indexer's prefill on Hopper.

In FP8 the tensor cores finish a product of 128 channels in the time that four instructions take,
and its relu and weighted sum need two. So that work must be lean, and hide behind the next product.

- Keys are the rows of the product, and the heads of a few tokens its columns. A thread keeps its
  columns' weights in registers, and a quad of threads holds all of a key's heads.
- The columns come in two halves. A consumer adds up one while the tensor cores fill the other.
- The producer warp streams keys with TMA. The warps beside it write -inf over the unwanted keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper import pipeline
from tileops_cuda.hopper.pipeline import CONSUMERS, SWIZZLE_BYTES, WARP, WARPGROUP, Ring
from tileops_portable.indexer.problem import (
    MAX_HEADS,
    ScoresKernel,
    ScoresVariant,
    Share,
    clamped,
    find_share,
    launch_in_chunks,
    twice_relu,
    unwanted,
)
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.target import ceil_div, round_up

BLOCK_N = 64 * CONSUMERS
COLUMNS = MAX_HEADS
"""Of each half."""
_MAX_STAGES = 6
_MAX_ROW_BYTES = 3 * SWIZZLE_BYTES
# Blocks for each processor, and the fewest keys worth a block.
_BLOCKS = 3.5
_MIN_CHUNK = 512


def _lane() -> Expr:
    return T.get_thread_binding() % 4


def _row(thread: Expr, lower: Expr) -> Expr:
    """One of the two keys of a block whose products a consumer thread holds."""
    return thread // WARP * 16 + lower * 8 + thread % WARP // 4


@dataclass(frozen=True)
class _Half:
    """A quad ends with the scores of two keys for a pair of tokens, one in each of its threads."""

    first_column: int
    tokens: int
    products: Buffer
    weights: Buffer
    sums: Buffer
    token: Buffer
    bounds: Buffer


@T.macro
def _prepare_half(index: int, heads: int, share: Share, tensors: tuple[Buffer, ...]) -> _Half:
    all_weights, start, end, scores = tensors
    tokens = T.meta_var(COLUMNS // heads)
    pairs = T.meta_var(ceil_div(tokens, 2))
    products = T.alloc_fragment((BLOCK_N, COLUMNS), "float32")
    weights = T.alloc_local((COLUMNS // 8, 2), "float32")
    sums = T.alloc_local((tokens, 2), "float32")
    token = T.alloc_local((pairs,), "int32")
    bounds = T.alloc_local((pairs, 2), "int32")
    first = share.token + index * tokens
    for group in T.unroll(COLUMNS // 8):
        for j in T.unroll(2):
            head = group * 8 % heads + _lane() * 2 + j
            weights[group, j] = all_weights[first + group * 8 // heads, head] * 0.5
    for pair in T.unroll(pairs):
        token[pair] = first + T.min(2 * pair + _lane() // 2, tokens - 1)
        bounds[pair, 0] = clamped(start, token[pair], scores.shape[1])
        bounds[pair, 1] = clamped(end, token[pair], scores.shape[1])
    return _Half(index * COLUMNS, tokens, products, weights, sums, token, bounds)


@T.macro
def _multiply(half: _Half, q_shared: Buffer, k_shared: Buffer, slot: Expr) -> None:
    queries = T.meta_var(q_shared[half.first_column : half.first_column + COLUMNS, :])
    by_rows = T.GemmWarpPolicy.FullRow
    T.wgmma_gemm(k_shared[slot, :, :], queries, half.products, False, True, by_rows, True)


@T.macro
def _sum_own_heads(half: _Half) -> None:
    pipeline.pin(half.products)
    T.clear(half.sums)
    for group in T.unroll(COLUMNS // 8):
        for lower, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
            # One index for each thread, which names an element in its own registers.
            for thread in T.Parallel(CONSUMERS * WARPGROUP):
                product = half.products[_row(thread, lower), group * 8 + thread % 4 * 2 + j]
                token = group * 8 * half.tokens // COLUMNS
                half.sums[token, lower] += twice_relu(product) * half.weights[group, j]


@T.macro
def _exchange(first: Expr, second: Expr, distance: int) -> Expr:
    """Two threads each hold a part of two sums. The lower gets the first, the upper the second."""
    upper = _lane() // distance % 2 == 1
    sent = T.if_then_else(upper, first, second)
    total = T.if_then_else(upper, second, first) + T.shfl_xor(sent, distance)
    return total


@T.macro
def _store(half: _Half, scores: Buffer, key: Expr, scale: Expr) -> None:
    for pair in tuple(range(ceil_div(half.tokens, 2))):
        # A half with one token pairs it with itself, and two threads store the same score.
        other = T.meta_var(min(2 * pair + 1, half.tokens - 1))
        first = _exchange(half.sums[2 * pair, 0], half.sums[2 * pair, 1], 1)
        second = _exchange(half.sums[other, 0], half.sums[other, 1], 1)
        score = _exchange(first, second, 2) * scale
        inside = T.And(key >= half.bounds[pair, 0], key < half.bounds[pair, 1])
        token = half.token[pair]
        T.assume(token >= 0)
        scores[token, key] = T.if_then_else(inside, score, -T.infinity("float32"))


@T.macro
def consume(
    variant: ScoresVariant,
    share: Share,
    shared: tuple[Buffer, Buffer, Ring],
    tensors: tuple[Buffer, ...],
    carry: bool,
) -> None:
    q_shared, k_shared, ring = shared
    weights, start, end, k_scale, scores = tensors
    left = _prepare_half(0, variant.heads, share, (weights, start, end, scores))
    right = _prepare_half(1, variant.heads, share, (weights, start, end, scores))
    own_key = opaque(share.first_key + _row(T.get_thread_binding() - WARPGROUP, _lane() % 2))
    next_scale = T.alloc_local((1,), "float32")
    next_scale[0] = k_scale[0, own_key] if variant.scaled else 1.0
    if T.And(carry == 1, share.blocks > 0):
        ring.wait_full(0)
        _multiply(left, q_shared, k_shared, 0)
        pipeline.finish_wgmma(0, left.products)
    consumer = pipeline.consumer_index()
    if T.And(carry == 2, consumer == 1):
        pipeline.named_arrive(4, 2 * WARPGROUP)
    for block in T.serial(share.blocks):
        key, scale = opaque(own_key + block * BLOCK_N), next_scale[0]
        T.assume(key >= 0)
        if variant.scaled:
            next_scale[0] = k_scale[0, key + BLOCK_N]
        if carry == 1:
            following = opaque(T.min(block + 1, share.blocks - 1))
            _multiply(right, q_shared, k_shared, ring.slot(block))
            T.wait_wgmma(1)
            _sum_own_heads(left)
            _store(left, scores, key, scale)
            ring.wait_full(following)
            pipeline.finish_wgmma(0, right.products)
            _multiply(left, q_shared, k_shared, ring.slot(following))
            T.wait_wgmma(1)
            ring.release(block)
            _sum_own_heads(right)
            _store(right, scores, key, scale)
            pipeline.finish_wgmma(0, left.products)
        else:
            ring.wait_full(block)
            if carry == 2:
                pipeline.named_sync(4 + consumer, 2 * WARPGROUP)
            _multiply(left, q_shared, k_shared, ring.slot(block))
            _multiply(right, q_shared, k_shared, ring.slot(block))
            if carry == 2:
                pipeline.named_arrive(5 - consumer, 2 * WARPGROUP)
            T.wait_wgmma(1)
            _sum_own_heads(left)
            _store(left, scores, key, scale)
            T.wait_wgmma(0)
            ring.release(block)
            _sum_own_heads(right)
            _store(right, scores, key, scale)


@T.macro
def produce(
    variant: ScoresVariant, share: Share, shared: tuple[Buffer, Buffer, Ring], q: Buffer, k: Buffer
) -> None:
    q_shared, k_shared, ring = shared
    heads, width = variant.heads, q_shared.shape[1]
    panel = SWIZZLE_BYTES // q.dtype.bytes
    for block in T.serial(share.blocks):
        key = opaque(share.first_key + block * BLOCK_N)
        ring.wait_empty(block)
        if block == 0:  # The queries arrive with the first keys.
            for t in T.serial(2 * COLUMNS // heads):
                for column in tuple(range(0, int(width), panel)):
                    T.tma_copy(
                        q[share.token + t, 0:heads, column : column + panel],
                        q_shared[t * heads : (t + 1) * heads, column : column + panel],
                        barrier=ring.barrier(block),
                    )
        T.tma_copy(
            k[0, key : key + BLOCK_N, 0:width],
            k_shared[ring.slot(block), :, :],
            barrier=ring.barrier(block),
        )
        ring.commit(block)


@T.macro
def exclude(scores: Buffer, share: Share, tile_tokens: int) -> None:
    for low, high in unwanted(share, BLOCK_N):
        for token in T.serial(share.token, T.min(share.token + tile_tokens, scores.shape[0])):
            key = T.alloc_var("int32", init=low + T.get_thread_binding() - WARP)
            while key < high:
                scores[token, key] = -T.infinity("float32")
                key += WARPGROUP - WARP


def _tile_tokens(variant: ScoresVariant) -> int:
    return 2 * COLUMNS // variant.heads


def _row_bytes(variant: ScoresVariant) -> int:
    """Whole swizzled panels; TMA pads with zeros."""
    return round_up(variant.dim * T.dtype(variant.dtype).bytes, SWIZZLE_BYTES)


def hopper_index_scores(variant: ScoresVariant, stages: int, carry: bool) -> Any:
    Q, K, Weights, Start, End, KScale, Table, Scores = variant.signature()
    tile_tokens, width = _tile_tokens(variant), _row_bytes(variant) // T.dtype(variant.dtype).bytes

    @T.prim_func
    def program(
        q: Q,
        k: K,
        weights: Weights,
        start: Start,
        end: End,
        k_scale: KScale,
        block_table: Table,
        scores: Scores,
        chunk: T.int32,
        items: T.int32,
    ) -> None:
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        with T.Kernel(items, threads=pipeline.THREADS, prelude=pipeline.PRELUDE) as item:
            q_shared = T.alloc_shared((2 * COLUMNS, width), variant.dtype)
            k_shared = T.alloc_shared((stages, BLOCK_N, width), variant.dtype)
            T.annotate_layout({q_shared: make_swizzled_layout(q_shared)})
            shared = (q_shared, k_shared, pipeline.alloc_ring(stages))
            share = find_share(item, (start, end, scores), tile_tokens, BLOCK_N, chunk)
            T.assume(share.token >= 0)

            thread = T.get_thread_binding()
            if thread < WARPGROUP:
                pipeline.give_up_registers()
                if thread < WARP:
                    produce(variant, share, shared, q, k)
                else:
                    exclude(scores, share, tile_tokens)
            else:
                pipeline.take_registers()
                consume(variant, share, shared, (weights, start, end, k_scale, scores), carry)

    return program


class HopperIndexScores(ScoresKernel):
    name = "hopper_index_scores"
    fewest_heads = 32

    def decline(self, call: Call) -> str | None:
        if reason := pipeline.needs_hopper(self.target_of(call.device)) or super().decline(call):
            return reason
        if "block_table" in call.tensors:
            return "its tokens share their keys, so it takes no block_table"
        if _row_bytes(self.variant(call)) > _MAX_ROW_BYTES:
            return f"it takes keys of up to {_MAX_ROW_BYTES} bytes"
        return None

    def configs(self, call: Call) -> Sequence[Config]:
        return [{"carry": carry} for carry in (0, 1, 2)]

    def launcher(self, call: Call, config: Config) -> Launcher:
        variant, target = self.variant(call), self.target_of(call.device)
        rows = (target.shared_bytes - pipeline.BARRIER_BYTES) // _row_bytes(variant)
        stages = min((rows - 2 * COLUMNS) // BLOCK_N, _MAX_STAGES)
        program = target.load(hopper_index_scores, variant=variant, stages=stages, **config)
        tokens, keys = call.outputs["scores"].shape
        tile_tokens = _tile_tokens(variant)
        chunks = ceil_div(int(_BLOCKS * target.processors), ceil_div(tokens, tile_tokens))
        chunk = round_up(ceil_div(keys, chunks), _MIN_CHUNK)
        return launch_in_chunks(call, program, tile_tokens, chunk)
