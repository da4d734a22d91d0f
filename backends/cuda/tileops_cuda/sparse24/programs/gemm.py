"""The 2:4 product on Hopper: `product_loop.py`'s schedule, on the sparse tensor cores.

A sparse WGMMA covers twice the K of a dense one in the same time, so the bound is the supply of
operands: from shared memory to the tensor cores, and from L2 to shared memory.

- The weight is the left operand, so each consumer holds slabs of 64 output columns, transposed.
- The blocks of a cluster take neighbouring columns, and their tokens are loaded once for all.
- `positions` is stored as the threads want it: one word each for a slab's 64 columns of K.
- A consumer waits for each step's products; the other one keeps the tensor cores busy meanwhile.
- `stmatrix` turns the result on its way to shared memory, from where it leaves by TMA.
"""

from typing import Any

import tilelang.language as T
from tilelang.layout import make_linear_layout, make_swizzled_layout

from tileops_cuda import pipeline
from tileops_cuda.hopper import CONSUMERS, WARP, WARPGROUP
from tileops_cuda.sparse24.kernel import BLOCK_K, SLAB, STORE_M
from tileops_cuda.sparse24.programs.instructions import sparse_prelude
from tileops_portable.language import Buffer, Expr, divide, opaque, window
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.programs.parts import GemmTiles, add_up_slices, gemm_signature
from tileops_portable.sparse24.programs.gemm import STRIP, positions_type


@T.macro
def _multiply(
    operands: tuple[Buffer, Buffer, Buffer],
    slot: Expr,
    consumer: Expr,
    product: Buffer,
    accumulate: Expr,
) -> None:
    """Multiply this consumer's slabs with one slot's tokens."""
    slabs = int(product.shape[0])
    words = T.alloc_local((slabs,), "int32")
    first_slab = (slot * CONSUMERS + consumer) * slabs
    for slab in tuple(range(slabs)):
        word = (first_slab + slab) * WARPGROUP + T.get_thread_binding() % WARPGROUP
        words[slab] = T.call_extern("int32", "load_word", operands[2].access_ptr("r"), word)
    _pin(product)
    T.warpgroup_arrive()
    for half in (0, 1):
        for slab in tuple(range(slabs)):
            T.call_extern(
                "handle",
                f"sparse_wgmma<{half}>",
                T.access_ptr(product[slab, 0], "rw"),
                operands[1].access_ptr("r"),
                (first_slab + slab) * (SLAB * BLOCK_K),
                operands[0].access_ptr("r"),
                slot * (2 * BLOCK_K * operands[0].shape[1]),
                words[slab],
                1 if half else T.cast(accumulate, "int32"),
            )
    T.warpgroup_commit_batch()
    # A product reads its positions while it runs, and ptxas does not keep their register for it.
    T.wait_wgmma(0)
    _pin(product)


def _pin(product: Buffer) -> None:
    T.warpgroup_fence_operand(product, num_regs=int(product.shape[0] * product.shape[1]))


def _first_column(column: Expr) -> Expr:
    """A thread holds this column of each slab, and the one 8 further."""
    thread = T.get_thread_binding() % WARPGROUP
    return opaque(column + thread // WARP * 16 + thread % WARP // 4)


@T.macro
def _store_partial(product: Buffer, partials: Buffer, layer: Expr, row: Expr, column: Expr) -> None:
    top, left = opaque(row + T.get_thread_binding() % 4 * 2), _first_column(column)
    for index in (layer, top, left):
        T.assume(index >= 0)
    for r in T.unroll(product.shape[1]):
        for slab in T.unroll(product.shape[0]):
            i, j = r // 4 * 8 + r % 2, slab * SLAB + r // 2 % 2 * 8
            partials[layer, top + i, left + j] = product[slab, r]


@T.macro
def _add_bias(product: Buffer, bias: Buffer, column: Expr) -> None:
    left = _first_column(column)
    for slab in T.unroll(product.shape[0]):
        for half in T.unroll(2):
            term = T.cast(bias[left + slab * SLAB + half * 8], "float32")
            for index in T.unroll(product.shape[1] // 2):
                product[slab, index // 2 * 4 + 2 * half + index % 2] += term


@T.macro
def _store(
    product: Buffer, staged: Buffer, consumer: Expr, out: Buffer, row: Expr, column: Expr
) -> None:
    tokens = int(staged.shape[1])
    for slab in tuple(range(int(product.shape[0]))):
        for part in tuple(range(0, 2 * int(product.shape[1]), tokens)):
            pipeline.wait_for_store(consumer)
            for token in tuple(range(0, tokens, 16)):
                T.call_extern(
                    "handle",
                    "store_transposed",
                    staged.access_ptr("w"),
                    consumer * tokens + token,
                    T.access_ptr(product[slab, (part + token) // 2], "r"),
                )
            T.fence_proxy_async()
            pipeline.sync_consumer(consumer)
            T.tma_copy(
                staged[consumer, :, :],
                window(out, 0, row + part, column + slab * SLAB, (tokens, SLAB)),
                leader_scope_threads=WARPGROUP,
            )


def hopper_gemm_sparse24(
    variant: GemmVariant, block_m: int, block_n: int, stages: int, cluster: int
) -> Any:
    A, Values, Bias, Out, Partials = gemm_signature(variant)
    Positions, slabs = positions_type(), block_n // (CONSUMERS * SLAB)
    prelude = pipeline.PRELUDE + sparse_prelude(variant.dtype, block_m)
    everyone, dims = ((1 << cluster) - 1, cluster) if cluster > 1 else (None, None)
    kept_shape, places_shape = (block_n, BLOCK_K // 2), (block_n // STRIP, BLOCK_K)

    @T.prim_func
    def program(
        a: A,
        values: Values,
        positions: Positions,
        bias: Bias,
        out: Out,
        partials: Partials,
        clusters: T.int32,
    ) -> None:
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        tile = (block_m, block_n * cluster, BLOCK_K)
        tiles = GemmTiles(variant, (a, values, out, partials), tile)
        with T.Kernel(
            clusters * cluster, threads=pipeline.THREADS, cluster_dims=dims, prelude=prelude
        ) as block:
            a_shared = T.alloc_shared((stages, block_m, BLOCK_K), variant.dtype)
            kept = T.alloc_shared((stages, *kept_shape), variant.dtype)
            places = T.alloc_shared((stages, *places_shape), "int16")
            staged = T.alloc_shared((CONSUMERS, STORE_M, SLAB), variant.dtype)
            T.annotate_layout(
                {
                    a_shared: make_swizzled_layout(a_shared),
                    kept: make_swizzled_layout(kept),
                    places: make_linear_layout(places),
                    staged: make_swizzled_layout(staged),
                }
            )
            product = T.alloc_local((slabs, block_m // 2), "float32")
            ring = pipeline.alloc_ring(stages, cluster=cluster)
            step = T.alloc_var("int32", init=0)
            thread = T.get_thread_binding()
            turns = divide(tiles.count - block // cluster + clusters - 1, clusters)

            if thread < WARPGROUP:
                pipeline.give_up_registers()
                if thread < WARP:
                    for turn in T.serial(turns):
                        layer, row, left = tiles.locate(block // cluster + turn * clusters)
                        column = left + block % cluster * block_n
                        first, k_blocks = tiles.k_range(layer)
                        for k in T.serial(k_blocks):
                            ring.wait_empty(step)
                            T.tma_copy(
                                tiles.a_tile(layer, row, first + k, block_m),
                                a_shared[ring.slot(step), :, :],
                                barrier=ring.barrier(step),
                                cluster_mask=everyone,
                            )
                            T.tma_copy(
                                window(values, 0, column, (first + k) * (BLOCK_K // 2), kept_shape),
                                kept[ring.slot(step), :, :],
                                barrier=ring.barrier(step),
                            )
                            strip = column // STRIP
                            T.tma_copy(
                                window(positions, 0, strip, (first + k) * BLOCK_K, places_shape),
                                places[ring.slot(step), :, :],
                                barrier=ring.barrier(step),
                            )
                            ring.commit(step)
                            step += 1
            else:
                pipeline.take_registers()
                consumer = pipeline.consumer_index()
                for turn in T.serial(turns):
                    layer, row, left = tiles.locate(block // cluster + turn * clusters)
                    column = left + block % cluster * block_n + consumer * (slabs * SLAB)
                    _, k_blocks = tiles.k_range(layer)
                    for k in T.serial(k_blocks):
                        ring.wait_full(step)
                        slot = ring.slot(step)
                        _multiply((a_shared, kept, places), slot, consumer, product, k > 0)
                        ring.release(step)
                        step += 1

                    if tiles.split:
                        _store_partial(product, partials, layer, row, column)
                    else:
                        if variant.bias:
                            _add_bias(product, bias, column)
                        _store(product, staged, consumer, out, row, column)
                T.tma_store_wait(0)
            if cluster > 1:  # A block must outlive its neighbours' arrivals on its barriers.
                T.cluster_sync()
        if tiles.split:
            add_up_slices(variant, partials, bias, out, cluster)

    return program
