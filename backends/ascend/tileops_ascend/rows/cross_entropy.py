"""`cross_entropy`, and its backward."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from tileops.backend import Config, Steps, View
from tileops_ascend.operands import LOWEST, MOST_COLUMNS, as_matrix, dense, indices, output_matrix
from tileops_ascend.rows.tiles import VectorKernel, program, sizes, small_tiles


class Classes:
    """Rows of logits and their targets, which `linear_cross_entropy` may also scale and cap."""

    def __init__(self, step: Steps, logits: View, target: View, options: Mapping[str, Any]) -> None:
        self._step, self._tiles = step, small_tiles(logits.dtype)
        scale, cap = options.get("logit_scale", 1.0), options.get("softcap") or 0.0
        self._shared = {
            **as_matrix(step, "logits", logits, logits.shape[-1]),
            **indices(step, "target", target),
            **sizes(logits),
            "ignore_index": options["ignore_index"],
            "changed": scale != 1 or cap > 0,
            "scale": 2 * scale / cap if cap else scale,
            "softcap": cap,
        }

    def find_losses(self, losses: View, lse: View, counts: View) -> None:
        launched = program("cross_entropy:cross_entropy", **self._tiles)
        self._step.launch(
            launched, **self._shared, losses=losses, lse=lse, counts=counts, lowest=LOWEST
        )

    def find_slopes(self, out: View, grad: View, lse: View, counts: View | None = None) -> None:
        """The last three are dense float32, with a value for each row."""
        cap = self._shared["softcap"]
        self._step.launch(
            program("cross_entropy:cross_entropy_backward", **self._tiles),
            **self._shared,
            **output_matrix(self._step, "out", out, out.shape[-1]),
            grad=grad,
            lse=lse,
            counts=counts,
            mean=counts is not None,
            inverse_cap=cap and 1 / cap,
        )


def reduce_losses(
    step: Steps, outputs: Mapping[str, View], losses: View, counts: View, reduction: str
) -> None:
    if reduction == "none":
        step.copy(outputs["out"], losses)
        return
    sums = {name: step.scratch(name, (), torch.float32) for name in ("total", "counted")}
    launched = program("cross_entropy:loss_total", tile_rows=8, tile_width=1024)
    rows = {"losses": losses, "counts": counts, "count": math.prod(losses.shape)}
    step.launch(launched, **rows, **sums, mean=reduction == "mean")
    step.copy(outputs["out"], sums["total"])
    step.copy(outputs["count"], sums["counted"])


def _classes_last(view: View) -> View:
    return view.movedim(min(len(view.shape) - 1, 1), -1)


class _OverClasses(VectorKernel):
    def decline(self) -> str | None:
        if (width := _classes_last(self.inputs["logits"]).shape[-1]) > MOST_COLUMNS:
            return f"it takes up to {MOST_COLUMNS} classes, not {width}"
        return super().decline()

    def classes(self, step: Steps) -> Classes:
        logits = _classes_last(self.inputs["logits"])
        return Classes(step, logits, self.inputs["target"], self.options)


class CrossEntropy(_OverClasses):
    name = "vector_cross_entropy"
    arguments = ("logits", "target", "ignore_index", "reduction", "out_dtype")

    def steps(self, config: Config, step: Steps) -> None:
        lse = self.outputs["lse"]
        losses, counts = (step.scratch(n, lse.shape, torch.float32) for n in ("losses", "counts"))
        self.classes(step).find_losses(losses, lse, counts)
        reduce_losses(step, self.outputs, losses, counts, self.options["reduction"])


class CrossEntropyBackward(_OverClasses):
    name = "vector_cross_entropy_backward"
    arguments = ("logits", "grad", "target", "lse", "count", "ignore_index")

    def steps(self, config: Config, step: Steps) -> None:
        lse, count = dense(step, self.inputs["lse"]), self.inputs.get("count")

        def for_each_row(view: View) -> View:
            return step.copy_of(view.expand(lse.shape), torch.float32)

        out, grad = _classes_last(self.outputs["dlogits"]), for_each_row(self.inputs["grad"])
        self.classes(step).find_slopes(out, grad, lse, count and for_each_row(count))
