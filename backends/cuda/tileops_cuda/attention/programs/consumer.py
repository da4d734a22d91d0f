"""The consumers' side of Hopper's forward programs, on FlashAttention-3's schedule.

The tensor cores are the bound, but a block's exponentials take half as long as its two products,
so the softmax must hide behind them.

- Each consumer warpgroup owns 64 rows. It issues this block's `q·k` and the previous block's
  `p·v` together. `p` stays in registers.
- Consumers take turns to issue (ping-pong), so one's softmax overlaps another's products.
  With heads of 64 a softmax is as long as its products, and a third consumer may join them.

Keys go from last to first, so that the ragged block is the first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.attention.programs import lazy_softmax
from tileops_cuda.attention.tiling import Tiling
from tileops_cuda.hopper import WARPGROUP
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.attention.programs.mask import QueryTile
from tileops_portable.attention.programs.softmax import Softmax
from tileops_portable.language import Buffer, Expr, opaque

PASS_CONFIGS = {**pipeline.PASS_CONFIGS, "tl.enable_fast_math": True}
# Consumer `c` waits for its turn on named barrier `_TURN + c`.
_TURN = 4


@dataclass(frozen=True)
class Shared:
    posted: Buffer
    """The numbers that describe the tile in `q`. A first one of 0 means that the work is done."""
    q: Buffer
    k: Buffer
    v: Buffer
    q_ring: Ring
    k_ring: Ring
    v_ring: Ring
    widened: bool = False
    """Whether threads store `k` and `v`, so that a WGMMA needs a fence first. The producer has no
    time for that."""

    def post(self, values: Sequence[Expr]) -> None:
        for index, value in enumerate(values):
            T.buffer_store(self.posted, value, [index])

    def read_posted(self) -> list[Expr]:
        return [opaque(pipeline.uniform(self.posted[i])) for i in range(int(self.posted.shape[0]))]

    def has_work(self) -> Expr:
        return pipeline.uniform(self.posted[0]) > 0


@dataclass(frozen=True)
class Consumer:
    tiling: Tiling
    shared: Shared
    index: Expr
    q: Buffer
    """None unless the tiling `holds_q`."""
    scores: Buffer
    weights: Buffer
    output: Buffer
    softmax: Softmax
    turn: Buffer
    step: Buffer
    """The tiles, and the blocks of keys, that it is done with."""

    def take_turn(self) -> Expr:
        return pipeline.named_sync(_TURN + self.index, 2 * WARPGROUP)

    def pass_turn(self) -> Expr:
        count = self.tiling.consumers
        barrier = _TURN + 1 - self.index if count == 2 else _TURN + (self.index + 1) % count
        return pipeline.named_arrive(barrier, 2 * WARPGROUP)


def last_block(tile: QueryTile, block_n: int) -> Expr:
    """Its first key."""
    return opaque(tile.first_key + (tile.blocks - 1) * block_n)


@T.macro
def for_each_tile(tiling: Tiling, shared: Shared, serve: Callable[[Consumer], None]) -> None:
    rows = tiling.block_m
    q = T.alloc_fragment((rows, tiling.width), shared.q.dtype) if tiling.holds_q else None
    scores = T.alloc_fragment((rows, tiling.block_n), "float32")
    weights = T.alloc_fragment((rows, tiling.block_n), shared.v.dtype)
    output = T.alloc_fragment((rows, tiling.v_width), "float32")
    softmax = online.alloc_softmax(rows)
    turn = T.alloc_local((1,), "int32")
    step = T.alloc_local((1,), "int32")
    turn[0] = 0
    step[0] = 0
    index = pipeline.consumer_index()
    me = Consumer(tiling, shared, index, q, scores, weights, output, softmax, turn, step)

    if index == tiling.consumers - 1:
        me.pass_turn()
    shared.q_ring.wait_full(turn[0])
    if tiling.chained:
        _start_tile(me, step[0], shared.has_work())
        pipeline.finish_wgmma(0, scores)
    while shared.has_work():
        serve(me)
        turn[0] += 1
        if tiling.chained:
            pipeline.finish_wgmma(0, scores)
        else:
            shared.q_ring.wait_full(turn[0])


@T.macro
def _start_scores(me: Consumer, step: Expr) -> None:
    if me.shared.widened:
        T.fence_proxy_async()
    T.wgmma_gemm(
        me.q if me.tiling.holds_q else me.shared.q[:, 0 : me.tiling.width],
        me.shared.k[me.shared.k_ring.slot(step), :, :],
        me.scores,
        transpose_B=True,
        policy=BY_ROWS,
        clear_accum=True,
    )


@T.macro
def _start_tile(me: Consumer, step: Expr, exists: Expr) -> None:
    """If there is no such tile, this multiplies whatever the slots hold."""
    if me.tiling.holds_q:
        T.copy(me.shared.q[:, 0 : me.tiling.width], me.q)
    if exists:
        me.shared.k_ring.wait_full(step)
    me.take_turn()
    _start_scores(me, step)
    me.pass_turn()


@T.macro
def _start_output(me: Consumer) -> None:
    lazy_softmax.rescale_output(me.softmax, me.output)
    me.shared.v_ring.wait_full(me.step[0])
    if me.shared.widened:
        T.fence_proxy_async()
    values = T.meta_var(me.shared.v[me.shared.v_ring.slot(me.step[0]), :, :])
    T.wgmma_gemm(me.weights, values, me.output, policy=BY_ROWS)


@T.macro
def free_weights(me: Consumer) -> None:
    """Wait for the product that reads the previous block's weights."""
    pipeline.finish_wgmma(0, me.output)
    me.shared.v_ring.release(me.step[0])


@T.macro
def hand_over_weights(me: Consumer, first: bool) -> None:
    """After a softmax that has left them in the scores."""
    if not first:
        # This wait is over already. Its branch keeps ptxas from moving the next one above the
        # softmax, which would end the overlap.
        pipeline.pin(me.scores)
        me.shared.v_ring.wait_full(me.step[0])
        free_weights(me)
    T.copy(me.scores, me.weights)


@T.macro
def walk_keys(
    me: Consumer,
    tile: QueryTile,
    weigh: Callable[[Expr, Expr, bool], None],
    clean: Callable[[Expr], None] | None,
    meanwhile: Callable[[], None],
) -> None:
    """Accumulate a tile's unnormalised output.

    `weigh(key, step, first)` turns the scores into weights, and must `free_weights` unless they are
    the first. `clean(key)` readies the ragged block's values, and `meanwhile()` runs beside the
    last product.
    """
    tiling, q_ring, k_ring, v_ring = me.tiling, me.shared.q_ring, me.shared.k_ring, me.shared.v_ring
    last = last_block(tile, tiling.block_n)
    if not tiling.chained:
        _start_tile(me, me.step[0], True)
    online.reset_softmax(me.softmax)
    T.clear(me.output)
    if not tiling.chained:
        pipeline.finish_wgmma(0, me.scores)
    k_ring.release(me.step[0])
    if tiling.holds_q:
        q_ring.release(me.turn[0])
    weigh(last, me.step[0], True)
    if clean is not None:
        clean(last)

    for done in T.serial(1, tile.blocks):
        k_ring.wait_full(me.step[0] + 1)
        me.take_turn()
        _start_scores(me, me.step[0] + 1)
        _start_output(me)
        me.pass_turn()
        pipeline.finish_wgmma(1, me.scores)
        k_ring.release(me.step[0] + 1)
        weigh(last - done * tiling.block_n, me.step[0] + 1, False)
        me.step[0] += 1

    if not (tiling.holds_q or tiling.out_through_q):
        q_ring.release(me.turn[0])
    _start_output(me)
    meanwhile()
    if tiling.chained:
        q_ring.wait_full(me.turn[0] + 1)
        _start_tile(me, me.step[0] + 1, me.shared.has_work())
    pipeline.finish_wgmma(1 if tiling.chained else 0, me.output)
    v_ring.release(me.step[0])
    me.step[0] += 1


@T.macro
def stand_by(me: Consumer, tile: QueryTile) -> None:
    """Keep step with the others through a tile that has no rows for this consumer."""
    shared = me.shared
    shared.q_ring.release(me.turn[0])
    for _ in T.serial(tile.blocks):
        shared.k_ring.wait_full(me.step[0])
        me.take_turn()
        me.pass_turn()
        shared.k_ring.release(me.step[0])
        shared.v_ring.wait_full(me.step[0])
        shared.v_ring.release(me.step[0])
        me.step[0] += 1
