"""Where the new tokens of `flash_attn_with_kvcache` go, worked out on the device."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from tileops.functional import rope, write_cache_
from tileops_core.checks import check_axes, check_shape
from tileops_core.specs.attention.rules import DENSE, PACKED


class NewTokens(NamedTuple):
    """The tensors have an entry for each token, as `[B, S]` or as `[T]`."""

    sequence: Tensor
    offset: Tensor
    """Among its sequence's new tokens. It is -1 for a packed row outside every sequence."""
    counts: Tensor | int

    @classmethod
    def of(cls, x: Tensor, cu_seqlens: Tensor | None, batch: int) -> Self:
        check_axes("k", x, DENSE if cu_seqlens is None else PACKED)
        if cu_seqlens is None:
            check_shape("k", x, (batch, *x.shape[1:]), "q's batch")
            sequence, offset = (torch.arange(size, device=x.device) for size in x.shape[:2])
            return cls(sequence[:, None], offset.expand(x.shape[:2]), x.shape[1])
        check_shape("cu_seqlens_k_new", cu_seqlens, (batch + 1,), "as cu_seqlens_q")
        token = torch.arange(x.shape[0], device=x.device)
        found = torch.searchsorted(cu_seqlens.contiguous(), token, right=True) - 1
        sequence = found.clamp(0, batch - 1)
        offset = (token - cu_seqlens[sequence]).where(found == sequence, -1)
        return cls(sequence, offset, cu_seqlens.diff())

    def rotate(
        self, x: Tensor, start: Tensor, cos: Tensor, sin: Tensor, pairs: bool, moving: bool = True
    ) -> Tensor:
        """Unless `moving`, all of a sequence's tokens stand at its `start`."""
        position = start[self.sequence] + self.offset.clamp(min=0) * moving
        return rope(x, cos[position], sin[position], interleaved=pairs)

    def slots(self, lengths: Tensor, table: Tensor, page: int) -> Tensor:
        """A token past its sequence's room is stored nowhere. Attention then refuses the length."""
        position = lengths[self.sequence] + self.offset
        inside = position.clamp(0, table.shape[1] * page - 1)
        slots = table[self.sequence, inside // page].long() * page + inside % page
        return slots.where((position == inside) & (self.offset >= 0), -1).flatten()

    @staticmethod
    def store(cache: Tensor, values: Tensor, slots: Tensor, scale: Tensor | None) -> None:
        codes = values.dtype == cache.dtype
        write_cache_(cache, values.detach().flatten(0, -3), slots, scale=None if codes else scale)
