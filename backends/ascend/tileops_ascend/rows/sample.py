"""`sample`."""

from typing import Any

import torch

from tileops.backend import Config, Steps
from tileops_ascend.operands import MOST_COLUMNS, any_floats, as_matrix, in_float32, indices
from tileops_ascend.rows.tiles import VectorKernel, program, sizes

_NEARLY = 1 - 2**-20
"""As in the op's definition."""
_ABSENT = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0}


class SearchKernel(VectorKernel):
    """Its program looks for a threshold in each row of the first argument."""

    def decline(self) -> str | None:
        if (width := self.inputs[self.arguments[0]].shape[1]) > MOST_COLUMNS:
            return f"it takes up to {MOST_COLUMNS} columns, not {width}"
        return super().decline()

    def searched(self, step: Steps) -> dict[str, Any]:
        rows = self.inputs[name := self.arguments[0]]
        unit = torch.finfo(rows.dtype).eps / torch.finfo(torch.float32).eps
        found = any_floats(as_matrix(step, name, rows, rows.shape[1]))
        return found | sizes(rows) | {"unit": int(unit)}


class Sample(SearchKernel):
    name = "vector_sample"
    arguments = (
        "logits",
        "uniform",
        "top_k",
        "row_top_k",
        *_ABSENT,
        *(f"row_{n}" for n in _ABSENT),
    )

    def steps(self, config: Config, step: Steps) -> None:
        values = self.searched(step) | indices(step, "row_top_k", self.inputs.get("row_top_k"))
        for name, absent in _ABSENT.items():
            each, given = in_float32(step, self.inputs.get(f"row_{name}")), self.options[name]
            values |= {f"row_{name}": each, f"has_{name}": each is not None}
            values[name] = absent if given is None else abs(given)
        step.launch(
            program("sample:sample"),
            **values,
            uniform=in_float32(step, self.inputs["uniform"]),
            tokens=step.write(self.outputs["tokens"], dtype=torch.int32),
            top_k=min(self.options["top_k"] or 0, values["width"]),
            nearly=_NEARLY,
        )
