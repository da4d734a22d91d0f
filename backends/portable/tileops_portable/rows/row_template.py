"""One program for operators that sum over a row, and then map each element with that sum.

Memory is the bound, so a row waits on the chip between its one read and its write: in registers,
and its earlier chunks in shared memory. Only what fits in neither is read again, latest first,
while it is still in L2. Each lane keeps statistics of its own, so the chunks need no barrier.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import tilelang.language as T
import torch
from torch import Tensor

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_portable.language import (
    LOG2_E,
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    in_vectors,
    optional,
    strided,
    window,
)
from tileops_portable.operands import adapted, scratch
from tileops_portable.rows.tiling import RowKernel, RowTile, alloc_rows, as_rows, row_count
from tileops_portable.target import MAX_EXTENT, TileKernel, ceil_div, dtype_name

_LOWEST = torch.finfo(torch.float32).min
_REDUCTION_BYTES = 16 << 10


class RowOperator(TileKernel):
    """A subclass names one or two tensors of one shape and then `dim`, and gives the formulas.

    They receive a float32 element of each tensor.
    """

    dtypes = RowKernel.dtypes
    exponential: ClassVar[bool] = False
    """Give the formulas `exp(x - max(x))` in place of the first tensor's `x`. `term` must then be
    proportional to it, since the sum is rescaled as the maximum grows."""

    @staticmethod
    def term(*values: Expr) -> Expr:
        """What an element adds to its row's total. It must be 0 when the values are."""
        raise NotImplementedError

    @staticmethod
    def result(total: Expr, *values: Expr) -> Expr:
        raise NotImplementedError

    def decline(self, call: Call) -> str | None:
        rows = row_count(_metas(call)[0])
        if rows > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} rows, not {rows}"
        return super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        loads = 4 // len(call.tensors)
        tiles = (RowTile.fitting(_metas(call)[0], n, 1024) for n in (loads, loads // 2))
        return [tile._asdict() for tile in dict.fromkeys(tiles)]

    def launcher(self, call: Call, config: Config) -> Launcher:
        target, tile, metas = self.target_of(call.device), RowTile(**config), _metas(call)
        shape, dtype, inputs = metas[0].shape, metas[0].dtype, len(metas)
        chunk_bytes = inputs * math.prod(tile.shape) * dtype.itemsize
        room = (target.shared_bytes - _REDUCTION_BYTES) // chunk_bytes
        program = target.load(
            row_program,
            operator=type(self),
            dtype=dtype_name(dtype),
            vector=1 if shape[-1] % tile.vector else tile.vector,
            tile=tile,
            streamed=shape[-1] > tile.shape[1],
            kept=min(ceil_div(shape[-1], tile.shape[1]) - 1, room),
        )
        (out,) = call.outputs.values()
        dim = call.options["dim"] % len(shape)
        moved = dim != len(shape) - 1
        if moved:
            out = _last(out, dim)._replace(stride=torch.empty(shape, device="meta").stride())
        launch = adapted(
            program if inputs == 2 else lambda first, out: program(first, None, out),
            [as_rows(meta) for meta in (*metas, out if moved else _last(out, dim))],
        )
        if not moved:
            return launch

        def along_another_dimension(*tensors: Tensor) -> None:
            *given, out = (tensor.movedim(dim, -1) for tensor in tensors)
            rows = scratch(shape, dtype, call.device)
            launch(*given, rows)
            out.copy_(rows)

        return along_another_dimension


def _metas(call: Call) -> list[TensorMeta]:
    return [_last(meta, call.options["dim"]) for meta in call.tensors.values()]


def _last(meta: TensorMeta, dim: int) -> TensorMeta:
    """With that dimension moved to the end. A scalar becomes a row of one."""
    view = torch.empty_strided(meta.shape or (1,), meta.stride or (1,), device="meta")
    view = view.movedim(dim, -1)
    return meta._replace(shape=tuple(view.shape), stride=view.stride())


def row_program(
    operator: type[RowOperator], dtype: str, vector: int, tile: RowTile, streamed: bool, kept: int
) -> Any:
    """The width is a run-time multiple of `vector`. If `streamed`, it spans several chunks, of
    which the first `kept` wait in shared memory."""
    count, width = T.dynamic("count"), in_vectors("vectors", vector)
    paired, exponential = len(operator.arguments) == 3, operator.exponential
    First, Out = strided("first", (count, width), dtype), strided("out", (count, width), dtype)
    Second = strided("second", (count, width), dtype) if paired else optional(1, None)
    (rows, chunk), lanes = tile.shape, tile.lanes
    held = tile.loads * tile.vector

    def column(lane: Expr, k: Expr) -> Expr:
        return (k // tile.vector * lanes + lane) * tile.vector + k % tile.vector

    def shifted(value: Expr, peak: Expr) -> Expr:
        return T.exp2((value - peak) * LOG2_E)

    def elements(tiles: Sequence[Buffer], i: Expr, j: Expr, peak: Expr) -> list[Expr]:
        values = [T.cast(source[i, j], "float32") for source in tiles[: 1 + paired]]
        return [shifted(values[0], peak), *values[1:]] if exponential else values

    @T.macro
    def for_each_lane() -> Buffer:
        values = T.alloc_fragment((rows, lanes), "float32")
        T.annotate_layout({values: RowTile(lanes, 1, 1).layout()})
        return values

    @T.macro
    def load(tensors: Sequence[Buffer], tiles: Sequence[Buffer], row: Expr, c: Expr) -> None:
        T.copy(window(tensors[0], 0, row, c * chunk, tile.shape), tiles[0])
        if paired:
            T.copy(window(tensors[1], 0, row, c * chunk, tile.shape), tiles[1])

    @T.macro
    def move(sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        T.copy(sources[0], targets[0])
        if paired:
            T.copy(sources[1], targets[1])

    def places(waiting: Buffer, c: Expr) -> list[Buffer]:
        return [waiting[c, n, :, :] for n in range(1 + paired)]

    @T.prim_func
    def program(first: First, second: Second, out: Out) -> None:
        T.annotate_pass_configs({**QUICK_PROVER, "tl.enable_fast_math": True})
        with T.Kernel(T.ceildiv(count, rows), threads=tile.threads) as block:
            T.annotate_min_blocks_per_sm(1024 // tile.threads)
            if vector > 1:
                assume_aligned(first, out)
                if paired:
                    assume_aligned(second)
            values, others = alloc_rows(tile, dtype), alloc_rows(tile, dtype)
            waiting = T.alloc_shared((max(kept, 1), 1 + paired, rows, chunk), dtype)
            lane_peak, lane_total, before = for_each_lane(), for_each_lane(), for_each_lane()
            peak = T.alloc_fragment((rows,), "float32")
            total = T.alloc_fragment((rows,), "float32")
            tensors, tiles = (first, second), (values, others)
            chunks = T.ceildiv(width, chunk) if streamed else 1

            T.fill(lane_peak, _LOWEST)  # Finite, so that a lane of -inf adds 0 and not NaN.
            T.clear(lane_total)
            for c in T.serial(chunks):
                load(tensors, tiles, block * rows, c)
                if kept > 0:
                    if c < kept:
                        move(tiles, places(waiting, c))
                if exponential:
                    if (c + 1) * chunk > width:
                        for i, j in T.Parallel(rows, chunk):
                            if c * chunk + j >= width:
                                values[i, j] = -T.infinity(dtype)
                    for i, lane in T.Parallel(rows, lanes):
                        before[i, lane] = lane_peak[i, lane]
                        for k in T.unroll(held):
                            value = T.cast(values[i, column(lane, k)], "float32")
                            lane_peak[i, lane] = T.max(lane_peak[i, lane], value)
                        if streamed:
                            lane_total[i, lane] *= shifted(before[i, lane], lane_peak[i, lane])
                    if not streamed:  # The result can then reuse each exponential.
                        T.reduce_max(lane_peak, peak, dim=1)
                for i, lane in T.Parallel(rows, lanes):
                    for k in T.unroll(held):
                        shift = lane_peak[i, lane] if streamed else peak[i]
                        lane_total[i, lane] += operator.term(
                            *elements(tiles, i, column(lane, k), shift)
                        )
            if exponential and streamed:
                T.reduce_max(lane_peak, peak, dim=1)
                for i, lane in T.Parallel(rows, lanes):
                    lane_total[i, lane] *= shifted(lane_peak[i, lane], peak[i])
            T.reduce_sum(lane_total, total, dim=1)

            for step in T.serial(chunks):
                c = chunks - 1 - step
                if streamed:
                    if step > 0 and c >= kept:
                        load(tensors, tiles, block * rows, c)
                    if kept > 0:
                        if c < kept:
                            move(places(waiting, c), tiles)
                for i, j in T.Parallel(rows, chunk):
                    values[i, j] = operator.result(total[i], *elements(tiles, i, j, peak[i]))
                T.copy(values, window(out, 0, block * rows, c * chunk, tile.shape))

    return program
