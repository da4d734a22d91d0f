"""Convolution as an implicit GEMM: a row is an output pixel, and K runs over the filter's taps and
the channels. Tiles of the rows are gathered straight from the image, a vector of channels at a
time, so no unfolded copy of it ever exists."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    quotient,
    strided,
    warp_size,
    window,
)
from tileops_portable.matmul.gemm import ALIGN, GemmVariant
from tileops_portable.matmul.programs.parts import (
    WARPS,
    apply_epilogue,
    gemm_signature,
    locate_tile,
)


@dataclass(frozen=True)
class Geometry:
    """Run-time values, in the order of a program's last arguments."""

    out_rows: Expr
    out_columns: Expr
    filter_width: Expr
    stride_y: Expr
    stride_x: Expr
    padding_y: Expr
    padding_x: Expr
    dilation_y: Expr
    dilation_x: Expr

    def corner(self, pixel: Expr) -> tuple[Expr, Expr, Expr]:
        """The image of an output pixel, and where in it the filter's first tap falls."""
        line = quotient(pixel, self.out_columns)
        image = quotient(line, self.out_rows)
        y, x = line - image * self.out_rows, pixel - line * self.out_columns
        return image, y * self.stride_y - self.padding_y, x * self.stride_x - self.padding_x

    def tap(self, vector: Expr, channel_vectors: Expr) -> tuple[Expr, Expr, Expr]:
        """For a vector of K: how far down and right of the corner it lies, and which channels."""
        tap = quotient(vector, channel_vectors)
        line = quotient(tap, self.filter_width)
        right = (tap - line * self.filter_width) * self.dilation_x
        return line * self.dilation_y, right, vector - tap * channel_vectors


def signature(variant: GemmVariant) -> tuple[Buffer, ...]:
    """The types of `x`, which is `[N, H, W, C / 8, 8]`, and of `weight`, `bias` and `out`."""
    _, weight, bias, out, _ = gemm_signature(variant)
    return strided("x", (None, None, None, None, ALIGN), variant.dtype), weight, bias, out


def tiled_conv2d(
    variant: GemmVariant, block_m: int, block_n: int, block_k: int, stages: int
) -> Any:
    X, Weight, Bias, Out = signature(variant)
    vectors = block_k // ALIGN

    @T.prim_func
    def program(
        x: X, weight: Weight, bias: Bias, out: Out,
        out_rows: T.int32, out_columns: T.int32, filter_width: T.int32,
        stride_y: T.int32, stride_x: T.int32,
        padding_y: T.int32, padding_x: T.int32,
        dilation_y: T.int32, dilation_x: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(QUICK_PROVER)
        geometry = T.meta_var(Geometry(
            out_rows, out_columns, filter_width,
            stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x,
        ))  # fmt: skip
        rows, columns = T.ceildiv(out.shape[0], block_m), T.ceildiv(out.shape[1], block_n)
        with T.Kernel(rows * columns, threads=WARPS * warp_size()) as item:
            assume_aligned(x, weight, out)
            corners = T.alloc_shared((3, block_m), "int32")
            x_shared = T.alloc_shared((block_m, block_k), variant.dtype)
            weight_shared = T.alloc_shared((block_n, block_k), variant.dtype)
            product = T.alloc_fragment((block_m, block_n), "float32")
            _, row, column = locate_tile(item, rows, columns, (block_m, block_n))
            for index in (row, column):
                T.assume(index >= 0)
            for i in T.Parallel(block_m):
                corners[0, i], corners[1, i], corners[2, i] = geometry.corner(row + i)

            T.clear(product)
            for k in T.Pipelined(T.ceildiv(weight.shape[1], block_k), num_stages=stages):
                for i, j in T.Parallel(block_m, block_k):
                    x_shared[i, j] = _tapped(geometry, (x, weight, corners), i, k * vectors, j)
                T.copy(window(weight, 0, column, k * block_k, (block_n, block_k)), weight_shared)
                T.gemm(x_shared, weight_shared, product, transpose_B=True)
            apply_epilogue(variant, product, bias, column)
            T.copy(product, window(out, 0, row, column, (block_m, block_n)))

    return program


def _tapped(
    geometry: Geometry, tensors: tuple[Buffer, ...], pixel: Expr, first: Expr, j: Expr
) -> Expr:
    """The padding, and K past the last tap, are read from outside the tensor, as zeros."""
    x, weight, corners = tensors
    vector = first + j // ALIGN
    image, top, left = (corners[axis, pixel] for axis in range(3))
    down, right, channels = geometry.tap(vector, x.shape[3])
    image = T.Select(vector < weight.shape[1] // ALIGN, image, x.shape[0])
    return x[image, top + down, left + right, channels, j % ALIGN]
