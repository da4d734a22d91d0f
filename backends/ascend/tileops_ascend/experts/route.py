"""`moe_route` and its backward."""

from typing import Any

from tileops.backend import Config, Steps
from tileops_ascend.experts.pairs import program
from tileops_ascend.operands import any_floats, as_matrix, dense, in_float32, indices, matrix
from tileops_ascend.rows.tiles import VectorKernel, sizes

_MOST_EXPERTS = 512


class _Route(VectorKernel):
    def decline(self) -> str | None:
        if (experts := self.inputs["logits"].shape[1]) > _MOST_EXPERTS:
            return f"it takes up to {_MOST_EXPERTS} experts, not {experts}"
        return super().decline()

    def shared(self, step: Steps) -> dict[str, Any]:
        logits = self.inputs["logits"]
        return {
            **any_floats(as_matrix(step, "logits", logits, logits.shape[1])),
            **sizes(logits),
            "sigmoid": self.options["scoring"] == "sigmoid",
            **{name: self.options[name] for name in ("renormalize", "scale")},
        }


class MoeRoute(_Route):
    name = "vector_moe_route"
    arguments = ("logits", "bias", "k", "scoring", "renormalize", "scale", "groups", "top_groups")

    def steps(self, config: Config, step: Steps) -> None:
        step.launch(
            program("route:route"),
            **self.shared(step),
            **matrix("weights", self.outputs["weights"]),
            **matrix("ids", self.outputs["ids"]),
            **{name: self.options[name] for name in ("k", "groups", "top_groups")},
            bias=in_float32(step, self.inputs.get("bias")),
            biased="bias" in self.inputs,
        )


class MoeRouteBackward(_Route):
    name = "vector_moe_route_backward"
    arguments = ("logits", "grad", "ids", "scoring", "renormalize", "scale")

    def steps(self, config: Config, step: Steps) -> None:
        step.launch(
            program("route:route_backward"),
            **self.shared(step),
            **any_floats(matrix("dlogits", self.outputs["dlogits"])),
            **indices(step, "ids", self.inputs["ids"]),
            grad=dense(step, self.inputs["grad"]),
            k=self.inputs["ids"].shape[1],
        )
