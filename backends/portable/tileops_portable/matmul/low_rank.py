"""`low_rank_gemm` and its backward: round the adapter, take its first product, and add its second
to the layer's own."""

from typing import Any

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import row_count
from tileops_portable.matmul.gemm import OfProducts, as_stored, program


class _Adapted(OfProducts):
    def rounded_adapter(self, step: Steps) -> tuple[View, View]:
        down, up, dtype = self.inputs["down"], self.inputs["up"], self.first.dtype
        if down.dtype == dtype:
            return down, up
        copies = (
            step.scratch("rounded_down", down.shape, dtype),
            step.scratch("rounded_up", up.shape, dtype),
        )
        rounding = program(
            "rounding:round_adapter", dtype=self.dtype, overlaps=self.target.overlaps_launches()
        )
        tensors = {"down": _dense(step, down), "up": _dense(step, up)}
        step.launch(rounding, **tensors, down_out=copies[0], up_out=copies[1])
        return copies

    def add_products(self, step: Steps, out: View, a: View, **others: Any) -> None:
        # `low` must lie as `a` does.
        self.multiply(step, out, a=step.copy_of(a) if as_stored(a, False)[1] else a, **others)


def _dense(step: Steps, matrix: View) -> View:
    return matrix if matrix.stride == (matrix.shape[1], 1) else step.copy_of(matrix)


def _rows(step: Steps, view: View) -> View:
    shape = (row_count(view), view.shape[-1])
    return view.in_place(shape) or step.copy_of(view).view(shape)


class LowRankGemm(_Adapted):
    name = "tiled_low_rank_gemm"
    arguments = ("a", "b", "down", "up", "bias", "residual", "dropped", "scale")

    def steps(self, config: Config, step: Steps) -> None:
        (down, up), (out, low) = self.rounded_adapter(step), self.outputs.values()
        source = self.inputs.get("dropped", self.first)
        self.multiply(step, low, a=source, b=down, scale=self.options["scale"])
        addends = {name: self.inputs.get(name) for name in ("b", "bias", "residual")}
        self.add_products(step, out, self.first, low=_rows(step, low), up=up, **addends)


class LowRankGemmBackward(_Adapted):
    name = "tiled_low_rank_gemm_backward"
    arguments = ("grad", "source", "low", "b", "down", "up", "scale", "dropout", "inputs")

    def steps(self, config: Config, step: Steps) -> None:
        grad, source, low = (_rows(step, self.inputs[name]) for name in ("grad", "source", "low"))
        (down, up), b = self.rounded_adapter(step), self.inputs["b"]
        dlow = step.scratch("dlow", low.shape, low.dtype)
        self.multiply(step, dlow, a=grad, b=up, trans_b=False, scale=self.options["scale"])
        if self.options["inputs"]:
            da = _rows(step, self.outputs["da"])
            if self.options["dropout"]:
                self.multiply(step, da, a=grad, b=b, trans_b=False)
                ddropped = _rows(step, self.outputs["ddropped"])
                self.multiply(step, ddropped, a=dlow, b=down, trans_b=False)
            else:
                self.add_products(step, da, grad, b=b, trans_b=False, low=dlow, up=down.mT)
        self.multiply(step, self.outputs["ddown"], a=dlow.mT, b=source, trans_b=False)
        self.multiply(step, self.outputs["dup"], a=grad.mT, b=low, trans_b=False)
