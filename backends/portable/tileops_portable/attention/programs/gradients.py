"""What every backward program shares: per-query statistics, and the gradient of the scores.

With weights `p = exp(score - lse)`, a score's gradient is `p * (grad·v - delta)`, where `delta`
is `grad·out` less the lse's own gradient. A first launch writes both statistics, with each
sequence padded to whole tiles. Padding has an lse of +inf, and so weights of 0.

A huge lse is too coarse in float32 to give back its row's largest weight, which is nearly always 1.
So it is lowered by more than its rounding errors, and the weights are capped at 1.

With a bias, whole rows tie at such a size, as when a mask gives every key the least float32. So
each row's weights are added up, and divided by their sum. The lse is then kept in natural units.
"""

from collections.abc import Callable

import tilelang.language as T

from tileops_portable.attention.programs.mask import KeyTile, hides_any_query, mask_queries
from tileops_portable.attention.programs.scoring import with_bias
from tileops_portable.attention.programs.sequences import QUERIES, Sequences, Span
from tileops_portable.attention.programs.signature import head_tensors, like, side_tensors
from tileops_portable.attention.programs.softmax import LARGE, Scales, least_float
from tileops_portable.attention.variant import DELTA, LSE, NORM, SINK, STAT_ROWS, AttentionVariant
from tileops_portable.authoring import LOG2_E
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    copy_layout,
    divide,
    in_vectors,
    opaque,
    optional,
    strided,
)

_CHUNK = 32
_LSE_ERROR = 2.0**-21
"""The most that all roundings between a row's largest score and its lse add up to, relatively."""


def backward_signature(
    variant: AttentionVariant, grad_lse: bool, dim: int | None, v_dim: int | None
) -> tuple[Buffer, ...]:
    """The types of `grad`, `q`, `k`, `v`, `out`, `lse`, `grad_lse`, `sinks`, `q_bounds`,
    `k_bounds`, `kv_len`, `dq`, `dk`, `dv`, `dsinks` and `stats`."""
    q, k, v, out, lse = head_tensors(variant, dim, v_dim)
    return (
        like("grad", out),
        *(q, k, v, out, lse),
        like("grad_lse", lse) if grad_lse else optional(1, None),
        *side_tensors(variant)[:4],
        *(like("dq", q), like("dk", k), like("dv", v)),
        optional(q.shape[2], variant.sinks),
        strided("stats", (None, variant.planes, in_vectors("stat_tiles", STAT_ROWS)), "float32"),
    )


def lse_in_base_2(lse: Expr) -> Expr:
    """Where this is `LARGE`, the weights that come from it must be `capped`."""
    return _lowered(lse * LOG2_E)


def _lowered(lse: Expr) -> Expr:
    return T.if_then_else(T.abs(lse) >= 2 * LARGE, lse - T.abs(lse) * _LSE_ERROR, lse)


def _kept_lse(variant: AttentionVariant, lse: Expr) -> Expr:
    return T.max(_lowered(lse), least_float()) if variant.biased else lse_in_base_2(lse)


def capped(weight: Expr) -> Expr:
    return T.if_then_else(weight > 1, T.float32(1), weight)  # T.min would drop NaN.


def first_stat(sequences: Sequences, span: Span) -> Expr:
    """Where the sequence's statistics start."""
    return sequences.first_slot(QUERIES, STAT_ROWS, span.sequence) * STAT_ROWS


@T.macro
def write_statistics(
    sequences: Sequences,
    tensors: tuple[Buffer, ...],
    v_width: int,
    accumulator: Buffer = None,
    kept: int = 0,
) -> None:
    """`grad_lse` may be None. An accumulator `[head, tile, size]` for `dq` is cleared as well,
    after the first `kept` of each tile."""
    grad, out, lse, grad_lse, sinks, stats = tensors
    heads = out.shape[2]
    with T.Kernel(sequences.slots(QUERIES, STAT_ROWS) * heads, threads=256) as item:
        assume_aligned(grad, out)
        grads = T.alloc_fragment((STAT_ROWS, _CHUNK), grad.dtype)
        outs = T.alloc_fragment((STAT_ROWS, _CHUNK), out.dtype)
        products = T.alloc_fragment((STAT_ROWS, _CHUNK), "float32")
        dots = T.alloc_fragment((STAT_ROWS,), "float32")
        T.annotate_layout({tile: copy_layout(tile.shape) for tile in (grads, outs, products)})
        slot = divide(item, heads)
        head = opaque(item - slot * heads)
        span, row = sequences.find(QUERIES, STAT_ROWS, slot)

        T.clear(products)
        for chunk in T.unroll(v_width // _CHUNK):
            column = chunk * _CHUNK
            T.copy(grad[span.batch, row : row + STAT_ROWS, head, column : column + _CHUNK], grads)
            T.copy(out[span.batch, row : row + STAT_ROWS, head, column : column + _CHUNK], outs)
            for i, d in T.Parallel(STAT_ROWS, _CHUNK):
                products[i, d] += T.cast(grads[i, d], "float32") * T.cast(outs[i, d], "float32")
        if accumulator is not None:
            assume_aligned(accumulator)
            T.clear(accumulator[head, slot, kept:])
        T.reduce_sum(products, dots, dim=1)
        for i in T.Parallel(STAT_ROWS):
            owned, live = row + i < span.queries.limit, row + i < span.queries.end
            row_lse = lse[span.batch, head, row + i]
            finite = row_lse != -T.infinity("float32")
            pull = 0.0 if grad_lse is None else grad_lse[span.batch, head, row + i]
            delta = T.if_then_else(live, dots[i], T.float32(0)) - pull
            attends = T.And(live, finite)
            index = slot * STAT_ROWS + i
            stats[head, LSE, index] = T.if_then_else(
                attends, _kept_lse(sequences.variant, row_lse), T.infinity("float32")
            )
            stats[head, DELTA, index] = T.if_then_else(attends, delta, T.float32(0))
            if sequences.variant.biased:
                stats[head, NORM, index] = 1
            if sequences.variant.sinks is not None:
                weight = T.exp2((T.cast(sinks[head], "float32") - row_lse) * LOG2_E)
                stats[head, SINK, index] = T.if_then_else(
                    T.And(owned, finite), -weight * delta, 0.0
                )


@T.macro
def add_up_sinks(variant: AttentionVariant, stats: Buffer, dsinks: Buffer) -> None:
    threads = 256
    if variant.sinks is not None:
        with T.Kernel(dsinks.shape[0], threads=threads) as head:
            sums = T.alloc_fragment((threads,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.clear(sums)
            for step in T.serial(T.ceildiv(stats.shape[2], threads)):
                for i in T.Parallel(threads):
                    sums[i] += stats[head, SINK, step * threads + i]
            T.reduce_sum(sums, total, dim=0)
            dsinks[head] = total[0]


@T.macro
def recompute_weights(
    variant: AttentionVariant,
    scores: Buffer,
    slopes: Buffer,
    lse: Buffer,
    axis: int,
    scales: Scales,
    bias: Callable[[Expr, Expr], Expr] | None = None,
) -> None:
    """Turn scores into weights; queries run along `axis`. With a softcap, keep its slopes.
    `bias(i, j)` is that of `scores[i, j]`."""
    for i, j in T.Parallel(*scores.shape):
        if variant.softcap:
            scores[i, j] = T.tanh(scores[i, j] * scales[1])
            slopes[i, j] = 1 - scores[i, j] * scores[i, j]
        row_lse = T.meta_var(lse[j if axis else i])
        if bias is None:
            scores[i, j] = T.exp2(scores[i, j] * scales[0] - row_lse)
        else:
            weight = T.exp2((with_bias(scores[i, j], scales, bias(i, j)) - row_lse) * LOG2_E)
            # A padding query's bias may be anything.
            scores[i, j] = T.if_then_else(row_lse < T.infinity("float32"), capped(weight), 0)


@T.macro
def cap_weights(weights: Buffer) -> None:
    for i, j in T.Parallel(*weights.shape):
        weights[i, j] = capped(weights[i, j])


@T.macro
def cap_and_mask(tile: KeyTile, weights: Buffer, row: Expr, large: Expr) -> None:
    """For `[key, query]` weights. `large` says whether any lse is. Both steps are rare, and share
    one branch, since each branch costs every block time."""
    if T.Or(large, hides_any_query(tile, weights.shape, row)):
        cap_weights(weights)
        mask_queries(tile, weights, row)


@T.macro
def score_gradients(
    variant: AttentionVariant,
    weights: Buffer,
    slopes: Buffer,
    dots: Buffer,
    delta: Buffer,
    axis: int,
) -> None:
    """Turn `grad·v` into the gradient of `q·k`, less the factor `scale`."""
    for i, j in T.Parallel(*dots.shape):
        dots[i, j] = weights[i, j] * (dots[i, j] - delta[j if axis else i])
        if variant.softcap:
            dots[i, j] *= slopes[i, j]


@T.macro
def scale_tile(values: Buffer, scale: Expr) -> None:
    for i, j in T.Parallel(*values.shape):
        values[i, j] *= scale
