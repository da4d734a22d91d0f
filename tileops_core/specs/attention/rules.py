"""What makes an attention call valid, whether dense, packed or paged."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import (
    FLOATS,
    FP8,
    INDICES,
    check_axes,
    check_dtype,
    check_flag,
    check_number,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Output

MAX_HEAD_DIM = 512
USUAL_HEAD_DIM = 256
"""The limit of ops other than `attention` and `attention_varlen`, and of the first release."""
SCALES = ("q_scale", "k_scale", "v_scale")
DENSE = ("batch", "sequence", "head", "channel")
PACKED = ("token", "head", "channel")
_PAGED = ("page", "row", "head", "channel")


def check_tensors(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, axes: tuple[str, ...], paged: bool
) -> None:
    check_dtype("q", q, (*FLOATS, FP8))
    if k.dtype != FP8:
        check_same_dtype("k", k, "q", q)
    check_same_dtype("v", v, "k" if k.dtype == FP8 else "q", k)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_axes(name, tensor, _PAGED if paged and name != "q" else axes)
        check_head_size(f"{name}'s", tensor.shape[-1], step=1)
    if axes == DENSE and not paged:
        check_shape("k", k, (q.shape[0], *k.shape[1:3], q.shape[3]), "q's batch and head size")
    check_shape("k", k, (*k.shape[:-1], q.shape[-1]), "q's head size")
    check_shape("v", v, (*k.shape[:-1], v.shape[-1]), "k's rows and heads")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2] != 0:
        raise ValueError(
            f"q's head count must be a multiple of k's, got {q.shape[-2]} and {k.shape[-2]}; "
            f"the layout is [{', '.join(axes)}]"
        )
    if sinks is not None:
        check_dtype("sinks", sinks, (result_dtype(q), torch.float32))
        check_shape("sinks", sinks, (q.shape[-2],), "one for each query head")


def result_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == FP8 else q.dtype


def check_scales(batch: int, kv_heads: int, **given: tuple[Tensor, Tensor | None]) -> None:
    """Each is a tensor and its scale."""
    for name, (tensor, scale) in given.items():
        if scale is None:
            continue
        if tensor.dtype != FP8:
            raise ValueError(f"{name}_scale is for a {name} of {FP8}, got one of {tensor.dtype}")
        check_dtype(f"{name}_scale", scale, (torch.float32,))
        if tuple(scale.shape) not in ((), (1,), (kv_heads,), (batch, kv_heads)):
            raise ValueError(
                f"{name}_scale must be a scalar, [{kv_heads}] (one for each key head) or "
                f"[{batch}, {kv_heads}] (and each sequence), got shape {list(scale.shape)}"
            )


def check_bias(bias: Tensor | None, q: Tensor, keys: int) -> None:
    if bias is None:
        return
    check_dtype("bias", bias, (torch.bool, *FLOATS))
    whole = (q.shape[0], q.shape[2], q.shape[1], keys)
    pairs = zip(reversed(bias.shape), reversed(whole), strict=False)
    if bias.dim() > 4 or any(size != needed and size != 1 for size, needed in pairs):
        raise ValueError(
            f"bias must broadcast to {list(whole)} (batch, head, query, key), "
            f"got shape {list(bias.shape)}"
        )


def check_head_size(whose: str, size: int, step: int = 8, most: int = MAX_HEAD_DIM) -> None:
    if size % step != 0 or not 0 < size <= most:
        kind = f"a multiple of {step}" if step > 1 else "from 1"
        raise ValueError(f"{whose} head size must be {kind} up to {most}, got {size}")


def wide_heads(tensors: Mapping[str, Any]) -> str | None:
    """For `Spec.added_form`."""
    is_wide = max(tensors[name].shape[-1] for name in "qv") > USUAL_HEAD_DIM
    return f"heads over {USUAL_HEAD_DIM}" if is_wide else None


def check_lengths(batch: int, **given: Tensor | None) -> None:
    for name, lengths in given.items():
        if lengths is not None:
            check_dtype(name, lengths, INDICES)
            check_shape(name, lengths, (batch,), "one for each sequence")


def check_block_table(block_table: Tensor | None, kv_len: Tensor | None, batch: int) -> None:
    if block_table is None:
        return
    check_dtype("block_table", block_table, INDICES)
    if block_table.dim() != 2 or block_table.shape[0] != batch:
        raise ValueError(
            f"block_table must have shape [{batch}, max_pages] (a row for each sequence), "
            f"got {list(block_table.shape)}"
        )
    if kv_len is None:
        raise ValueError("kv_len is required with block_table, got None")


def check_options(
    causal: bool, scale: float | None, window: object, softcap: float | None, deterministic: bool
) -> None:
    check_flag("causal", causal)
    check_flag("deterministic", deterministic)
    if scale is not None:
        check_number("scale", scale)
    if softcap is not None:
        check_number("softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"softcap must be above 0, or None for no cap, got {softcap}")
    if window is not None:
        sides = window if isinstance(window, tuple | list) else ()
        if len(sides) != 2 or not all(isinstance(side, int) for side in sides):
            raise TypeError(f"window must be a pair of ints (left, right), got {window!r}")
        if min(sides) < -1:
            raise ValueError(f"window's sides must be at least 0, or -1 for no limit, got {window}")


def lse_shape(q: Tensor) -> tuple[int, ...]:
    return (*q.shape[:-3], q.shape[-2], q.shape[-3])


def forward_outputs(q: Tensor, v: Tensor) -> tuple[Output, ...]:
    out = Output((*q.shape[:-1], v.shape[-1]), result_dtype(q))
    return out, Output(lse_shape(q), torch.float32)


def check_like(output: Output, meaning: str, **given: Tensor | None) -> None:
    for name, tensor in given.items():
        if tensor is not None:
            check_dtype(name, tensor, (output.dtype,))
            check_shape(name, tensor, tuple(output.shape), meaning)


def backward_outputs(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Output, ...]:
    check_dtype("k", k, FLOATS)
    dsinks = Output((0,), q.dtype) if sinks is None else Output(sinks.shape, sinks.dtype)
    return *(Output(t.shape, t.dtype) for t in (q, k, v)), dsinks


def reached_pages(pool: Tensor, block_table: Tensor, first: Tensor | int, end: Tensor) -> Bound:
    """The entries that hold the keys `first <= j < end` name pages of the pool. The others may
    be anything."""
    pages, page = pool.shape[:2]
    start = torch.arange(block_table.shape[1], device=pool.device) * page
    lowest = first if isinstance(first, int) else first[:, None]
    reached = start.clamp(min=lowest) < (start + page).clamp(max=end[:, None])
    return Bound("block_table", block_table, 0, pages - 1, reached)


def first_key_seen(kv_len: Tensor, queries: Tensor, window: tuple[int, int] | None) -> Tensor:
    """For sequences with so many queries. One that has none sees no key before its end."""
    behind = -1 if window is None else min(window[0], 2**32)
    first = torch.zeros_like(kv_len) if behind < 0 else kv_len.long() - queries - behind
    return first.where(queries > 0, kv_len)
