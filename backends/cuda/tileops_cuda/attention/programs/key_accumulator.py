"""The float32 sums of `dk` and `dv`, where several blocks share a tile of keys.

The accumulator is `[head, slot, key, channel]`, with `dv`'s channels after `dk`'s.
"""

import tilelang.language as T

from tileops_cuda.attention.programs.backward_walk import Work
from tileops_portable.attention.programs.sequences import KEYS, Sequences
from tileops_portable.language import Buffer, Expr, assume_aligned, copy_layout, divide, opaque

# Of each block that clears or reads the sums. There are few tiles, so each takes several.
_ROWS = 32


@T.macro
def clear(sums: Buffer) -> None:
    key_heads, key_slots, keys, _ = sums.shape
    with T.Kernel(key_heads * key_slots, keys // _ROWS, threads=256) as (item, part):
        assume_aligned(sums)
        head = divide(item, key_slots)
        T.clear(sums[head, opaque(item - head * key_slots), part * _ROWS : (part + 1) * _ROWS, :])


@T.macro
def add_both(work: Work, k_sums: Buffer, v_sums: Buffer, sums: Buffer) -> None:
    if work.steps > 0:
        _add(k_sums, sums, work.kv_head, work.slot, 0)
        _add(v_sums, sums, work.kv_head, work.slot, int(k_sums.shape[1]))


@T.macro
def _add(values: Buffer, sums: Buffer, head: Expr, slot: Expr, column: int) -> None:
    for j, d in T.Parallel(*values.shape):
        T.atomic_add(sums[head, slot, j, column + d], values[j, d])


@T.macro
def write(sequences: Sequences, sums: Buffer, dk: Buffer, dv: Buffer, width: int) -> None:
    key_heads, key_slots, keys, both = sums.shape
    with T.Kernel(key_heads * key_slots, keys // _ROWS, threads=128) as (item, part):
        assume_aligned(sums, dk, dv)
        head = divide(item, key_slots)
        slot = opaque(item - head * key_slots)
        span, key = sequences.find(KEYS, int(keys), slot)
        row = opaque(key + part * _ROWS)
        source, corner = (head, slot, part * _ROWS), (span.batch, row, head)
        _write_rows(sums, (*source, 0), dk, corner, span.keys.limit, width)
        _write_rows(sums, (*source, width), dv, corner, span.keys.limit, int(both) - width)


@T.macro
def _write_rows(
    sums: Buffer,
    source: tuple[Expr, ...],
    tensor: Buffer,
    corner: tuple[Expr, ...],
    limit: Expr,
    width: int,
) -> None:
    values = T.alloc_fragment((_ROWS, width), "float32")
    T.annotate_layout({values: copy_layout(values.shape)})
    for j, d in T.Parallel(_ROWS, width):
        values[j, d] = sums[source[0], source[1], source[2] + j, source[3] + d]
    for j, d in T.Parallel(_ROWS, width):
        if corner[1] + j < limit:
            tensor[corner[0], corner[1] + j, corner[2], d] = values[j, d]
