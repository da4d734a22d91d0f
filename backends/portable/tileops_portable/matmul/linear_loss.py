"""`linear_cross_entropy`, a band of rows at a time: their logits, their losses and slopes, and
the slopes' products."""

import math

import torch

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import TileKernel, ceil_div, dtype_name, round_up
from tileops_portable.matmul.gemm import ALIGN, OfProducts, program

MAX_LOGIT_BYTES = 1 << 30
ROUNDING_THREADS = 128
_TILE_ROWS = 128


class LinearCrossEntropy(OfProducts):
    name = "tiled_linear_cross_entropy"
    arguments = (
        *("hidden", "weight", "target", "bias", "emphasis"),
        *("ignore_index", "reduction", "logit_scale", "softcap", "pulls_hidden", "pulls_weight"),
    )
    asserts_bounds = True

    def prepare(self) -> None:
        self.rows, self.classes = self.first.shape[0], self.inputs["weight"].shape[0]

    def configs(self) -> list[Config]:
        """Equal bands: as few as fit, or twice as many."""
        most = max(MAX_LOGIT_BYTES // (2 * round_up(self.classes, ALIGN)), 1)
        step = _TILE_ROWS if most >= _TILE_ROWS else 1
        bands = ceil_div(self.rows, most // step * step)
        heights = (round_up(ceil_div(self.rows, count), step) for count in (bands, 2 * bands))
        return [{"band": height} for height in dict.fromkeys(heights)]

    def steps(self, config: Config, step: Steps) -> None:
        band, reduction = min(config["band"], self.rows), self.options["reduction"]
        hidden, weight = (_readable(step, self.inputs[name]) for name in ("hidden", "weight"))
        target, emphasis = (step.read(self.inputs.get(name)) for name in ("target", "emphasis"))
        assert target is not None
        losses = self.outputs["out"]
        if reduction != "none":
            losses = step.scratch("losses", (self.rows,), torch.float32)
        padded = step.scratch("logits", (band, round_up(self.classes, ALIGN)), hidden.dtype)
        ones = step.scratch("ones", (1, round_up(band, ALIGN)), hidden.dtype)
        for first in range(0, self.rows, band):
            rows, count = slice(first, first + band), min(band, self.rows - first)
            logits = padded[:count]
            self.multiply(step, logits, a=hidden[rows], b=weight, bias=self.inputs.get("bias"))
            per_row = {"target": target[rows], "emphasis": emphasis and emphasis[rows]}
            self._find_slopes(step, logits=logits, losses=losses[rows], ones=ones[0], **per_row)
            slopes = logits
            if self.options["pulls_hidden"]:
                pull = self.outputs["hidden_pull"][rows]
                self.multiply(step, pull, a=slopes, b=weight, trans_b=False)
            if self.options["pulls_weight"]:
                self._add_to(step, self.outputs["weight_pull"], slopes.mT, hidden[rows], first > 0)
                if "bias" in self.inputs:
                    pull = self.outputs["bias_pull"][None]
                    self._add_to(step, pull, ones[:, :count], slopes, first > 0)
        if reduction != "none":
            step.launch(
                program("linear_loss:total_loss", target_dtype=dtype_name(target.dtype)),
                **{"losses": losses, "target": target, "ignored": self.options["ignore_index"]},
                out=self.outputs["out"].view((1,)),
                counted=self.outputs["count"].view((1,)),
                mean=int(reduction == "mean"),
            )

    def _find_slopes(self, step: Steps, **tensors: View | None) -> None:
        cap = self.options["softcap"]
        dtypes = {"dtype": self.dtype, "target_dtype": self.dtype_of("target")}
        forms = {"capped": cap is not None, "emphasised": "emphasis" in self.inputs}
        step.launch(
            program("linear_loss:logit_slopes", **dtypes, **forms),
            **tensors,
            classes=self.classes,
            ignored=self.options["ignore_index"],
            scale=float(self.options["logit_scale"]),
            cap=float(cap or 1),
            pulls=int(self.options["pulls_hidden"] or self.options["pulls_weight"]),
        )

    def _add_to(self, step: Steps, total: View, a: View, b: View, started: bool) -> None:
        self.multiply(step, total, a=a, b=b, residual=total if started else None, trans_b=False)


def _readable(step: Steps, matrix: View) -> View:
    """If its rows are misaligned, it is copied once, and not for each product."""
    width = matrix.shape[1]
    return matrix if width % ALIGN else step.read(matrix, align=ALIGN)


class LinearCrossEntropyBackward(TileKernel):
    name = "scale_pull"
    arguments = ("grad", "pull", "count", "logit_scale", "dtype")
    dtypes = (torch.float32,)

    def steps(self, config: Config, step: Steps) -> None:
        out, count = self.outputs["out"], self.inputs.get("count")
        size = math.prod(out.shape)
        vector = 1 if size % ALIGN else ALIGN
        stored = torch.float32 if out.dtype == torch.float64 else out.dtype
        step.launch(
            program(
                "rounding:round_pull", dtype=dtype_name(stored), mean=bool(count), vector=vector
            ),
            grad=step.read(self.first, (1,)),
            pull=step.read(self.inputs["pull"], (size,)),
            counted=step.read(count, (1,)),
            out=step.write(out, (size,), dtype=stored),
            scale=float(self.options["logit_scale"]),
            blocks=ceil_div(size, ROUNDING_THREADS * vector),
        )
