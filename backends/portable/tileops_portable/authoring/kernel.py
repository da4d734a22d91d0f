"""The base classes of tile kernels."""

from typing import ClassVar

import torch

from tileops.backend import Recipe, View
from tileops_portable.authoring.rows import row_count
from tileops_portable.authoring.sizes import MAX_EXTENT, dtype_name
from tileops_portable.authoring.target import Target

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)


class TileKernel(Recipe):
    target: Target
    dtypes: ClassVar[tuple[torch.dtype, ...]] = HALF_DTYPES
    """Those of the first of its `arguments`."""

    @property
    def first(self) -> View:
        return self.inputs[self.arguments[0]]

    @property
    def dtype(self) -> str:
        return dtype_name(self.first.dtype)

    def dtype_of(self, name: str) -> str | None:
        """An optional input's, or None if it was omitted."""
        return dtype_name(self.inputs[name].dtype) if name in self.inputs else None

    def decline(self) -> str | None:
        if self.first.dtype not in self.dtypes:
            return f"it takes {' or '.join(map(str, self.dtypes))}, not {self.first.dtype}"
        for name, view in self.inputs.items():
            if max(view.shape, default=0) > MAX_EXTENT:
                return f"it takes dimensions up to {MAX_EXTENT}, and {name} is {list(view.shape)}"
        return self.target.refusal()


class RowKernel(TileKernel):
    dtypes = FLOAT_DTYPES

    @property
    def rows(self) -> View:
        """The first input, with its rows along the last dimension."""
        return self.first

    def decline(self) -> str | None:
        if (rows := row_count(self.rows)) > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} rows, not {rows}"
        return super().decline()
