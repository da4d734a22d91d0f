"""Merge two attention results, and the backward of that. Each is one pass, bound by memory."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from tileops_portable.authoring import (
    LOG2_E,
    RowTile,
    ceil_div,
)
from tileops_portable.language import Buffer, Expr, assume_aligned, strided
from tileops_portable.rows.programs.places import Places, load_rows, locate, store_rows
from tileops_portable.rows.programs.tiling import alloc_rows, is_aligned


def _declare(outs: Sequence[str], lses: Sequence[str], dtype: str, width: int) -> list[Buffer]:
    batch, queries, heads = (T.dynamic(name) for name in ("batch", "queries", "heads"))
    return [
        *(strided(name, (batch, queries, heads, width), dtype) for name in outs),
        *(strided(name, (batch, heads, queries), "float32") for name in lses),
    ]


def _in_lse(places: Places, row: Expr) -> tuple[Expr, ...]:
    return places[0][row], places[2][row], places[1][row]


def _times(weight: Expr, value: Expr) -> Expr:
    """A side with no weight may hold NaN."""
    return T.if_then_else(weight == 0, T.float32(0), weight * T.cast(value, "float32"))


@T.macro
def _weigh(lse_a: Buffer, lse_b: Buffer, places: Places, rows: int) -> tuple[Buffer, ...]:
    """Each side's share of a row, and the row's `lse`."""
    weight_a = T.alloc_fragment((rows,), "float32")
    weight_b = T.alloc_fragment((rows,), "float32")
    merged = T.alloc_fragment((rows,), "float32")
    for i in T.Parallel(rows):
        weight_a[i] = lse_a[_in_lse(places, i)]
        weight_b[i] = lse_b[_in_lse(places, i)]
        peak = T.max(weight_a[i], weight_b[i])
        shift = T.if_then_else(peak == -T.infinity("float32"), T.float32(0), peak)
        weight_a[i] = T.exp2((weight_a[i] - shift) * LOG2_E)
        weight_b[i] = T.exp2((weight_b[i] - shift) * LOG2_E)
        total = weight_a[i] + weight_b[i]
        merged[i] = shift + T.log2(total) * (1 / LOG2_E)
        inverse = T.if_then_else(total == 0, T.float32(0), 1 / total)
        weight_a[i] *= inverse
        weight_b[i] *= inverse
    return weight_a, weight_b, merged


def merge_attention(dtype: str, width: int, tile: RowTile) -> Any:
    OutA, OutB, Out, LseA, LseB, Lse = _declare(
        ("out_a", "out_b", "out"), ("lse_a", "lse_b", "lse"), dtype, width
    )
    rows, chunk = tile.shape

    @T.prim_func
    def program(
        out_a: OutA, lse_a: LseA, out_b: OutB, lse_b: LseB, out: Out, lse: Lse, blocks: T.int32
    ) -> None:
        with T.Kernel(blocks, threads=tile.threads) as block:
            if is_aligned(width, dtype):
                assume_aligned(out_a, out_b, out)
            a, b = alloc_rows(tile, dtype), alloc_rows(tile, dtype)
            places = locate(block, rows, out.shape[1], out.shape[2])
            for c in T.serial(ceil_div(width, chunk)):
                load_rows(out_a, places, c * chunk, a)
                load_rows(out_b, places, c * chunk, b)
                # After the wide loads, so that all four are in flight together.
                weight_a, weight_b, merged = _weigh(lse_a, lse_b, places, rows)
                for i, j in T.Parallel(rows, chunk):
                    a[i, j] = _times(weight_a[i], a[i, j]) + _times(weight_b[i], b[i, j])
                store_rows(a, out, places, c * chunk)
                for i in T.Parallel(rows):
                    lse[_in_lse(places, i)] = merged[i]

    return program


def merge_attention_backward(dtype: str, width: int, tile: RowTile) -> Any:
    Grad, OutA, OutB, DOutA, DOutB, GradLse, LseA, LseB, DLseA, DLseB = _declare(
        ("grad", "out_a", "out_b", "dout_a", "dout_b"),
        ("grad_lse", "lse_a", "lse_b", "dlse_a", "dlse_b"),
        dtype,
        width,
    )
    rows, chunk = tile.shape

    @T.prim_func
    def program(
        grad: Grad,
        grad_lse: GradLse,
        out_a: OutA,
        lse_a: LseA,
        out_b: OutB,
        lse_b: LseB,
        dout_a: DOutA,
        dlse_a: DLseA,
        dout_b: DOutB,
        dlse_b: DLseB,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=tile.threads) as block:
            if is_aligned(width, dtype):
                assume_aligned(grad, out_a, out_b, dout_a, dout_b)
            a, b, grads = alloc_rows(tile, dtype), alloc_rows(tile, dtype), alloc_rows(tile, dtype)
            products = alloc_rows(tile, "float32")
            gain = T.alloc_fragment((rows,), "float32")  # Of moving weight from b to a.
            places = locate(block, rows, grad.shape[1], grad.shape[2])
            weight_a, weight_b, _ = _weigh(lse_a, lse_b, places, rows)
            T.clear(products)
            for c in T.serial(ceil_div(width, chunk)):
                load_rows(grad, places, c * chunk, grads)
                load_rows(out_a, places, c * chunk, a)
                load_rows(out_b, places, c * chunk, b)
                for i, j in T.Parallel(rows, chunk):
                    difference = T.cast(a[i, j], "float32") - T.cast(b[i, j], "float32")
                    products[i, j] += T.cast(grads[i, j], "float32") * difference
                    a[i, j] = _times(weight_a[i], grads[i, j])
                    b[i, j] = _times(weight_b[i], grads[i, j])
                store_rows(a, dout_a, places, c * chunk)
                store_rows(b, dout_b, places, c * chunk)
            T.reduce_sum(products, gain, dim=1)
            for i in T.Parallel(rows):
                shift = _times(weight_a[i] * weight_b[i], gain[i])
                upstream = grad_lse[_in_lse(places, i)]
                dlse_a[_in_lse(places, i)] = _times(weight_a[i], upstream) + shift
                dlse_b[_in_lse(places, i)] = _times(weight_b[i], upstream) - shift

    return program
