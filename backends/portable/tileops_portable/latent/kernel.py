"""Choose a configuration of the portable program for latent attention, and launch it."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_portable.attention.workers import count_workers
from tileops_portable.latent.problem import (
    DENSE_ARGUMENTS,
    SPARSE_ARGUMENTS,
    LatentKernel,
    LatentProblem,
)
from tileops_portable.latent.program import latent_attention
from tileops_portable.target import ceil_div

_BLOCK_N = 32


def _shared_bytes(problem: LatentProblem, block_m: int, slots: int) -> int:
    tiles = 2 * problem.variant.widths[0] * (block_m + slots * _BLOCK_N)
    return tiles + block_m * (6 * _BLOCK_N + 36) + 2048


class MLADecode(LatentKernel):
    name = "latent_attention"
    arguments: tuple[str, ...] = DENSE_ARGUMENTS
    slots = 2
    """Blocks of keys in shared memory."""

    def configs(self, call: Call) -> Sequence[Config]:
        problem, target = LatentProblem(call), self.target_of(call.device)
        tall = problem.rows > 32 and _shared_bytes(problem, 64, self.slots) <= target.shared_bytes
        block_m, threads = (64, 256) if tall else (16, 128)
        needed = _shared_bytes(problem, block_m, self.slots)
        resident = min(target.shared_bytes // needed, 256 // threads)
        most = target.processors * max(resident, 1) // ceil_div(problem.rows, block_m)
        blocks = ceil_div(problem.keys, _BLOCK_N)
        workers = count_workers(problem.sequences, blocks, most, merge_cost=4)
        return [{"block_m": block_m, "threads": threads, "workers": workers}]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target = LatentProblem(call), self.target_of(call.device)
        program = target.load(
            latent_attention,
            variant=problem.variant,
            block_m=config["block_m"],
            block_n=_BLOCK_N,
            threads=config["threads"],
            overlap=target.overlaps_launches(),
            slots=self.slots,
        )
        return problem.launcher(program, config["workers"])


class SparseMLA(MLADecode):
    arguments = SPARSE_ARGUMENTS
