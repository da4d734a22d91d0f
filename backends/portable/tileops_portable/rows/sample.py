"""`sample`."""

import torch

from tileops.backend import Config, Steps
from tileops_portable.authoring import FLOAT_DTYPES, TileKernel, dtype_name
from tileops_portable.rows import program

OPTIONS = ("temperature", "top_k", "top_p", "min_p")
_MOST_COLUMNS = 2**24  # They are counted in float32.


class Sample(TileKernel):
    name = "row_sample"
    arguments = ("logits", "uniform", *OPTIONS, *(f"row_{name}" for name in OPTIONS))
    dtypes = FLOAT_DTYPES
    asserts_bounds = True

    def decline(self) -> str | None:
        if (columns := self.first.shape[1]) > _MOST_COLUMNS:
            return f"it takes up to {_MOST_COLUMNS} columns, not {columns}"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        tensors = {
            name: step.copy_of(view, torch.float32)
            if view.dtype.is_floating_point and view.dtype != torch.float32 and name != "logits"
            else step.read(view)
            for name, view in self.inputs.items()
        }
        by_row = [tensors.get(f"row_{name}") for name in OPTIONS]
        dtypes = tuple(view and dtype_name(view.dtype) for view in by_row)
        step.launch(
            program("sample:sample", dtype=self.dtype, by_row=dtypes),
            **tensors,
            tokens=self.outputs["tokens"],
            temperature=float(self.options["temperature"]),
            top_k=min(self.options["top_k"] or 0, self.first.shape[1]),
            top_p=float(self.options["top_p"] or 1),
            min_p=float(self.options["min_p"] or 0),
        )
