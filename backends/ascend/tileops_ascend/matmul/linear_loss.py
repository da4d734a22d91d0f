"""`linear_cross_entropy`, a band of rows at a time: their logits, their losses and slopes, and the
slopes' products."""

import math

import torch

from tileops.backend import Config, Steps, View
from tileops_ascend.matmul.kernel import ProductKernel
from tileops_ascend.matmul.product import multiply
from tileops_ascend.operands import (
    FLOATS,
    L1_PITCH,
    MOST_COLUMNS,
    AscendKernel,
    any_floats,
    dense,
    in_float32,
    indices,
)
from tileops_ascend.rows.along import sum_rows
from tileops_ascend.rows.cross_entropy import Classes, reduce_losses
from tileops_ascend.rows.elements import Add
from tileops_ascend.rows.tiles import program

MOST_LOGIT_BYTES = 1 << 30
_TILE_ROWS = 128


class LinearCrossEntropy(ProductKernel):
    name = "cube_linear_cross_entropy"
    arguments = (
        *("hidden", "weight", "target", "bias", "emphasis"),
        *("ignore_index", "reduction", "logit_scale", "softcap", "pulls_hidden", "pulls_weight"),
    )

    def decline(self) -> str | None:
        if (classes := self.inputs["weight"].shape[0]) > MOST_COLUMNS:
            return f"it takes up to {MOST_COLUMNS} classes, not {classes}"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        inputs, options, hidden, weight = (
            self.inputs,
            self.options,
            *(self.inputs[n] for n in self.arguments[:2]),
        )
        count, classes = hidden.shape[0], weight.shape[0]
        band = max(min(MOST_LOGIT_BYTES // (2 * classes), L1_PITCH) // _TILE_ROWS * _TILE_ROWS, 1)
        losses, lse, counts = (
            step.scratch(n, (count,), torch.float32) for n in ("losses", "lse", "counts")
        )
        room = step.scratch("logits", (min(band, count), classes), hidden.dtype)
        # A row that counts has a 1.
        emphasis = in_float32(step, inputs.get("emphasis")) or counts
        for first in range(0, count, band):
            rows, logits = slice(first, first + band), room[: count - first]
            multiply(step, logits, hidden[rows], weight, inputs.get("bias"))
            scored = Classes(step, logits, inputs["target"][rows], options)
            scored.find_losses(losses[rows], lse[rows], counts[rows])
            if options["pulls_hidden"] or options["pulls_weight"]:
                scored.find_slopes(logits, emphasis[rows], lse[rows])
                self._pull(step, logits, rows)
        reduce_losses(step, self.outputs, losses, counts, options["reduction"])

    def _pull(self, step: Steps, slopes: View, rows: slice) -> None:
        if slopes.shape[1] > L1_PITCH:  # Or each product would make such a copy.
            slopes = step.copy_of(slopes.mT).mT
        if self.options["pulls_hidden"]:
            multiply(step, self.outputs["hidden_pull"][rows], slopes, self.inputs["weight"].mT)
        if not self.options["pulls_weight"]:
            return
        total = self.outputs["weight_pull"]
        part = step.scratch("part", total.shape, total.dtype) if rows.start else total
        multiply(step, part, slopes.mT, self.inputs["hidden"][rows].mT)
        if rows.start:
            self.run(step, Add, {"out": total}, {}, a=total, b=part)
        if "bias" in self.inputs:
            total, part = self.outputs["bias_pull"], sum_rows(step, slopes.mT)
            if rows.start:
                self.run(step, Add, {"out": total}, {}, a=total, b=part)
            else:
                step.copy(total, part)


class LinearCrossEntropyBackward(AscendKernel):
    name, arguments = "vector_scale_pull", ("grad", "pull", "count", "logit_scale", "dtype")
    dtypes = (torch.float32,)

    def decline(self) -> str | None:
        return (
            super().decline() if self.outputs["out"].dtype in FLOATS else "the 910B has no float64"
        )

    def steps(self, config: Config, step: Steps) -> None:
        out = self.outputs["out"]
        step.launch(
            program("cross_entropy:scale_pull"),
            **any_floats({"out": out}),
            **indices(step, "count", self.inputs.get("count")),
            grad=self.inputs["grad"],
            pull=dense(step, self.inputs["pull"]),
            size=math.prod(out.shape),
            scale=self.options["logit_scale"],
        )
