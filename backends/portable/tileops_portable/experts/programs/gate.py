"""An expert's activation, and the backward of that and of the routing weight.

Memory is the bound. A block takes a piece of one pair's row, or in the backward pass all of it.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable import activations
from tileops_portable.authoring import RowTile
from tileops_portable.experts.gate import LANES, GateForm
from tileops_portable.experts.programs.pairs import expert_of, piece_of
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    opaque,
    optional,
    strided,
)
from tileops_portable.rows.programs.tiling import alloc_rows, wide

_PASS_CONFIGS = {**QUICK_PROVER, "tl.enable_fast_math": True}


@dataclass(frozen=True)
class Gate:
    """Its formulas, in float32. A clamp lets a NaN through, and no gradient where it cuts."""

    form: GateForm
    limit: Expr
    slope: Expr
    offset: Expr

    def opened(self, gate: Expr) -> Expr:
        if not self.form.shaped:
            return activations.activate(gate, self.form.kind)
        steep = self.slope * T.if_then_else(gate > self.limit, self.limit, gate)
        return activations.activate(steep, self.form.kind) / self.slope

    def shifted(self, up: Expr) -> Expr:
        if self.form.halves == 1:
            return T.float32(1)
        if not self.form.shaped:
            return up
        high = T.if_then_else(up > self.limit, self.limit, up)
        return T.if_then_else(up < -self.limit, -self.limit, high) + self.offset

    def to_gate(self, grad: Expr, gate: Expr) -> Expr:
        if not self.form.shaped:
            return grad * activations.slope(gate, self.form.kind)
        passed = grad * activations.slope(self.slope * gate, self.form.kind)
        return T.if_then_else(gate > self.limit, T.float32(0), passed)

    def to_up(self, grad: Expr, up: Expr) -> Expr:
        if not self.form.shaped:
            return grad
        return T.if_then_else(T.abs(up) > self.limit, T.float32(0), grad)


@dataclass(frozen=True)
class _Halves:
    """A piece of a row, in registers. With no gate, `ups` is `gates`."""

    form: GateForm
    tile: RowTile
    gates: Buffer
    ups: Buffer


@T.macro
def _load(form: GateForm, tile: RowTile, source: Buffer, row: Expr, start: Expr) -> _Halves:
    chunk, dtype = T.meta_var(tile.shape[1]), T.meta_var(source.dtype)
    gates = alloc_rows(tile, dtype)
    ups = alloc_rows(tile, dtype) if form.halves == 2 else gates
    if form.interleaved:
        both = alloc_rows(tile._replace(vector=2 * tile.vector), dtype)
        for i, j in T.Parallel(1, 2 * chunk):
            both[i, j] = source[row, 0, 2 * start + j]
        for i, j in T.Parallel(1, chunk):
            gates[i, j] = both[i, 2 * j]
        for i, j in T.Parallel(1, chunk):  # One loop may index a fragment in only one way.
            ups[i, j] = both[i, 2 * j + 1]
    else:
        for i, j in T.Parallel(1, chunk):
            gates[i, j] = source[row, 0, start + j]
            if form.halves == 2:
                ups[i, j] = source[row, 1, start + j]
    return _Halves(form, tile, gates, ups)


@T.macro
def _add_bias(piece: _Halves, bias: Buffer, expert: Expr, start: Expr) -> None:
    """The sums are rounded, as a model's are, and so a clamp cuts the same ones."""
    if piece.form.biased:
        shifts = _load(piece.form, piece.tile, bias, expert, start)
        for i, j in T.Parallel(*piece.tile.shape):
            piece.gates[i, j] = wide(piece.gates[i, j]) + wide(shifts.gates[i, j])
            if piece.form.halves == 2:
                piece.ups[i, j] = wide(piece.ups[i, j]) + wide(shifts.ups[i, j])


@T.macro
def _store(piece: _Halves, target: Buffer, row: Expr, start: Expr) -> None:
    chunk = T.meta_var(piece.tile.shape[1])
    if piece.form.interleaved:
        both = alloc_rows(piece.tile._replace(vector=2 * piece.tile.vector), target.dtype)
        for i, j in T.Parallel(1, chunk):
            both[i, 2 * j] = piece.gates[i, j]
        for i, j in T.Parallel(1, chunk):
            both[i, 2 * j + 1] = piece.ups[i, j]
        for i, j in T.Parallel(1, 2 * chunk):
            target[row, 0, 2 * start + j] = both[i, j]
    else:
        for i, j in T.Parallel(1, chunk):
            target[row, 0, start + j] = piece.gates[i, j]
        if piece.form.halves == 2:
            for i, j in T.Parallel(1, chunk):
                target[row, 1, start + j] = piece.ups[i, j]


def _signature(
    dtype: str, form: GateForm, pairs: Expr, row: tuple[Expr, ...]
) -> tuple[Buffer, ...]:
    """The types of `both`, `offsets` and `bias`."""
    experts = T.dynamic("experts")
    bias = strided("bias", (experts, *row), dtype) if form.biased else optional(1, None)
    return strided("both", (pairs, *row), dtype), T.Tensor((experts,), "int32"), bias


def gate_rows(dtype: str, form: GateForm, vector: int) -> Any:
    pairs, vectors = T.dynamic("pairs"), T.dynamic("vectors")
    width, halves = vectors * vector, form.row_shape(vectors, vector)
    Both, Offsets, Bias = _signature(dtype, form, pairs, halves)
    Out, tile = T.Tensor((pairs, width), dtype), RowTile(LANES, 1, vector)

    @T.prim_func
    def program(
        both: Both,
        offsets: Offsets,
        bias: Bias,
        out: Out,
        pieces: T.int32,
        limit: T.float32,
        slope: T.float32,
        offset: T.float32,
    ) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        gate = Gate(form, limit, slope, offset)
        with T.Kernel(pairs * pieces, threads=LANES) as block:
            if vector > 1:
                assume_aligned(both, bias)
            row, start = piece_of(block, pieces, tile)
            piece = _load(form, tile, both, row, start)
            _add_bias(piece, bias, expert_of(offsets, row) if form.biased else 0, start)
            kept = row < offsets[offsets.shape[0] - 1]
            for i, j in T.Parallel(*tile.shape):
                found = gate.opened(wide(piece.gates[i, j])) * gate.shifted(wide(piece.ups[i, j]))
                piece.gates[i, j] = T.if_then_else(kept, found, T.float32(0))
            for i, j in T.Parallel(*tile.shape):
                out[row, start + j] = piece.gates[i, j]

    return program


def gate_backward(dtype: str, weight_dtype: str, form: GateForm, vector: int) -> Any:
    pairs, vectors = T.dynamic("pairs"), T.dynamic("vectors")
    width, halves = vectors * vector, form.row_shape(vectors, vector)
    Both, Offsets, Bias = _signature(dtype, form, pairs, halves)
    Grad, Weighted = strided("grad", (pairs, width), dtype), T.Tensor((pairs, width), dtype)
    Places, DBoth = T.Tensor((pairs,), "int32"), T.Tensor((pairs, *halves), dtype)
    Weights, DWeights = T.Tensor((pairs,), weight_dtype), T.Tensor((pairs,), weight_dtype)
    tile = RowTile(LANES, 1, vector)
    chunk = tile.shape[1]

    @T.prim_func
    def program(
        grad: Grad,
        both: Both,
        places: Places,
        offsets: Offsets,
        weights: Weights,
        bias: Bias,
        dboth: DBoth,
        weighted: Weighted,
        dweights: DWeights,
        limit: T.float32,
        slope: T.float32,
        offset: T.float32,
    ) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        formula = Gate(form, limit, slope, offset)
        with T.Kernel(pairs, threads=LANES) as pair:
            if vector > 1:
                assume_aligned(grad, both, bias)
            grads = alloc_rows(tile, dtype)
            terms = alloc_rows(tile, "float32")
            total = T.alloc_fragment((1,), "float32")
            place = opaque(places[pair])
            kept = place < offsets[offsets.shape[0] - 1]
            # A skipped pair reads past the last row, which gives 0.
            source = opaque(T.if_then_else(kept, place, pairs))
            expert = expert_of(offsets, source) if form.biased else 0
            weight = T.if_then_else(kept, wide(weights[pair]), T.float32(0))
            T.clear(terms)
            for part in T.serial(T.ceildiv(width, chunk)):
                for i, j in T.Parallel(*tile.shape):
                    grads[i, j] = grad[source, part * chunk + j]
                piece = _load(form, tile, both, source, part * chunk)
                _add_bias(piece, bias, expert, part * chunk)
                for i, j in T.Parallel(*tile.shape):
                    incoming = wide(grads[i, j])
                    gate = wide(piece.gates[i, j])
                    up = wide(piece.ups[i, j])
                    opened = formula.opened(gate)
                    shifted = formula.shifted(up)
                    terms[i, j] += incoming * opened * shifted
                    if form.halves == 2:
                        piece.ups[i, j] = formula.to_up(weight * incoming * opened, up)
                    piece.gates[i, j] = formula.to_gate(weight * incoming * shifted, gate)
                    grads[i, j] = weight * opened * shifted
                for i, j in T.Parallel(*tile.shape):
                    weighted[place, part * chunk + j] = grads[i, j]
                _store(piece, dboth, place, part * chunk)
            T.reduce_sum(terms, total, dim=1)
            for i in T.Parallel(1):
                dweights[pair] = total[i]

    return program
