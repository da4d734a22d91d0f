"""What the delta rule's gradients need of the two scans, whatever the kind of decay."""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.language import Buffer, Expr, copy_layout
from tileops_portable.rows.programs.tiling import wide
from tileops_portable.subquadratic.programs.delta_scan import records_type
from tileops_portable.subquadratic.programs.tiles import Place, sequence_types, start_loading
from tileops_portable.subquadratic.recurrences import PANEL


@dataclass(frozen=True)
class Scanned:
    """The tensors, or a panel of each in shared memory."""

    grad: Buffer
    written: Buffer
    remainders: Buffer
    dv: Buffer
    states: Buffer
    pulls: Buffer


def signature(dtype: str) -> tuple[Buffer, ...]:
    """The types of `q`, `k`, `dq` and `dk`, and then those of `Scanned`."""
    tokens = sequence_types(dtype, "q k dq dk", "grad written remainders dv")
    return *tokens, records_type("states", dtype), records_type("pulls", dtype)


@T.macro
def _start_loading_values(tensors: Scanned, place: Place, tiles: Scanned) -> None:
    start_loading(tensors.grad, place, tiles.grad)
    start_loading(tensors.written, place, tiles.written)
    start_loading(tensors.dv, place, tiles.dv)


@T.macro
def pair_values(
    tensors: Scanned, place: Place, tiles: Scanned, outputs: Buffer, recalls: Buffer
) -> None:
    """`grad Uᵀ` and `W Uᵀ`."""
    batch, row, head, _ = place
    T.clear(outputs)
    T.clear(recalls)
    for v_panel in T.serial(T.ceildiv(tensors.grad.shape[3], PANEL)):
        _start_loading_values(tensors, (batch, row, head, v_panel * PANEL), tiles)
        start_loading(tensors.remainders, (batch, row, head, v_panel * PANEL), tiles.remainders)
        T.ptx_commit_group()
        transfers.finish_loading()
        T.gemm(tiles.grad, tiles.remainders, outputs, transpose_B=True)
        T.gemm(tiles.dv, tiles.remainders, recalls, transpose_B=True)
        T.gemm(tiles.grad, tiles.written, outputs, transpose_B=True)
        T.gemm(tiles.dv, tiles.written, recalls, transpose_B=True)
        T.sync_threads()


@T.macro
def store_dbeta(recalls: Buffer, beta: Buffer, dbeta: Buffer, place: Place) -> None:
    """A token's own `U` and `W` each hold a factor of its `beta`."""
    batch, row, head, _ = place
    for i, j in T.Parallel(*recalls.shape):
        if i == j:
            gate = beta[batch, row + i, head]
            dbeta[batch, row + i, head] = recalls[i, j] / gate / gate


@dataclass(frozen=True)
class Readings:
    """Of the recorded states, for a panel of key channels, with no decay applied."""

    of_q: Buffer
    of_k: Buffer
    recalled: Buffer
    passing: Buffer
    """Each column adds up to that channel's `state · pull`. It is added to, and never cleared."""


@T.macro
def read_states(
    tensors: Scanned, record: Expr, place: Place, tiles: Scanned, found: Readings
) -> None:
    batch, row, head, channel = place
    chunk = T.meta_var(int(tiles.grad.shape[0]))
    T.clear(found.of_q)
    T.clear(found.of_k)
    T.clear(found.recalled)
    for v_panel in T.serial(T.ceildiv(tensors.grad.shape[3], PANEL)):
        _start_loading_values(tensors, (batch, row, head, v_panel * PANEL), tiles)
        start_loading(tensors.states, (record, v_panel * PANEL, head, channel), tiles.states)
        start_loading(tensors.pulls, (record, v_panel * PANEL, head, channel), tiles.pulls)
        T.ptx_commit_group()
        transfers.finish_loading()
        T.gemm(tiles.grad, tiles.states, found.of_q)
        T.gemm(tiles.dv, tiles.states, found.recalled)
        T.gemm(tiles.written, tiles.pulls, found.of_k)
        for band in T.unroll(PANEL // chunk):
            for c, d in T.Parallel(chunk, PANEL, loop_layout=copy_layout((chunk, PANEL))):
                at = band * chunk + c
                found.passing[c, d] += wide(tiles.states[at, d]) * wide(tiles.pulls[at, d])
        T.sync_threads()


@T.macro
def store_panel(values: Buffer, shared: Buffer, tensor: Buffer, place: Place) -> None:
    T.copy(values, shared)
    T.sync_threads()
    for i, d in T.Parallel(*shared.shape, loop_layout=copy_layout(shared.shape)):
        tensor[place[0], place[1] + i, place[2], place[3] + d] = shared[i, d]
