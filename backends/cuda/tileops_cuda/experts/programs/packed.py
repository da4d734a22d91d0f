"""A product of experts in 4 bits on `team_loop.py`, with its bias and any gate.

A decoding step is a chain of short launches. So each block finds its own tile, and starts on the
weight while the launch before it still writes the tokens.

- The first product has the `ids`. Up to 32 of those tell it its tile before the sort has ended.
- It lets the second start only when the sort has ended, so that one reads the offsets at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda.experts.programs.mxfp4 import Mxfp4
from tileops_cuda.hopper import WARP
from tileops_cuda.int4.programs.team import Int4
from tileops_cuda.int4.programs.team_loop import (
    PASS_CONFIGS,
    RUN,
    Share,
    Sums,
    Work,
    deal_runs,
    run_tile,
)
from tileops_cuda.int4.teams import DEPTH, Team
from tileops_cuda.matmul.programs.dense_loop import rolled
from tileops_portable import overlap
from tileops_portable.experts.gate import GateForm
from tileops_portable.experts.programs.gate import Gate
from tileops_portable.experts.programs.pairs import paired_column
from tileops_portable.experts.programs.sort import key_of
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    divide,
    in_vectors,
    opaque,
    optional,
    strided,
)
from tileops_portable.matmul.gemm import ALIGN


@T.macro
def _find_in_offsets(offsets: Buffer, tile: Expr, most: Expr, found: Buffer) -> None:
    """Each warp counts the tiles of 32 experts at a time."""
    lane, experts = T.get_thread_binding() % WARP, offsets.shape[0]
    first, left = T.alloc_local((1,), "int32"), T.alloc_local((1,), "int32")
    counted = T.alloc_local((1,), "int32")
    first[0], left[0] = 0, tile
    overlap.let_next_start(True)
    T.prefetch_l1(offsets[T.min(lane * WARP, experts - 1)])
    while T.And(first[0] < experts, left[0] >= 0):
        expert = opaque(T.min(first[0] + lane, experts))
        before = opaque(offsets[T.max(expert - 1, 0)])
        end, start = opaque(offsets[T.min(expert, experts - 1)]), T.Select(expert > 0, before, 0)
        tiles = divide(end - start + most - 1, most)
        counted[0] = tiles
        for distance in (1, 2, 4, 8, 16):
            lower = opaque(T.shfl_up(counted[0], distance))
            counted[0] += T.Select(lane >= distance, lower, 0)
        owner = opaque(T.cast(T.popcount(T.ballot(counted[0] <= left[0])), "int32"))
        if owner < WARP:
            found[0] = first[0] + owner
            found[1] = T.shfl_sync(start + (left[0] - counted[0] + tiles) * most, owner)
            found[2] = T.min(T.shfl_sync(end, owner) - found[1], most)
        left[0] -= T.shfl_sync(counted[0], WARP - 1)
        first[0] += WARP


@T.macro
def _find_in_ids(ids: Buffer, experts: Expr, tile: Expr, most: Expr, found: Buffer) -> None:
    """Each lane has one pair, and the warp walks through the tiles."""
    key, end = (
        opaque(key_of(ids, T.get_thread_binding() % WARP, experts)),
        T.alloc_local((1,), "int32"),
    )
    found[0], end[0] = -1, 0
    for _ in rolled(tile + 1):
        found[1] += found[2]
        later = T.And(key >= found[0] + T.cast(found[1] == end[0], "int32"), key < experts)
        found[0] = T.call_extern("int32", "__reduce_min_sync", -1, T.Select(later, key, experts))
        end[0] = T.popcount(T.ballot(key <= T.min(found[0], experts - 1)))
        found[2] = T.min(end[0] - found[1], most)


@T.macro
def _locate(
    team: Team, share: Share, tensors: tuple[Buffer, Buffer, Buffer | None], width: Expr, item: Expr
) -> Work:
    """`found` is the tile's expert, its first token, and their number, which is 0 past the last."""
    a, offsets, ids = T.meta_var(tensors[0]), T.meta_var(tensors[1]), T.meta_var(tensors[2])
    found, tile = T.alloc_local((3,), "int32"), divide(item, share.columns)
    most = T.meta_var(team.tokens if team.in_warps else share.box)
    column = opaque((item - tile * share.columns) * width)
    found[0], found[1], found[2] = 0, 0, 0
    if ids is None:
        _find_in_offsets(offsets, tile, most, found)
    elif ids.shape[0] <= WARP:
        _find_in_ids(ids, offsets.shape[0], tile, most, found)
    else:
        overlap.wait_for_inputs(True)
        _find_in_offsets(offsets, tile, most, found)
    steps = opaque(T.Select(found[2] > 0, T.ceildiv(a.shape[1], DEPTH), 0))
    return Work(opaque(found[0]), opaque(found[1]), opaque(found[2]), column, 0, steps)


@dataclass(frozen=True)
class _Result:
    """With no `gate`, it is the product itself."""

    gate: Gate | None
    paired: bool
    bias: Buffer | None
    out: Buffer

    @property
    def halves(self) -> int:
        return self.gate.form.halves if self.gate else 1

    @property
    def stride(self) -> int:
        """Between the rows of neighbouring results."""
        return 2 if self.gate and self.gate.form.interleaved else 1

    def row(self, column: Expr, half: int, width: Expr) -> Expr:
        """The weight's, for a column of a result so wide."""
        return 2 * column + half if self.stride == 2 else column + half * width

    def source(self, column: Expr, index: Expr) -> Expr:
        """Which result is stored so far after that column, a multiple of `RUN`."""
        if self.paired:
            return paired_column(column) + paired_column(index)
        return column + index


@T.macro
def _finish(result: _Result, work: Work, sums: Sums, multiply: Callable[[], None]) -> None:
    out, halves, gate = T.meta_var(result.out), T.meta_var(result.halves), T.meta_var(result.gate)
    assume_aligned(out)
    shifts, values = T.alloc_local((2, RUN), "float32"), T.alloc_local((2, RUN), "float32")
    width, token = opaque(sums.share.rows >> halves - 1), T.alloc_local((1,), "int32")
    own, first, stride = deal_runs(sums.team, width)
    column = opaque(((work.column >> result.stride - 1) + own) >> 2) * RUN
    if result.bias is not None:
        for half in tuple(range(halves)):
            inside = T.min(column, out.shape[1] - 1)
            T.prefetch_l2(result.bias[work.matrix, result.row(inside, half, out.shape[1])])
    multiply()
    T.clear(shifts)
    if column < out.shape[1]:
        if result.bias is not None:
            for half in tuple(range(halves)):
                for i in T.unroll(RUN):
                    row = T.meta_var(result.row(result.source(column, i), half, out.shape[1]))
                    shifts[half, i] = result.bias[work.matrix, row]
        token[0] = first
        while token[0] < work.tokens:
            for half in tuple(range(halves)):
                for i in T.unroll(RUN):
                    values[half, i] = shifts[half, i]
            for part in T.unroll(sums.share.parts, unroll_factor=1):
                at = opaque(
                    sums.address
                    + sums.of(part, token[0], result.row(result.source(own, 0), 0, width))
                )
                for half in tuple(range(halves)):
                    for i in T.unroll(RUN):
                        apart = T.meta_var(result.row(result.source(0, i), half, width))
                        values[half, i] += T.call_extern("float32", "load_sum", at + 4 * apart)
            if gate is not None:
                for i in T.unroll(RUN):
                    values[0, i] = gate.opened(values[0, i]) * gate.shifted(values[1, i])
            place = opaque(work.token + token[0])
            for i in T.vectorized(RUN):
                out[place, column + i] = values[0, i]
            token[0] += stride


def team_experts(
    dtype: str,
    span: int | None,
    form: GateForm | None,
    id_dtype: str | None,
    biased: bool,
    team: Team,
) -> Any:
    """With no `span` it is in MXFP4, where `a` and a gate's result have paired columns."""
    A = strided("a", (None, in_vectors("a_width", ALIGN)), dtype)
    Codes = strided("codes", (None,) * 3, "int32")
    Scales = strided("scales", (None,) * (3 if span else 2), "int32" if span else "uint8")
    Offsets = T.Tensor((T.dynamic("experts"),), "int32")
    Ids = optional(T.dynamic("pairs"), id_dtype)
    Bias = strided("bias", (None, None), dtype) if biased else optional(1, None)
    Out = strided("out", (None, in_vectors("out_width", ALIGN)), dtype)
    halves = form.halves if form else 1
    gated_mxfp4 = form is not None and span is None
    runs = 1 if form and form.interleaved else halves

    @T.prim_func
    def program(
        a: A, codes: Codes, scales: Scales, offsets: Offsets, ids: Ids, bias: Bias, out: Out,
        group_size: T.int32, limit: T.float32, slope: T.float32, offset: T.float32, tiles: T.int32,
        parts: T.int32, rows: T.int32, box: T.int32, width: T.int32, slot_bytes: T.int32,
        slots: T.int32, columns: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs({**PASS_CONFIGS, "tl.enable_fast_math": True})
        share = T.meta_var(Share(parts, rows, box, width, slot_bytes, slots, columns))
        weight = T.meta_var(
            Int4(dtype, span, codes, scales, group_size, rows, runs)
            if span
            else Mxfp4(dtype, codes, scales, rows, runs)
        )
        gate = T.meta_var(Gate(form, limit, slope, offset) if form is not None else None)
        result = _Result(gate, gated_mxfp4, bias if biased else None, out)
        locate = partial(
            _locate, team, share, (a, offsets, None if id_dtype is None else ids), rows >> runs - 1
        )
        run_tile(team, share, (a, weight), (tiles * columns,), locate, partial(_finish, result))

    return program
