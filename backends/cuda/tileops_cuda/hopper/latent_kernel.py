"""Choose a configuration of the Hopper program for latent attention, and launch it."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.latent import WIDTHS, hopper_latent_attention
from tileops_cuda.hopper.latent_loader import BLOCK
from tileops_cuda.hopper.pipeline import needs_hopper
from tileops_portable.attention.workers import count_workers
from tileops_portable.latent.problem import (
    DENSE_ARGUMENTS,
    SPARSE_ARGUMENTS,
    LatentKernel,
    LatentProblem,
)
from tileops_portable.target import ceil_div

# What cutting sequences costs a worker, in blocks of keys.
_MERGE_COST = 8


def _suits_tma(call: Call) -> bool:
    """TMA takes no empty tensor, and copies runs of 16 keys more slowly than they are gathered."""
    cache = call.tensors.get("cache")
    if cache is None or 0 in cache.shape:
        return False
    return "block_table" not in call.tensors or cache.shape[1] % BLOCK == 0


class HopperMLADecode(LatentKernel):
    name = "hopper_latent_attention"
    arguments: tuple[str, ...] = DENSE_ARGUMENTS

    def decline(self, call: Call) -> str | None:
        variant = LatentProblem(call).variant
        if (variant.dim, variant.v_dim) != WIDTHS:
            return "its warpgroups are laid out for keys 576 wide and values 512 wide"
        return needs_hopper(self.target_of(call.device)) or super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        problem = LatentProblem(call)
        most = self.target_of(call.device).processors // ceil_div(problem.rows, BLOCK)
        blocks = ceil_div(problem.keys, BLOCK)
        workers = count_workers(problem.sequences, blocks, most, _MERGE_COST)
        return [{"workers": workers}]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem = LatentProblem(call)
        program = self.target_of(call.device).load(
            hopper_latent_attention, variant=problem.variant, by_tma=_suits_tma(call)
        )
        return problem.launcher(program, config["workers"])


class HopperSparseMLA(HopperMLADecode):
    arguments = SPARSE_ARGUMENTS
