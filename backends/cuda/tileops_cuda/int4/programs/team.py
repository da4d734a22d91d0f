"""The INT4 product with few tokens on Hopper, on `team_loop.py`.

Reading the codes is the bound, and in a small product so is the time to start and to finish.
A block has one tile, in one slice of K. A second launch adds up the slices, if there are several.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.int4.programs.team_loop import (
    RUN,
    Share,
    Sums,
    Work,
    deal_runs,
    run_tile,
)
from tileops_cuda.int4.programs.team_weight import Int4
from tileops_cuda.int4.teams import DEPTH, Team
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_portable import overlap
from tileops_portable.int4.programs.weights import product_signature
from tileops_portable.language import Buffer, Expr, assume_aligned, opaque
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.programs.parts import add_up_slices, gemm_signature


@T.macro
def _locate(share: Share, a: Buffer, steps: Expr, place: Sequence[Expr]) -> Work:
    """A slice has so many `steps`, unless it is the last."""
    token, first = place[0] * share.box, place[2] * steps
    tokens = opaque(T.min(share.box, a.shape[0] - token))
    own_steps = opaque(T.min(steps, T.ceildiv(a.shape[1], DEPTH) - first))
    work = Work(0, token, tokens, place[1] * share.rows, first, own_steps, place[2])
    overlap.pass_through(True)
    return work


@T.macro
def _finish(
    bias: Buffer | None,
    out: Buffer,
    partials: Buffer,
    work: Work,
    sums: Sums,
    multiply: Callable[[], None],
) -> None:
    assume_aligned(out, partials)
    shifts, values = T.alloc_local((RUN,), "float32"), T.alloc_local((RUN,), "float32")
    row, first, stride = deal_runs(sums.team, sums.share.rows)
    column, token = opaque((work.column + row) >> 2) * RUN, T.alloc_local((1,), "int32")
    T.clear(shifts)
    if bias is not None:
        if partials.shape[0] == 1:
            for i in T.unroll(RUN):
                shifts[i] = bias[T.min(column + i, bias.shape[0] - 1)]
    token[0] = T.Select(column < out.shape[1], first, work.tokens)
    multiply()
    while token[0] < work.tokens:
        for i in T.unroll(RUN):
            values[i] = shifts[i]
        for part in T.unroll(sums.share.parts, unroll_factor=1):
            run = T.alloc_local((RUN,), "float32")
            ptx.call("load_vector", run.data, sums.address + sums.of(part, token[0], row))
            for i in T.unroll(RUN):
                values[i] += run[i]
        place = opaque(work.token + token[0])
        if partials.shape[0] == 1:
            for i in T.vectorized(RUN):
                out[place, column + i] = values[i]
        else:
            ptx.call("store_run", T.address_of(partials[work.layer, place, column]), values.data)
        token[0] += stride


def team_gemm_int4(dtype: str, has_bias: bool, span: int, team: Team) -> Any:
    variant = GemmVariant(dtype, dtype, bias=has_bias, overlap=True)
    A, Codes, Scales, Bias, _ = product_signature(dtype, has_bias)
    Out, Partials = gemm_signature(variant)[-2:]

    @T.prim_func
    def program(
        a: A, codes: Codes, scales: Scales, bias: Bias, out: Out, partials: Partials,
        group_size: T.int32, steps: T.int32,
        parts: T.int32, rows: T.int32, box: T.int32, width: T.int32, slot_bytes: T.int32,
        slots: T.int32, columns: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        share = T.meta_var(Share(parts, rows, box, width, slot_bytes, slots, columns))
        weight = T.meta_var(Int4(dtype, span, codes, scales, group_size, rows))
        grid = T.meta_var((T.ceildiv(a.shape[0], box), columns, partials.shape[0]))
        locate = partial(_locate, share, a, steps)
        finish = partial(_finish, bias if has_bias else None, out, partials)
        run_tile(team, share, (a, weight), grid, locate, finish)
        if partials.shape[0] > 1:
            add_up_slices(variant, partials, bias, out)

    return program
