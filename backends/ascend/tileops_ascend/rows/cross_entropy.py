"""`cross_entropy`, and its backward."""

from typing import Any

import torch

from tileops.backend import Config, Steps, View
from tileops_ascend.operands import LOWEST, as_matrix, dense, indices, output_matrix
from tileops_ascend.rows.tiles import VectorKernel, program, sizes, small_tiles

_MOST_CLASSES = 1 << 24


def _classes_last(view: View) -> View:
    return view.movedim(min(len(view.shape) - 1, 1), -1)


class _Classes(VectorKernel):
    def prepare(self) -> None:
        self.logits = _classes_last(self.inputs["logits"])
        self.count, self.width = sizes(self.logits).values()

    def decline(self) -> str | None:
        if self.width > _MOST_CLASSES:
            return f"it takes up to {_MOST_CLASSES} classes, not {self.width}"
        return super().decline()

    def shared(self, step: Steps) -> dict[str, Any]:
        return {
            **as_matrix(step, "logits", self.logits, self.width),
            **indices(step, "target", self.inputs["target"]),
            **sizes(self.logits),
            "ignore_index": self.options["ignore_index"],
        }


class CrossEntropy(_Classes):
    name = "vector_cross_entropy"
    arguments = ("logits", "target", "ignore_index", "reduction", "out_dtype")

    def steps(self, config: Config, step: Steps) -> None:
        out, lse, count = self.outputs.values()
        each = {name: step.scratch(name, lse.shape, torch.float32) for name in ("losses", "counts")}
        launched = program("cross_entropy:cross_entropy", **small_tiles(self.logits.dtype))
        step.launch(launched, **self.shared(step), **each, lse=lse, lowest=LOWEST)
        if self.options["reduction"] == "none":
            step.copy(out, each["losses"])
            return
        sums = {name: step.scratch(name, (), torch.float32) for name in ("total", "counted")}
        launched = program("cross_entropy:loss_total", tile_rows=8, tile_width=1024)
        mean = self.options["reduction"] == "mean"
        step.launch(launched, **each, **sums, count=self.count, mean=mean)
        step.copy(out, sums["total"])
        step.copy(count, sums["counted"])


class CrossEntropyBackward(_Classes):
    name = "vector_cross_entropy_backward"
    arguments = ("logits", "grad", "target", "lse", "count", "ignore_index")

    def steps(self, config: Config, step: Steps) -> None:
        lse, out = self.inputs["lse"], _classes_last(self.outputs["dlogits"])

        def for_each_row(view: View | None) -> View | None:
            return view and step.copy_of(view.expand(lse.shape), torch.float32)

        step.launch(
            program("cross_entropy:cross_entropy_backward", **small_tiles(out.dtype)),
            **self.shared(step),
            **output_matrix(step, "out", out, self.width),
            grad=for_each_row(self.inputs["grad"]),
            counts=for_each_row(self.inputs.get("count")),
            lse=dense(step, lse),
            mean="count" in self.inputs,
        )
