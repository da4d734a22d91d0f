"""`merge_attention` and its backward. The splits of a decode are merged in the same way."""

import math
from typing import Any

from tileops.backend import Config, Steps, View
from tileops_ascend.attention.arguments import program
from tileops_ascend.operands import FLOATS, LOWEST, AscendKernel, any_floats, as_matrix, dense

Result = tuple[View, View]
"""An `out`, and its `lse` with the dimensions in the same order."""


def _rows(step: Steps, width: int, **tensors: View) -> dict[str, Any]:
    found: dict[str, Any] = {"width": width, "lowest": LOWEST}
    for name, view in tensors.items():
        found |= any_floats(as_matrix(step, name, view, width))
    return found


def _by_row(step: Steps, lse: View) -> View | None:
    return step.write(lse, (math.prod(lse.shape),))


def merge(step: Steps, result: Result, first: Result, others: Result) -> None:
    """`others` has one more dimension, in front."""
    out, lse = result
    step.launch(
        program("merge:merge"),
        **_rows(step, out.shape[-1], out=out, first=first[0], others=others[0]),
        lse=_by_row(step, lse),
        first_lse=dense(step, first[1]),
        others_lse=dense(step, others[1]),
        count=math.prod(lse.shape),
        parts=1 + others[0].shape[0],
    )


class MergeAttention(AscendKernel):
    name, arguments = "vector_merge_attention", ("out_a", "lse_a", "out_b", "lse_b")
    dtypes = FLOATS

    def steps(self, config: Config, step: Steps) -> None:
        (a, lse_a, b, lse_b), (out, lse) = self.inputs.values(), self.outputs.values()
        merge(step, (out, lse.mT), (a, lse_a.mT), (b[None], lse_b.mT[None]))


class MergeAttentionBackward(AscendKernel):
    name = "vector_merge_attention_backward"
    arguments = ("grad", "grad_lse", *MergeAttention.arguments)
    dtypes = FLOATS

    def steps(self, config: Config, step: Steps) -> None:
        tensors = {**self.inputs, **self.outputs}
        rows = {name: view for name, view in tensors.items() if "lse" not in name}
        step.launch(
            program("merge:merge_backward"),
            **_rows(step, tensors["grad"].shape[-1], **rows),
            **{name: dense(step, tensors[name].mT) for name in ("grad_lse", "lse_a", "lse_b")},
            **{name: _by_row(step, tensors[name].mT) for name in ("dlse_a", "dlse_b")},
            count=math.prod(tensors["grad_lse"].shape),
        )
