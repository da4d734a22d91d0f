"""`grouped_gemm` and its backward, on Hopper."""

from collections.abc import Sequence

from tileops.backend import Config, Steps
from tileops_cuda.hopper import HopperKernel
from tileops_cuda.matmul.gemm import program
from tileops_cuda.matmul.tiles import BLOCK_M, most_stages
from tileops_portable.authoring import ceil_div
from tileops_portable.matmul.gemm import count_slices, partial_products
from tileops_portable.matmul.grouped import (
    SCALE_BLOCK,
    SHORT_GROUP,
    GroupedGemm,
    GroupedGemmBackward,
)

HALF = 128
"""A tile of `b` is two of these: the gate's rows and their partners, or neighbours."""
BLOCK_N = 256


class HopperGroupedGemm(HopperKernel, GroupedGemm):
    name = "hopper_grouped_gemm"

    def decline(self) -> str | None:
        return super().decline() or self.unsuited()

    def unsuited(self) -> str | None:
        if self.variant.offsets and self.tall_group <= SHORT_GROUP:
            return "with so few rows, the portable kernel streams b faster"
        if self.variant.scaled and self.variant.gate and self.n % SCALE_BLOCK:
            return "the second half of b must start on a block of scales"
        return None

    def _items(self, cluster: int) -> int:
        """The most tiles, each of which has `BLOCK_M` rows for each block of the cluster."""
        columns = ceil_div(self.n, HALF if self.variant.gate else 2 * HALF)
        return ceil_div(self.most_rows(BLOCK_M), cluster) * columns

    def configs(self) -> Sequence[Config]:
        config = {"stage_count": most_stages(self.target.shared_bytes, 2 * HALF)}
        if not self.variant.scaled:
            return [config]
        clusters = [1]
        if self.variant.offsets is None and self.m > BLOCK_M:
            alone, paired = (ceil_div(self._items(n), self.target.processors // n) for n in (1, 2))
            # Sharing b pays over several waves of tiles, unless an odd row of them adds a wave.
            clusters = [2, 1] if alone == paired > 1 else [1, 2]
        return [{**config, "cluster": size} for size in clusters]

    def steps(self, config: Config, step: Steps) -> None:
        variant, cluster = self.variant, config.get("cluster", 1)
        items, clusters = self._items(cluster), self.target.processors // cluster
        tensors = self.tensors(step, BLOCK_M)
        if variant.scaled:
            slices = 1 if variant.offsets else count_slices(items, self.first.shape[1], clusters)
            step.launch(
                program("fp8:hopper_gemm_fp8", variant=variant, **config),
                **tensors,
                partials=partial_products(step, slices, self.m, self.n),
                clusters=min(items * slices, clusters),
            )
        else:
            multiply = program("grouped:hopper_grouped_gemm", variant=variant, **config)
            step.launch(multiply, **tensors, blocks=min(items, clusters))


class HopperGroupedGemmBackward(HopperKernel, GroupedGemmBackward):
    name = "hopper_grouped_gemm_backward"

    def configs(self) -> Sequence[Config]:
        return [{"stage_count": most_stages(self.target.shared_bytes, BLOCK_N)}]

    def steps(self, config: Config, step: Steps) -> None:
        groups, n, k = self.outputs["out"].shape
        step.launch(
            program("grouped_backward:hopper_grouped_gemm_backward", **self.static, **config),
            **self.tensors(step),
            blocks=min(
                groups * ceil_div(n, BLOCK_M) * ceil_div(k, BLOCK_N), self.target.processors
            ),
        )
