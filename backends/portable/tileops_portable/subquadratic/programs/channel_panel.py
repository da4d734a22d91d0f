"""A chunk whose channels each have a decay of their own, a panel of channels at a time.

What token `i` reads of token `j` is `Σ_d q_i k_j exp(G_i - G_j)`, with `G` the running sum of the
log decays. To be a matrix product, that factor must be split between the two tokens, and a split at
the chunk's start would overflow for `j`. So each pair is split at a token *between* them. Halve the
chunk again and again: every pair is parted at exactly one level, by the last token of a first half,
its pivot. A level is then one product of tokens faded to their pivots, and no factor is an inverse.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.attention.variant import ALIGN
from tileops_portable.language import Buffer, Expr, copy_layout, in_vectors, strided
from tileops_portable.rows.programs.tiling import wide
from tileops_portable.subquadratic.programs.decays import in_base_2
from tileops_portable.subquadratic.programs.tiles import Place

# Barriers are placed by hand, and do not cover one buffer's use of another's memory.
PASS_CONFIGS = {**transfers.PASS_CONFIGS, "tl.disable_shared_memory_reuse": True}


def channel_gate_type(name: str, dtype: str) -> Buffer:
    return strided(name, (None, None, None, in_vectors(f"{name}_width", ALIGN)), dtype)


@dataclass(frozen=True)
class Panel:
    """In shared memory."""

    q: Buffer
    k: Buffer
    logs: Buffer
    """`G`, in base 2."""
    near_q: Buffer
    near_k: Buffer
    """Faded to the pivots of one level."""

    def since_start(self, i: Expr, d: Expr) -> Expr:
        return T.exp2(self.logs[i, d])

    def until_end(self, i: Expr, d: Expr) -> Expr:
        return T.exp2(self.logs[self.logs.shape[0] - 1, d] - self.logs[i, d])

    def to_pivot(self, level: Expr, i: Expr, d: Expr) -> Expr:
        pivot = ((i >> level | 1) << level) - 1
        return T.exp2((self.logs[i, d] - self.logs[pivot, d]) * side(level, i))


def count_levels(chunk: int) -> int:
    return chunk.bit_length() - 1


def side(level: Expr, i: Expr) -> Expr:
    """1 for a token after its pivot, which reads, and -1 for one that is read."""
    return T.Select(i >> level & 1 == 1, T.float32(1), T.float32(-1))


def is_parted(level: Expr, i: Expr, j: Expr) -> Expr:
    return T.And(i > j, (i ^ j) >> level == 1)


@T.macro
def add_up_logs(log_decay: Buffer, place: Place, logs: Buffer) -> None:
    """The caller places the barrier that follows."""
    batch, row, head, channel = place
    for i, d in T.Parallel(*logs.shape, loop_layout=copy_layout(logs.shape)):
        logs[i, d] = in_base_2(log_decay[batch, row + i, head, channel + d])
    T.sync_threads()
    for d in T.Parallel(logs.shape[1], coalesced_width=1):
        for t in T.serial(1, logs.shape[0]):
            logs[t, d] += logs[t - 1, d]


@T.macro
def fade_to_pivots(panel: Panel, level: Expr) -> None:
    for i, d in T.Parallel(*panel.q.shape, loop_layout=copy_layout(panel.q.shape)):
        factor = panel.to_pivot(level, i, d)
        panel.near_q[i, d] = wide(panel.q[i, d]) * factor
        panel.near_k[i, d] = wide(panel.k[i, d]) * factor
    T.sync_threads()
