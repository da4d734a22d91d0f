"""`moe_route` and its backward."""

from typing import Any

from tileops.backend import Config, Steps
from tileops_portable.authoring import RowKernel, RowTile
from tileops_portable.experts.pairs import program

_MAX_EXPERTS = 4096


class _RouteKernel(RowKernel):
    def prepare(self) -> None:
        self.experts, options = self.first.shape[1], self.options
        width = max(1 << (self.experts - 1).bit_length(), 32)
        each = 4 if width <= 128 else 8
        tile = RowTile(width // each, 1, each)
        self.static = {"dtype": self.dtype, "scoring": options["scoring"], "tile": tile}
        self.numbers = {
            "renormalize": int(options["renormalize"]),
            "scale": float(options["scale"]),
        }

    def decline(self) -> str | None:
        if self.experts > _MAX_EXPERTS:
            return f"it takes up to {_MAX_EXPERTS} experts, not {self.experts}"
        return super().decline()

    def operands(self, step: Steps) -> dict[str, Any]:
        inputs = {name: step.read(view) for name, view in self.inputs.items()}
        return {**inputs, **self.outputs, **self.numbers}


class MoeRoute(_RouteKernel):
    name = "route"
    arguments = ("logits", "bias", "k", "scoring", "renormalize", "scale", "groups", "top_groups")

    def steps(self, config: Config, step: Steps) -> None:
        groups, top = self.options["groups"], self.options["top_groups"]
        static = {**self.static, "bias_dtype": self.dtype_of("bias"), "grouped": top < groups}
        route = program("route:route", **static)
        step.launch(route, **self.operands(step), groups=groups, top_groups=top)


class MoeRouteBackward(_RouteKernel):
    name = "route_backward"
    arguments = ("logits", "grad", "ids", "scoring", "renormalize", "scale")

    def steps(self, config: Config, step: Steps) -> None:
        backward = program("route:route_backward", **self.static, id_dtype=self.dtype_of("ids"))
        step.launch(backward, **self.operands(step))
