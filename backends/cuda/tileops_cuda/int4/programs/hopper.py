"""The INT4 product with many tokens on Hopper: persistent and warp-specialised.

The tensor cores are the bound. One block stays on each SM and takes output tiles in turn:

- The producer warp streams codes, scales and tokens into a ring with TMA.
- Each of two consumer warpgroups expands 64 rows of codes into the registers of a WGMMA's first
  operand, while the other's WGMMA runs.
- When the output has too few tiles for the SMs, K is split between blocks.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.int4.hopper import ROWS
from tileops_cuda.int4.programs import instructions as ptx
from tileops_portable.int4.kernel import TILE_COLUMNS, TILE_ROWS, TILE_WORDS
from tileops_portable.int4.programs.weights import product_signature
from tileops_portable.language import Buffer, Expr, divide, in_vectors, opaque, quotient, strided
from tileops_portable.matmul.gemm import ALIGN, GemmVariant
from tileops_portable.matmul.programs.parts import add_up_slices

_TILES = ROWS // TILE_ROWS


def hopper_gemm_int4(dtype: str, has_bias: bool, span: int, tokens: int, stages: int) -> Any:
    A, Codes, Scales, Bias, Out = product_signature(dtype, has_bias)
    Partials = strided("partials", (None, None, in_vectors("partials_width", ALIGN)), "float32")
    epilogue = GemmVariant(dtype, dtype, bias=has_bias)
    prelude = pipeline.PRELUDE + ptx.prelude(dtype)

    @T.prim_func
    def program(
        a: A,
        codes: Codes,
        scales: Scales,
        bias: Bias,
        out: Out,
        partials: Partials,
        group_size: T.int32,
        blocks: T.int32,
    ) -> None:
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        with T.Kernel(blocks, threads=pipeline.THREADS, prelude=prelude) as block:
            a_shared = T.alloc_shared((stages, tokens, TILE_COLUMNS), dtype)
            words = T.alloc_shared((stages, _TILES, TILE_WORDS), "int32")
            groups = T.alloc_shared((stages, TILE_COLUMNS // span, ROWS), "int32")
            weights = T.alloc_fragment((ROWS, TILE_COLUMNS), dtype)
            sums = T.alloc_fragment((ROWS, tokens), "float32")
            ring = pipeline.alloc_ring(stages)
            step = T.alloc_var("int32", init=0)
            thread = T.get_thread_binding()
            row_blocks = opaque(T.ceildiv(out.shape[1], ROWS))
            items = T.ceildiv(out.shape[0], tokens) * row_blocks * partials.shape[0]
            turns = divide(items - block + blocks - 1, blocks)
            steps = opaque(T.ceildiv(a.shape[1], TILE_COLUMNS))
            slices = opaque(partials.shape[0])

            if thread < WARPGROUP:
                pipeline.give_up_registers()
                if thread < WARP:
                    for turn in T.serial(turns):
                        item = _locate(block + turn * blocks, row_blocks, slices, steps, tokens)
                        token, row = item.token, item.row
                        for k in T.serial(item.steps):
                            ring.wait_empty(step)
                            column, tile = (item.first + k) * TILE_COLUMNS, row // TILE_ROWS
                            word = (item.first + k) * TILE_WORDS
                            T.tma_copy(
                                a[token : token + tokens, column : column + TILE_COLUMNS],
                                a_shared[ring.slot(step), :, :],
                                barrier=ring.barrier(step),
                            )
                            T.tma_copy(
                                codes[tile : tile + _TILES, word : word + TILE_WORDS],
                                words[ring.slot(step), :, :],
                                barrier=ring.barrier(step),
                            )
                            for s in tuple(range(TILE_COLUMNS // span)):
                                group = opaque(quotient(column + s * span, group_size))
                                T.tma_copy(
                                    scales[group : group + 1, row : row + ROWS],
                                    groups[ring.slot(step), s : s + 1, :],
                                    barrier=ring.barrier(step),
                                )
                            ring.commit(step)
                            step += 1
            else:
                pipeline.take_registers()
                for turn in T.serial(turns):
                    item = _locate(block + turn * blocks, row_blocks, slices, steps, tokens)
                    token, row = item.token, item.row
                    for k in T.serial(item.steps):
                        ring.wait_full(step)
                        _expand(words, groups, ring.slot(step), weights)
                        T.wgmma_gemm(
                            weights,
                            a_shared[ring.slot(step), :, :],
                            sums,
                            transpose_B=True,
                            policy=T.GemmWarpPolicy.FullRow,
                            clear_accum=k == 0,
                        )
                        pipeline.finish_wgmma(0, sums)
                        ring.release(step)
                        step += 1
                    if slices > 1:
                        for i, j in T.Parallel(ROWS, tokens):
                            partials[item.layer, token + j, row + i] = sums[i, j]
                    else:
                        for i, j in T.Parallel(ROWS, tokens):
                            shift = T.cast(bias[row + i], "float32") if has_bias else 0
                            out[token + j, row + i] = sums[i, j] + shift
        if partials.shape[0] > 1:
            add_up_slices(epilogue, partials, bias, out)

    return program


@dataclass(frozen=True)
class _Item:
    """A tile of the output, and a slice of K in steps of 64 columns."""

    token: Expr
    row: Expr
    layer: Expr
    first: Expr
    steps: Expr


@T.macro
def _locate(item: Expr, row_blocks: Expr, slices: Expr, steps: Expr, tokens: int) -> _Item:
    """Running blocks share their tokens, the larger operand, in L2."""
    tile = divide(item, slices)
    layer = opaque(item - tile * slices)
    token_block = divide(tile, row_blocks)
    row_block = opaque(tile - token_block * row_blocks)
    first = divide(layer * steps, slices)
    count = opaque(divide((layer + 1) * steps, slices) - first)
    for index in (layer, token_block, row_block):
        T.assume(index >= 0)
    return _Item(token_block * tokens, row_block * ROWS, layer, first, count)


@T.macro
def _expand(words: Buffer, groups: Buffer, slot: Expr, weights: Buffer) -> None:
    """A consumer warp takes one tile of codes."""
    thread = T.get_thread_binding() - WARPGROUP
    tile, lane = thread // WARP, thread % WARP
    own = T.alloc_local((4,), "int32")
    for w in T.vectorized(4):
        own[w] = words[slot, tile, lane * 4 + w]
    for w in T.unroll(4):
        for i in T.unroll(4):
            group = groups[slot, w * groups.shape[1] // 4, tile * TILE_ROWS + i % 2 * 8 + lane // 4]
            pair = ptx.weight_pair(own[w] >> 4 * i, group, str(weights.dtype))
            ptx.set_pair(weights, 4 * w + i, pair)
