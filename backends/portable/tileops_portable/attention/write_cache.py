"""`write_cache_`, in place whatever the cache's strides."""

import math
from dataclasses import replace

import torch

from tileops.backend import Config, Steps, View
from tileops_portable.attention.kernel import program
from tileops_portable.authoring import (
    FLOAT_DTYPES,
    MAX_EXTENT,
    VECTOR_BYTES,
    RowTile,
    TileKernel,
    ceil_div,
    dtype_name,
    vector_of,
    with_dimensions,
)


class WriteCache(TileKernel):
    name = "scatter_rows"
    arguments = ("cache", "values", "slots", "scale")
    dtypes = (*FLOAT_DTYPES, torch.float8_e4m3fn, torch.uint8)
    asserts_bounds = True

    def decline(self) -> str | None:
        slots, values = math.prod(self.first.shape[:2]), math.prod(self.inputs["values"].shape)
        if max(slots, values) > MAX_EXTENT:
            return (
                f"it takes up to {MAX_EXTENT} slots and as many values at a time, "
                f"not {slots} and {values}"
            )
        if self.inputs["values"].dtype == torch.float64:
            return "it takes no values of float64"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        cache, values, slots, *scale = self.inputs.values()
        if values.dtype == torch.float8_e4m3fn:  # Not every card has the type.
            cache, values = cache.view(torch.uint8), values.view(torch.uint8)
        flat = [step.read(each, (math.prod(each.shape),)) for each in scale]
        _scatter(step, cache, values, step.read(slots), *flat)


def _scatter(
    step: Steps, cache: View, values: View, slots: View, scale: View | None = None
) -> None:
    row = with_dimensions(cache.shape[2:], 2)
    shape, vector = (*cache.shape[:2], *row), vector_of(cache, row[1])
    pages = cache.in_rows(shape, vector)
    if pages is None:  # One element at a time needs no alignment.
        pages, vector = replace(cache, aligned=True).in_rows(shape), 1
    if pages is not None:
        vector = min(vector, VECTOR_BYTES // values.dtype.itemsize)  # They may be the wider.
        dtypes = {"dtype": values.dtype, "cache_dtype": cache.dtype, "slot_dtype": slots.dtype}
        static = {name: dtype_name(dtype) for name, dtype in dtypes.items()}
        claims = values.shape[0] > math.prod(row) // vector
        forms = {"vector": vector, "scaled": scale is not None, "claims": claims}
        step.launch(
            program("write_cache:write_cache", **static, **forms),
            owners=step.scratch("owners", (math.prod(shape[:2]),), torch.int32) if claims else None,
            cache=pages,
            values=step.read(values, (values.shape[0], *row), vector),
            slots=slots,
            scale=scale,
            blocks=ceil_div(math.prod(values.shape) // vector, RowTile(1, 1, vector).shape[0]),
        )
    elif len(cache.shape) == 3:  # A last dimension of size 1 has whatever stride is needed.
        _scatter(step, cache[..., None], values[..., None], slots, scale)
    else:
        # The rows have more strides than the program takes. A launch for each index of their first
        # dimension costs far less than a copy of the cache.
        for index in range(cache.shape[2]):
            own = scale if scale is None or scale.shape == (1,) else scale[index : index + 1]
            _scatter(step, cache[:, :, index], values[:, index], slots, own and step.read(own))
