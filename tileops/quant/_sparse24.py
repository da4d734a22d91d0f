"""Weights with 2:4 sparsity."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tileops_core.checks import FLOATS, check_axes, check_dtype
from tileops_core.specs.sparse24.packing import compress, expand

__all__ = ["Sparse24Weight"]


@dataclass(frozen=True, eq=False, repr=False)
class Sparse24Weight:
    """A matrix `[N, K]` with at most two non-zeros in every four along K, for `gemm_sparse24`.

    In a 16-bit dtype it takes 9/16 of the dense matrix's memory. Make one with `from_dense`, and
    save `to_dense()`: the layout of its tensors may change between versions.
    """

    _values: Tensor
    _positions: Tensor

    @classmethod
    def from_dense(cls, w: Tensor) -> "Sparse24Weight":
        """Compress a matrix that has already been pruned. It waits for the device.

        Raises:
            ValueError: if K is not a multiple of 4, or if a group `w[n, 4j:4j+4]` has more than
                two non-zeros. The message names the first such group.
        """
        if not isinstance(w, Tensor):
            raise TypeError(f"w must be a torch.Tensor, got {type(w).__name__}")
        if w.layout != torch.strided or w.is_nested:
            raise TypeError("w must be a dense tensor, got a sparse or nested one")
        check_dtype("w", w, FLOATS)
        check_axes("w", w, ("N", "K"))
        if w.shape[1] % 4:
            raise ValueError(f"w's K must be a multiple of 4 to be 2:4, got shape {list(w.shape)}")
        w = w.detach()
        if not w.is_meta:
            _check_pruned(w)
        return cls(*compress(w))

    def to_dense(self) -> Tensor:
        """The `[N, K]` matrix."""
        return expand(self._values, self._positions)

    def to(self, device: torch.device | str | int) -> "Sparse24Weight":
        """The same weight on that device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"to() needs a device, got {device}; convert before from_dense")
        return Sparse24Weight(self._values.to(device), self._positions.to(device))

    def _arguments(self) -> dict[str, Tensor]:
        """The weight as the spec takes it."""
        return {"values": self._values, "positions": self._positions}

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._values.shape[0], 2 * self._values.shape[1]))

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    def __repr__(self) -> str:
        return f"Sparse24Weight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def _check_pruned(w: Tensor) -> None:
    counts = (w != 0).unflatten(1, (w.shape[1] // 4, 4)).sum(2, dtype=torch.uint8)
    crowded = counts > 2
    if crowded.any():
        row, group = divmod(int(crowded.byte().argmax()), crowded.shape[1])
        raise ValueError(
            f"w must be 2:4, with at most 2 non-zeros in every 4 along K, but "
            f"w[{row}, {4 * group}:{4 * group + 4}] has {int(counts[row, group])}; "
            f"{int(crowded.count_nonzero())} of its {crowded.numel()} groups have too many"
        )
