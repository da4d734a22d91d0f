"""Rotary embedding, and the gradients of its tables. Memory is the bound: a thread holds both
members of its pairs, so each element is read once."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tilelang.language as T

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_portable.language import Buffer, Expr, assume_aligned, strided
from tileops_portable.operands import Adapter, adapted, reader, scratch
from tileops_portable.rows.places import (
    Places,
    at,
    load_rows,
    locate,
    store_rows,
    vector_of,
    with_dimensions,
)
from tileops_portable.rows.tiling import RowKernel, RowTile, alloc_rows, row_count
from tileops_portable.target import ceil_div, dtype_name


class Pairing(NamedTuple):
    """Which channels of a head turn together."""

    dtype: str
    width: int
    pairs: int
    interleaved: bool
    vector: int
    """The channels in one access to `x`."""

    @property
    def tile(self) -> RowTile:
        """Of pairs. Interleaved ones come two channels at a time."""
        vector = max(self.vector // 2, 1) if self.interleaved else self.vector
        return RowTile(min(1 << (ceil_div(self.pairs, vector) - 1).bit_length(), 32), 1, vector)

    @property
    def channel_tile(self) -> RowTile:
        """The same threads' interleaved channels."""
        return self.tile._replace(vector=2 * self.tile.vector)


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


def _pairing(call: Call, pairs: int) -> Pairing:
    x = call.tensors["x"]
    width, interleaved = x.shape[-1], bool(call.options["interleaved"])
    return Pairing(dtype_name(x.dtype), width, pairs, interleaved, vector_of(x, width, pairs))


def _as_heads(meta: TensorMeta, pairing: Pairing) -> Adapter:
    return reader(meta, with_dimensions(meta.shape, 4), pairing.vector)


def _as_table(meta: TensorMeta, x: TensorMeta, pairing: Pairing) -> Adapter:
    align = 1 if pairing.vector == 1 else vector_of(meta)
    if len(x.shape) <= 4 or math.prod(meta.shape[:-2]) == 1:
        return reader(meta, with_dimensions(meta.shape, 3), align)
    # Batch dimensions that the program sees as one must broadcast all or not at all.
    whole = (*x.shape[:-3], *meta.shape[-2:])
    shape = with_dimensions(whole, 3)
    return lambda table: scratch(whole, table.dtype, table.device).copy_(table.detach()).view(shape)


class Rope(RowKernel):
    name = "row_rope"
    arguments = ("x", "cos", "sin", "interleaved", "inverse")

    def launcher(self, call: Call, config: Config) -> Launcher:
        x, cos, sin = call.tensors.values()
        pairing = _pairing(call, cos.shape[-1])
        target = self.target_of(call.device)
        program = target.load(rope, pairing=pairing, table_dtype=dtype_name(cos.dtype))
        tables = (_as_table(table, x, pairing) for table in (cos, sin))
        adapters = (_as_heads(x, pairing), *tables, _as_heads(call.outputs["out"], pairing))
        blocks = ceil_div(row_count(x), pairing.tile.shape[0])
        return adapted(program, adapters, -1.0 if call.options["inverse"] else 1.0, blocks)


class RopeTableBackward(RowKernel):
    name = "row_rope_table_backward"
    arguments = ("grad", "x", "pairs", "interleaved")

    def launcher(self, call: Call, config: Config) -> Launcher:
        x, pairs = call.tensors["x"], call.options["pairs"]
        if pairs == 0:
            return lambda *tensors: None
        pairing = _pairing(call, pairs)
        program = self.target_of(call.device).load(rope_table_backward, pairing=pairing)
        adapters = [_as_heads(meta, pairing) for meta in call.tensors.values()]
        adapters += [reader(meta, with_dimensions(meta.shape, 3)) for meta in call.outputs.values()]
        blocks = ceil_div(row_count(x) // x.shape[-2], pairing.tile.shape[0])
        return adapted(program, adapters, blocks)
