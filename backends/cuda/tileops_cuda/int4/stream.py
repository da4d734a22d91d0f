"""The INT4 product with few tokens on Hopper.

Reading the codes is the bound only if expanding them gets nearly every instruction slot. So the
warps of `program.py` here neither work out addresses nor wait for each other: one more warp
fills the ring, with a bulk copy for each row of codes, of tokens and of scales.
"""

from typing import Any

import tilelang.language as T

from tileops_cuda.hopper import pipeline
from tileops_cuda.hopper.pipeline import WARP, Ring
from tileops_cuda.int4 import instructions as ptx
from tileops_cuda.int4.program import PASS_CONFIGS, Tiling, clear, multiply_slot, share_sums, store
from tileops_portable.int4.weights import TILE_ROWS, product_signature
from tileops_portable.language import Buffer, Expr, opaque, quotient

_PRELUDE = """
__device__ __forceinline__ void copy_bulk(
    void* to, const void* from, long long at, int bytes, void* barrier) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;"
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
    ::"r"((unsigned)__cvta_generic_to_shared(to)), "l"((const char*)from + at), "r"(bytes),
      "r"((unsigned)__cvta_generic_to_shared(barrier)) : "memory");
}
"""


def stream_gemm_int4(dtype: str, has_bias: bool, tiling: Tiling) -> Any:
    A, Codes, Scales, Bias, Out = product_signature(dtype, has_bias)
    t, prelude = tiling, _PRELUDE + ptx.prelude(dtype)

    @T.prim_func
    def program(
        a: A, codes: Codes, scales: Scales, bias: Bias, out: Out, group_size: T.int32
    ) -> None:
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, **PASS_CONFIGS})
        blocks = T.ceildiv(out.shape[1], t.rows)
        with T.Kernel(blocks, threads=t.threads + WARP, prelude=prelude) as block:
            slots = T.alloc_shared((t.shared_words,), "int32")
            sums = T.alloc_local((t.tiles, t.tokens // 8, 4), "float32")
            ring = pipeline.alloc_ring(t.stages, readers=t.threads)
            steps = opaque(T.ceildiv(a.shape[1], t.columns))
            consumes = T.get_thread_binding() < t.threads
            clear(sums)

            if consumes:
                for step in T.serial(steps):
                    ring.wait_full(step)
                    multiply_slot(t, dtype, slots, ring.slot(step) * t.slot_words, sums)
                    T.sync_warp()
                    ring.release(step)
            else:
                for step in T.serial(steps):
                    ring.wait_empty(step)
                    _fill(t, a, codes, scales, group_size, block * t.rows, step, ring, slots)
                    ring.commit(step)
            T.sync_threads()
            if consumes:
                share_sums(t, sums, slots)
            T.sync_threads()
            if consumes:
                store(t, slots, bias if has_bias else None, out, (0, block * t.rows))

    return program


@T.macro
def _fill(
    t: Tiling,
    a: Buffer,
    codes: Buffer,
    scales: Buffer,
    group_size: Expr,
    row: Expr,
    step: Expr,
    ring: Ring,
    slots: Buffer,
) -> None:
    """Past K the tokens are zeros and the scales are real ones, so stale codes add nothing."""
    lane = T.get_thread_binding() % WARP
    slot, column = ring.slot(step) * t.slot_words, step * t.columns
    if lane < T.min(t.rows // TILE_ROWS, codes.shape[0] - row // TILE_ROWS):
        _copy_row(
            slots[slot + lane * t.code_pitch],
            codes,
            (row // TILE_ROWS + lane, step * t.code_pitch),
            t.code_pitch,
            ring.barrier(step),
        )
    if lane < a.shape[0]:
        at = slot + t.tokens_at + lane * t.token_pitch
        _copy_row(slots[at], a, (lane, column), t.columns, ring.barrier(step))
    for turn in T.unroll(T.ceildiv(t.columns // t.span, WARP)):
        span = turn * WARP + lane
        if span < t.columns // t.span:
            group = opaque(T.min(quotient(column + span * t.span, group_size), scales.shape[0] - 1))
            at = slot + t.scales_at + span * t.rows
            _copy_row(slots[at], scales, (group, row), t.rows, ring.barrier(step))
    words = opaque((a.shape[1] - column) // 2)
    if words < t.columns // 2:
        for token in T.serial(a.shape[0]):
            for turn in T.unroll(t.columns // 2 // WARP):
                if turn * WARP + lane >= words:
                    slots[slot + t.tokens_at + token * t.token_pitch + turn * WARP + lane] = 0


def _copy_row(
    to: Expr, tensor: Buffer, corner: tuple[Expr, Expr], width: int, barrier: Expr
) -> Expr:
    """Start copying as much of `width` as the row has."""
    (row, column), size = corner, tensor.dtype.bytes
    at = (T.cast(row, "int64") * tensor.strides[0] + column) * size
    count = T.min(width, tensor.shape[1] - column) * size
    return T.call_extern(
        "handle", "copy_bulk", T.address_of(to), tensor.data, at, count, T.address_of(barrier)
    )
