"""`conv2d`: show the image and the filters with their channels last, and the output as a matrix."""

import math
from collections.abc import Sequence
from typing import Any

from tileops.backend import Config, Steps
from tileops_portable.authoring import MAX_EXTENT, TileKernel, ceil_div
from tileops_portable.matmul.gemm import ALIGN, GemmVariant, program


class TiledConv2d(TileKernel):
    name = "tiled_conv2d"
    arguments = ("x", "weight", "bias", "stride", "padding", "dilation")

    def prepare(self) -> None:
        images, self.filters, *self.size = self.outputs["out"].shape
        self.pixels = images * math.prod(self.size)
        self.variant = GemmVariant(self.dtype, self.dtype, bias="bias" in self.inputs)

    def tiles(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.pixels, block_m) * ceil_div(self.filters, block_n)

    def decline(self) -> str | None:
        _, channels, *taps = self.inputs["weight"].shape
        extents = (
            self.pixels,
            (channels + ALIGN) * math.prod(taps),
            max(self.inputs["x"].shape[2:]) + 2 * max(self.options["padding"]),
            *self.options["stride"],
            *self.options["dilation"],
        )
        if max(extents) > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} output pixels, values in a filter, and padded rows"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        block_n = 128 if self.filters > 64 else 64
        return [{"block_m": 128, "block_n": block_n, "block_k": 32, "stages": 3}]

    def steps(self, config: Config, step: Steps) -> None:
        tiled = program("convolution:tiled_conv2d", variant=self.variant, **config)
        step.launch(tiled, **self.operands(step))

    def operands(self, step: Steps) -> dict[str, Any]:
        x, weight = (step.read(self.inputs[n].movedim(1, -1), align=ALIGN) for n in ("x", "weight"))
        matrix = (self.filters, math.prod(weight.shape[1:]))
        out = self.outputs["out"].as_strided((self.pixels, self.filters), (self.filters, 1))
        return {
            "x": x.view((*x.shape[:3], -1, ALIGN)),
            "weight": weight.in_place(matrix) or step.copy_of(weight).view(matrix),
            "bias": step.read(self.inputs.get("bias")),
            "out": step.write(out, align=ALIGN),
            "out_rows": self.size[0],
            "out_columns": self.size[1],
            "filter_width": weight.shape[2],
            **{
                f"{option}_{axis}": value
                for option in ("stride", "padding", "dilation")
                for axis, value in zip("yx", self.options[option], strict=True)
            },
        }
