"""Convolution on Hopper. `product_loop.py` has the schedule.

TMA brings the weights. The whole producer warpgroup gathers the pixels, which makes any stride,
padding and dilation alike: a thread copies one vector of channels for each of its eight pixels.
"""

from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.matmul.programs import product_loop
from tileops_cuda.matmul.programs.product_loop import Stages
from tileops_cuda.matmul.tiles import BLOCK_K, BLOCK_M
from tileops_portable.language import Buffer, Expr, opaque, window
from tileops_portable.matmul.gemm import ALIGN, GemmVariant
from tileops_portable.matmul.programs.convolution import Geometry, signature
from tileops_portable.matmul.programs.parts import apply_epilogue, locate_tile

_LANES = BLOCK_K // ALIGN
_AT_ONCE = WARPGROUP // _LANES
_PIXELS = BLOCK_M // _AT_ONCE
# Where in the filter a thread is.
_LINE, _COLUMN, _CHANNELS = range(3)
# TileLang fences a TMA load after any call that names shared memory, which would wait for all the
# copies in flight. So these take its address as an integer.
_PRELUDE = """
__device__ __forceinline__ int shared_address(void* pointer) {
  return __cvta_generic_to_shared(pointer);
}
__device__ __forceinline__ void copy_or_clear(int to, const void* from, long long at, bool copy) {
  asm volatile("{ .reg .pred clear; setp.eq.s32 clear, %2, 0;"
    "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, clear; }"
    ::"r"(to), "l"((const char*)from + at), "r"((int)copy) : "memory");
}
"""


def _below(value: Expr, limit: Expr) -> Expr:
    """And not negative, in one comparison."""
    return T.cast(value, "uint32") < T.cast(limit, "uint32")


def _bytes(x: Buffer, *index: Expr) -> Expr:
    return 2 * sum(T.cast(i, "int64") * stride for i, stride in zip(index, x.strides, strict=False))


@T.macro
def _advance(tap: Buffer, channel_vectors: Expr, filter_width: Expr) -> None:
    """To the next block of K. Dividing instead would starve the consumers."""
    tap[_CHANNELS] += _LANES
    while tap[_CHANNELS] >= channel_vectors:
        wraps = opaque(T.Select(tap[_COLUMN] + 1 == filter_width, 1, 0))
        tap[_LINE] += wraps
        tap[_COLUMN] += 1 - wraps * filter_width
        tap[_CHANNELS] -= channel_vectors


@T.macro
def _load(
    geometry: Geometry, stages: Stages, tensors: tuple[Buffer, Buffer], locate: Any, item: Expr
) -> None:
    x, weight = tensors
    _, row, column = locate(item)
    thread = T.get_thread_binding()
    corners = T.alloc_local((_PIXELS, 2), "int32")
    offsets = T.alloc_local((_PIXELS,), "int64")
    for p in T.unroll(_PIXELS):
        image, top, left = geometry.corner(opaque(row + p * _AT_ONCE + thread // _LANES))
        corners[p, 0], corners[p, 1] = top, left
        # Pixels past the last are not stored, so any image will do for them.
        offsets[p] = _bytes(x, T.min(image, x.shape[0] - 1), top, left)
    vector = T.meta_var(stages.a[0, thread // _LANES, thread % _LANES * ALIGN])
    home = opaque(T.call_extern("int32", "shared_address", T.address_of(vector)))
    tap = T.alloc_local((3,), "int32")
    shift = T.alloc_local((1,), "int64")
    tap[_LINE], tap[_COLUMN], tap[_CHANNELS] = 0, 0, thread % _LANES - _LANES
    for k in T.serial(T.ceildiv(weight.shape[1], BLOCK_K)):
        _advance(tap, x.shape[3], geometry.filter_width)
        down = opaque(tap[_LINE] * geometry.dilation_y)
        right = opaque(tap[_COLUMN] * geometry.dilation_x)
        within = k * _LANES + thread % _LANES < weight.shape[1] // ALIGN
        height = opaque(T.Select(within, x.shape[1], 0))
        shift[0] = _bytes(x, 0, down, right, tap[_CHANNELS])
        stages.ring.wait_empty(stages.step[0])
        slot = T.meta_var(stages.slot())
        if thread < WARP:
            filters = T.meta_var(window(weight, 0, column, k * BLOCK_K, stages.b.shape[1:]))
            T.tma_copy(filters, stages.b[slot, :, :], barrier=stages.ring.full[slot])
        for p in T.unroll(_PIXELS):
            inside = T.And(
                _below(corners[p, 0] + down, height), _below(corners[p, 1] + right, x.shape[2])
            )
            # The swizzle repeats every eight rows.
            to = home + (slot * BLOCK_M + p * _AT_ONCE) * 2 * BLOCK_K
            T.call_extern("handle", "copy_or_clear", to, x.data, offsets[p] + shift[0], inside)
        stages.ring.commit_copies(stages.step[0])
        stages.step[0] += 1


@T.macro
def _compute(
    variant: GemmVariant, stages: Stages, tensors: tuple[Buffer, ...], locate: Any, item: Expr
) -> None:
    weight, bias, out = tensors
    product = T.alloc_fragment((BLOCK_M, stages.b.shape[1]), "float32")
    _, row, column = locate(item)
    product_loop.multiply(stages, T.ceildiv(weight.shape[1], BLOCK_K), product)
    apply_epilogue(variant, product, bias, column)
    product_loop.store(stages, product, out, (0, row, column))


def hopper_conv2d(variant: GemmVariant, block_n: int, stage_count: int) -> Any:
    X, Weight, Bias, Out = signature(variant)
    prelude = pipeline.PRELUDE + _PRELUDE

    @T.prim_func
    def program(
        x: X, weight: Weight, bias: Bias, out: Out,
        out_rows: T.int32, out_columns: T.int32, filter_width: T.int32,
        stride_y: T.int32, stride_x: T.int32,
        padding_y: T.int32, padding_x: T.int32,
        dilation_y: T.int32, dilation_x: T.int32,
        blocks: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        geometry = Geometry(
            out_rows, out_columns, filter_width,
            stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x,
        )  # fmt: skip
        rows, columns = T.ceildiv(out.shape[0], BLOCK_M), T.ceildiv(out.shape[1], block_n)
        with T.Kernel(blocks, threads=pipeline.THREADS, prelude=prelude) as block:
            shapes = (BLOCK_M, BLOCK_K), (block_n, BLOCK_K)
            stages = product_loop.alloc_stages(stage_count, shapes, (variant.dtype,) * 2, WARPGROUP)
            T.annotate_layout({stages.a: make_swizzled_layout(stages.a)})
            locate = partial(locate_tile, rows=rows, columns=columns, tile=(BLOCK_M, block_n))
            product_loop.take_turns(
                (block, rows * columns, blocks),
                partial(_load, geometry, stages, (x, weight), locate),
                partial(_compute, variant, stages, (weight, bias, out), locate),
                WARPGROUP,
                loader_registers=72,
            )

    return program
