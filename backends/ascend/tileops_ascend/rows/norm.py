"""The norms, and their backwards."""

from typing import Any, ClassVar

import torch

from tileops.backend import Config, Steps, View
from tileops_ascend.operands import as_matrix, dense, dtype_name
from tileops_ascend.rows.tiles import VectorKernel, program, sizes, small_tiles, tiles


class _Norm(VectorKernel):
    centred: ClassVar[bool] = False

    def settings(self, x: View) -> dict[str, Any]:
        return {
            **sizes(x),
            "centred": self.centred,
            "weighted": "weight" in self.inputs,
            "inverse_width": 1 / x.shape[-1],
            "eps": self.options["eps"],
            "weight_offset": self.options.get("weight_offset", 0.0),
        }

    def vector(self, step: Steps, name: str, dtype: torch.dtype) -> View | None:
        view = self.inputs.get(name)
        return view and (dense(step, view) if view.dtype == dtype else step.copy_of(view, dtype))


class RMSNorm(_Norm):
    name = "vector_rms_norm"
    arguments: ClassVar[tuple[str, ...]] = ("x", "weight", "eps", "weight_offset")

    def steps(self, config: Config, step: Steps) -> None:
        x, width = self.inputs["x"], self.inputs["x"].shape[-1]
        alike = all(view.dtype == x.dtype for view in self.inputs.values())
        wide = x.dtype if alike else torch.float32
        step.launch(
            program("norm:norm", weight_dtype=dtype_name(wide), **tiles(x.dtype, width)),
            **as_matrix(step, "x", x, width),
            **as_matrix(step, "out", self.outputs["out"], width),
            **{name: self.vector(step, name, wide) for name in ("weight", "bias")},
            **self.settings(x),
            biased="bias" in self.inputs,
        )


class LayerNorm(RMSNorm):
    name, arguments = "vector_layer_norm", ("x", "weight", "bias", "eps")
    centred = True


class RMSNormBackward(_Norm):
    name = "vector_rms_norm_backward"
    arguments: ClassVar[tuple[str, ...]] = ("grad", "x", "weight", "eps", "weight_offset")

    def steps(self, config: Config, step: Steps) -> None:
        x, extra = self.inputs.get("x") or self.inputs["total"], self.inputs.get("grad_total")
        count, width = sizes(x).values()
        shared = {name: step.scratch(name, (count,), torch.float32) for name in ("means", "scales")}
        shared |= as_matrix(step, "grad", self.inputs["grad"], width)
        shared |= as_matrix(step, "x", x, width)
        step.launch(
            program("norm_backward:norm_backward", **small_tiles(x.dtype)),
            **shared,
            **as_matrix(step, "extra", extra or shared["x"], width),
            **as_matrix(step, "dx", self.outputs["dx"], width),
            **self.settings(x),
            weight=self.vector(step, "weight", torch.float32),
            has_extra=extra is not None,
        )
        if wanted := [name for name in ("weight", "bias") if name in self.inputs]:
            sums = {
                name: step.scratch(name, (width,), torch.float32) for name in ("dweight", "dbias")
            }
            # Narrow strips, so that there are enough for the cores.
            strips = small_tiles(x.dtype) | {"tile_rows": 32, "tile_width": 128}
            launched = program("norm_backward:norm_parameters", **strips)
            step.launch(launched, **shared, **sums, **sizes(x))
            for name in wanted:
                step.copy(self.outputs[f"d{name}"], sums[f"d{name}"])


class AddRMSNormBackward(RMSNormBackward):
    name = "vector_add_rms_norm_backward"
    arguments = ("grad", "grad_total", "total", "weight", "eps", "weight_offset")


class LayerNormBackward(RMSNormBackward):
    name, arguments = "vector_layer_norm_backward", ("grad", "x", "weight", "bias", "eps")
    centred = True
