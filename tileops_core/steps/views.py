"""Tensors that a launch will have, described before any of them exists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Role = Literal["input", "output", "scratch"]


class Base(NamedTuple):
    """A whole tensor."""

    role: Role
    name: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class View:
    """A part of an input, an output or scratch. Its methods mean what a tensor's do."""

    base: Base
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True
    """Whether its first element lies on a 16-byte boundary."""
    offset: int = 0
    """In bytes, from the base's first element."""

    @classmethod
    def of(cls, base: Base, aligned: bool = True) -> "View":
        return cls(base, base.shape, base.stride, base.dtype, aligned)

    @property
    def is_whole(self) -> bool:
        return (self.shape, self.stride, self.dtype) == self.base[2:] and not self.offset

    def __getitem__(self, index: Any) -> "View":
        return self._changed(lambda tensor: tensor[index])

    @property
    def mT(self) -> "View":  # noqa: N802
        return self.movedim(-2, -1)

    def movedim(self, source: int, destination: int) -> "View":
        return self._changed(lambda tensor: tensor.movedim(source, destination))

    def expand(self, shape: Sequence[int]) -> "View":
        return self._changed(lambda tensor: tensor.expand(shape))

    def view(self, form: Sequence[int] | torch.dtype) -> "View":
        return self if form == self.shape else self._changed(lambda tensor: tensor.view(form))

    def as_strided(self, shape: Sequence[int], stride: Sequence[int]) -> "View":
        return View(self.base, tuple(shape), tuple(stride), self.dtype, self.aligned, self.offset)

    def in_place(self, shape: Sequence[int]) -> "View | None":
        """As `view`, but None if the strides do not allow it."""
        try:
            return self.view(shape)
        except RuntimeError:
            return None

    def in_rows(self, shape: Sequence[int], align: int = 1) -> "View | None":
        """As `shape`, with unit-stride rows that start and end on multiples of `align` elements.
        None if that needs a copy."""
        seen = self.in_place(shape) if self.aligned and shape[-1] % align == 0 else None
        if seen is None:
            return None
        *outer, last = seen.stride
        # A dimension of size 1 may carry any stride, but the hardware still checks it.
        outer = [
            shape[-1] if size == 1 and (step == 0 or step % align) else step
            for size, step in zip(shape, outer, strict=False)
        ]
        # TMA refuses a stride of 0, so an expanded tensor is copied.
        if (last == 1 or shape[-1] == 1) and all(step > 0 and step % align == 0 for step in outer):
            return seen.as_strided(shape, (*outer, 1))
        return None

    def _changed(self, change: Callable[[Tensor], Tensor]) -> "View":
        seen = change(torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta"))
        moved = int(seen.storage_offset()) * seen.element_size()
        aligned, offset = self.aligned and moved % 16 == 0, self.offset + moved
        return View(self.base, tuple(seen.shape), seen.stride(), seen.dtype, aligned, offset)
