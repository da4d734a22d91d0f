"""An expert's activation as a launch of its own, and its backward."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import MAX_EXTENT, TileKernel, ceil_div, vector_of
from tileops_portable.experts.pairs import PairKernel, program

GATE_OPTIONS = ("activation", "gated", "interleaved", "limit", "slope", "offset")
LANES = 128


class GateForm(NamedTuple):
    """The defaults are Mixtral's."""

    kind: str
    halves: int = 2
    interleaved: bool = False
    biased: bool = False
    shaped: bool = False
    """Whether the limit, the slope and the offset count."""

    @classmethod
    def of(cls, options: Mapping[str, Any], biased: bool) -> "GateForm":
        halves, shaped = 2 if options["gated"] else 1, gate_numbers(options) != _NO_SHAPE
        return cls(options["activation"], halves, bool(options["interleaved"]), biased, shaped)

    def row_shape(self, vectors: Any, vector: int = 1) -> tuple[Any, Any]:
        """How a program sees a row of the first product, for so many vectors of results."""
        return (1, vectors * (2 * vector)) if self.interleaved else (self.halves, vectors * vector)


_NO_SHAPE = {"limit": math.inf, "slope": 1.0, "offset": 0.0}


def gate_numbers(options: Mapping[str, Any]) -> dict[str, float]:
    given = {name: options[name] for name in _NO_SHAPE if options[name] is not None}
    return _NO_SHAPE | {name: float(value) for name, value in given.items()}


def _in_halves(step: Steps, form: GateForm, rows: View | None, vector: int) -> View | None:
    if rows is None:
        return None
    return step.read(rows, (rows.shape[0], *form.row_shape(rows.shape[1] // form.halves)), vector)


class MoeGate(TileKernel):
    name = "gate_rows"
    arguments = ("rows", "offsets", "bias", *GATE_OPTIONS)

    def prepare(self) -> None:
        self.pairs, width = self.outputs["out"].shape
        self.vector = vector_of(self.first, width)
        self.pieces = ceil_div(width, LANES * self.vector)

    def decline(self) -> str | None:
        if self.pairs * self.pieces > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT // self.pieces} such rows, not {self.pairs}"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        form, vector = GateForm.of(self.options, "bias" in self.inputs), self.vector
        step.launch(
            program("gate:gate_rows", dtype=self.dtype, form=form, vector=vector),
            both=_in_halves(step, form, self.first, vector),
            offsets=step.read(self.inputs["offsets"]),
            bias=_in_halves(step, form, self.inputs.get("bias"), vector),
            out=self.outputs["out"],
            pieces=self.pieces,
            **gate_numbers(self.options),
        )


class MoeGateBackward(PairKernel):
    name = "gate_backward"
    arguments = ("grad", "gate_up", "places", "offsets", "weights", "bias", *GATE_OPTIONS)
    chosen = "places"

    def steps(self, config: Config, step: Steps) -> None:
        form = GateForm.of(self.options, "bias" in self.inputs)
        halves, flat, vector = (self.pairs, *form.row_shape(self.width)), (self.pairs,), self.vector
        dtypes = {"dtype": self.dtype, "weight_dtype": self.dtype_of("weights")}
        step.launch(
            program("gate:gate_backward", **dtypes, form=form, vector=vector),
            grad=step.read(self.first, align=vector),
            both=_in_halves(step, form, self.inputs["gate_up"], vector),
            places=step.read(self.inputs["places"], flat),
            offsets=step.read(self.inputs["offsets"]),
            weights=step.read(self.inputs["weights"], flat),
            bias=_in_halves(step, form, self.inputs.get("bias"), vector),
            dboth=step.write(self.outputs["dgate_up"], halves, vector),
            weighted=self.outputs["weighted"],
            dweights=step.write(self.outputs["dweights"], flat),
            **gate_numbers(self.options),
        )
