"""`joined_gemm` and `gated_gemm`. With few tiles these decline, and their compositions split K."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import ceil_div, row_count
from tileops_portable.matmul.gemm import (
    ALIGN,
    GemmVariant,
    TiledGemm,
    count_slices,
    program,
    tiling_of,
)


class Projections(TiledGemm):
    weights: ClassVar[tuple[str, ...]]
    splits = False

    def prepare(self) -> None:
        self.m, self.k, self.batches = row_count(self.first), self.first.shape[-1], 1
        self.widths = [self.inputs[name].shape[0] for name in self.weights]
        self.n = sum(self.widths)
        self.variant = GemmVariant(
            self.dtype,
            self.dtype,
            activation=self.options.get("activation"),
            overlap=self.target.overlaps_launches(),
        )

    def decline(self) -> str | None:
        if any(self.inputs[name].stride[1] != 1 for name in self.weights):
            return "it would copy a weight whose rows are not contiguous"
        if count_slices(self.tiles(16, 32), self.k, self.target.processors) > 2:
            return "it does not split K, and would leave most processors idle"
        return super().decline()

    def tiles(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.m, block_m) * sum(ceil_div(n, block_n) for n in self.widths)

    def operands(self, step: Steps) -> dict[str, Any]:
        def matrix(view: View) -> tuple[View, tuple[int, int], int]:
            return view, (row_count(view), view.shape[-1]), ALIGN

        inputs = {
            name: step.read(view) if name.startswith("bias") else step.read(*matrix(view))
            for name, view in self.inputs.items()
        }
        return inputs | {name: step.write(*matrix(view)) for name, view in self.outputs.items()}


class JoinedGemm(Projections):
    name = "tiled_joined_gemm"
    arguments = ("a", "b0", "b1", "b2", "bias0", "bias1", "bias2")
    weights = ("b0", "b1", "b2")

    @property
    def variants(self) -> tuple[GemmVariant, ...]:
        return tuple(self.variant._replace(bias=f"bias{i}" in self.inputs) for i in range(3))

    def steps(self, config: Config, step: Steps) -> None:
        step.launch(
            program("projections:joined_gemm", variants=self.variants, tiling=tiling_of(config)),
            **self.operands(step),
        )


class GatedGemm(Projections):
    name = "tiled_gated_gemm"
    arguments = ("a", "gate", "up", "activation")
    weights = ("gate", "up")

    def configs(self) -> Sequence[Config]:
        """`gemm`'s tiles, with half of the columns from each weight. Each warp needs 16 by 8."""
        halved = (
            {**config, "block_n": max(config["block_n"] // 2, 16)} for config in super().configs()
        )
        return [
            {
                **config,
                "threads": min(config["threads"], config["block_m"] * config["block_n"] // 4),
            }
            for config in halved
        ]

    def steps(self, config: Config, step: Steps) -> None:
        step.launch(
            program("projections:gated_gemm", variant=self.variant, tiling=tiling_of(config)),
            **self.operands(step),
        )
