"""See tensors that broadcast as views of one shape, with as few dimensions as they allow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tileops.backend import Steps, View
from tileops_portable.authoring.sizes import MAX_EXTENT, VECTOR_BYTES


class _Axis(NamedTuple):
    size: int
    strides: tuple[int | None, ...]
    """Each tensor's; None for one that broadcasts along it."""

    def continues(self, inner: "_Axis") -> bool:
        joined = tuple(None if step is None else step * inner.size for step in inner.strides)
        return self.strides == joined and self.size * inner.size <= MAX_EXTENT


class Broadcast:
    """The last tensor has the whole shape, and is contiguous."""

    def __init__(self, views: Sequence[View]) -> None:
        self._views, whole = views, views[-1].shape
        vector = VECTOR_BYTES // views[-1].dtype.itemsize
        # A matrix of whole vectors stays one, since making a view costs the host time.
        joining = len(whole) != 2 or whole[-1] % vector
        axes: list[_Axis] = []
        for dim in range(-len(whole), 0):
            if whole[dim] > 1:
                axis = _Axis(whole[dim], tuple(_stride(view, dim) for view in views))
                if joining and axes and axes[-1].continues(axis):
                    axis = axis._replace(size=axes.pop().size * axis.size)
                axes.append(axis)
        axes = axes or [_Axis(1, (1,) * len(views))]
        self._axes = [_Axis(1, (None,) * len(views))] * (len(axes) == 1) + axes
        self.shape = tuple(axis.size for axis in self._axes)
        self.vector = 1 if self.shape[-1] % vector else vector
        self.vectors = math.prod(self.shape) // self.vector

    def per_row(self, index: int) -> bool:
        """Whether that tensor has one element for a whole row. Its view then has a width of 1."""
        return self._axes[-1].strides[index] is None

    def view(self, step: Steps, index: int) -> View:
        given, steps = self._views[index], [axis.strides[index] for axis in self._axes]
        own = [1 if s is None else size for size, s in zip(self.shape, steps, strict=True)]
        shape = (*self.shape[:-1], own[-1])
        strides = (*(s or 0 for s in steps[:-1]), 1 if steps[-1] is None else steps[-1])
        align = 1 if self.per_row(index) else self.vector
        if given.aligned and strides[-1] == 1 and all(s % align == 0 for s in strides[:-1]):
            return given.as_strided(shape, strides)
        return step.copy_of(given.as_strided(own, strides)).expand(shape)


def _stride(view: View, dim: int) -> int | None:
    return view.stride[dim] if -dim <= len(view.shape) and view.shape[dim] > 1 else None
