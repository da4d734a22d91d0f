"""One token of linear attention or of the gated delta rule, all in float32.

Moving the state is the bound. A block reads some of its columns into registers, and writes them
back once.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.authoring import LOG2_E
from tileops_portable.language import Buffer, Expr, assume_aligned, strided
from tileops_portable.subquadratic.programs.chunks import Cut
from tileops_portable.subquadratic.programs.tiles import gate_type, sequence_types, split, total
from tileops_portable.subquadratic.recurrences import EPSILON, Layout

_THREADS, _COLUMNS, _VECTOR = 128, 32, 4
_LANES = _COLUMNS // _VECTOR
_GROUPS = _THREADS // _LANES
# Or nvcc would split each store of the state into four.
_PASS_CONFIGS = {**transfers.PASS_CONFIGS, "tl.enable_lower_ldgstg": True}


def _layout(rows: int) -> Buffer:
    return T.Fragment(
        (rows, _COLUMNS),
        forward_thread_fn=lambda d, c: d % _GROUPS * _LANES + c // _VECTOR,
        forward_index_fn=lambda d, c: d // _GROUPS * _VECTOR + c % _VECTOR,
    )


def _column_total(partial: Buffer, c: Expr) -> Expr:
    return total(_GROUPS, lambda group: partial[group, c])


@T.macro
def _read(vector: Buffer, state: Buffer, result: Buffer) -> None:
    """`result = vector @ state`, in shared memory."""
    sums = T.alloc_fragment((_GROUPS, _COLUMNS), "float32")
    partial = T.alloc_shared((_GROUPS, _COLUMNS), "float32")
    T.annotate_layout({sums: _layout(_GROUPS)})
    T.clear(sums)
    for group, c in T.Parallel(_GROUPS, _COLUMNS):
        for turn in T.unroll(state.shape[0] // _GROUPS):
            sums[group, c] += vector[turn * _GROUPS + group] * state[turn * _GROUPS + group, c]
    T.sync_threads()  # The compiler may have given `partial` the memory of `vector`.
    T.copy(sums, partial)
    T.sync_threads()
    for c in T.Parallel(_COLUMNS):
        result[c] = _column_total(partial, c)
    T.sync_threads()


@T.macro
def _normalize(query: Buffer, key: Buffer) -> None:
    """Every thread finds the lengths for itself, while the state is still on its way."""
    squares = T.alloc_local((2,), "float32")
    squares[0] = EPSILON
    squares[1] = EPSILON
    for d in T.serial(query.shape[0]):
        squares[0] += query[d] * query[d]
        squares[1] += key[d] * key[d]
    T.sync_threads()
    for d in T.Parallel(query.shape[0]):
        query[d] *= T.rsqrt(squares[0])
        key[d] *= T.rsqrt(squares[1])
    T.sync_threads()


def _factor(log_decay: Expr) -> Expr:
    return T.exp2(T.cast(log_decay, "float32") * LOG2_E)


def recurrent_step(
    dtype: str,
    decay_dtype: str | None,
    beta_dtype: str | None,
    width: int,
    layout: Layout,
    channels: bool,
    normalize: bool,
) -> Any:
    """With `channels`, each row of the state has a decay of its own."""
    Q, K, V, Out = sequence_types(dtype, "q k", "v out", layout.grouped)
    LogDecay = gate_type("log_decay", decay_dtype, 3 + channels)
    Beta, shape = gate_type("beta", beta_dtype), (Q.shape[0], V.shape[2], Q.shape[3], V.shape[3])
    First, Last = strided("first", shape, "float32"), strided("last", shape, "float32")

    @T.prim_func
    def program(
        q: Q,
        k: K,
        v: V,
        log_decay: LogDecay,
        beta: Beta,
        first: First,
        out: Out,
        last: Last,
        scale: T.float32,
        resumes: T.int32,
    ) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        batches, _, heads, v_dim = v.shape
        parts = T.ceildiv(v_dim, _COLUMNS)
        with T.Kernel(batches * heads * parts, threads=_THREADS) as item:
            assume_aligned(first, last)
            query = T.alloc_shared((width,), "float32")
            key = T.alloc_shared((width,), "float32")
            value = T.alloc_shared((_COLUMNS,), "float32")
            reading = T.alloc_shared((_COLUMNS,), "float32")
            state = T.alloc_fragment((width, _COLUMNS), "float32")
            T.annotate_layout({state: _layout(width)})

            rest, part = split(item, parts)
            batch, head = split(rest, heads)
            column, key_head = part * _COLUMNS, Cut(layout, None, 1, 1).key_head(head, heads, k)
            T.clear(state)
            if resumes > 0:
                for d, c in T.Parallel(width, _COLUMNS):
                    state[d, c] = first[batch, head, d, column + c]
            for d in T.Parallel(width):
                query[d] = q[batch, 0, key_head, d]
                key[d] = k[batch, 0, key_head, d]
            for c in T.Parallel(_COLUMNS):
                value[c] = v[batch, 0, head, column + c]
            whole = None if channels or decay_dtype is None else _factor(log_decay[batch, 0, head])
            strength = None if beta_dtype is None else T.cast(beta[batch, 0, head], "float32")
            T.sync_threads()
            if normalize:
                _normalize(query, key)
            if decay_dtype is not None:
                for d, c in T.Parallel(width, _COLUMNS):
                    decay = _factor(log_decay[batch, 0, head, d]) if channels else whole
                    # To choose after multiplying, nvcc would keep a second copy of the state.
                    state[d, c] = T.Select(decay == 0, T.float32(0), state[d, c]) * decay
            if beta_dtype is not None:
                _read(key, state, reading)
                for c in T.Parallel(_COLUMNS):
                    value[c] = strength * (value[c] - reading[c])
                T.sync_threads()
            for d, c in T.Parallel(width, _COLUMNS):
                state[d, c] += key[d] * value[c]
            for d, c in T.Parallel(width, _COLUMNS):
                last[batch, head, d, column + c] = state[d, c]
            _read(query, state, reading)
            for c in T.Parallel(_COLUMNS):
                out[batch, 0, head, column + c] = reading[c] * scale

    return program
