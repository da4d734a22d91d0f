"""See tensors that broadcast as views of one shape, with as few dimensions as they allow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tileops.backend import TensorMeta
from tileops_portable.language import VECTOR_BYTES
from tileops_portable.operands import Adapter, scratch
from tileops_portable.target import MAX_EXTENT


class _Axis(NamedTuple):
    size: int
    strides: tuple[int | None, ...]
    """Each tensor's; None for one that broadcasts along it."""

    def continues(self, inner: "_Axis") -> bool:
        joined = tuple(None if step is None else step * inner.size for step in inner.strides)
        return self.strides == joined and self.size * inner.size <= MAX_EXTENT


class Broadcast:
    """The last tensor has the whole shape, and is contiguous."""

    def __init__(self, metas: Sequence[TensorMeta]) -> None:
        self._metas, whole = metas, metas[-1].shape
        vector = VECTOR_BYTES // metas[-1].dtype.itemsize
        # A matrix of whole vectors stays one, since making a view costs the host time.
        joining = len(whole) != 2 or whole[-1] % vector
        axes: list[_Axis] = []
        for dim in range(-len(whole), 0):
            if whole[dim] > 1:
                axis = _Axis(whole[dim], tuple(_stride(meta, dim) for meta in metas))
                if joining and axes and axes[-1].continues(axis):
                    axis = axis._replace(size=axes.pop().size * axis.size)
                axes.append(axis)
        axes = axes or [_Axis(1, (1,) * len(metas))]
        self._axes = [_Axis(1, (None,) * len(metas))] * (len(axes) == 1) + axes
        self.shape = tuple(axis.size for axis in self._axes)
        self.vector = 1 if self.shape[-1] % vector else vector
        self.vectors = math.prod(self.shape) // self.vector

    def per_row(self, index: int) -> bool:
        """Whether that tensor has one element for a whole row. Its view then has a width of 1."""
        return self._axes[-1].strides[index] is None

    def adapter(self, index: int) -> Adapter:
        meta, steps = self._metas[index], [axis.strides[index] for axis in self._axes]
        own = [1 if step is None else size for size, step in zip(self.shape, steps, strict=True)]
        shape = (*self.shape[:-1], own[-1])
        strides = (*(step or 0 for step in steps[:-1]), 1 if steps[-1] is None else steps[-1])
        align = 1 if self.per_row(index) else self.vector
        if meta.aligned and strides[-1] == 1 and all(step % align == 0 for step in strides[:-1]):
            unchanged = (shape, strides) == (meta.shape, meta.stride)
            return None if unchanged else lambda tensor: tensor.as_strided(shape, strides)

        def copy(tensor: Tensor) -> Tensor:
            packed = scratch(own, meta.dtype, tensor.device)
            return packed.copy_(tensor.detach().as_strided(own, strides)).expand(shape)

        return copy


def _stride(meta: TensorMeta, dim: int) -> int | None:
    return meta.stride[dim] if -dim <= len(meta.shape) and meta.shape[dim] > 1 else None
