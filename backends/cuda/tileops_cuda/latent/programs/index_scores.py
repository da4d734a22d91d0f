"""The lightning indexer's prefill on Hopper.

In FP8 the tensor cores are not the bound. The relu and the weighted sum cost two instructions for
each product, and those are, so nothing else may be spent on a product.

- Keys are the rows, and the heads of a few tokens the columns. A thread keeps its columns' weights
  in registers, and a quad of threads holds all of a key's heads.
- Each of two consumers owns 64 keys. They take turns, so one multiplies while the other adds up.
- The producer warp streams keys with TMA. The warps beside it write -inf over the unwanted keys.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda import pipeline
from tileops_cuda.hopper import CONSUMERS, SWIZZLE_BYTES, WARP, WARPGROUP
from tileops_cuda.latent.index_scores import BLOCK_N, COLUMNS, row_bytes
from tileops_cuda.pipeline import Ring
from tileops_portable.language import Buffer, Expr, clamped, opaque
from tileops_portable.latent.index_scores import ScoresVariant
from tileops_portable.latent.programs.index_shares import (
    Share,
    assert_bounds,
    find_share,
    scores_signature,
    twice_relu,
    unwanted,
)

# A thread holds two neighbouring columns of every eight.
_GROUPS = COLUMNS // 8
# Consumer `c` waits for its turn on named barrier `_TURN + c`.
_TURN = 4


def _lane() -> Expr:
    """A thread's place in its quad."""
    return T.get_thread_binding() % 4


def _row(thread: Expr, lower: Expr) -> Expr:
    """One of the two keys of a block whose products a consumer thread holds."""
    return thread // WARP * 16 + lower * 8 + thread % WARP // 4


@dataclass(frozen=True)
class _Tokens:
    """A thread's registers. Of each pair of tokens, it stores one's score for one of its keys."""

    weights: Buffer
    sums: Buffer
    """For each token and both keys, over this thread's heads."""
    stored: Buffer
    bounds: Buffer


@T.macro
def _read_tokens(heads: int, share: Share, tensors: tuple[Buffer, ...]) -> _Tokens:
    weights, start, end, scores = tensors
    pairs = T.meta_var(COLUMNS // heads // 2)
    halves = T.alloc_local((_GROUPS, 2), "float32")
    sums = T.alloc_local((2 * pairs, 2), "float32")
    stored = T.alloc_local((pairs,), "int32")
    bounds = T.alloc_local((pairs, 2), "int32")
    for group in T.unroll(_GROUPS):
        for j in T.unroll(2):
            head = group * 8 % heads + _lane() * 2 + j
            halves[group, j] = weights[share.token + group * 8 // heads, head] * 0.5
    for pair in T.unroll(pairs):
        stored[pair] = share.token + 2 * pair + _lane() // 2
        bounds[pair, 0] = clamped(start, stored[pair], scores.shape[1])
        bounds[pair, 1] = clamped(end, stored[pair], scores.shape[1])
    return _Tokens(halves, sums, stored, bounds)


@T.macro
def _sum_own_heads(tokens: _Tokens, products: Buffer, heads: int) -> None:
    T.clear(tokens.sums)
    for group in T.unroll(_GROUPS):
        for lower, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
            # One index for each thread, which names an element in its own registers.
            for thread in T.Parallel(CONSUMERS * WARPGROUP):
                twice = twice_relu(products[_row(thread, lower), group * 8 + thread % 4 * 2 + j])
                tokens.sums[group * 8 // heads, lower] += twice * tokens.weights[group, j]


@T.macro
def _exchange(first: Expr, second: Expr, distance: int) -> Expr:
    """Two threads each hold a part of two sums. The lower gets the first, the upper the second."""
    upper = _lane() // distance % 2 == 1
    sent = T.if_then_else(upper, first, second)
    total = T.if_then_else(upper, second, first) + T.shfl_xor(sent, distance)
    return total


@T.macro
def _store(tokens: _Tokens, scores: Buffer, key: Expr, scale: Expr) -> None:
    """Three shuffles finish a quad's four sums, and leave one in each thread."""
    for pair in tuple(range(int(tokens.stored.shape[0]))):
        first = _exchange(tokens.sums[2 * pair, 0], tokens.sums[2 * pair, 1], 1)
        second = _exchange(tokens.sums[2 * pair + 1, 0], tokens.sums[2 * pair + 1, 1], 1)
        score = _exchange(first, second, 2) * scale
        inside = T.And(key >= tokens.bounds[pair, 0], key < tokens.bounds[pair, 1])
        token = tokens.stored[pair]
        T.assume(token >= 0)
        scores[token, key] = T.if_then_else(inside, score, -T.infinity("float32"))


@T.macro
def consume(
    variant: ScoresVariant,
    share: Share,
    shared: tuple[Buffer, Buffer, Ring],
    tensors: tuple[Buffer, ...],
) -> None:
    q_shared, k_shared, ring = shared
    weights, start, end, k_scale, scores = tensors
    products = T.alloc_fragment((BLOCK_N, COLUMNS), "float32")
    next_scale = T.alloc_local((1,), "float32")
    tokens = _read_tokens(variant.heads, share, (weights, start, end, scores))
    own_key = opaque(share.first_key + _row(T.get_thread_binding() - WARPGROUP, _lane() % 2))
    next_scale[0] = k_scale[0, own_key] if variant.scaled else 1.0
    consumer = pipeline.consumer_index()

    if consumer == 1:
        pipeline.named_arrive(_TURN, 2 * WARPGROUP)
    for block in T.serial(share.blocks):
        key, scale = opaque(own_key + block * BLOCK_N), next_scale[0]
        T.assume(key >= 0)
        if variant.scaled:
            next_scale[0] = k_scale[0, key + BLOCK_N]
        keys = T.meta_var(k_shared[ring.slot(block), :, :])
        ring.wait_full(block)
        pipeline.named_sync(_TURN + consumer, 2 * WARPGROUP)
        T.wgmma_gemm(
            keys,
            q_shared,
            products,
            transpose_B=True,
            policy=T.GemmWarpPolicy.FullRow,
            clear_accum=True,
        )
        pipeline.named_arrive(_TURN + 1 - consumer, 2 * WARPGROUP)
        pipeline.finish_wgmma(0, products)
        ring.release(block)
        _sum_own_heads(tokens, products, variant.heads)
        _store(tokens, scores, key, scale)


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
            for t in T.serial(COLUMNS // heads):
                # With nothing but copies in this loop, TileLang would elect a thread twice over,
                # and the second election would wait for ever.
                token = opaque(share.token + t)
                for column in tuple(range(0, int(width), panel)):
                    T.tma_copy(
                        q[token, 0:heads, column : column + panel],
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


def hopper_index_scores(variant: ScoresVariant, stages: int) -> Any:
    Q, K, Weights, Start, End, KScale, Table, Scores = scores_signature(variant)
    tile_tokens, width = (
        COLUMNS // variant.heads,
        row_bytes(variant) // T.dtype(variant.dtype).bytes,
    )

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
            T.pdl_trigger()
            q_shared = T.alloc_shared((COLUMNS, width), variant.dtype)
            k_shared = T.alloc_shared((stages, BLOCK_N, width), variant.dtype)
            T.annotate_layout({t: make_swizzled_layout(t) for t in (q_shared, k_shared)})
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
                consume(variant, share, shared, (weights, start, end, k_scale, scores))

        # This launch overlaps the last wave of the one above, and must not end before it.
        with T.Kernel(T.ceildiv(start.shape[0], WARPGROUP), threads=WARPGROUP) as block:
            assert_bounds(start, end, scores.shape[1], block * WARPGROUP, WARPGROUP)
            T.pdl_sync()

    return program
