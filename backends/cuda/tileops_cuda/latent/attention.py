"""`mla_decode` and `sparse_mla` on Hopper."""

from collections.abc import Sequence

from tileops.backend import Config, Steps, programs_in
from tileops_cuda.hopper import HopperKernel
from tileops_portable.attention.workers import count_workers
from tileops_portable.authoring import ceil_div
from tileops_portable.latent.attention import LatentAttention

program = programs_in("tileops_cuda.latent.programs")

WIDTHS = (576, 512)
BLOCK = 64
"""Rows in a tile of queries, and keys in a block."""
# What cutting sequences costs a worker, in blocks of keys.
_MERGE_COST = 8


class HopperLatentAttention(HopperKernel, LatentAttention):
    name = "hopper_latent_attention"

    def decline(self) -> str | None:
        if (self.variant.dim, self.variant.v_dim) != WIDTHS:
            return "its warpgroups are laid out for keys 576 wide and values 512 wide"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        most = self.target.processors // ceil_div(self.rows, BLOCK)
        blocks = ceil_div(self.keys, BLOCK)
        return [{"workers": count_workers(self.sequences, blocks, most, _MERGE_COST)}]

    def steps(self, config: Config, step: Steps) -> None:
        # TMA copies short runs of keys more slowly than they are gathered.
        by_tma = self.table is None or self.page % BLOCK == 0
        attend = program("attention:hopper_latent_attention", variant=self.variant, by_tma=by_tma)
        step.launch(attend, **self.operands(step, config["workers"]))
