"""GEMM on Hopper: persistent and warp-specialised.

The tensor cores are the bound, so they must never wait for a load or a store. One block stays on
each SM and takes output tiles in turn:

- The producer warp streams tiles of `a` and `b` into a ring with TMA. It runs ahead into the
  next output tile while the consumers store this one.
- Each of two consumer warpgroups owns 64 rows, and keeps one WGMMA in flight while it frees the
  slot of the one before. Its output leaves through shared memory by TMA, which nobody waits for.
"""

from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda.hopper import pipeline
from tileops_cuda.hopper.pipeline import CONSUMERS, WARP, WARPGROUP
from tileops_portable.gemm.parts import GemmTiles, GemmVariant, add_up_slices, apply_epilogue
from tileops_portable.language import assume_aligned, divide, window

BLOCK_M = 64 * CONSUMERS
BLOCK_K = 64
STORE_BYTES = 256
"""How much of each output row passes through shared memory at a time."""


def hopper_gemm(variant: GemmVariant, block_n: int, stages: int) -> Any:
    A, B, Bias, Out, Partials = variant.signature()
    store_n = min(block_n, STORE_BYTES // T.dtype(variant.out_dtype).bytes)

    @T.prim_func
    def program(a: A, b: B, bias: Bias, out: Out, partials: Partials, blocks: T.int32) -> None:
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        tiles = GemmTiles(variant, (a, b, out, partials), (BLOCK_M, block_n, BLOCK_K))
        with T.Kernel(blocks, threads=pipeline.THREADS, prelude=pipeline.PRELUDE) as block:
            a_shared = T.alloc_shared((stages, *tiles.a_shape(BLOCK_M)), variant.dtype)
            b_shared = T.alloc_shared((stages, *tiles.b_shape(block_n)), variant.dtype)
            out_shared = T.alloc_shared((BLOCK_M, store_n), variant.out_dtype)
            T.annotate_layout({out_shared: make_swizzled_layout(out_shared)})
            product = T.alloc_fragment((BLOCK_M, block_n), "float32")
            ring = pipeline.alloc_ring(stages)
            step = T.alloc_var("int32", init=0)
            thread = T.get_thread_binding()
            turns = divide(tiles.count - block + blocks - 1, blocks)

            if thread < WARPGROUP:
                pipeline.give_up_registers()
                if thread < WARP:
                    for turn in T.serial(turns):
                        layer, row, column = tiles.locate(block + turn * blocks)
                        first, k_blocks = tiles.k_range(layer)
                        for k in T.serial(k_blocks):
                            ring.wait_empty(step)
                            T.tma_copy(
                                tiles.a_tile(layer, row, first + k, BLOCK_M),
                                a_shared[ring.slot(step), :, :],
                                barrier=ring.barrier(step),
                            )
                            T.tma_copy(
                                tiles.b_tile(layer, column, first + k, block_n),
                                b_shared[ring.slot(step), :, :],
                                barrier=ring.barrier(step),
                            )
                            ring.commit(step)
                            step += 1
            else:
                pipeline.take_registers()
                consumer = pipeline.consumer_index()
                for turn in T.serial(turns):
                    layer, row, column = tiles.locate(block + turn * blocks)
                    _, k_blocks = tiles.k_range(layer)
                    for k in T.serial(k_blocks):
                        ring.wait_full(step)
                        T.wgmma_gemm(
                            a_shared[ring.slot(step), :, :],
                            b_shared[ring.slot(step), :, :],
                            product,
                            variant.trans_a,
                            variant.trans_b,
                            T.GemmWarpPolicy.FullRow,
                            clear_accum=k == 0,
                        )
                        T.wait_wgmma(1)
                        if k > 0:
                            ring.release(step - 1)
                        step += 1
                    pipeline.finish_wgmma(0, product)
                    ring.release(step - 1)

                    if tiles.split:
                        assume_aligned(partials)
                        T.copy(product, window(partials, layer, row, column, (BLOCK_M, block_n)))
                    else:
                        apply_epilogue(variant, product, bias, column)
                        for part in tuple(range(0, block_n, store_n)):
                            pipeline.wait_for_store(consumer)
                            T.copy(product[:, part : part + store_n], out_shared)
                            corner = (layer, row, column + part)
                            pipeline.store_rows(out_shared, store_n, consumer, out, corner)
                T.tma_store_wait(0)
        if tiles.split:
            add_up_slices(variant, partials, bias, out)

    return program
