"""Random calls for cases and workloads."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileops_core.cases import Arguments, Inputs


def recurrent(
    batch: int,
    length: int,
    heads: int = 2,
    dim: int = 64,
    v_dim: int | None = None,
    *,
    delta: bool = False,
    decay: float | None = 0.05,
    state: bool = True,
    narrow_gates: bool = False,
    group: int = 1,
    channels: bool = False,
    lengths: Sequence[int] = (),
    **options: Any,
) -> Arguments:
    """`decay` is the typical size of `log_decay`. The delta rule gets keys of length 1, without
    which its state may grow without bound. `group` value heads share each of the `heads`, and
    `lengths` are those of packed sequences."""

    def arguments(make: Inputs) -> dict[str, Any]:
        rows, gates = (batch, length, heads * group), make.dtype if narrow_gates else torch.float32
        given = {
            "q": make.randn(batch, length, heads, dim),
            "k": make.randn(batch, length, heads, dim),
            "v": make.randn(*rows, v_dim or dim),
        }
        if decay is not None:
            given["log_decay"] = -decay * make.randn(*rows, *[dim] * channels, dtype=gates).abs()
        if delta:
            if not options.get("normalize_qk"):
                given["k"] = F.normalize(given["k"], dim=-1)
            given["beta"] = make.randn(*rows, dtype=gates).sigmoid()
        if state:
            given["state"] = make.randn(
                len(lengths) or batch, rows[2], dim, v_dim or dim, dtype=torch.float32
            )
        if lengths:
            given["cu_seqlens"] = make.lengths([0, *accumulate(lengths)])
        return given | options

    return arguments


def edited(base: Arguments, name: str, index: Any, value: float | list[int]) -> Arguments:
    """The same call with some entries of one tensor changed."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = base(make)
        given[name][index] = given[name].new_tensor(value)
        return given

    return arguments


def selected(
    batch: int,
    queries: int,
    keys: int,
    count: int,
    block_size: int,
    heads: tuple[int, int] = (16, 1),
    dim: int = 64,
    v_dim: int | None = None,
    *,
    index_dtype: torch.dtype = torch.int32,
    edit: Callable[[Tensor], None] | None = None,
    **options: Any,
) -> Arguments:
    """Each query selects its own block and random earlier ones, with -1 where there are too few.
    A block that no query selects is NaN."""

    def arguments(make: Inputs) -> dict[str, Any]:
        blocks = -(-keys // block_size)
        own = torch.arange(keys - queries, keys, device=make.device)[:, None, None] // block_size
        block = torch.arange(max(blocks, count), device=make.device)
        merit = make.randn(batch, queries, heads[1], len(block), dtype=torch.float32)
        best = merit.masked_fill(block == own, 99).masked_fill(block > own, -torch.inf).topk(count)
        indices = best.indices.where(best.values.isfinite(), -1).to(index_dtype)
        if edit is not None:
            edit(indices)
        named = indices.long().where((indices >= 0) & (indices < blocks), blocks)
        unused = torch.ones(batch, blocks + 1, heads[1], dtype=torch.bool, device=make.device)
        unused.scatter_(1, named.transpose(2, 3).flatten(1, 2), False)
        poison = unused[:, torch.arange(keys, device=make.device) // block_size, :, None]
        return {
            "q": make.randn(batch, queries, heads[0], dim),
            "k": make.randn(batch, keys, heads[1], dim).masked_fill_(poison, torch.nan),
            "v": make.randn(batch, keys, heads[1], v_dim or dim).masked_fill_(poison, torch.nan),
            "block_indices": indices,
            "block_size": block_size,
            **options,
        }

    return arguments
