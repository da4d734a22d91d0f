"""`gemm`, `grouped_gemm` and its backward."""

from tileops.backend import Config, Steps
from tileops_ascend.matmul.product import clear_ungrouped, multiply, refusal
from tileops_ascend.operands import FLOATS, AscendKernel


class ProductKernel(AscendKernel):
    def decline(self) -> str | None:
        if any(
            view.dtype.is_floating_point and view.dtype not in FLOATS
            for view in self.outputs.values()
        ):
            return super().decline() or "the 910B has no float64"
        shapes = {name: view.shape for name, view in self.inputs.items() if len(view.shape) > 1}
        return super().decline() or refusal(**shapes)


class Gemm(ProductKernel):
    name = "cube_gemm"
    arguments = ("a", "b", "bias", "trans_a", "trans_b", "activation", "out_dtype")

    def steps(self, config: Config, step: Steps) -> None:
        a, b, options = self.inputs["a"], self.inputs["b"], self.options
        a, b = a.mT if options["trans_a"] else a, b if options["trans_b"] else b.mT
        multiply(step, self.outputs["out"], a, b, self.inputs.get("bias"), options["activation"])


class GroupedGemm(ProductKernel):
    name, arguments = "cube_grouped_gemm", ("a", "b", "offsets")

    def steps(self, config: Config, step: Steps) -> None:
        (a, b, offsets), out = self.inputs.values(), self.outputs["out"]
        multiply(step, out, a, b, offsets=offsets)
        clear_ungrouped(step, out, offsets, a.shape[0])


class GroupedGemmBackward(ProductKernel):
    name, arguments = "cube_grouped_gemm_backward", ("grad", "a", "offsets")

    def steps(self, config: Config, step: Steps) -> None:
        (grad, a, offsets), out = self.inputs.values(), self.outputs["out"]
        multiply(step, out, grad.mT, a.mT, offsets=offsets)
        clear_ungrouped(step, out, offsets, a.shape[0])
