"""Random attention calls for cases and workloads. Memory that a call does not own is NaN."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileops_core.cases import Arguments, Inputs, Known
from tileops_core.spec import Spec

QKV = ("q", "k", "v")
LENGTHS = ("q_len", "kv_start", "kv_len")
MIXED_LENGTHS: dict[str, Any] = {
    "q_len": [150, 1, 129, 40],
    "kv_start": [0, 130, 7, 200],
    "kv_len": [300, 257, 140, 230],
}


def dense(
    batch: int,
    queries: int,
    keys: int,
    heads: tuple[int, int] = (2, 1),
    dim: int = 64,
    *,
    v_dim: int | None = None,
    sinks: bool = False,
    index_dtype: torch.dtype = torch.int32,
    **options: Any,
) -> Arguments:
    """Lengths are given as lists."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = {
            "q": make.randn(batch, queries, heads[0], dim),
            "k": make.randn(batch, keys, heads[1], dim),
            "v": make.randn(batch, keys, heads[1], v_dim or dim),
            "sinks": make.randn(heads[0], dtype=torch.float32) * 3 if sinks else None,
            **options,
        }
        for name in LENGTHS:
            if name in options:
                given[name] = make.lengths(options[name], index_dtype)
                for tensor in ("q",) if name == "q_len" else ("k", "v"):
                    rows = torch.arange(given[tensor].shape[1], device=make.device)
                    before = rows < given[name][:, None]
                    unused = before if name == "kv_start" else ~before
                    given[tensor].masked_fill_(unused[..., None, None], torch.nan)
        return given

    return arguments


def square(batch: int, length: int, heads: tuple[int, int], dim: int, **options: Any) -> Arguments:
    """Causal, unless the options say otherwise."""
    return dense(batch, length, length, heads, dim, **{"causal": True, **options})


def fused(make: Inputs) -> dict[str, Any]:
    """`q`, `k` and `v` as parts of one projection."""
    parts = make.randn(2, 70, 8, 64).split([4, 2, 2], dim=2)
    return {**dict(zip(QKV, parts, strict=True)), "causal": True}


def paged(
    unpaged: Arguments, page: int, reverse: bool = False, names: Sequence[str] = "kv"
) -> Arguments:
    """The same call on shuffled or reversed pages. An entry with no owned key is -1, and the
    pool's first and last pages belong to nobody."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = unpaged(make)
        batch, keys = given[names[0]].shape[:2]
        width = -(-keys // page)
        order = make.shuffled(batch * width, given["kv_len"].dtype)
        table = 1 + (order.sort(descending=True).values if reverse else order).view(batch, width)
        for name in names:
            margins = (0, 0) * (given[name].dim() - 2) + (0, width * page - keys)
            rows = F.pad(given[name], margins, value=torch.nan)
            given[name] = rows.new_full((batch * width + 2, page, *rows.shape[2:]), torch.nan)
            given[name][table] = rows.unflatten(1, (width, page))
        first_row = torch.arange(width, device=make.device) * page
        owned = first_row < given["kv_len"][:, None]
        if "kv_start" in given:
            owned &= first_row + page > given["kv_start"][:, None]
        return {**given, "block_table": table.where(owned, -1)}

    return arguments


def boundaries(*lengths: int) -> list[int]:
    return [0, *accumulate(lengths)]


def packed(
    cu_q: Sequence[int],
    cu_k: Sequence[int] | None = None,
    heads: tuple[int, int] = (2, 1),
    dim: int = 128,
    *,
    rows: tuple[int, int] | None = None,
    kv_len: Sequence[int] | None = None,
    index_dtype: torch.dtype = torch.int32,
    **options: Any,
) -> Arguments:
    """For `attention_varlen`. `rows` are the tokens of `q` and `k`, if not the last boundaries."""
    cu = {"q": cu_q, "k": cu_k or cu_q}

    def arguments(make: Inputs) -> dict[str, Any]:
        queries, keys = rows or (cu["q"][-1], cu["k"][-1])
        given = dense(1, queries, keys, heads, dim, **options)(make)
        for name in QKV:
            values, ends = given[name][0], [max(end, 0) for end in cu["q" if name == "q" else "k"]]
            values[: ends[0]] = values[ends[-1] :] = torch.nan
            if name != "q" and kv_len is not None:
                for (start, end), length in zip(pairwise(ends), kv_len, strict=True):
                    values[start + max(length, 0) : end] = torch.nan
            given[name] = values
        for side in cu:
            given[f"cu_seqlens_{side}"] = make.lengths(cu[side], index_dtype)
            longest = max((end - start for start, end in pairwise(cu[side])), default=0)
            given.setdefault(f"max_seqlen_{side}", longest)
        return {**given, "kv_len": None if kv_len is None else make.lengths(kv_len, index_dtype)}

    return arguments


def packed_on_pages(
    q_len: Sequence[int], kv_len: Sequence[int], keys: int, page: int, spare: int = 0, **sizes: Any
) -> Arguments:
    """For `attention_varlen` on a paged cache, with `spare` rows after the last sequence."""
    cu = boundaries(*q_len)
    cache = paged(dense(len(q_len), 0, keys, kv_len=kv_len, **sizes), page)

    def arguments(make: Inputs) -> dict[str, Any]:
        given = cache(make)
        q = make.randn(cu[-1] + spare, *given["q"].shape[2:])
        q[cu[-1] :] = torch.nan
        return {
            "max_seqlen_q": max(q_len),
            "max_seqlen_k": max(kv_len),
            **given,
            "q": q,
            "cu_seqlens_q": make.lengths(cu, given["kv_len"].dtype),
            "cu_seqlens_k": None,
        }

    return arguments


def replaced(base: Arguments, name: str, index: Any, values: Sequence[int]) -> Arguments:
    """The same call with some entries of one integer tensor changed."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = base(make)
        given[name][index] = make.lengths(values, given[name].dtype)
        return given

    return arguments


def for_backward(forward: Spec, base: Arguments, grad_lse: bool = False) -> Arguments:
    """The backward call that follows a forward one. `grad` is NaN wherever `q` is."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = base(make)
        wide = {
            n: x.double() if n in (*QKV, "kv", "sinks") else x for n, x in _present(given).items()
        }
        out, lse = forward.reference(**forward.named(*forward.split(wide)))
        return {
            **given,
            "grad": make.randn(*out.shape).masked_fill_(given["q"][..., :1].isnan(), torch.nan),
            "out": out.to(make.dtype),
            "lse": lse.float(),
            "grad_lse": make.randn(*lse.shape, dtype=torch.float32) if grad_lse else None,
        }

    return arguments


def _present(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def no_keys(sequence: int | slice, rows: slice) -> list[Known]:
    return [
        Known("out", 0.0, (sequence, rows)),
        Known("lse", -torch.inf, (sequence, slice(None), rows)),
    ]


def first_repeated(dim: int) -> Callable[[Tensor], Tensor]:
    """A view that repeats the first entry of a dimension, with a stride of 0."""

    def view(tensor: Tensor) -> Tensor:
        return tensor.narrow(dim, 0, 1).expand_as(tensor)

    return view
