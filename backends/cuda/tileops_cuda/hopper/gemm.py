"""GEMM on Hopper: persistent, warp-specialised, with operands shared across a cluster.

The tensor cores are the bound, and under the card's power limit so is every byte moved. One
block stays on each SM and takes output tiles in turn:

- The producer warp streams tiles of `a` and `b` into a ring with TMA. It runs ahead into the
  next output tile while the consumers store this one.
- Each consumer warpgroup owns 64 rows, and keeps one WGMMA in flight while it frees the slot of
  the one before. Its output leaves through shared memory by TMA, which nobody waits for.
- The blocks of a cluster take neighbouring tiles; the operand that they share is loaded once.
"""

from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda.hopper import pipeline
from tileops_cuda.hopper.pipeline import WARP, WARPGROUP
from tileops_portable.gemm.parts import GemmTiles, GemmVariant, add_up_slices, apply_epilogue
from tileops_portable.language import divide

BLOCK_K = 64
STORE_BYTES = 256
"""How much of each output row passes through shared memory at a time."""


def hopper_gemm(
    variant: GemmVariant,
    block_m: int,
    block_n: int,
    stages: int,
    cluster_m: int,
    cluster_n: int,
    band: int = 8,
) -> Any:
    A, B, Bias, Out, Partials = variant.signature()
    consumers, cluster = block_m // 64, cluster_m * cluster_n
    everyone = (1 << cluster) - 1
    a_mask, b_mask = (everyone if size > 1 else None for size in (cluster_n, cluster_m))
    stored_dtype = "float32" if variant.split else variant.out_dtype
    store_n = min(block_n, STORE_BYTES // T.dtype(stored_dtype).bytes)
    cluster_tile = (block_m * cluster_m, block_n * cluster_n, BLOCK_K)

    @T.prim_func
    def program(a: A, b: B, bias: Bias, out: Out, partials: Partials, clusters: T.int32) -> None:
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        tiles = GemmTiles(variant, (a, b, out, partials), cluster_tile, band)
        with T.Kernel(
            clusters * cluster,
            threads=WARPGROUP * (consumers + 1),
            cluster_dims=cluster if cluster > 1 else None,
            prelude=pipeline.PRELUDE,
        ) as block:
            a_shared = T.alloc_shared((stages, *tiles.a_shape(block_m)), variant.dtype)
            b_shared = T.alloc_shared((stages, *tiles.b_shape(block_n)), variant.dtype)
            out_shared = T.alloc_shared((block_m, store_n), stored_dtype)
            product = T.alloc_fragment((block_m, block_n), "float32")
            T.annotate_layout({out_shared: make_swizzled_layout(out_shared)})
            ring = pipeline.alloc_ring(stages, consumers, cluster)
            step = T.alloc_var("int32", init=0)
            thread = T.get_thread_binding()
            first_item = block // cluster
            turns = divide(tiles.count - first_item + clusters - 1, clusters)
            row_offset = block % cluster_m * block_m
            column_offset = block % cluster_n * block_n

            if thread < WARPGROUP:
                if consumers > 1:
                    T.dec_max_nreg(40)
                if thread < WARP:
                    for turn in T.serial(turns):
                        layer, top, left = tiles.locate(first_item + turn * clusters)
                        first, k_blocks = tiles.k_range(layer)
                        for k in T.serial(k_blocks):
                            ring.wait_empty(step)
                            T.tma_copy(
                                tiles.a_tile(layer, top + row_offset, first + k, block_m),
                                a_shared[ring.slot(step), :, :],
                                barrier=ring.barrier(step),
                                cluster_mask=a_mask,
                            )
                            T.tma_copy(
                                tiles.b_tile(layer, left + column_offset, first + k, block_n),
                                b_shared[ring.slot(step), :, :],
                                barrier=ring.barrier(step),
                                cluster_mask=b_mask,
                            )
                            ring.commit(step)
                            step += 1
            else:
                if consumers > 1:
                    T.inc_max_nreg(232)
                consumer = pipeline.consumer_index()
                for turn in T.serial(turns):
                    layer, top, left = tiles.locate(first_item + turn * clusters)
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
                    pipeline.finish_wgmma(0, product, block_n)
                    ring.release(step - 1)

                    row, column = top + row_offset, left + column_offset
                    if not variant.split:
                        apply_epilogue(variant, product, bias, column)
                    for part in tuple(range(0, block_n, store_n)):
                        pipeline.wait_for_store(consumer)
                        pipeline.store_rows(
                            product[:, part : part + store_n],
                            out_shared,
                            store_n,
                            consumer,
                            tiles.destination,
                            (layer, row, column + part),
                        )
                T.tma_store_wait(0)
            if cluster > 1:  # A block must outlive its neighbours' arrivals on its barriers.
                T.cluster_sync()
        if variant.split:
            add_up_slices(variant, partials, bias, out)

    return program
