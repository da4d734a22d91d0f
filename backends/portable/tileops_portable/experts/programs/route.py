"""Choose each token's experts, and take the weights' gradient back to the logits.

There is little data, so latency is the bound. A few lanes hold a token's scores in registers, and
pick the best that is left `k` times over. Only the groups' scores pass through shared memory.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.authoring import LOG2_E, RowTile
from tileops_portable.language import QUICK_PROVER, Buffer, Expr, optional, quotient, strided
from tileops_portable.rows.programs.tiling import alloc_rows

_TINY = 1e-20
_LOWEST = -0x7F800000
"""The key of -inf and of NaN."""
_GONE = _LOWEST - 1


def _key(value: Expr) -> Expr:
    """An integer that rises with the value, which leaves room below -inf."""
    bits = T.reinterpret(value, "int32")
    signed = T.if_then_else(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return T.if_then_else(value > -T.infinity("float32"), signed, _LOWEST)


@T.macro
def _load_scores(logits: Buffer, first: Expr, tile: RowTile, scoring: str) -> tuple[Buffer, Buffer]:
    """The logits of the tokens from `first`, and their scores."""
    values = alloc_rows(tile, "float32")
    scores = alloc_rows(tile, "float32")
    for i, j in T.Parallel(*tile.shape):
        logit = T.cast(logits[first + i, j], "float32")
        values[i, j] = T.if_then_else(j < logits.shape[1], logit, -T.infinity("float32"))
    if scoring == "sigmoid":
        for i, j in T.Parallel(*tile.shape):
            scores[i, j] = 1 / (1 + T.exp2(values[i, j] * -LOG2_E))
    else:
        peak = T.alloc_fragment(tile.shape[:1], "float32")
        mass = T.alloc_fragment(tile.shape[:1], "float32")
        T.reduce_max(values, peak, dim=1)
        for i, j in T.Parallel(*tile.shape):
            scores[i, j] = T.exp2((values[i, j] - peak[i]) * LOG2_E)
        T.reduce_sum(scores, mass, dim=1)
        for i, j in T.Parallel(*tile.shape):
            scores[i, j] = scores[i, j] / mass[i]
    return values, scores


@T.macro
def _drop_groups(keys: Buffer, merits: Buffer, size: Expr, groups: Expr, top_groups: Expr) -> None:
    """Take out the experts of all but the best groups."""
    rows, width = map(int, keys.shape)
    shared = T.alloc_shared((rows, width + 1), "float32")
    group_keys = T.alloc_shared((width // 2, rows), "int32")
    ranks = T.alloc_shared((width // 2, rows), "int32")
    best = T.alloc_fragment((width // 2, rows), "float32")
    second = T.alloc_fragment((width // 2, rows), "float32")
    beaten = T.alloc_fragment((width // 2, rows), "int32")
    # One group to a thread, so that the few that exist are all walked at once.
    threads = T.get_thread_extent()
    spread = T.Fragment(
        (width // 2, rows),
        forward_thread_fn=lambda g, i: (g * rows + i) % threads,
        forward_index_fn=lambda g, i: (g * rows + i) // threads,
    )
    T.annotate_layout({best: spread, second: spread, beaten: spread})

    for i, j in T.Parallel(rows, width):
        shared[i, j] = T.max(merits[i, j], -T.infinity("float32"))  # It drops a NaN.
    T.sync_threads()
    for g, i in T.Parallel(width // 2, rows):
        best[g, i] = -T.infinity("float32")
        second[g, i] = -T.infinity("float32")
        for member in T.serial(T.if_then_else(g < groups, size, 0)):
            merit = shared[i, T.min(g * size + member, width)]
            second[g, i] = T.max(second[g, i], T.min(best[g, i], merit))
            best[g, i] = T.max(best[g, i], merit)
        group_keys[g, i] = _key(best[g, i] + second[g, i])
    T.sync_threads()
    for g, i in T.Parallel(width // 2, rows):
        beaten[g, i] = 0
        for rival in T.serial(T.if_then_else(g < groups, groups, 0)):
            ahead = group_keys[rival, i] + T.cast(rival < g, "int32") > group_keys[g, i]
            beaten[g, i] += T.cast(ahead, "int32")
        ranks[g, i] = beaten[g, i]
    T.sync_threads()
    for i, j in T.Parallel(rows, width):
        keys[i, j] = T.if_then_else(ranks[quotient(j, size), i] < top_groups, keys[i, j], _GONE)


def route(dtype: str, bias_dtype: str | None, scoring: str, grouped: bool, tile: RowTile) -> Any:
    tokens, experts, k = map(T.dynamic, ("tokens", "experts", "k"))
    Logits, Bias = strided("logits", (tokens, experts), dtype), optional(experts, bias_dtype)
    Ids, Weights = strided("ids", (tokens, k), "int32"), strided("weights", (tokens, k), "float32")
    rows, width = tile.shape

    @T.prim_func
    def program(
        logits: Logits,
        bias: Bias,
        weights: Weights,
        ids: Ids,
        renormalize: T.int32,
        scale: T.float32,
        groups: T.int32,
        top_groups: T.int32,
    ) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(T.ceildiv(tokens, rows), threads=tile.threads) as block:
            merits = alloc_rows(tile, "float32")
            keys = alloc_rows(tile, "int32")
            leaders = alloc_rows(tile, "int32")
            slots = alloc_rows(tile, "int32")
            highest = T.alloc_fragment((rows,), "int32")
            winner = T.alloc_fragment((rows,), "int32")
            total = T.alloc_fragment((rows,), "float32")
            values, scores = _load_scores(logits, block * rows, tile, scoring)
            for i, j in T.Parallel(rows, width):
                if bias_dtype is None:
                    merits[i, j] = scores[i, j]
                    keys[i, j] = T.if_then_else(j < experts, _key(values[i, j]), _GONE)
                else:
                    merits[i, j] = scores[i, j] + T.cast(bias[j], "float32")
                    keys[i, j] = T.if_then_else(j < experts, _key(merits[i, j]), _GONE)
                slots[i, j] = k
            if grouped:
                _drop_groups(keys, merits, quotient(experts, groups), groups, top_groups)

            for slot in T.serial(k):
                T.reduce_max(keys, highest, dim=1)
                for i, j in T.Parallel(rows, width):
                    leaders[i, j] = T.if_then_else(keys[i, j] == highest[i], j, width)
                T.reduce_min(leaders, winner, dim=1)
                for i, j in T.Parallel(rows, width):
                    keys[i, j] = T.if_then_else(j == winner[i], _GONE, keys[i, j])
                    slots[i, j] = T.if_then_else(j == winner[i], slot, slots[i, j])

            for i, j in T.Parallel(rows, width):
                scores[i, j] = T.if_then_else(slots[i, j] < k, scores[i, j], T.float32(0))
            T.reduce_sum(scores, total, dim=1)
            for i in T.Parallel(rows):
                total[i] = T.if_then_else(renormalize != 0, total[i] + _TINY, T.float32(1))
            for i, j in T.Parallel(rows, width):
                if slots[i, j] < k:
                    ids[block * rows + i, slots[i, j]] = j
                    weights[block * rows + i, slots[i, j]] = scores[i, j] / total[i] * scale

    return program


def route_backward(dtype: str, id_dtype: str, scoring: str, tile: RowTile) -> Any:
    tokens, experts, k = map(T.dynamic, ("tokens", "experts", "k"))
    Logits, DLogits = (strided(name, (tokens, experts), dtype) for name in ("logits", "dlogits"))
    Grad, Ids = strided("grad", (tokens, k), "float32"), strided("ids", (tokens, k), id_dtype)
    rows, width = tile.shape

    @T.prim_func
    def program(
        logits: Logits,
        grad: Grad,
        ids: Ids,
        dlogits: DLogits,
        renormalize: T.int32,
        scale: T.float32,
    ) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(T.ceildiv(tokens, rows), threads=tile.threads) as block:
            chosen = alloc_rows(tile, "float32")
            spread = alloc_rows(tile, "float32")
            total = T.alloc_fragment((rows,), "float32")
            mean = T.alloc_fragment((rows,), "float32")
            _, scores = _load_scores(logits, block * rows, tile, scoring)
            T.clear(chosen)
            T.clear(spread)
            for slot in T.serial(k):
                for i, j in T.Parallel(rows, width):
                    here = ids[block * rows + i, slot] == T.cast(j, id_dtype)
                    term = scores[i, j] * grad[block * rows + i, slot]
                    chosen[i, j] = T.if_then_else(here, scores[i, j], chosen[i, j])
                    spread[i, j] = T.if_then_else(here, term, spread[i, j])
            T.reduce_sum(chosen, total, dim=1)
            T.reduce_sum(spread, mean, dim=1)
            for i in T.Parallel(rows):
                total[i] = T.if_then_else(renormalize != 0, total[i] + _TINY, T.float32(1))
                mean[i] = mean[i] / total[i]
            for i, j in T.Parallel(rows, width):
                # The gradient of the score's logarithm, and its sum over the experts.
                shift = T.if_then_else(renormalize != 0, chosen[i, j] * mean[i], T.float32(0))
                own = (spread[i, j] - shift) / total[i]
                every = mean[i] * T.if_then_else(renormalize != 0, _TINY / total[i], T.float32(1))
                if scoring == "sigmoid":
                    dlogits[block * rows + i, j] = scale * own * (1 - scores[i, j])
                else:
                    dlogits[block * rows + i, j] = scale * (own - scores[i, j] * every)

    return program
