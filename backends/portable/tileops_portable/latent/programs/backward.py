"""The backward of sparse latent attention, for any GPU.

Five products share the tensor cores, and the sums of `dkv` load L2 about as heavily. A block keeps
the queries and output gradients of one token's heads, as many as fit, and gathers its rows in turn:

- It recomputes the weights, and from them the scores' gradients. `dq` stays in registers.
- A row is both key and value, so its two gradients meet in one accumulator, a panel of channels
  at a time. Other tokens select the same row, so a panel is added atomically to float32 sums.
- The panels no longer need the gathered rows, so the next ones load meanwhile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.attention.programs.gradients import capped, lse_in_base_2
from tileops_portable.attention.variant import DELTA, LSE
from tileops_portable.authoring import LOG2_E, round_up
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    copy_layout,
    divide,
    opaque,
    optional,
    strided,
)
from tileops_portable.latent.attention import PANEL
from tileops_portable.latent.backward import Tiling
from tileops_portable.latent.programs.keys import LANES
from tileops_portable.products import Products

PASS_CONFIGS = {**transfers.PASS_CONFIGS, "tl.disable_shared_memory_reuse": True}
_SUM_ROWS = 16


@dataclass(frozen=True)
class Shared:
    q: Buffer
    grad: Buffer
    kv: Buffer
    weights: Buffer
    slopes: Buffer
    """The gradients of the scores, before the scale."""
    rows: Buffer
    """The indices of this block of rows and of the next. An ignored one is `len(kv)`."""


@dataclass(frozen=True)
class Method:
    """The steps that a card may take in a way of its own."""

    products: Products
    start_gathering: Callable[[Buffer, Shared, Expr], None]
    add_row_gradients: Callable[[Shared, Buffer, Expr, Expr], None]
    place: Callable[[Expr], Expr] = lambda channel: channel
    """Of a channel among the sums."""
    prelude: str | None = None


def _row_at(indices: Buffer, token: Expr, place: Expr, count: Expr) -> Expr:
    index = indices[token, place]
    good = T.And(place < indices.shape[1], T.And(index >= 0, index < T.cast(count, index.dtype)))
    return T.if_then_else(good, T.cast(index, "int32"), count)


@T.macro
def _count_places(indices: Buffer, token: Expr, count: Expr, threads: int) -> Expr:
    """How far the token's last row lies in its list. Early tokens' lists are mostly padding."""
    ends = T.alloc_fragment((threads,), "int32")
    end = T.alloc_fragment((1,), "int32")
    T.clear(ends)
    for step in T.serial(T.ceildiv(indices.shape[1], threads)):
        for i in T.Parallel(threads):
            place = step * threads + i
            ends[i] = T.if_then_else(
                _row_at(indices, token, place, count) < count, place + 1, ends[i]
            )
    T.reduce_max(ends, end, dim=0)
    return opaque(end[0])


def _gather(shared: Buffer) -> Any:
    return transfers.gather(shared.shape, transfers.Team(T.get_thread_extent(), LANES))


@T.macro
def _start_loading_heads(tensor: Buffer, token: Expr, head: Expr, shared: Buffer) -> None:
    for h, d in _gather(shared):
        shared[h, d] = tensor[token, head + h, d]


@T.macro
def _start_gathering(kv: Buffer, shared: Shared, block: Expr) -> None:
    for j, d in _gather(shared.kv):
        shared.kv[j, d] = kv[shared.rows[block % 2, j], d]
    T.ptx_commit_group()


@T.macro
def _row_statistics(tensors: tuple[Buffer, ...], token: Expr, head: Expr, heads: int) -> Buffer:
    """Each head's lse in base 2, and what the softmax's gradient subtracts."""
    grad, out, lse, grad_lse = tensors
    statistics = T.alloc_shared((2, heads), "float32")
    products = T.alloc_fragment((heads, PANEL), "float32")
    totals = T.alloc_fragment((heads,), "float32")
    T.annotate_layout({products: copy_layout(products.shape)})
    T.clear(products)
    for panel in T.serial(T.ceildiv(out.shape[2], PANEL)):
        for h, d in T.Parallel(heads, PANEL):
            at = T.meta_var((token, head + h, panel * PANEL + d))
            products[h, d] += T.cast(grad[at], "float32") * T.cast(out[at], "float32")
    T.reduce_sum(products, totals, dim=1)
    for h in T.Parallel(heads):
        statistics[LSE, h] = lse_in_base_2(lse[head + h, token])
        statistics[DELTA, h] = (
            totals[h] if grad_lse is None else totals[h] - grad_lse[head + h, token]
        )
    return statistics


@T.macro
def _add_row_gradients(shared: Shared, sums: Buffer, block: Expr, scale: Expr) -> None:
    rows, width = shared.kv.shape
    panel_sums = T.alloc_fragment((rows, PANEL), "float32")
    targets = T.alloc_fragment((rows,), "int32")
    for j in T.Parallel(rows):
        targets[j] = shared.rows[block % 2, j]
    for panel in T.serial(width // PANEL):
        columns = T.meta_var(slice(panel * PANEL, (panel + 1) * PANEL))
        T.gemm(shared.slopes, shared.q[:, columns], panel_sums, transpose_A=True, clear_accum=True)
        for j, d in T.Parallel(rows, PANEL):
            panel_sums[j, d] *= scale
        if panel < shared.grad.shape[1] // PANEL:
            T.gemm(shared.weights, shared.grad[:, columns], panel_sums, transpose_A=True)
        for j, d in T.Parallel(rows, PANEL):
            if targets[j] < sums.shape[0]:
                T.atomic_add(sums[targets[j], panel * PANEL + d], panel_sums[j, d])


@T.macro
def _copy_rows(source: Buffer | None, destination: Buffer, method: Method) -> None:
    """A launch of its own. With no source, it writes zeros."""
    shape = T.meta_var((_SUM_ROWS, round_up(int(destination.shape[1]), PANEL)))
    with T.Kernel(T.ceildiv(destination.shape[0], _SUM_ROWS), threads=128) as block:
        assume_aligned(destination, *([] if source is None else [source]))
        for j, d in T.Parallel(*shape, loop_layout=copy_layout(shape)):
            row = block * _SUM_ROWS + j
            destination[row, d] = 0 if source is None else source[row, method.place(d)]


@T.macro
def differentiate(
    inputs: tuple[Buffer, ...],
    outputs: tuple[Buffer, ...],
    scale: Expr,
    tiling: Tiling,
    method: Method,
) -> None:
    grad, q, kv, indices, out, lse, grad_lse = inputs
    dq, dkv, sums = outputs
    (heads, rows, threads), products = tiling, method.products
    tokens, all_heads, count = q.shape[0], q.shape[1], kv.shape[0]
    dtype, width, v_width = q.dtype, int(sums.shape[1]), round_up(int(out.shape[2]), PANEL)
    _copy_rows(None, sums, method)
    head_tiles = T.ceildiv(all_heads, heads)
    with T.Kernel(tokens * head_tiles, threads=threads, prelude=method.prelude) as item:
        assume_aligned(grad, q, kv, out, dq, sums)
        q_shared = T.alloc_shared((heads, width), dtype)
        grad_shared = T.alloc_shared((heads, v_width), dtype)
        kv_shared = T.alloc_shared((rows, width), dtype)
        weights = T.alloc_shared((heads, rows), dtype)
        slopes = T.alloc_shared((heads, rows), dtype)
        places = T.alloc_shared((2, rows), "int32")
        shared = Shared(q_shared, grad_shared, kv_shared, weights, slopes, places)
        upcoming = T.alloc_fragment((rows,), "int32")
        scores = T.alloc_fragment((heads, rows), "float32")
        dots = T.alloc_fragment((heads, rows), "float32")
        q_sums = T.alloc_fragment((heads, width), "float32")

        token = divide(item, head_tiles)
        head = opaque((item - token * head_tiles) * heads)
        T.assume(T.And(token >= 0, head >= 0))
        _start_loading_heads(q, token, head, q_shared)
        _start_loading_heads(grad, token, head, grad_shared)
        for j in T.Parallel(rows):
            places[0, j] = _row_at(indices, token, j, count)
        T.sync_threads()
        method.start_gathering(kv, shared, 0)
        sources = (grad, out, lse, grad_lse)
        statistics = _row_statistics(sources, token, head, heads)
        blocks = T.ceildiv(_count_places(indices, token, count, threads), rows)
        T.clear(q_sums)

        for block in T.serial(blocks):
            for j in T.Parallel(rows):
                upcoming[j] = _row_at(indices, token, (block + 1) * rows + j, count)
            T.ptx_wait_group(0)
            products.publish()
            values = T.meta_var(kv_shared[:, 0:v_width])
            products.start(q_shared, kv_shared, scores, transpose_B=True, clear_accum=True)
            products.start(grad_shared, values, dots, transpose_B=True, clear_accum=True)
            products.finish(scores, dots)
            for h, j in T.Parallel(heads, rows):
                live = T.And(places[block % 2, j] < count, head + h < all_heads)
                weight = capped(T.exp2(scores[h, j] * (scale * LOG2_E) - statistics[LSE, h]))
                scores[h, j] = T.if_then_else(live, weight, 0)
                dots[h, j] = T.if_then_else(live, weight * (dots[h, j] - statistics[DELTA, h]), 0)
            T.copy(scores, weights)
            T.copy(dots, slopes)
            for j in T.Parallel(rows):
                places[(block + 1) % 2, j] = upcoming[j]
            products.publish()
            T.gemm(slopes, kv_shared, q_sums)
            T.sync_threads()
            method.start_gathering(kv, shared, block + 1)
            method.add_row_gradients(shared, sums, block, scale)

        T.ptx_wait_group(0)
        for h, d in T.Parallel(heads, width):
            dq[token, head + h, d] = q_sums[h, d] * scale
    _copy_rows(sums, dkv, method)


def signature(
    dtype: str, index_dtype: str, has_grad_lse: bool, dim: int, v_dim: int
) -> tuple[Buffer, ...]:
    tokens, heads, count = (T.dynamic(name) for name in ("tokens", "all_heads", "count"))
    q, dq = (strided(name, (tokens, heads, dim), dtype) for name in ("q", "dq"))
    grad, out = (strided(name, (tokens, heads, v_dim), dtype) for name in ("grad", "out"))
    kv, dkv = (strided(name, (count, dim), dtype) for name in ("kv", "dkv"))
    indices = strided("indices", (tokens, None), index_dtype)
    lse = strided("lse", (heads, tokens), "float32")
    grad_lse = strided("grad_lse", lse.shape, "float32") if has_grad_lse else optional(1, None)
    sums = strided("sums", (count, round_up(dim, PANEL)), "float32")
    return grad, q, kv, indices, out, lse, grad_lse, dq, dkv, sums


def sparse_mla_backward(
    dtype: str, index_dtype: str, has_grad_lse: bool, dim: int, v_dim: int, tiling: Tiling
) -> Any:
    Grad, Q, KV, Indices, Out, Lse, GradLse, DQ, DKV, Sums = signature(
        dtype, index_dtype, has_grad_lse, dim, v_dim
    )
    method = Method(Products(), _start_gathering, _add_row_gradients)

    @T.prim_func
    def program(
        grad: Grad,
        q: Q,
        kv: KV,
        indices: Indices,
        out: Out,
        lse: Lse,
        grad_lse: GradLse,
        dq: DQ,
        dkv: DKV,
        sums: Sums,
        scale: T.float32,
    ) -> None:
        T.annotate_pass_configs(PASS_CONFIGS)
        inputs = (grad, q, kv, indices, out, lse, grad_lse if has_grad_lse else None)
        differentiate(inputs, (dq, dkv, sums), scale, tiling, method)

    return program
