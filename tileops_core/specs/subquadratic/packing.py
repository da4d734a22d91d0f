"""Sequences that lie end to end in one row of a batch, between the entries of `cu_seqlens`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tileops_core.bounds import Bound, ascending
from tileops_core.checks import INDICES, check_axes, check_dtype


def count_sequences(name: str, x: Tensor, cu_seqlens: Tensor | None) -> int:
    if cu_seqlens is None:
        return x.shape[0]
    check_dtype("cu_seqlens", cu_seqlens, INDICES)
    check_axes("cu_seqlens", cu_seqlens, ("sequences + 1",))
    if x.shape[0] != 1:
        raise ValueError(f"{name} must have a batch of 1 with cu_seqlens, got {x.shape[0]}")
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must have at least 2 entries, got {cu_seqlens.shape[0]}")
    return cu_seqlens.shape[0] - 1


def edge_bounds(cu_seqlens: Tensor | None, total: int) -> Iterable[Bound]:
    if cu_seqlens is not None:
        places = torch.arange(len(cu_seqlens), device=cu_seqlens.device)
        yield ascending("cu_seqlens", cu_seqlens, total)
        yield Bound("cu_seqlens", cu_seqlens, 0, 0, places == 0)
        yield Bound("cu_seqlens", cu_seqlens, total, total, places == len(cu_seqlens) - 1)


def lengths_of(cu_seqlens: Tensor, total: int) -> list[int]:
    """They add up to the total, whatever it holds. It waits for the device, if there are tokens."""
    if not total:
        return [0] * (len(cu_seqlens) - 1)
    inner = cu_seqlens[1:-1].clamp(0, total).cummax(0).values.tolist()
    return [end - start for start, end in zip([0, *inner], [*inner, total], strict=True)]
