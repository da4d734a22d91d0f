"""Random MLA and DSA calls for cases and workloads. Memory that a call does not own is NaN."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import Arguments, Inputs
from tileops_core.checks import FP8
from tileops_core.specs.attention.inputs import paged
from tileops_core.specs.latent.packing import packed

DEEPSEEK, SMALL = (576, 512), (48, 32)
"""Widths, each with its `v_dim`."""


def decode(
    queries: int,
    kv_len: Sequence[int],
    heads: int = 16,
    page: int | None = 64,
    widths: tuple[int, int] = DEEPSEEK,
    *,
    keys: int = 0,
    reverse: bool = False,
    index_dtype: torch.dtype = torch.int32,
    **options: Any,
) -> Arguments:
    """For `mla_decode`, on pages unless `page` is None. `keys` is each sequence's room."""
    width, v_dim = widths

    def arguments(make: Inputs) -> dict[str, Any]:
        lengths = make.lengths(kv_len, index_dtype)
        cache = make.randn(len(kv_len), keys or max(kv_len), width)
        unowned = torch.arange(cache.shape[1], device=make.device) >= lengths[:, None]
        return {
            "q": make.randn(len(kv_len), queries, heads, width),
            "cache": cache.masked_fill_(unowned[..., None], torch.nan),
            "kv_len": lengths,
            "scale": 2 * width**-0.5,  # Sharp enough that one wrong key shows.
            "v_dim": v_dim,
            **options,
        }

    return arguments if page is None else paged(arguments, page, reverse, ["cache"])


def sparse(
    tokens: int,
    rows: int,
    k: int,
    heads: int = 16,
    widths: tuple[int, int] = DEEPSEEK,
    *,
    holes: bool = True,
    pack: bool = False,
    edit: Callable[[Tensor], None] | None = None,
    index_dtype: torch.dtype = torch.int32,
    **options: Any,
) -> Arguments:
    """For `sparse_mla`. No token selects the first row or the last.

    With `holes`, about a sixth of the indices are -1. `edit` changes the indices in place.
    """
    width, v_dim = widths

    def arguments(make: Inputs) -> dict[str, Any]:
        draws = make.randn(tokens, max(rows - 2, k), dtype=torch.float32)
        indices = 1 + draws.topk(k).indices.to(index_dtype)
        indices[indices >= rows - 1] = -1
        if holes:
            indices[make.randn(tokens, k, dtype=torch.float32) > 1] = -1
        if edit is not None:
            edit(indices)
        unselected = torch.ones(rows + 1, dtype=torch.bool, device=make.device)
        unselected[indices.where((indices >= 0) & (indices < rows), rows)] = False
        kv = make.randn(rows, width)
        if pack:  # A scale that is applied to the wrong channels must show.
            kv[:, 128:256] *= 0.3
            kv[:, 384:512] *= 1.7
            kv = packed(kv)
        return {
            "q": make.randn(tokens, heads, width),
            "kv": kv.masked_fill_(unselected[:rows, None], 255 if pack else torch.nan),
            "indices": indices,
            "scale": 2 * width**-0.5,
            "v_dim": v_dim,
            **options,
        }

    return arguments


def indexer(
    start: Sequence[int],
    end: Sequence[int],
    keys: int,
    heads: int = 64,
    dim: int = 128,
    *,
    page: int | None = None,
    fp8: bool = False,
    index_dtype: torch.dtype = torch.int32,
) -> Arguments:
    """For `index_scores`. On pages, each token has its own sequence. FP8 keys have scales."""
    tokens = len(end)

    def bounded(make: Inputs) -> dict[str, Any]:
        first, last = (make.lengths(bound, index_dtype) for bound in (start, end))
        key = torch.arange(keys, device=make.device)
        unowned = (key < first[:, None]) | (key >= last[:, None])
        unowned = unowned if page else unowned.all(0)
        scales = make.randn(*unowned.shape, dtype=torch.float32).abs() + 0.3
        return {
            "k": make.randn(*unowned.shape, dim).masked_fill_(unowned[..., None], torch.nan),
            "k_scale": scales.masked_fill_(unowned, torch.nan),
            "kv_start": first,
            "kv_len": last,
        }

    def arguments(make: Inputs) -> dict[str, Any]:
        given = (paged(bounded, page, names=["k", "k_scale"]) if page else bounded)(make)
        dtype = FP8 if fp8 else make.dtype
        return {
            "q": make.randn(tokens, heads, dim).to(dtype),
            "k": given["k"].to(dtype),
            "weights": make.randn(tokens, heads, dtype=torch.float32),
            "start": given["kv_start"],
            "end": given["kv_len"],
            "k_scale": given["k_scale"] if fp8 else None,
            "block_table": given.get("block_table"),
        }

    return arguments


def causal_indexer(tokens: int, keys: int, heads: int = 64, **sizes: Any) -> Arguments:
    """The tokens are the last of one sequence."""
    return indexer([0] * tokens, range(keys - tokens + 1, keys + 1), keys, heads, **sizes)


def uneven(count: int, longest: int) -> list[int]:
    """Lengths from 0 to `longest`, most of them short, in no order."""
    return [round(longest * (37 * index % count / (count - 1)) ** 3) for index in range(count)]


def with_values(base: Arguments, **values: float) -> Arguments:
    """The same call with the named tensors constant, apart from their poison."""

    def filled(tensor: Tensor, value: float) -> Tensor:
        return (tensor.double() * 0 + value).to(tensor.dtype)

    return lambda make: {
        n: filled(x, values[n]) if n in values else x for n, x in base(make).items()
    }
