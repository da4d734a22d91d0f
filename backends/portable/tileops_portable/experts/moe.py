"""A mixture's experts as a chain of launches, none of which waits for the host.

The pairs are sorted by expert and given their tokens' rows, the two grouped products follow, and
each token adds up its pairs. Scratch is a row of `H` and one of `I` for each pair. The first
product applies a plain gate itself. Any other is a launch of its own, on a row of `2I` more.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import ceil_div
from tileops_portable.experts.gate import GATE_OPTIONS, GateForm, MoeGate
from tileops_portable.experts.packed import PackedProduct
from tileops_portable.experts.pairs import MoeCombine, MoeDispatch, PairKernel, sort_config
from tileops_portable.int4.kernel import TILE_ROWS
from tileops_portable.matmul.grouped import SCALE_BLOCK, GroupedGemm, fp8_refusal
from tileops_portable.matmul.quantize import QuantizeFP8

_Operand = dict[str, View]
"""A product's `a`, and in FP8 its `a_scale`."""


class Moe(PairKernel):
    name = "tiled_moe"
    arguments = (
        *("x", "w_gate_up", "w_down", "ids", "weights"),
        *("gate_up_scale", "down_scale", "gate_up_bias", "down_bias", "pow2_scale", "group_sizes"),
        *GATE_OPTIONS,
    )
    asserts_bounds = True
    chosen = "ids"

    @property
    def fp8(self) -> bool:
        return self.inputs["w_down"].dtype == torch.float8_e4m3fn

    @property
    def packed(self) -> bool:
        return not self.inputs["w_down"].dtype.is_floating_point

    @property
    def gate_up_rows(self) -> int:
        matrices = self.inputs["w_gate_up"]
        return matrices.shape[1] * (TILE_ROWS if matrices.dtype == torch.int32 else 1)

    def decline(self) -> str | None:
        return super().decline() or (fp8_refusal(self.target) if self.fp8 else None)

    def configs(self) -> Sequence[Config]:
        return [sort_config(self.inputs["ids"])]

    def grouped(self, *call: Any) -> GroupedGemm:
        """The kernel for one of the two products, from its inputs, outputs and options."""
        return GroupedGemm(self.target, *call)

    def steps(self, config: Config, step: Steps) -> None:
        rows = step.scratch("rows", (self.pairs, self.width), self.first.dtype)
        order = {
            "places": step.scratch("places", (self.pairs,), torch.int32).view((-1, self.k)),
            "offsets": step.scratch("offsets", self.inputs["w_down"].shape[:1], torch.int32),
        }
        self.mix(config, step, rows, order)

    def mix(self, config: Config, step: Steps, rows: View, order: dict[str, View]) -> None:
        """The launches. `rows` holds each pair's input, and then its result."""
        middle = self._open_gates(step, self._dispatch(config, step, rows, order), order["offsets"])
        a = self._quantize(step, middle) if self.fp8 else {"a": middle}
        self._multiply(step, {**a, "offsets": order["offsets"]}, "down", rows)
        results = {"rows": rows, **order, "weights": self.inputs["weights"], **self._bias("down")}
        MoeCombine(self.target, results, self.outputs, {}).default_steps(step)

    def _open_gates(self, step: Steps, a: _Operand, offsets: View) -> View:
        """The first product, and its activation."""
        n, bias, dtype = self.gate_up_rows, self._bias("gate_up"), self.first.dtype
        form, a = GateForm.of(self.options, bool(bias)), {**a, "offsets": offsets}
        middle = step.scratch("middle", (self.pairs, n // form.halves), dtype)
        if form == GateForm(form.kind) and not self.packed:
            self._multiply(step, a, "gate_up", middle, form.kind)
            return middle
        both = step.scratch("gate_up", (self.pairs, n), dtype)
        self._multiply(step, a, "gate_up", both)
        inputs = {"rows": both, "offsets": offsets, **bias}
        MoeGate(self.target, inputs, {"out": middle}, self.options).default_steps(step)
        return middle

    def _multiply(
        self, step: Steps, a: _Operand, stack: str, out: View, gate: str | None = None
    ) -> None:
        inputs = {**a, "b": self.inputs[f"w_{stack}"]}
        if self.fp8 or self.packed:
            inputs["b_scale"] = self.inputs[f"{stack}_scale"]
        if self.packed:
            sizes = self.options["group_sizes"]
            options = {"group_size": sizes and sizes[stack == "down"]}
            PackedProduct(self.target, inputs, {"out": out}, options).default_steps(step)
        else:
            self.grouped(inputs, {"out": out}, {"gate": gate}).default_steps(step)

    def _bias(self, stack: str) -> dict[str, View]:
        bias = self.inputs.get(f"{stack}_bias")
        return {"bias": bias} if bias else {}

    def _dispatch(
        self, config: Config, step: Steps, rows: View, order: dict[str, View]
    ) -> _Operand:
        """In FP8, `x` is quantised before it is copied, which is `k` times less work."""
        inputs = {"x": self.first, "ids": self.inputs["ids"]}
        outputs, a = {"rows": rows, **order}, {"a": rows}
        if self.fp8:
            codes, scales = self._quantize(step, self.first).values()
            copies = step.scratch("row_codes", rows.shape, torch.uint8)
            row_scales = step.scratch("row_scales", (self.pairs, scales.shape[1]), torch.float32)
            inputs |= {"x": codes.view(torch.uint8), "scales": scales}
            outputs |= {"rows": copies, "row_scales": row_scales}
            a = {"a": copies.view(codes.dtype), "a_scale": row_scales}
        MoeDispatch(self.target, inputs, outputs, {}).steps(config, step)
        return a

    def _quantize(self, step: Steps, x: View) -> _Operand:
        (count, width), name = x.shape, x.base.name
        codes = step.scratch(f"{name}_codes", x.shape, torch.float8_e4m3fn)
        scales = step.scratch(
            f"{name}_scales", (count, ceil_div(width, SCALE_BLOCK)), torch.float32
        )
        options = {"block": (1, SCALE_BLOCK), "pow2_scale": self.options["pow2_scale"]}
        outputs = {"codes": codes, "scales": scales}
        QuantizeFP8(self.target, {"x": x}, outputs, options).default_steps(step)
        return {"a": codes, "a_scale": scales}
