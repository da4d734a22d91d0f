"""Grouped and FP8 products for any GPU: `gemm`'s loop, on the tiles that `groups.py` lists.

A tile's rows past its group's end are multiplied like the rest, and not stored. In FP8 each block
of K is multiplied by itself, and then scaled and added in float32.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable.activations import activate
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    in_vectors,
    opaque,
    strided,
    warp_size,
    window,
)
from tileops_portable.matmul.gemm import ALIGN
from tileops_portable.matmul.grouped import SCALE_BLOCK, GroupedVariant
from tileops_portable.matmul.programs.groups import (
    GroupedTiles,
    Tile,
    group_rows,
    grouped_passes,
    grouped_signature,
    list_tiles,
)
from tileops_portable.matmul.programs.parts import WARPS, locate_tile


@dataclass(frozen=True)
class _Operand:
    tile: Buffer
    scales: Buffer
    """In FP8, one for each row of the tile."""


@T.macro
def _alloc_operand(shape: tuple[int, int], dtype: str, scaled: bool) -> _Operand:
    tile = T.alloc_shared(shape, dtype)
    scales = T.alloc_shared((shape[0],), "float32") if scaled else None
    return _Operand(tile, scales)


@T.macro
def _load_a(tiles: GroupedTiles, tile: Tile, k: Expr, a: _Operand) -> None:
    T.copy(tiles.a_tile(tile, k), a.tile)
    if tiles.variant.scaled:
        for i in T.Parallel(a.scales.shape[0]):
            a.scales[i] = tiles.scale_of_a(tile.row + i, k)


@T.macro
def _load_b(tiles: GroupedTiles, tile: Tile, k: Expr, half: int, b: _Operand) -> None:
    T.copy(tiles.b_tile(tile, k, half), b.tile)
    if tiles.variant.scaled:
        for j in T.Parallel(b.scales.shape[0]):
            n = T.meta_var(tiles.b_row(tile, half) + j)
            index = T.meta_var(T.Select(tiles.scales_by_row(), n, n // SCALE_BLOCK))
            b.scales[j] = tiles.scale_of_b(tile.group, index, k)


@T.macro
def _add_product(variant: GroupedVariant, a: _Operand, b: _Operand, total: Buffer) -> None:
    if variant.scaled:
        part = T.alloc_fragment(total.shape, "float32")
        T.gemm(a.tile, b.tile, part, transpose_B=True, clear_accum=True)
        for i, j in T.Parallel(*total.shape):
            total[i, j] += part[i, j] * a.scales[i] * b.scales[j]
    else:
        T.gemm(a.tile, b.tile, total, transpose_B=variant.trans_b)


def grouped_gemm(
    variant: GroupedVariant,
    operand_dtype: str,
    block_m: int,
    block_n: int,
    block_k: int,
    stages: int,
) -> Any:
    A, B, Offsets, Out, AScale, BScale, Listing = grouped_signature(variant)
    gated, listed = variant.gate is not None, variant.offsets is not None
    assert block_k == SCALE_BLOCK or not variant.scaled

    @T.prim_func
    def program(
        a: A, b: B, offsets: Offsets, out: Out, a_scale: AScale, b_scale: BScale, listing: Listing
    ) -> None:
        T.annotate_pass_configs(grouped_passes(variant))
        tensors = (a, b, out, a_scale, b_scale, listing)
        tiles = GroupedTiles(variant, tensors, (block_m, block_n, block_k))
        if listed:
            list_tiles(offsets, listing, out, block_m)
        with T.Kernel(tiles.most_rows * tiles.columns, threads=WARPS * warp_size()) as item:
            assume_aligned(a, b, out)
            a_shared = _alloc_operand((block_m, block_k), operand_dtype, variant.scaled)
            b_form = tiles.b_shape(block_n), operand_dtype, variant.scaled
            b_shared = _alloc_operand(*b_form)
            up_shared = _alloc_operand(*b_form) if gated else None
            product = T.alloc_fragment((block_m, block_n), "float32")
            up = T.alloc_fragment((block_m, block_n), "float32") if gated else None
            rows = tiles.rows()
            if item < rows * tiles.columns:
                tile = tiles.locate(item, rows)
                for index in (tile.row, tile.column, *[tile.group] * listed):
                    T.assume(index >= 0)

                T.clear(product)
                if gated:
                    T.clear(up)
                for k in T.Pipelined(tiles.k_blocks, num_stages=stages):
                    _load_a(tiles, tile, k, a_shared)
                    _load_b(tiles, tile, k, 0, b_shared)
                    if gated:
                        _load_b(tiles, tile, k, 1, up_shared)
                    _add_product(variant, a_shared, b_shared, product)
                    if gated:
                        _add_product(variant, a_shared, up_shared, up)
                if gated:
                    for i, j in T.Parallel(block_m, block_n):
                        product[i, j] = activate(product[i, j], variant.gate) * up[i, j]
                for i, j in T.Parallel(block_m, block_n):
                    if tile.row + i < tile.end:
                        out[tile.row + i, tile.column + j] = product[i, j]

    return program


def backward_signature(dtype: str, index_dtype: str) -> tuple[Buffer, ...]:
    return (
        strided("grad", (None, in_vectors("grad_width", ALIGN)), dtype),
        strided("a", (None, in_vectors("a_width", ALIGN)), dtype),
        T.Tensor((T.dynamic("groups"),), index_dtype),
        strided("out", (None, None, in_vectors("out_width", ALIGN)), dtype),
    )


def grouped_gemm_backward(
    dtype: str, index_dtype: str, block: int, block_k: int, stages: int
) -> Any:
    """The gradient of `b`. Here a group's rows are the summed dimension."""
    Grad, A, Offsets, Out = backward_signature(dtype, index_dtype)

    @T.prim_func
    def program(grad: Grad, a: A, offsets: Offsets, out: Out) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        rows, columns = T.ceildiv(out.shape[1], block), T.ceildiv(out.shape[2], block)
        with T.Kernel(out.shape[0] * rows * columns, threads=WARPS * warp_size()) as item:
            assume_aligned(grad, a, out)
            grad_shared = T.alloc_shared((block_k, block), dtype)
            a_shared = T.alloc_shared((block_k, block), dtype)
            product = T.alloc_fragment((block, block), "float32")
            group, row, column = locate_tile(item, rows, columns, (block, block))
            first, end = map(opaque, group_rows(offsets, group, a.shape[0]))
            for index in (group, row, column, first):
                T.assume(index >= 0)

            T.clear(product)
            for k in T.Pipelined(T.ceildiv(end - first, block_k), num_stages=stages):
                _load_rows(grad, first + k * block_k, end, row, grad_shared)
                _load_rows(a, first + k * block_k, end, column, a_shared)
                T.gemm(grad_shared, a_shared, product, transpose_A=True)
            T.copy(product, window(out, group, row, column, (block, block)))

    return program


@T.macro
def _load_rows(source: Buffer, row: Expr, end: Expr, column: Expr, shared: Buffer) -> None:
    """Rows from `end` on are read from outside the tensor, as zeros. Only a plain copy like this
    is pipelined."""
    for i, j in T.Parallel(*shared.shape):
        shared[i, j] = source[T.Select(row + i < end, row + i, source.shape[0]), column + j]
