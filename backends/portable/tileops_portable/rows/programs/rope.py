"""Rotary embedding, and the gradients of its tables. Memory is the bound: a thread holds both
members of its pairs, so each element is read once."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from tileops_portable.authoring import (
    ceil_div,
)
from tileops_portable.language import Buffer, Expr, assume_aligned, strided
from tileops_portable.rows.programs.places import Places, at, load_rows, locate, store_rows
from tileops_portable.rows.programs.tiling import alloc_rows
from tileops_portable.rows.rope import Pairing


# Lanes past the last pair wrap around and repeat the work of others, which needs no branch.
@T.macro
def _load_pairs(pairing: Pairing, x: Buffer, places: Places, start: Expr) -> tuple[Buffer, Buffer]:
    rows, chunk = pairing.tile.shape
    a, b = alloc_rows(pairing.tile, pairing.dtype), alloc_rows(pairing.tile, pairing.dtype)
    if pairing.interleaved:
        both = alloc_rows(pairing.channel_tile, pairing.dtype)
        for i, j in T.Parallel(rows, 2 * chunk):
            both[i, j] = x[at(places, i, (2 * start + j) % (2 * pairing.pairs))]
        for i, j in T.Parallel(rows, chunk):
            a[i, j] = both[i, 2 * j]
        for i, j in T.Parallel(rows, chunk):  # One loop may index a fragment in only one way.
            b[i, j] = both[i, 2 * j + 1]
    else:
        for i, j in T.Parallel(rows, chunk):
            a[i, j] = x[at(places, i, (start + j) % pairing.pairs)]
            b[i, j] = x[at(places, i, (start + j) % pairing.pairs + pairing.pairs)]
    return a, b


@T.macro
def _store_pairs(
    pairing: Pairing, a: Buffer, b: Buffer, out: Buffer, places: Places, start: Expr
) -> None:
    rows, chunk = pairing.tile.shape
    if pairing.interleaved:
        both = alloc_rows(pairing.channel_tile, pairing.dtype)
        for i, j in T.Parallel(rows, chunk):
            both[i, 2 * j] = a[i, j]
        for i, j in T.Parallel(rows, chunk):
            both[i, 2 * j + 1] = b[i, j]
        for i, j in T.Parallel(rows, 2 * chunk):
            out[at(places, i, (2 * start + j) % (2 * pairing.pairs))] = both[i, j]
    else:
        for i, j in T.Parallel(rows, chunk):
            out[at(places, i, (start + j) % pairing.pairs)] = a[i, j]
            out[at(places, i, (start + j) % pairing.pairs + pairing.pairs)] = b[i, j]


def _declare(
    pairing: Pairing, heads: Sequence[str], tables: Sequence[str], table_dtype: str
) -> list[Buffer]:
    sizes = [T.dynamic(name) for name in ("batch", "length", "heads")]
    table_sizes = [T.dynamic(name) for name in ("table_batch", "table_length")]
    return [
        *(strided(name, (*sizes, pairing.width), pairing.dtype) for name in heads),
        *(strided(name, (*table_sizes, pairing.pairs), table_dtype) for name in tables),
    ]


def rope(pairing: Pairing, table_dtype: str) -> Any:
    X, Out, Cos, Sin = _declare(pairing, ("x", "out"), ("cos", "sin"), table_dtype)
    tile, pairs = pairing.tile, pairing.pairs
    rows, chunk = tile.shape
    kept_tile = pairing.channel_tile if pairing.interleaved else tile
    kept_chunks = ceil_div(pairing.width - 2 * pairs, kept_tile.shape[1])

    @T.prim_func
    def program(x: X, cos: Cos, sin: Sin, out: Out, sign: T.float32, blocks: T.int32) -> None:
        with T.Kernel(blocks, threads=tile.threads) as block:
            if pairing.vector > 1:
                assume_aligned(x, cos, sin, out)
            cosines, sines = alloc_rows(tile, table_dtype), alloc_rows(tile, table_dtype)
            places = locate(block, rows, x.shape[1], x.shape[2])
            entries = T.alloc_fragment((rows,), "int32"), T.alloc_fragment((rows,), "int32")
            for i in T.Parallel(rows):  # A table's dimension of size 1 broadcasts.
                entries[0][i] = T.min(places[0][i], cos.shape[0] - 1)
                entries[1][i] = T.min(places[1][i], cos.shape[1] - 1)
            for c in T.serial(ceil_div(pairs, chunk)):
                a, b = _load_pairs(pairing, x, places, c * chunk)
                for i, j in T.Parallel(rows, chunk):
                    cosines[i, j] = cos[at(entries, i, (c * chunk + j) % pairs)]
                    sines[i, j] = sin[at(entries, i, (c * chunk + j) % pairs)]
                for i, j in T.Parallel(rows, chunk):
                    first, second = T.cast(a[i, j], "float32"), T.cast(b[i, j], "float32")
                    cosine = T.cast(cosines[i, j], "float32")
                    sine = T.cast(sines[i, j], "float32") * sign
                    a[i, j] = first * cosine - second * sine
                    b[i, j] = second * cosine + first * sine
                _store_pairs(pairing, a, b, out, places, c * chunk)
            if kept_chunks:
                kept = alloc_rows(kept_tile, pairing.dtype)
                for c in T.serial(kept_chunks):
                    load_rows(x, places, 2 * pairs + c * kept.shape[1], kept)
                    store_rows(kept, out, places, 2 * pairs + c * kept.shape[1])

    return program


def rope_table_backward(pairing: Pairing) -> Any:
    """A row is a token, which walks its heads in order."""
    Grad, X, DCos, DSin = _declare(pairing, ("grad", "x"), ("dcos", "dsin"), "float32")
    tile = pairing.tile
    rows, chunk = tile.shape

    @T.prim_func
    def program(grad: Grad, x: X, dcos: DCos, dsin: DSin, blocks: T.int32) -> None:
        with T.Kernel(blocks, threads=tile.threads) as block:
            if pairing.vector > 1:
                assume_aligned(grad, x, dcos, dsin)
            along, across = alloc_rows(tile, "float32"), alloc_rows(tile, "float32")
            places = locate(block, rows, x.shape[1], 1)
            for c in T.serial(ceil_div(pairing.pairs, chunk)):
                T.clear(along)
                T.clear(across)
                for head in T.serial(x.shape[2]):
                    T.fill(places[2], head)
                    a, b = _load_pairs(pairing, x, places, c * chunk)
                    da, db = _load_pairs(pairing, grad, places, c * chunk)
                    for i, j in T.Parallel(rows, chunk):
                        first, second = T.cast(a[i, j], "float32"), T.cast(b[i, j], "float32")
                        dfirst, dsecond = T.cast(da[i, j], "float32"), T.cast(db[i, j], "float32")
                        along[i, j] += dfirst * first + dsecond * second
                        across[i, j] += dsecond * first - dfirst * second
                store_rows(along, dcos, places[:2], c * chunk)
                store_rows(across, dsin, places[:2], c * chunk)

    return program
