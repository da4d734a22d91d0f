"""How the tokens that an attention layer is given divide into sequences."""

import math
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tileops.functional import attention, attention_varlen
from tileops.layers._sizes import check_tensor
from tileops.layers._step import Step
from tileops_core.bounds import Bound, ascending, assert_on_device, raise_if_outside
from tileops_core.checks import INDICES, check_dtype
from tileops_core.plan import is_capturing
from tileops_core.registry import device_of
from tileops_core.specs.attention.rules import check_lengths


class Sequences(NamedTuple):
    """Rows of a batch, padded or not, or sequences packed end to end."""

    kv_start: Tensor | None
    kv_len: Tensor | None
    cu_seqlens: Tensor | None

    def check(self, x: Tensor, hidden_size: int, cache: Step | None) -> None:
        check_tensor("x", x)
        for name, given in zip(("kv_start", "kv_len", "cu_seqlens"), self, strict=True):
            if given is not None:
                check_tensor(name, given)
        padded = self.kv_start is not None or self.kv_len is not None
        packed = self.cu_seqlens is not None
        if (cache is not None) + padded + packed > 1:
            raise ValueError("give only one of cache, cu_seqlens, and kv_start or kv_len")
        flat = x.dim() == 2 and (packed or cache is not None)
        if not (flat or x.dim() == 3) or x.shape[-1] != hidden_size:
            raise ValueError(
                f"x must be [batch, sequence, {hidden_size}], or with cache or cu_seqlens "
                f"[token, {hidden_size}], got shape {list(x.shape)}"
            )
        check_lengths(x.shape[0], kv_start=self.kv_start, kv_len=self.kv_len)
        if self.cu_seqlens is not None:
            check_dtype("cu_seqlens", self.cu_seqlens, INDICES)
            if self.cu_seqlens.dim() != 1 or self.cu_seqlens.shape[0] == 0:
                shape = list(self.cu_seqlens.shape)
                raise ValueError(f"cu_seqlens must be [batch + 1], got shape {shape}")

    def positions(self, x: Tensor, cache: Step | None) -> Tensor:
        """Scores depend only on distances, so padded and packed sequences need not start at 0."""
        if cache is not None:
            return cache._places.positions.view(x.shape[:-1])
        if self.cu_seqlens is not None:
            return torch.arange(x.numel() // x.shape[-1], device=x.device).view(x.shape[:-1])
        return torch.arange(x.shape[1], device=x.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        start, end, cu = self
        if any(given is not None for given in self) and _can_read(q):
            raise_if_outside(self._ranges(q.shape[:-2]))  # The ops would name other arguments.
        out: Tensor
        if cu is None:
            out = attention(q, k, v, q_len=end, kv_start=start, kv_len=end, **options)
        else:
            q, k, v = q.flatten(0, -3), k.flatten(0, -3), v.flatten(0, -3)
            out = attention_varlen(q, k, v, cu, cu, q.shape[0], q.shape[0], **options)
        return out

    def causal_bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """With `x`'s tokens flattened, the first that each sees and the one after its last."""
        if _can_read(x):  # No op sees these tensors, so none would check them.
            raise_if_outside(self._ranges(x.shape[:-1]))
        else:
            assert_on_device("layers.DeepSeekSparseAttention", self._ranges(x.shape[:-1]))
        token = torch.arange(x.numel() // x.shape[-1], device=x.device)
        if self.cu_seqlens is not None:
            cu = self.cu_seqlens.long().contiguous()
            start = cu[(torch.searchsorted(cu, token, right=True) - 1).clamp_min(0)]
            return start.int(), (token + 1).where(token < cu[-1], 0).int()
        token = token.view(x.shape[:2])
        start, end = token[:, :1].expand_as(token), token + 1
        if self.kv_len is not None:
            end = end.where(token - start < self.kv_len[:, None], 0)
        if self.kv_start is not None:
            start = start + self.kv_start[:, None]
        return start.flatten().int(), end.flatten().int()

    def _ranges(self, tokens: torch.Size) -> list[Bound]:
        """For tokens of shape `[B, S]` or `[T]`."""
        if self.cu_seqlens is not None:
            return [ascending("cu_seqlens", self.cu_seqlens, math.prod(tokens))]
        given = {"kv_start": self.kv_start, "kv_len": self.kv_len}
        return [Bound(name, values, 0, tokens[1]) for name, values in given.items()]


def _can_read(x: Tensor) -> bool:
    """Whether the host reads values on `x`'s device: where that cannot assert, or on request."""
    if is_compiling() or is_in_torch_dispatch_mode() or x.is_meta:
        return False
    wanted = os.environ.get("TILEOPS_CHECK") == "1" or not device_of(x.device).has.assertions
    return wanted and not is_capturing(x.device)
