"""`moe`, with Hopper's grouped products wherever they suit."""

from typing import Any

from tileops.backend import Config, Steps, View
from tileops_cuda.experts.packed import FEW_PAIRS, LONGEST_ROW, FewDispatch, TeamProduct, stack_of
from tileops_cuda.hopper import HopperKernel
from tileops_cuda.matmul.grouped import HopperGroupedGemm
from tileops_portable.experts.gate import GateForm
from tileops_portable.experts.moe import Moe
from tileops_portable.experts.pairs import MoeCombine, MoeDispatch
from tileops_portable.matmul.grouped import GroupedGemm


class HopperMoe(HopperKernel, Moe):
    name = "hopper_moe"

    def grouped(self, *call: Any) -> GroupedGemm:
        kernel = HopperGroupedGemm(self.target, *call)
        return super().grouped(*call) if kernel.unsuited() else kernel

    def mix(self, config: Config, step: Steps, rows: View, order: dict[str, View]) -> None:
        """In 4 bits, each product adds its own bias, and the first applies any gate.

        Later launches read their other inputs early, so any copy of those comes before the first.
        """
        sizes, form = self.options["group_sizes"], GateForm.of(self.options, False)
        inner = self.gate_up_rows // form.halves
        fits = all(0 < size <= LONGEST_ROW for size in (self.width, inner))
        if not (self.packed and self.pairs and fits):
            return super().mix(config, step, rows, order)
        middle = step.scratch("middle", (self.pairs, inner), rows.dtype)
        ids, weights = (step.read(self.inputs[name], (self.pairs,)) for name in ("ids", "weights"))

        def product(name: str, out: View, form: GateForm | None, **inputs: View) -> TeamProduct:
            inputs |= stack_of(step, self.inputs[f"w_{name}"], self.inputs[f"{name}_scale"])
            inputs |= {"offsets": order["offsets"], **self._bias(name)}
            options = {**self.options, "group_size": sizes and sizes[name == "down"], "form": form}
            return TeamProduct(self.target, inputs, {"out": out}, options)

        products = (
            product("gate_up", middle, form, a=rows, ids=ids),
            product("down", rows, None, a=middle),
        )
        dispatch = FewDispatch if self.pairs <= FEW_PAIRS else MoeDispatch
        inputs, outputs = {"x": self.first, "ids": ids.view((-1, self.k))}, {"rows": rows, **order}
        dispatch(self.target, inputs, outputs, {"paired": sizes is None}).steps(config, step)
        for each in products:
            each.default_steps(step)
        results = {**outputs, "weights": weights}
        MoeCombine(self.target, results, self.outputs, {"early": True}).default_steps(step)
