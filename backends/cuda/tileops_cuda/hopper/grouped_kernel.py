"""Launch the Hopper grouped program, for `grouped_gemm`, `gemm_fp8` and `moe`."""

from collections.abc import Sequence
from typing import Any

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.fp8 import hopper_gemm_fp8
from tileops_cuda.hopper.grouped import HALF, hopper_grouped_gemm
from tileops_cuda.hopper.grouped_backward import BLOCK_N, hopper_grouped_gemm_backward
from tileops_cuda.hopper.pipeline import needs_hopper
from tileops_cuda.hopper.product_loop import BLOCK_M, most_stages
from tileops_portable.experts.moe import Moe
from tileops_portable.gemm.fp8_kernel import GemmFP8
from tileops_portable.gemm.grouped_kernel import (
    SHORT_GROUP,
    GroupedGemm,
    GroupedGemmBackward,
    GroupedProblem,
)
from tileops_portable.gemm.groups import SCALE_BLOCK
from tileops_portable.gemm.problem import count_slices, with_partials
from tileops_portable.operands import adapted
from tileops_portable.target import ceil_div


def _count_items(problem: GroupedProblem, cluster: int) -> int:
    """The most tiles, each of which has `BLOCK_M` rows for each block of the cluster."""
    columns = ceil_div(problem.n, HALF if problem.variant.gate else 2 * HALF)
    return ceil_div(problem.most_rows(BLOCK_M), cluster) * columns


class HopperGroupedGemm(GroupedGemm):
    name = "hopper_grouped_gemm"

    def decline(self, call: Call) -> str | None:
        reason = needs_hopper(self.target_of(call.device))
        return reason or super().decline(call) or self._unsuited(call)

    def _unsuited(self, call: Call) -> str | None:
        problem = GroupedProblem(call)
        if problem.variant.offsets and problem.tall_group <= SHORT_GROUP:
            return "with so few rows, the portable kernel streams b faster"
        if problem.variant.scaled and problem.variant.gate and problem.n % SCALE_BLOCK:
            return "the second half of b must start on a block of scales"
        return None

    def kernel_for(self, call: Call) -> GroupedGemm:
        return GroupedGemm(self.target_of) if self._unsuited(call) else self

    def configs(self, call: Call) -> Sequence[Config]:
        problem, target = GroupedProblem(call), self.target_of(call.device)
        config = {"stage_count": most_stages(target.shared_bytes, 2 * HALF)}
        if not problem.variant.scaled:
            return [config]
        clusters = [1]
        if problem.variant.offsets is None and problem.m > BLOCK_M:
            alone, paired = (
                ceil_div(_count_items(problem, size), target.processors // size) for size in (1, 2)
            )
            # Sharing b pays over several waves of tiles, unless an odd row of them adds a wave.
            clusters = [2, 1] if alone == paired > 1 else [1, 2]
        return [{**config, "cluster": size} for size in clusters]

    def product(self, call: Call, config: Config) -> Launcher:
        problem, target = GroupedProblem(call), self.target_of(call.device)
        cluster = config.get("cluster", 1)
        items = _count_items(problem, cluster)
        clusters, slices = target.processors // cluster, 1
        if problem.variant.scaled:
            program = target.load(hopper_gemm_fp8, variant=problem.variant, **config)
            if problem.variant.offsets is None:
                slices = count_slices(items, call.tensors["a"].shape[1], clusters)
            program = with_partials(program, 7, (slices, problem.m, problem.n), call.device)
        else:
            program = target.load(hopper_grouped_gemm, variant=problem.variant, **config)
        return problem.launcher(program, BLOCK_M, min(items * slices, clusters))


class HopperGemmFP8(GemmFP8, HopperGroupedGemm):
    name = "hopper_gemm_fp8"


class HopperGroupedGemmBackward(GroupedGemmBackward):
    name = "hopper_grouped_gemm_backward"

    def decline(self, call: Call) -> str | None:
        return needs_hopper(self.target_of(call.device)) or super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        return [{"stage_count": most_stages(self.target_of(call.device).shared_bytes, BLOCK_N)}]

    def program(self, call: Call, **static: Any) -> Launcher:
        target, (out,) = self.target_of(call.device), call.outputs.values()
        groups, n, k = out.shape
        blocks = min(groups * ceil_div(n, BLOCK_M) * ceil_div(k, BLOCK_N), target.processors)
        return adapted(target.load(hopper_grouped_gemm_backward, **static), (), blocks)


class HopperMoe(Moe):
    name = "hopper_moe"
    grouped = HopperGroupedGemm

    def decline(self, call: Call) -> str | None:
        return needs_hopper(self.target_of(call.device)) or super().decline(call)
