"""Weights of four bits each."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from tileops_core.checks import FLOATS, INDICES, check_axes, check_dtype, check_flag, check_shape
from tileops_core.specs.int4 import packing

__all__ = ["Int4Weight"]

# AWQ's nibbles hold columns 0, 2, 4, 6, 1, 3, 5 and 7. This is each column's nibble.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class Int4Weight:
    """An `[N, K]` matrix for `gemm_int4`, whose elements are `(code - zero) * scale`.

    Each row has a scale and a zero point for every group of columns. Make one with `quantize`,
    `from_gptq` or `from_awq`.
    """

    def __init__(self, codes: Tensor, scales: Tensor, order: Tensor | None, layout: Tensor) -> None:
        # `layout` has no elements. Its shape, `[version, N, K, group_size, 0]`, puts those
        # numbers in a state dict, and is read without waiting for the device.
        self._layout = layout
        self._codes, self._scales, self._order = codes, scales, order
        _, self._n, self._k, self._group_size, _ = layout.shape

    @classmethod
    def quantize(cls, w: Tensor, group_size: int = 128) -> Self:
        """Round `w [N, K]` to the nearest of 16 even steps over each group's range.

        A group that holds a NaN or an infinity becomes NaN.

        Args:
            group_size: a multiple of 16, or -1 for one group in each row. The last group may
                be shorter.
        """
        check_tensors(w=w)
        check_dtype("w", w, FLOATS)
        check_axes("w", w, ("N", "K"))
        n, k = w.shape
        group_size = columns_in_group(group_size, k)
        padded = torch.nn.functional.pad(w.detach().float(), (0, -k % group_size))
        groups = padded.reshape(n, padded.shape[1] // group_size, group_size)
        # The range takes in 0, so that the zero point is a code.
        low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
        scales = packing.storable((high / 15 - low / 15).clamp(min=torch.finfo(torch.float32).tiny))
        scales = scales.where(scales.isfinite(), torch.nan)
        zeros = (-low / scales).round().nan_to_num().clamp(0, 15)
        values = (groups / scales).round_().add_(zeros).nan_to_num_().clamp_(0, 15)
        values = values.to(torch.uint8).flatten(1)[:, :k]
        return cls._pack(values, scales[..., 0].T, zeros[..., 0].T, None, group_size, w.dtype)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        version: int,
        group_size: int | None = None,
        carry: bool = True,
    ) -> Self:
        """Read a GPTQ checkpoint's tensors.

        Args:
            qweight: int32 `[K / 8, N]`.
            qzeros: int32 `[groups, N / 8]`.
            scales: `[groups, N]`.
            g_idx: `[K]`, each column's group. All groups but the last must be of one size.
            version: 1 for the checkpoint format `gptq`, which stores `zero - 1`, or 2 for
                `gptq_v2`.
            group_size: the configuration's. Without it or `g_idx`, K is split evenly, unless a
                power of two with a shorter last group would fit too; that raises ValueError.
            carry: in version 1, add `0x11111111` to each word of `qzeros`, as GPTQModel does.
                False adds 1 to each zero by itself, modulo 16. They differ after a zero of 0.
        """
        if version not in (1, 2):
            raise ValueError(
                f"version must be 1 (the format 'gptq') or 2 ('gptq_v2'), got {version!r}"
            )
        check_flag("carry", carry)
        _check_checkpoint(qweight, qzeros, scales, ("K / 8", "N"))
        n, k = scales.shape[1], 8 * qweight.shape[0]
        check_shape("qweight", qweight, (k // 8, n), "K / 8, and N as in scales")
        values = packing.nibbles(qweight.T).flatten(1)
        if version == 2:
            zeros = packing.nibbles(qzeros).flatten(1)
        elif carry:
            zeros = packing.nibbles(qzeros.long() + 0x11111111).flatten(1)
        else:
            zeros = (packing.nibbles(qzeros).flatten(1) + 1) & 15
        if g_idx is not None:
            check_tensors(qweight=qweight, g_idx=g_idx)
        return cls._from_codes(values, scales, zeros, g_idx, group_size)

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None
    ) -> Self:
        """Read the tensors of an AWQ checkpoint in its `gemm` format.

        Args:
            qweight: int32 `[K, N / 8]`.
            qzeros: int32 `[groups, N / 8]`.
            scales: `[groups, N]`.
            group_size: as in `from_gptq`.
        """
        _check_checkpoint(qweight, qzeros, scales, ("K", "N / 8"))
        n, k = scales.shape[1], qweight.shape[0]
        check_shape("qweight", qweight, (k, n // 8), "K, and N / 8 as in qzeros")
        values, zeros = (
            packing.nibbles(words)[..., _AWQ_NIBBLES].flatten(1) for words in (qweight, qzeros)
        )
        return cls._from_codes(values.T, scales, zeros, None, group_size)

    @classmethod
    def _from_codes(
        cls,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor,
        g_idx: Tensor | None,
        group_size: int | None,
    ) -> Self:
        """From a checkpoint's codes `[N, K]`, and its scales and zero points `[groups, N]`."""
        k, groups = values.shape[1], scales.shape[0]
        if g_idx is None:
            size = _checkpoint_group_size(group_size, k, groups)
            return cls._pack(values, scales, zeros, None, size, scales.dtype)
        order, size = _sort_into_groups(g_idx, k, groups)
        if group_size is not None and columns_in_group(group_size, k) != size:
            raise ValueError(f"group_size is {group_size}, but g_idx has groups of {size}")
        values = values if order is None else values[:, order]
        return cls._pack(values, scales, zeros, order, size, scales.dtype)

    @classmethod
    def _pack(
        cls,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor,
        order: Tensor | None,
        group_size: int,
        dtype: torch.dtype,
    ) -> Self:
        n, k = values.shape
        packing.check_group_size(group_size, k)
        layout = values.new_empty((packing.VERSION, n, k, group_size, 0), dtype=dtype)
        words = packing.pack_scales(scales.detach(), zeros)
        return cls(packing.pack_codes(values), words, order, layout)

    @classmethod
    def _from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """The inverse of `_tensors`. It copies nothing, and reads no value."""
        check_layout(tensors["layout"])
        return cls(tensors["codes"], tensors["scales"], tensors.get("order"), tensors["layout"])

    def _tensors(self) -> dict[str, Tensor]:
        """All that it consists of. Only a weight with shuffled groups has an `order`."""
        tensors = {"codes": self._codes, "scales": self._scales, "layout": self._layout}
        return tensors if self._order is None else {**tensors, "order": self._order}

    def _arguments(self) -> dict[str, Any]:
        """The weight as the specs take it."""
        return {
            "codes": self._codes,
            "scales": self._scales,
            "order": self._order,
            "n": self._n,
            "k": self._k,
            "group_size": self._group_size,
        }

    @property
    def shape(self) -> torch.Size:
        return self._layout.shape[1:3]

    @property
    def group_size(self) -> int:
        """The columns that share a scale; at most K."""
        return self._group_size

    @property
    def device(self) -> torch.device:
        return self._codes.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the weights or scales it came from. A product may have any other."""
        return self._layout.dtype

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The `[N, K]` matrix, by default in the weight's own dtype."""
        if dtype not in (None, *FLOATS):
            raise TypeError(f"dtype must be None or one of {FLOATS}, got {dtype!r}")
        return packing.dequantize(**self._arguments(), dtype=dtype or self.dtype)

    def to(self, device: torch.device | str | int) -> Self:
        """The same weight on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"an Int4Weight serves every dtype; to() needs a device, got {device}")
        return self._from_tensors({name: t.to(device) for name, t in self._tensors().items()})

    def __repr__(self) -> str:
        return (
            f"Int4Weight(shape={list(self.shape)}, group_size={self.group_size}, "
            f"device='{self.device}')"
        )


def check_layout(layout: Tensor) -> None:
    if layout.dim() != 5 or not 1 <= layout.shape[0] <= packing.VERSION:
        raise ValueError(
            f"layout must have shape [version, N, K, group_size, 0] with a version up to "
            f"{packing.VERSION}, got {list(layout.shape)}; a later version needs a later TileOPs"
        )


def check_tensors(**tensors: Tensor) -> None:
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.device != tensors[first].device:
            raise ValueError(
                f"{name} is on {tensor.device} and {first} is on {tensors[first].device}; "
                "all tensors must be on one device"
            )


def _check_checkpoint(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, qweight_axes: tuple[str, str]
) -> None:
    check_tensors(qweight=qweight, qzeros=qzeros, scales=scales)
    check_dtype("qweight", qweight, [torch.int32])
    check_dtype("qzeros", qzeros, [torch.int32])
    check_dtype("scales", scales, FLOATS)
    check_axes("qweight", qweight, qweight_axes)
    check_axes("qzeros", qzeros, ("groups", "N / 8"))
    shape = (qzeros.shape[0], 8 * qzeros.shape[1])
    check_shape("scales", scales, shape, "groups and N, for qzeros of [groups, N / 8]")


def columns_in_group(group_size: int, k: int) -> int:
    """At most K, which -1 stands for."""
    if group_size == -1:
        return max(k, 1)
    packing.check_group_size(group_size, k)
    return min(group_size, max(k, 1))


def _checkpoint_group_size(given: int | None, k: int, groups: int) -> int:
    if given is not None:
        size = columns_in_group(given, k)
        if (needed := -(-k // size)) != groups:
            raise ValueError(
                f"K = {k} in groups of {size} needs {needed} rows of scales, got {groups}"
            )
        return size
    advice = "pass the group_size of the checkpoint's configuration"
    if groups == 0 or k % groups:
        raise ValueError(f"the {groups} rows of scales do not divide K = {k}; {advice}")
    even = k // groups
    power = 1 << (even - 1).bit_length()
    if groups > 1 and power != even and -(-k // power) == groups:
        raise ValueError(
            f"{groups} groups in K = {k} may have {even} columns each, or {power} with a shorter "
            f"last one; {advice}"
        )
    return even


def _sort_into_groups(g_idx: Tensor, k: int, groups: int) -> tuple[Tensor | None, int]:
    """The order that puts each group's columns together, None if they are; and a group's size."""
    check_dtype("g_idx", g_idx, INDICES)
    check_shape("g_idx", g_idx, (k,), "K")
    ascending, order = g_idx.long().sort(stable=True)
    size = max(int((ascending == 0).sum()), 1)
    even = torch.arange(k, device=g_idx.device) // size
    if (k + size - 1) // size != groups or not torch.equal(ascending, even):
        found, counts = ascending.unique(return_counts=True)
        raise ValueError(
            f"g_idx must use each of the groups 0..{groups - 1}, all but the last equally often, "
            f"got {len(found)} groups within {int(found[0])}..{int(found[-1])}, of "
            f"{int(counts.min())} to {int(counts.max())} columns"
        )
    return None if torch.equal(ascending, g_idx.long()) else order.int(), size
