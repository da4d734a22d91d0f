"""`cross_entropy` and its backward."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import (
    RowKernel,
    RowTile,
    dtype_name,
    moved_last,
    read_rows,
    row_count,
    vector_of,
    write_rows,
)
from tileops_portable.rows import program


class Variant(NamedTuple):
    dtype: str
    target_dtype: str
    loss_dtype: str
    vector: int
    """The number of classes is a run-time multiple of this."""
    tile: RowTile


class _LossKernel(RowKernel):
    def prepare(self) -> None:
        self.class_dim = min(len(self.first.shape) - 1, 1)

    @cached_property
    def rows(self) -> View:
        return moved_last(self.first, self.class_dim)

    def variant(self, config: Config, loss: View) -> Variant:
        dtypes = dtype_name(self.inputs["target"].dtype), dtype_name(loss.dtype)
        vector = vector_of(self.first, self.rows.shape[-1])
        return Variant(self.dtype, *dtypes, vector, RowTile.of(config))

    def flat(self, step: Steps, name: str) -> View | None:
        view = self.inputs.get(name)
        return view and step.read(view, (math.prod(view.shape),))


class CrossEntropy(_LossKernel):
    name = "row_cross_entropy"
    arguments = ("logits", "target", "ignore_index", "reduction", "out_dtype")
    asserts_bounds = True

    def configs(self) -> Sequence[Config]:
        return [RowTile.fitting(self.rows, 4, 256)._asdict()]

    def steps(self, config: Config, step: Steps) -> None:
        variant, reduction = self.variant(config, self.outputs["out"]), self.options["reduction"]
        streamed, reduced = self.rows.shape[-1] > variant.tile.shape[1], reduction != "none"
        out, lse, counted = (step.write(x, (math.prod(x.shape),)) for x in self.outputs.values())
        step.launch(
            program(
                "cross_entropy:cross_entropy", variant=variant, streamed=streamed, reduced=reduced
            ),
            logits=read_rows(step, self.rows),
            target=self.flat(step, "target"),
            **{"out": out, "lse": lse, "counted": counted},
            losses=step.scratch("losses", (row_count(self.rows),), torch.float32)
            if reduced
            else None,
            ignored=self.options["ignore_index"],
            mean=int(reduction == "mean"),
        )


class CrossEntropyBackward(_LossKernel):
    name = "row_cross_entropy_backward"
    arguments = ("logits", "target", "grad", "lse", "count", "ignore_index")

    def configs(self) -> Sequence[Config]:
        return [RowTile.fitting(self.rows, 4, 128)._asdict()]

    def steps(self, config: Config, step: Steps) -> None:
        variant, mean = self.variant(config, self.inputs["grad"]), "count" in self.inputs
        step.launch(
            program("cross_entropy:cross_entropy_backward", variant=variant, mean=mean),
            logits=read_rows(step, self.rows),
            **{name: self.flat(step, name) for name in ("target", "grad", "lse")},
            counted=self.flat(step, "count"),
            out=write_rows(step, self.outputs["dlogits"], self.class_dim),
            ignored=self.options["ignore_index"],
        )
