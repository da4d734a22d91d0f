"""Sampling with no sort. A block owns a row, and reading that twice is the bound.

Top-k and top-p each keep the logits from some *cut* upwards: the highest at which a count, or a sum
of weights, is enough. The block finds a cut two bits at a time. On its first pass each thread holds
on to its few largest logits, and nearly always those settle it. If some other logit could have
counted, the search is made again over the whole row.

Then each warp sums a stretch of the row, and the block narrows to the stretch that the draw falls
in. Every sum is in a fixed order, so the result repeats.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable.assertions import require_once, within
from tileops_portable.authoring import LOG2_E
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    divide,
    opaque,
    optional,
    strided,
    warp_size,
)
from tileops_portable.threads import (
    by_block,
    by_warp,
    each_thread,
    in_each_thread,
    over_warps,
    warps,
)

_THREADS, _IN_FLIGHT, _HELD, _PIVOTS = 512, 16, 5, 3
# Those of a float32 that tell such values apart, rounded up to an even number.
_BITS = {"bfloat16": 16, "float16": 20, "float32": 32}
_LOWEST = -T.infinity("float32")
_NEARLY = 1 - 2**-20  # So much of `top_p` or `min_p` counts as reaching it.
_SMALLEST, _LARGEST = 2.0**-126, (2 - 2.0**-23) * 2.0**127
_PASS_CONFIGS = {
    **QUICK_PROVER,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_safe_memory_legalize": True,  # `_load` checks once for all of a turn's columns.
    "tl.enable_fast_math": True,
}

Weight = Callable[[Expr], Expr]
Stretches = tuple[Expr, Expr, Expr]
"""The first column, the columns for each warp, and the end."""


@dataclass(frozen=True)
class _Row:
    logits: Buffer
    index: Expr
    largest: Buffer
    """Each thread's, in falling order."""
    dropped: Expr
    """The largest logit that no thread holds."""


@T.macro
def _load(logits: Buffer, index: Expr, turn: Expr, stretches: Stretches | None = None) -> Buffer:
    """Unless each warp has a stretch, the whole block takes neighbouring columns. That spreads the
    common tokens, which lie together, over all threads."""
    values = in_each_thread(_IN_FLIGHT, _LOWEST)
    for w, t in each_thread():
        first, step, end = _place(logits, stretches, turn, w, t)
        if first + (_IN_FLIGHT - 1) * step < end:
            for n in T.unroll(_IN_FLIGHT):
                values[n, w, t] = logits[index, T.cast(first, "int64") + n * step]
    for w, t in each_thread():
        first, step, end = _place(logits, stretches, turn, w, t)
        if first + (_IN_FLIGHT - 1) * step >= end:
            for n in T.unroll(_IN_FLIGHT):
                value = logits[index, T.min(first + n * step, logits.shape[1] - 1)]
                values[n, w, t] = T.Select(
                    first + n * step < end, T.cast(value, "float32"), _LOWEST
                )
    return values


def _place(
    logits: Buffer, stretches: Stretches | None, turn: Expr, warp: Expr, lane: Expr
) -> tuple[Expr, int, Expr]:
    """A thread's first column in a turn, the step to its next, and the end of its own."""
    if stretches is None:
        return turn * _IN_FLIGHT * _THREADS + warp * warp_size() + lane, _THREADS, logits.shape[1]
    start, each, end = stretches
    first = start + warp * each + turn * _IN_FLIGHT * warp_size() + lane
    return first, warp_size(), T.min(start + (warp + 1) * each, end)


def _turns(logits: Buffer) -> Expr:
    return T.ceildiv(logits.shape[1], _IN_FLIGHT * _THREADS)


@T.macro
def _hold_largest(logits: Buffer, index: Expr) -> Buffer:
    """One more than is held, which stands for all that were dropped."""
    largest = in_each_thread(_HELD + 1, _LOWEST)
    for turn in T.serial(_turns(logits)):
        values = _load(logits, index, turn)
        for w, t in each_thread():
            for n in T.unroll(_IN_FLIGHT):
                for place in T.unroll(_HELD + 1):
                    before = largest[place, w, t]
                    largest[place, w, t] = T.max(before, values[n, w, t])
                    values[n, w, t] = T.min(before, values[n, w, t])
    return largest


@T.macro
def _add(sums: Buffer, values: Buffer, count: int, cuts: Buffer, weight: Weight) -> None:
    for w, t in each_thread():
        for n in T.unroll(count):
            own = weight(values[n, w, t])
            for c in T.unroll(sums.shape[0]):
                if values[n, w, t] >= cuts[c]:
                    sums[c, w, t] += own


@T.macro
def _weigh(row: _Row, whole: Expr, cuts: Buffer, weight: Weight) -> Buffer:
    """The sum from each cut upwards, over the `whole` row or over what the threads hold."""
    sums = in_each_thread(int(cuts.shape[0]), 0)
    if whole:
        for turn in T.serial(_turns(row.logits)):
            _add(sums, _load(row.logits, row.index, turn), _IN_FLIGHT, cuts, weight)
    else:
        _add(sums, row.largest, _HELD, cuts, weight)
    return by_block(sums, "sum")


def _could_count(row: _Row, cut: Expr) -> Expr:
    return T.And(row.dropped >= cut, row.dropped > _LOWEST)


def _of_rank(rank: Expr) -> Expr:
    """The float that is so far up the order of all floats, from -inf to +inf."""
    rank, sign = T.min(T.max(rank, T.uint32(0x007FFFFF)), T.uint32(0xFF800000)), T.uint32(1 << 31)
    return T.reinterpret(T.Select(rank >= sign, rank - sign, ~rank), "float32")


@T.macro
def _raise_cut(row: _Row, cut: Buffer, weight: Weight, enough: Expr) -> None:
    bits = _BITS[str(row.logits.dtype)]
    rank = T.alloc_local((1,), "uint32")
    pivots = T.alloc_local((_PIVOTS,), "float32")
    for attempt in T.serial(2):
        rank[0] = 0
        for settled in T.serial(opaque(bits // 2 * T.Or(attempt == 0, _could_count(row, cut[0])))):
            unit = T.uint32(1) << T.cast(30 - 2 * settled, "uint32")
            for c in T.unroll(_PIVOTS):
                pivots[c] = _of_rank(rank[0] + unit * T.cast(c + 1, "uint32"))
            sums = _weigh(row, attempt > 0, pivots, weight)
            for c in T.unroll(_PIVOTS):
                rank[0] += T.Select(sums[c] >= enough, unit, T.uint32(0))
        cut[0] = T.max(cut[0], _of_rank(rank[0]))


@T.macro
def _draw(row: _Row, weight: Weight, uniform: Expr) -> Expr:
    """The column at which the running sum passes `uniform` of the total, or -1 if that is NaN."""
    bounds = T.alloc_local((2,), "int32")
    left = T.alloc_local((1,), "float32")
    passed = T.alloc_local((2,), "float32")
    chosen = T.alloc_local((1,), "int32")
    bounds[0] = 0
    bounds[1] = row.logits.shape[1]
    left[0] = -1
    while T.Or(bounds[1] - bounds[0] > 1, left[0] < 0):
        start, end = opaque(bounds[0]), opaque(bounds[1])
        sums = in_each_thread(1, 0)
        each = divide(end - start + warps() - 1, warps())
        for turn in T.serial(T.ceildiv(each, _IN_FLIGHT * warp_size())):
            values = _load(row.logits, row.index, turn, (start, each, end))
            for w, t in each_thread():
                for n in T.unroll(_IN_FLIGHT):
                    sums[0, w, t] += weight(values[n, w, t])
        stretches = by_warp(sums, "sum")
        total = over_warps(stretches, 0, "sum")
        left[0] = T.Select(left[0] < 0, T.max(uniform * total, 0), left[0])
        # The last stretch with any weight that starts at or before the draw.
        chosen[0] = 0
        passed[0] = 0
        passed[1] = 0
        for w in T.unroll(warps()):
            reached = T.And(stretches[0, w] > 0, passed[0] <= left[0])
            chosen[0] = T.Select(reached, w, chosen[0])
            passed[1] = T.Select(reached, passed[0], passed[1])
            passed[0] += stretches[0, w]
        left[0] -= passed[1]
        bounds[0] = T.Select(total > 0, start + chosen[0] * each, -1)
        bounds[1] = T.Select(total > 0, T.min(bounds[0] + each, end), 0)
    return opaque(bounds[0])


@T.macro
def _own(name: str, tensor: Buffer, index: Expr, low: Any, high: Any) -> Expr:
    require_once(within(tensor[index], low, high), "sample", name)
    return tensor[index]


def sample(dtype: str, by_row: tuple[str | None, ...]) -> Any:
    """`by_row` has the dtype of each option that is a tensor."""
    Logits = strided("logits", (None, None), dtype)
    rows = Logits.shape[0]
    Uniform, Tokens = T.Tensor((rows,), "float32"), T.Tensor((rows,), "int64")
    Temperature, TopK, TopP, MinP = (optional(rows, each) for each in by_row)
    has = [each is not None for each in by_row]

    @T.prim_func
    def program(
        logits: Logits,
        uniform: Uniform,
        row_temperature: Temperature,
        row_top_k: TopK,
        row_top_p: TopP,
        row_min_p: MinP,
        tokens: Tokens,
        temperature: T.float32,
        top_k: T.int32,
        top_p: T.float32,
        min_p: T.float32,
    ) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        with T.Kernel(rows, threads=_THREADS) as index:
            draw = _own("uniform", uniform, index, 0, 1)
            heat = (
                _own("row_temperature", row_temperature, index, 0, _LARGEST)
                if has[0]
                else temperature
            )
            count = (
                _own("row_top_k", row_top_k, index, 0, T.max_value(row_top_k.dtype))
                if has[1]
                else top_k
            )
            share = _own("row_top_p", row_top_p, index, _SMALLEST, 1) if has[2] else top_p
            least = _own("row_min_p", row_min_p, index, 0, 1) if has[3] else min_p

            largest = _hold_largest(logits, index)
            peaks = by_block(largest, "max")
            row, scale = _Row(logits, index, largest, peaks[_HELD]), LOG2_E / T.abs(heat)
            weight = _weight(peaks[0], scale)
            cut = T.alloc_local((1,), "float32")
            cut[0] = _LOWEST
            if T.And(heat > 0, T.And(count > 0, count < logits.shape[1])):
                _raise_cut(row, cut, lambda _: T.float32(1), T.cast(count, "float32"))
            if T.And(heat > 0, share < 1):
                total = _weigh(row, opaque(_could_count(row, cut[0])) != 0, cut, weight)
                _raise_cut(row, cut, weight, total[0] * share * _NEARLY)
            kept = _if_kept(weight, cut[0], least * _NEARLY)
            token = _draw(row, kept, T.Select(heat > 0, draw, T.float32(0)))
            tokens[index] = T.Select(peaks[0] > _LOWEST, token, -1)

    return program


def _weight(peak: Expr, scale: Expr) -> Weight:
    """The test keeps an infinite peak, or an infinite scale, from giving NaN."""
    return lambda x: T.Select(x == peak, T.float32(1), T.exp2((x - peak) * scale))


def _if_kept(weight: Weight, cut: Expr, least: Expr) -> Weight:
    """A NaN is kept, and so shows in the total."""
    return lambda x: T.Select(T.Or(x < cut, weight(x) < least), T.float32(0), weight(x))
