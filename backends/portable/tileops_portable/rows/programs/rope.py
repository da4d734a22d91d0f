"""Rotary embedding, and the gradients of its tables. Memory is the bound: a thread holds both
members of its pairs, so each element is read once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T

from tileops_portable import overlap
from tileops_portable.authoring import ceil_div
from tileops_portable.language import QUICK_PROVER, Buffer, Expr, assume_aligned, strided
from tileops_portable.rows.programs.places import Places, at, load_rows, locate, store_rows
from tileops_portable.rows.programs.tiling import alloc_rows, wide
from tileops_portable.rows.rope import Pairing


# Lanes past the last pair wrap around and repeat the work of others, which needs no branch.
@T.macro
def load_pairs(pairing: Pairing, x: Buffer, places: Places, start: Expr) -> tuple[Buffer, Buffer]:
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
def store_pairs(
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


@dataclass(frozen=True)
class Tables:
    cos: Buffer
    sin: Buffer
    whole: bool = False
    """Whether a pair's second member has entries of its own, after those of all first members."""
    sign: Expr = 1.0
    """-1 for the transposed turn."""


@T.macro
def _look_up(pairing: Pairing, table: Buffer, entries: Places, start: Expr, skip: Expr) -> Buffer:
    values = alloc_rows(pairing.tile, table.dtype)
    for i, j in T.Parallel(*values.shape):
        values[i, j] = table[at(entries, i, (start + j) % pairing.pairs + skip)]
    return values


@T.macro
def turn_rows(
    pairing: Pairing,
    source: tuple[Buffer, Places],
    target: tuple[Buffer, Places],
    tables: Tables,
    prepare: Callable[[Buffer, Buffer], None] | None = None,
) -> None:
    """Each end is a tensor and its rows. `prepare` may change both members, in float32."""
    tile, pairs = T.meta_var(pairing.tile), T.meta_var(pairing.pairs)
    rows, chunk = tile.shape
    entries = T.alloc_fragment((rows,), "int32"), T.alloc_fragment((rows,), "int32")
    for i in T.Parallel(rows):  # A table's dimension of size 1 broadcasts.
        entries[0][i] = T.min(source[1][0][i], tables.cos.shape[0] - 1)
        entries[1][i] = T.min(source[1][1][i], tables.cos.shape[1] - 1)
    for c in T.serial(ceil_div(pairs, chunk)):
        a, b = load_pairs(pairing, *source, c * chunk)
        look_up = partial(_look_up, pairing, entries=entries, start=c * chunk)
        cos_a, sin_a = look_up(tables.cos, skip=0), look_up(tables.sin, skip=0)
        cos_b = look_up(tables.cos, skip=pairs) if tables.whole else None
        sin_b = look_up(tables.sin, skip=pairs) if tables.whole else None
        first, second = alloc_rows(tile, "float32"), alloc_rows(tile, "float32")
        T.copy(a, first)
        T.copy(b, second)
        if prepare is not None:
            prepare(first, second)
        for i, j in T.Parallel(rows, chunk):
            own = T.meta_var((wide(cos_a[i, j]), wide(sin_a[i, j])))
            other = T.meta_var((wide(cos_b[i, j]), wide(sin_b[i, j])) if tables.whole else own)
            to_b = (
                T.Select(tables.sign > 0, other[1], -own[1])
                if tables.whole
                else own[1] * tables.sign
            )
            to_a = T.Select(tables.sign > 0, -own[1], other[1]) if tables.whole else -to_b
            a[i, j] = first[i, j] * own[0] + second[i, j] * to_a
            b[i, j] = second[i, j] * other[0] + first[i, j] * to_b
        store_pairs(pairing, a, b, *target, c * chunk)
    copy_rows(pairing, source, target, 2 * pairs)


@T.macro
def copy_rows(
    pairing: Pairing, source: tuple[Buffer, Places], target: tuple[Buffer, Places], start: int
) -> None:
    """The channels from `start` on."""
    if start < pairing.width:
        tile = T.meta_var(pairing.channel_tile if pairing.interleaved else pairing.tile)
        kept = alloc_rows(tile, pairing.dtype)
        for c in T.serial(ceil_div(pairing.width - start, tile.shape[1])):
            load_rows(*source, start + c * tile.shape[1], kept)
            store_rows(kept, *target, start + c * tile.shape[1])


def rope(pairing: Pairing, table_dtype: str, overlaps: bool) -> Any:
    X, Out, Cos, Sin = _declare(pairing, ("x", "out"), ("cos", "sin"), table_dtype)
    tile = pairing.tile

    @T.prim_func
    def program(x: X, cos: Cos, sin: Sin, out: Out, sign: T.float32, blocks: T.int32) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(blocks, threads=tile.threads) as block:
            overlap.pass_through(overlaps)
            if pairing.vector > 1:
                assume_aligned(x, cos, sin, out)
            places = locate(block, tile.shape[0], x.shape[1], x.shape[2])
            turn_rows(pairing, (x, places), (out, places), Tables(cos, sin, sign=sign))

    return program


def rope_table_backward(pairing: Pairing) -> Any:
    """A row is a token, which walks its heads in order."""
    Grad, X, DCos, DSin = _declare(pairing, ("grad", "x"), ("dcos", "dsin"), "float32")
    tile = pairing.tile
    rows, chunk = tile.shape

    @T.prim_func
    def program(grad: Grad, x: X, dcos: DCos, dsin: DSin, blocks: T.int32) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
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
                    a, b = load_pairs(pairing, x, places, c * chunk)
                    da, db = load_pairs(pairing, grad, places, c * chunk)
                    for i, j in T.Parallel(rows, chunk):
                        first, second = T.cast(a[i, j], "float32"), T.cast(b[i, j], "float32")
                        dfirst, dsecond = T.cast(da[i, j], "float32"), T.cast(db[i, j], "float32")
                        along[i, j] += dfirst * first + dsecond * second
                        across[i, j] += dsecond * first - dfirst * second
                store_rows(along, dcos, places[:2], c * chunk)
                store_rows(across, dsin, places[:2], c * chunk)

    return program
