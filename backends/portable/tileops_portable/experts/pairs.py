"""The steps of a mixture of experts that work on (token, choice) pairs."""

import math
from collections.abc import Sequence
from typing import ClassVar

from tileops.backend import Config, Steps, View, programs_in
from tileops_portable.authoring import MAX_EXTENT, TileKernel, ceil_div, vector_of

program = programs_in("tileops_portable.experts.programs")

WORD = 32
"""The pairs that a thread of the sort takes at a time, as the bits of a word."""
_FEW_SORTERS, _MANY_SORTERS = 128, 1024
_LANES = 128


def sort_config(ids: View) -> Config:
    few = math.prod(ids.shape) <= _FEW_SORTERS * WORD
    return {"sorters": _FEW_SORTERS if few else _MANY_SORTERS, "lanes": _LANES}


class PairKernel(TileKernel):
    chosen: ClassVar[str]
    """An input of shape `[T, k]`."""

    def prepare(self) -> None:
        self.tokens, self.k = self.inputs[self.chosen].shape
        self.pairs, self.width = self.tokens * self.k, self.first.shape[1]
        self.vector = vector_of(self.first, self.width)

    def decline(self) -> str | None:
        each = max(self.k, ceil_div(self.width, _LANES))
        if self.tokens * each > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT // each} such tokens, not {self.tokens}"
        return super().decline()


class MoeDispatch(PairKernel):
    """As a step of `moe`, it may also take FP8 rows as bytes, and move their `scales` with them.
    With the option `paired`, it reorders their columns: see `paired_column`."""

    name = "sort_and_copy"
    arguments = ("x", "ids", "experts")
    chosen = "ids"

    def configs(self) -> Sequence[Config]:
        return [sort_config(self.inputs["ids"])]

    def steps(self, config: Config, step: Steps) -> None:
        dispatch = program(
            "dispatch:dispatch",
            dtype=self.dtype,
            id_dtype=self.dtype_of("ids"),
            vector=self.vector,
            scaled="scales" in self.inputs,
            overlap=self.target.overlaps_launches(),
            paired=self.options.get("paired", False),
            **config,
        )
        step.launch(
            dispatch,
            x=step.read(self.first, align=self.vector),
            ids=step.read(self.inputs["ids"], (self.pairs,)),
            scales=self.inputs.get("scales"),
            **{**self.outputs, "places": self.outputs["places"].view((self.pairs,))},
            k=self.k,
            pieces=ceil_div(self.width, config["lanes"] * self.vector),
        )


class MoeCombine(PairKernel):
    """As a step of `moe`, it may start `early`: only its rows then come from the launch before."""

    name = "gather_and_add"
    arguments = ("rows", "places", "offsets", "weights", "bias")
    chosen = "places"

    def configs(self) -> Sequence[Config]:
        return [{"lanes": _LANES}]

    def steps(self, config: Config, step: Steps) -> None:
        combine = program(
            "combine:combine",
            dtype=self.dtype,
            weight_dtype=self.dtype_of("weights"),
            biased="bias" in self.inputs,
            vector=self.vector,
            overlap=self.target.overlaps_launches(),
            early=self.options.get("early", False),
            **config,
        )
        step.launch(
            combine,
            rows=step.read(self.first, align=self.vector),
            places=step.read(self.inputs["places"], (self.pairs,)),
            offsets=step.read(self.inputs["offsets"]),
            weights=step.read(self.inputs.get("weights"), (self.pairs,)),
            bias=step.read(self.inputs.get("bias"), align=self.vector),
            out=self.outputs["out"],
            k=self.k,
            pieces=ceil_div(self.width, config["lanes"] * self.vector),
        )
