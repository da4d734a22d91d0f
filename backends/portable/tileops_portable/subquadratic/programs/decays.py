"""Add up the log decays within each chunk, for the programs that follow.

Every factor that they need is the decay between two points of one chunk, taken forwards in time.
None is the inverse of a decay, so none overflows, however steep the decay is.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.authoring import LOG2_E
from tileops_portable.language import QUICK_PROVER, Buffer, Expr, strided
from tileops_portable.subquadratic.programs.chunks import Cut, assert_edges, edges_type
from tileops_portable.subquadratic.programs.tiles import gate_type, split
from tileops_portable.subquadratic.recurrences import LOG, PLANES, SINCE_START, UNTIL_END, Layout

_HEADS = 8
_LEAST_BETA = 2.0**-30
_STEEPEST = -160.0  # 2 to this power is 0 in float32, and a sum of such logs stays finite.


def decays_type(chunk: int) -> Buffer:
    """`[B, H, chunks, planes * chunk]`."""
    return strided("decays", (None, None, None, len(PLANES) * chunk), "float32")


def in_base_2(log_decay: Expr) -> Expr:
    value = T.cast(log_decay, "float32") * LOG2_E
    return T.if_then_else(value < _STEEPEST, T.float32(_STEEPEST), value)  # T.max would drop NaN.


def lift(beta: Expr) -> Expr:
    """`beta`'s gradient is found by dividing by it, so 0 gives way to a tiny number."""
    return T.Select(T.abs(beta) < _LEAST_BETA, T.float32(_LEAST_BETA), beta)


def chunk_decays(dtype: str | None, chunk: int, layout: Layout, op: str | None) -> Any:
    """`op` is the one to name if packed sequences have bad edges."""
    LogDecay, Edges, Decays = gate_type("log_decay", dtype), edges_type(layout), decays_type(chunk)

    @T.prim_func
    def program(log_decay: LogDecay, edges: Edges, decays: Decays, length: T.int32) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        batches, heads, chunks, _ = decays.shape
        groups, cut = T.ceildiv(heads, _HEADS), Cut(layout, edges, length, chunk)
        with T.Kernel(batches * chunks * groups, threads=128) as item:
            logs = T.alloc_shared((_HEADS, chunk), "float32")
            rest, group = split(item, groups)
            batch, index = split(rest, chunks)
            if dtype is None:
                T.clear(logs)
            else:
                row = cut.row(index)
                for i, h in T.Parallel(chunk, _HEADS, coalesced_width=1):
                    logs[h, i] = in_base_2(log_decay[batch, row + i, group * _HEADS + h])
                T.cumsum(logs, dim=1)
            for h, i in T.Parallel(_HEADS, chunk):
                head = group * _HEADS + h
                decays[batch, head, index, LOG * chunk + i] = logs[h, i]
                decays[batch, head, index, SINCE_START * chunk + i] = T.exp2(logs[h, i])
                decays[batch, head, index, UNTIL_END * chunk + i] = T.exp2(
                    logs[h, chunk - 1] - logs[h, i]
                )
            assert_edges(cut, op, item)

    return program
