"""The index tensors that tell kernels where a step's tokens are."""

import sys
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tileops.layers._allocator import Allocator, Holding


class Span(NamedTuple):
    """One sequence's new tokens in a step."""

    row: int
    """The sequence's place among the step's."""
    token: int
    """The first token's place among the step's."""
    start: int
    """The first token's place in the sequence."""
    count: int  # type: ignore[assignment]


@dataclass(eq=False)
class Places:
    """All int32. `Step` describes the public ones."""

    slots: Tensor
    positions: Tensor
    seen: Tensor
    """`[T]`, how many of its sequence's tokens each token may read."""
    cu_seqlens: Tensor
    kv_len: Tensor
    block_table: Tensor

    @classmethod
    def of(
        cls,
        allocator: Allocator,
        holdings: Sequence[Holding],
        spans: Collection[Span],
        max_length: int,
        device: torch.device,
    ) -> Self:
        size = allocator.page_size
        slots: list[int] = []
        positions: list[int] = []
        for holding, (_, _, start, count) in zip(holdings, spans, strict=True):
            for position in range(start, start + count):
                slots.append(holding.pages[position // size] * size + position % size)
                positions.append(position)
        on_device = _indices(positions).to(device)
        # `torch.compile` would make a graph of its own for a width of 1.
        width = max(allocator.pages_for(max_length), 2)
        places = cls(
            slots=_indices(slots).to(device),
            positions=on_device,
            seen=on_device + 1,
            cu_seqlens=_indices([span.token for span in spans] + [len(slots)]).to(device),
            kv_len=_indices([holding.length for holding in holdings]).to(device),
            block_table=_block_table(holdings, width, device),
        )
        # Or each size would cost a graph when it first changes. The import is slow, and
        # `torch.compile` has done it for those who need it.
        if "torch._dynamo" in sys.modules:
            for tensor in vars(places).values():
                torch._dynamo.maybe_mark_dynamic(tensor, [*range(tensor.dim())])
        return places

    @property
    def tokens(self) -> int:
        return self.slots.shape[0]

    @property
    def batch(self) -> int:
        return self.kv_len.shape[0]

    def copy_(self, other: Self) -> None:
        for name, tensor in vars(self).items():
            tensor.copy_(getattr(other, name))

    def revoke(self, spans: Collection[Span]) -> None:
        """Make these sequences' tokens write nothing and read nothing."""
        device = self.slots.device
        ranges = (range(span.token, span.token + span.count) for span in spans)
        tokens = _indices(chain(*ranges)).to(device, torch.long)
        self.slots.index_fill_(0, tokens, -1)
        self.seen.index_fill_(0, tokens, 0)
        self.kv_len.index_fill_(0, _indices(span.row for span in spans).to(device, torch.long), 0)


def _block_table(holdings: Sequence[Holding], width: int, device: torch.device) -> Tensor:
    """The host sends only the pages that are held; the device fills in the rest."""
    pages = array("i")
    for holding in holdings:
        pages += holding.pages
    table = torch.full((len(holdings), width), -1, dtype=torch.int32, device=device)
    counts = _indices([len(holding.pages) for holding in holdings]).long()
    row_starts = torch.arange(len(holdings), device="cpu") * width
    shifts = (row_starts - counts.cumsum(0) + counts).repeat_interleave(counts)
    entries = shifts + torch.arange(len(pages), device="cpu")
    table.view(-1).index_copy_(0, entries.to(device), _indices(pages).to(device))
    return table


def _indices(values: Iterable[int]) -> Tensor:
    """On the CPU. Several times quicker than `torch.tensor` of a list."""
    held = array("i", values)
    if not held:
        return torch.empty(0, dtype=torch.int32, device="cpu")
    return torch.frombuffer(held, dtype=torch.int32).clone()  # Into aligned memory.
