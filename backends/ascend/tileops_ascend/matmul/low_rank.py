"""`low_rank_gemm` and its backward, as their separate products."""

import math

from tileops.backend import Config, Steps, View
from tileops_ascend.matmul.kernel import ProductKernel
from tileops_ascend.matmul.product import multiply, refusal
from tileops_ascend.operands import reshaped
from tileops_ascend.rows.elements import Add


class _Adapted(ProductKernel):
    def decline(self) -> str | None:
        rows = math.prod(self.inputs[self.arguments[0]].shape[:-1])
        return super().decline() or refusal(a=(rows, max(self.inputs["b"].shape)))

    def rounded(self, step: Steps, name: str) -> View:
        view, dtype = self.inputs[name], self.inputs["b"].dtype
        return view if view.dtype == dtype else step.copy_of(view, dtype)

    def rows(self, step: Steps, view: View) -> View:
        return reshaped(step, view, -1, view.shape[-1])

    def scaled_product(self, step: Steps, out: View, a: View, b: View) -> None:
        product = step.scratch("unscaled", out.shape, out.dtype)
        multiply(step, product, a, b)
        step.copy(out, product, self.options["scale"])

    def add_product(self, step: Steps, out: View, a: View, b: View, addend: View) -> None:
        product = step.scratch("product", out.shape, out.dtype)
        multiply(step, product, a, b)
        self.run(step, Add, {"out": out}, {}, a=product, b=addend)


class LowRankGemm(_Adapted):
    name = "cube_low_rank_gemm"
    arguments = ("a", "b", "down", "up", "bias", "residual", "dropped", "scale")

    def steps(self, config: Config, step: Steps) -> None:
        inputs, (out, low) = self.inputs, (self.rows(step, x) for x in self.outputs.values())
        a = self.rows(step, inputs["a"])
        source = self.rows(step, inputs["dropped"]) if "dropped" in inputs else a
        self.scaled_product(step, low, source, self.rounded(step, "down"))
        multiply(step, out, a, inputs["b"], inputs.get("bias"))
        self.add_product(step, out, low, self.rounded(step, "up"), out)
        if residual := inputs.get("residual"):
            self.run(step, Add, {"out": out}, {}, a=out, b=self.rows(step, residual))


class LowRankGemmBackward(_Adapted):
    name = "cube_low_rank_gemm_backward"
    arguments = ("grad", "source", "low", "b", "down", "up", "scale", "dropout", "inputs")

    def steps(self, config: Config, step: Steps) -> None:
        grad, source, low = (self.rows(step, self.inputs[name]) for name in self.arguments[:3])
        dlow = step.scratch("dlow", low.shape, low.dtype)
        self.scaled_product(step, dlow, grad, self.rounded(step, "up").mT)
        multiply(step, self.outputs["ddown"], dlow.mT, source.mT)
        multiply(step, self.outputs["dup"], grad.mT, low.mT)
        if not self.options["inputs"]:
            return
        da, down = self.rows(step, self.outputs["da"]), self.rounded(step, "down")
        multiply(step, da, grad, self.inputs["b"].mT)
        if self.options["dropout"]:
            multiply(step, self.rows(step, self.outputs["ddropped"]), dlow, down.mT)
        else:
            self.add_product(step, da, dlow, down.mT, da)
