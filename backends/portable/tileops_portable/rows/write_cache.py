"""Scatter rows into a paged cache. A thread moves one vector, so one program serves every row."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_portable.assertions import require, within
from tileops_portable.language import assume_aligned, in_vectors, quotient, strided
from tileops_portable.operands import adapted, reader, view_strides
from tileops_portable.rows.places import locate, vector_of, with_dimensions
from tileops_portable.rows.tiling import RowKernel, RowTile, alloc_rows
from tileops_portable.target import MAX_EXTENT, TileKernel, ceil_div, dtype_name


def write_cache(dtype: str, slot_dtype: str, vector: int) -> Any:
    pages, page, tokens, heads = (T.dynamic(name) for name in ("pages", "page", "tokens", "heads"))
    width = in_vectors("vectors", vector)
    Cache = strided("cache", (pages, page, heads, width), dtype)
    Values, Slots = (
        strided("values", (tokens, heads, width), dtype),
        T.Tensor((tokens,), slot_dtype),
    )
    tile = RowTile(1, 1, vector)
    rows = tile.shape[0]

    @T.prim_func
    def program(cache: Cache, values: Values, slots: Slots, blocks: T.int32) -> None:
        with T.Kernel(blocks, threads=tile.threads) as block:
            if vector > 1:
                assume_aligned(cache, values)
            moved = alloc_rows(tile, dtype)
            page_id = T.alloc_fragment((rows,), "int32")
            row = T.alloc_fragment((rows,), "int32")
            token, head, part = locate(block, rows, heads, width // vector)
            for i, j in T.Parallel(rows, vector):
                moved[i, j] = values[token[i], head[i], part[i] * vector + j]
            for i in T.Parallel(rows):
                slot = slots[token[i]]
                # A skipped row goes just past the cache's end, where the write is dropped.
                kept = token[i] < tokens and slot >= 0 and slot < pages * page
                row[i] = T.if_then_else(kept, T.cast(slot, "int32"), pages * page)
                page_id[i] = quotient(row[i], page)
                row[i] = row[i] - page_id[i] * page
            for i, j in T.Parallel(rows, vector):
                cache[page_id[i], row[i], head[i], part[i] * vector + j] = moved[i, j]
            for i in T.Parallel(rows):
                if head[i] + part[i] == 0:
                    require(within(slots[token[i]], -1, pages * page - 1), "write_cache_", "slots")

    return program


class WriteCache(TileKernel):
    name = "scatter_rows"
    arguments = ("cache", "values", "slots")
    dtypes = (*RowKernel.dtypes, torch.float8_e4m3fn, torch.uint8)
    asserts_bounds = True

    def decline(self, call: Call) -> str | None:
        cache, values, _ = call.tensors.values()
        slots = math.prod(cache.shape[:2])
        if max(slots, math.prod(values.shape)) > MAX_EXTENT:
            return (
                f"it takes up to {MAX_EXTENT} slots and as many values at a time, "
                f"not {slots} and {math.prod(values.shape)}"
            )
        return super().decline(call)

    def launcher(self, call: Call, config: Config) -> Launcher:
        cache, values, slots = call.tensors.values()
        row = with_dimensions(cache.shape[2:], 2)
        shape, vector = (*cache.shape[:2], *row), vector_of(cache, row[1])
        if view_strides(cache, shape, vector) is None:
            # One element at a time needs no alignment.
            cache, vector = cache._replace(aligned=True), 1
        if view_strides(cache, shape, vector) is None:
            return self._in_parts(call, config)
        as_bytes = cache.dtype == torch.float8_e4m3fn  # Not every card has the type.
        program = self.target_of(call.device).load(
            write_cache,
            dtype="uint8" if as_bytes else dtype_name(cache.dtype),
            slot_dtype=dtype_name(slots.dtype),
            vector=vector,
        )
        adapters = (
            reader(cache, shape, vector),
            reader(values, (values.shape[0], *row), vector),
            reader(slots),
        )
        blocks = ceil_div(math.prod(values.shape) // vector, RowTile(1, 1, vector).shape[0])
        launch = adapted(program, adapters, blocks)
        return adapted(launch, [_bytes] * 2) if as_bytes else launch

    def _in_parts(self, call: Call, config: Config) -> Launcher:
        """For a cache whose rows have more strides than the program takes: a launch for each index
        of a row's first dimension. A copy of the cache would cost far more."""
        cache, values, slots = call.tensors.values()
        if len(cache.shape) == 3:  # A last dimension of size 1 has whatever stride is needed.
            metas, split = (_with_last_axis(cache), _with_last_axis(values)), _unsqueezed
        else:
            metas, split = (_without_axis(cache, 2), _without_axis(values, 1)), _unbound
        tensors = dict(zip(self.arguments, (*metas, slots), strict=True))
        write = self.launcher(replace(call, tensors=tensors), config)

        def launch(cache: Tensor, values: Tensor, slots: Tensor) -> None:
            for part in split(cache, values):
                write(*part, slots)

        return launch


def _with_last_axis(meta: TensorMeta) -> TensorMeta:
    return meta._replace(shape=(*meta.shape, 1), stride=(*meta.stride, 1))


def _unsqueezed(cache: Tensor, values: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    return [(cache[..., None], values[..., None])]


def _without_axis(meta: TensorMeta, axis: int) -> TensorMeta:
    shape, stride = (sizes[:axis] + sizes[axis + 1 :] for sizes in (meta.shape, meta.stride))
    return TensorMeta(shape, stride, meta.dtype, aligned=False)


def _unbound(cache: Tensor, values: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(cache.unbind(2), values.unbind(1), strict=True)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)
