"""The INT4 product on NVIDIA's tensor cores, with the weights as their first operand.

Up to about 32 tokens, reading the codes is the bound, which leaves some 30 instructions for each
word of eight. With more tokens, the tensor cores are.

- A block streams its rows' codes, their scales and the tokens through a ring of `cp.async` slots.
- A thread's 16 bytes of codes are its own share of four operands. Two codes become two floats in
  three instructions, and 8 tokens fill the narrow side of a product.
- With few tokens a group's scale multiplies its sums, and with many its weights.
- Warps split the rows and each slot's columns. Their sums meet in shared memory, in a fixed order.
"""

from typing import Any

import tilelang.language as T

from tileops_cuda.hopper import WARP
from tileops_cuda.int4.mma import VECTOR, Tiling
from tileops_cuda.int4.programs import instructions as ptx
from tileops_portable.int4.kernel import TILE_ROWS
from tileops_portable.int4.programs.weights import product_signature, scale_of
from tileops_portable.language import QUICK_PROVER, Buffer, Expr, divide, opaque, quotient

_PASS_CONFIGS = {
    **QUICK_PROVER,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_safe_memory_legalize": True,
}


def mma_gemm_int4(dtype: str, has_bias: bool, tiling: Tiling) -> Any:
    A, Codes, Scales, Bias, Out = product_signature(dtype, has_bias)
    t = tiling

    @T.prim_func
    def program(
        a: A, codes: Codes, scales: Scales, bias: Bias, out: Out, group_size: T.int32
    ) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        token_blocks = T.ceildiv(out.shape[0], t.tokens)
        blocks = token_blocks * T.ceildiv(out.shape[1], t.rows)
        with T.Kernel(blocks, threads=t.threads, prelude=ptx.prelude(dtype)) as block:
            ring = T.alloc_shared((t.shared_words,), "int32")
            sums = T.alloc_local((t.tiles, t.tokens // 8, 4), "float32")
            row_block = divide(block, token_blocks)
            corner = (opaque(block - row_block * token_blocks) * t.tokens, row_block * t.rows)
            steps = opaque(T.ceildiv(a.shape[1], t.columns))
            _clear(sums)

            for step in T.serial(t.stages - 1):
                _start_loading(t, a, codes, scales, group_size, corner, step, steps, ring)
            for step in T.serial(steps):
                T.ptx_wait_group(t.stages - 2)
                T.sync_threads()
                ahead = step + (t.stages - 1)
                _start_loading(t, a, codes, scales, group_size, corner, ahead, steps, ring)
                _multiply_slot(t, dtype, ring, _slot(t, step), sums)
            T.sync_threads()
            _share_sums(t, sums, ring)
            T.sync_threads()
            _store(t, ring, bias if has_bias else None, out, corner)

    return program


def _slot(t: Tiling, step: Expr) -> Expr:
    return T.cast(T.cast(step, "uint32") % t.stages, "int32") * t.slot_words


def _position(t: Tiling) -> tuple[Expr, Expr, Expr]:
    """This thread's lane, its warp's first tile, and its warp's place along the columns."""
    warp = T.get_thread_binding() // WARP
    return T.get_thread_binding() % WARP, warp % t.row_warps * t.tiles, warp // t.row_warps


def _dealt(t: Tiling, turn: Expr, width: int) -> tuple[Expr, Expr]:
    """This thread's row and column, when the block takes the cells of a table in turns."""
    cell = turn * t.threads + T.get_thread_binding()
    return cell // width, cell % width


@T.macro
def _clear(sums: Buffer) -> None:
    for tile in T.unroll(sums.shape[0]):
        for eight in T.unroll(sums.shape[1]):
            for i in T.unroll(4):
                sums[tile, eight, i] = 0


@T.macro
def _start_loading(
    t: Tiling,
    a: Buffer,
    codes: Buffer,
    scales: Buffer,
    group_size: Expr,
    corner: tuple[Expr, Expr],
    step: Expr,
    steps: Expr,
    ring: Buffer,
) -> None:
    if step < steps:
        slot = _slot(t, step)
        for turn in T.unroll(T.ceildiv(t.tokens_at // VECTOR, t.threads)):
            tile, vector = _dealt(t, turn, t.code_pitch // VECTOR)
            if tile < t.rows // TILE_ROWS:
                ptx.copy_vector(
                    ring[slot + tile * t.code_pitch + vector * VECTOR],
                    codes,
                    corner[1] // TILE_ROWS + tile,
                    step * t.code_pitch + vector * VECTOR,
                )
        for turn in T.unroll(T.ceildiv(t.tokens * t.columns // 8, t.threads)):
            token, vector = _dealt(t, turn, t.columns // 8)
            # What is left in a missing token's place reaches only sums that are never stored.
            if token < T.min(t.tokens, a.shape[0] - corner[0]):
                ptx.copy_vector(
                    ring[slot + t.tokens_at + token * t.token_pitch + vector * VECTOR],
                    a,
                    corner[0] + token,
                    step * t.columns + vector * 8,
                )
        for turn in T.unroll(T.ceildiv((t.slot_words - t.scales_at) // VECTOR, t.threads)):
            span, vector = _dealt(t, turn, t.rows // VECTOR)
            if span < t.columns // t.span:
                ptx.copy_vector(
                    ring[slot + t.scales_at + span * t.rows + vector * VECTOR],
                    scales,
                    quotient(step * t.columns + span * t.span, group_size),
                    corner[1] + vector * VECTOR,
                )
    T.ptx_commit_group()


@T.macro
def _multiply_slot(t: Tiling, dtype: str, ring: Buffer, slot: Expr, sums: Buffer) -> None:
    """In strips of 32 columns. A thread's two rows of each tile are 8 apart."""
    words = T.alloc_local((t.tiles, 4), "int32")
    groups = T.alloc_local((t.tiles, 2), "int32")
    weights = T.alloc_local((t.tiles, 2, 4), "int32")
    tokens = T.alloc_local((4,), "int32")
    unscaled = T.alloc_local(sums.shape, "float32") if t.scale_sums else sums
    expand = ptx.centred_pair if t.scale_sums else ptx.weight_pair
    lane, first_tile, part = _position(t)
    codes_at = slot + first_tile * t.code_pitch + part * (2 * t.depth) + lane * VECTOR
    tokens_at = slot + t.tokens_at + lane % 8 * t.token_pitch + part * (t.depth // 2)
    scales_at = slot + t.scales_at + part * (t.depth // t.span * t.rows) + first_tile * TILE_ROWS

    for strip in tuple(range(t.depth // 32)):
        if t.scale_sums and strip * 32 % t.span == 0:
            _clear(unscaled)
        for tile in T.unroll(t.tiles):
            if strip % 2 == 0:
                for i in T.vectorized(4):
                    words[tile, i] = ring[codes_at + tile * t.code_pitch + strip * 64 + i]
            for half in (0, 1):
                if (strip * 32 + half * 16) % t.span == 0:
                    at = scales_at + (strip * 32 + half * 16) // t.span * t.rows + lane // 4
                    for i in T.unroll(2):
                        groups[tile, i] = ring[at + tile * TILE_ROWS + i * 8]
                for i in T.unroll(4):
                    codes = words[tile, strip % 2 * 2 + half] >> 4 * i
                    weights[tile, half, i] = expand(codes, groups[tile, i % 2], dtype)
        for eight in T.unroll(t.tokens // 8):
            at = tokens_at + eight * 8 * t.token_pitch + strip * 16 + lane // 8 * VECTOR
            ptx.load_matrices(tokens[0], ring[at])
            for half in (0, 1):
                for tile in T.unroll(t.tiles):
                    ptx.multiply(unscaled[tile, eight, 0], weights[tile, half, 0], tokens[2 * half])
        if t.scale_sums and (strip + 1) * 32 % t.span == 0:
            for tile in T.unroll(t.tiles):
                for eight in T.unroll(t.tokens // 8):
                    for i in T.unroll(4):
                        scale = scale_of(groups[tile, i // 2])
                        sums[tile, eight, i] += unscaled[tile, eight, i] * scale


@T.macro
def _share_sums(t: Tiling, sums: Buffer, shared: Buffer) -> None:
    """As `[column_warps, tokens, rows]`."""
    lane, first_tile, part = _position(t)
    for tile in T.unroll(t.tiles):
        for eight in T.unroll(t.tokens // 8):
            for i in T.unroll(4):
                token = part * t.tokens + eight * 8 + lane % 4 * 2 + i % 2
                row = (first_tile + tile) * TILE_ROWS + i // 2 * 8 + lane // 4
                shared[token * t.sum_pitch + row] = T.reinterpret(sums[tile, eight, i], "int32")


@T.macro
def _store(
    t: Tiling, shared: Buffer, bias: Buffer | None, out: Buffer, corner: tuple[Expr, Expr]
) -> None:
    total = T.alloc_local((1,), "float32")
    tokens = opaque(T.min(t.tokens, out.shape[0] - corner[0]))
    for turn in T.serial(T.ceildiv(tokens * t.rows, t.threads)):
        token, row = _dealt(t, turn, t.rows)
        if token < tokens and corner[1] + row < out.shape[1]:
            total[0] = 0 if bias is None else T.cast(bias[corner[1] + row], "float32")
            for part in T.unroll(t.column_warps):
                word = shared[(part * t.tokens + token) * t.sum_pitch + row]
                total[0] += T.reinterpret(word, "float32")
            out[corner[0] + token, corner[1] + row] = total[0]
