"""The steps of a mixture of experts that work on (token, choice) pairs."""

import math
from typing import Any

import torch

from tileops.backend import Config, Steps, View, programs_in
from tileops_ascend.attention.write_cache import WriteCache
from tileops_ascend.matmul.product import clear_ungrouped
from tileops_ascend.operands import (
    ACTIVATIONS,
    VECTOR_CORES,
    any_floats,
    as_matrix,
    ceil_div,
    in_float32,
    indices,
    matrix,
)
from tileops_ascend.rows.tiles import VectorKernel

program = programs_in("tileops_ascend.experts.programs")

_MOST_EXPERTS = 2047
_LEAST_CHUNK = 256


def _pairs(
    step: Steps, rows: View, places: View, offsets: View | None, weights: View | None
) -> dict[str, Any]:
    return {
        **indices(step, "places", places),
        **indices(step, "offsets", offsets),
        "weights": in_float32(step, weights),
        "pairs": rows.shape[0],
        "width": rows.shape[1],
        "experts": offsets.shape[0] if offsets else 0,
    }


def combine(
    step: Steps,
    out: View,
    rows: View,
    places: View,
    offsets: View | None = None,
    weights: View | None = None,
) -> None:
    """With one place for each token, and no more, it only gathers rows."""
    step.launch(
        program("pairs:combine"),
        **_pairs(step, rows, places, offsets, weights),
        **any_floats(as_matrix(step, "rows", rows, rows.shape[1]) | matrix("out", out)),
        tokens=places.shape[0],
        k=places.shape[1],
        weighted=weights is not None,
    )


class MoeDispatch(VectorKernel):
    name, arguments = "vector_moe_dispatch", ("x", "ids", "experts")

    def decline(self) -> str | None:
        if self.options["experts"] > _MOST_EXPERTS:
            return f"it takes up to {_MOST_EXPERTS} experts, not {self.options['experts']}"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        (x, ids), (rows, places, offsets) = self.inputs.values(), self.outputs.values()
        pairs, experts = math.prod(ids.shape), self.options["experts"]
        chunk = max(ceil_div(pairs, VECTOR_CORES), _LEAST_CHUNK)
        counts = step.scratch("counts", (ceil_div(pairs, chunk), experts + 1), torch.int32)
        values = indices(step, "ids", ids) | matrix("counts", counts)
        values |= {"places": places, "offsets": offsets}
        values |= {"pairs": pairs, "chunk": chunk, "experts": experts}
        for counted in (False, True):
            step.launch(program("sort:sort"), **values, counted=counted)
        self.run(step, WriteCache, {}, {}, cache=rows[:, None], values=x, slots=places)
        clear_ungrouped(step, rows, offsets, pairs)


class MoeCombine(VectorKernel):
    name, arguments = "vector_moe_combine", ("rows", "places", "offsets", "weights")

    def steps(self, config: Config, step: Steps) -> None:
        combine(step, self.outputs["out"], *self.inputs.values())


class MoeGateBackward(VectorKernel):
    name = "vector_moe_gate_backward"
    arguments = ("grad", "gate_up", "places", "offsets", "weights", "activation")

    def steps(self, config: Config, step: Steps) -> None:
        (grad, _, *order), dweights = self.inputs.values(), self.outputs["dweights"]
        tensors, rows = {**self.inputs, **self.outputs}, dict[str, Any]()
        for name in ("grad", "gate_up", "dgate_up", "weighted"):
            rows |= as_matrix(step, name, tensors[name], tensors[name].shape[1])
        step.launch(
            program("pairs:gate_backward"),
            **_pairs(step, grad, *order),
            **any_floats(rows),
            dweights=step.write(dweights, dtype=torch.float32),
            activation=ACTIVATIONS.index(self.options["activation"]),
        )
