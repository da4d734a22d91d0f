"""`quantize_fp8`: fit a tile to the blocks that share a scale."""

import math
from collections.abc import Sequence

from tileops.backend import Config, Steps
from tileops_portable.authoring import MAX_EXTENT, RowKernel, RowTile, ceil_div, vector_of
from tileops_portable.matmul.gemm import program


class QuantizeFP8(RowKernel):
    name = "quantize_blocks"
    arguments = ("x", "block", "pow2_scale")

    def prepare(self) -> None:
        # A block is no larger than the matrix.
        self.height, self.length = map(min, self.options["block"], self.first.shape[-2:])

    def decline(self) -> str | None:
        if (blocks := math.prod(self.outputs["scales"].shape)) > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} blocks, not {blocks}"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        chunk = next((chunk for chunk in (32, 128, 1024) if self.length <= chunk), 8192)
        return [{"lanes": chunk // (4 * vector_of(self.first)), "loads": 4}]

    def steps(self, config: Config, step: Steps) -> None:
        x, (codes, scales) = self.first, self.outputs.values()
        tile = RowTile(config["lanes"], config["loads"], vector_of(x))
        height, length, (rows, chunk) = self.height, self.length, tile.shape
        tall, (*batch, count, width) = height > 1, x.shape
        shape = (math.prod(batch), count, width) if tall else (1, math.prod(batch) * count, width)
        masked = bool((length < width and length % chunk) or (1 < height < count and height % rows))
        vector = 1 if masked else vector_of(x, width)
        quantize = program(
            "quantize:quantize_fp8",
            dtype=self.dtype,
            vector=vector,
            tile=tile,
            tall=tall,
            streamed=tall or length > chunk,
            masked=masked,
            fused=self.target.has_fused_multiply_add(),
        )
        step.launch(
            quantize,
            x=step.read(x, shape, vector),
            codes=step.write(codes, shape, vector),
            scales=step.write(scales, (shape[0], ceil_div(shape[1], height), scales.shape[-1])),
            height=height,
            length=length // vector,
            pow2=int(self.options["pow2_scale"]),
        )
