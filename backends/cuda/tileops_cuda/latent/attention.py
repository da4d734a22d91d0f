"""`mla_decode` and `sparse_mla` on Hopper."""

from collections.abc import Sequence

from tileops.backend import Config, Steps, View, programs_in
from tileops_cuda.hopper import HopperKernel
from tileops_portable.attention.workers import count_workers
from tileops_portable.authoring import ceil_div
from tileops_portable.latent.attention import LatentAttention

program = programs_in("tileops_cuda.latent.programs")

WIDTHS = (576, 512)
BLOCK = 64
"""Rows in a tile of queries, and keys in a block."""
FEW_HEADS = 16
# What cutting sequences costs a worker, in blocks of keys.
_MERGE_COST = 8


class HopperLatentAttention(HopperKernel, LatentAttention):
    name = "hopper_latent_attention"

    def decline(self) -> str | None:
        if (self.variant.dim, self.variant.v_dim) != WIDTHS:
            return "its warpgroups are laid out for keys 576 wide and values 512 wide"
        return super().decline()

    def most_workers(self) -> int:
        return self.target.processors // ceil_div(self.rows, BLOCK)

    def even_workers(self) -> int:
        """For sequences of equal lengths."""
        blocks = ceil_div(self.keys, BLOCK)
        return count_workers(self.sequences, blocks, self.most_workers(), _MERGE_COST)

    def configs(self) -> Sequence[Config]:
        """Waiting keeps the tensor cores busy, but holds a slot that a load could have had."""
        if self.variant.packed and self.rows > BLOCK:
            first = 0  # Unpacking the keys is the bound.
        else:
            first = 2 if self.variant.sparse or self.rows > 2 * BLOCK else 1
        lates = dict.fromkeys((first, 2, 1, 0))
        return [{"workers": self.even_workers(), "late": late} for late in lates]

    def steps(self, config: Config, step: Steps) -> None:
        workers = config["workers"]
        if self.rows > BLOCK and not self.variant.sparse:
            # Ragged sequences are cut in any case, so they may as well have every processor.
            blocks = self.sequences * ceil_div(self.keys, BLOCK)
            workers = max(workers, min(self.most_workers(), blocks))
        operands = self.operands(step, workers, self.first.dtype)
        # TMA copies short runs of keys more slowly than they are gathered.
        by_tma = self.table is None or self.page % BLOCK == 0
        step.launch(
            program("attention:hopper_latent_attention", variant=self.variant, by_tma=by_tma),
            **operands,
            out_rows=_join_rows(operands["out"]),
            partial_rows=_join_rows(operands["partials"]),
            late=config["late"],
            even_workers=config["workers"],
        )


class HopperFewLatentHeads(HopperLatentAttention):
    name = "hopper_few_latent_heads"

    def decline(self) -> str | None:
        reason = super().decline()
        if reason is None and (self.rows > FEW_HEADS or self.variant.packed):
            return f"it takes up to {FEW_HEADS} heads of all queries, and a 16-bit cache"
        return reason

    def configs(self) -> Sequence[Config]:
        return [{"workers": self.even_workers()}]

    def steps(self, config: Config, step: Steps) -> None:
        attend = program("few_heads:hopper_few_latent_heads", variant=self.variant)
        operands = self.operands(step, config["workers"], self.first.dtype)
        step.launch(attend, **operands)


def _join_rows(tensor: View) -> View:
    count, queries, heads, _ = tensor.shape
    return tensor[..., : WIDTHS[1]].view((count, queries * heads, WIDTHS[1]))
