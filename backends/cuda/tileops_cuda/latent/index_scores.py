"""`index_scores` on Hopper."""

from collections.abc import Sequence

import torch

from tileops.backend import Config, Steps
from tileops_cuda.hopper import BARRIER_BYTES, CONSUMERS, SWIZZLE_BYTES, HopperKernel
from tileops_cuda.latent.attention import program
from tileops_portable.authoring import ceil_div, round_up
from tileops_portable.latent.index_scores import IndexScores, ScoresVariant

BLOCK_N = 64 * CONSUMERS
COLUMNS = 256
_MAX_STAGES = 6
_MAX_ROW_BYTES = 3 * SWIZZLE_BYTES
# Blocks for each processor, and the fewest keys worth a block.
_BLOCKS = 3.5
_MIN_CHUNK = 512


def row_bytes(variant: ScoresVariant) -> int:
    """Whole swizzled panels; TMA pads with zeros."""
    return round_up(variant.dim * getattr(torch, variant.dtype).itemsize, SWIZZLE_BYTES)


class HopperIndexScores(HopperKernel, IndexScores):
    """Paged tokens share no keys, so memory is their bound. They take the portable program, whose
    products then need no widening."""

    name = "hopper_index_scores"
    fewest_heads = 32
    wgmma = True

    def decline(self) -> str | None:
        if reason := super().decline():
            return reason
        if not self.variant.block_table and row_bytes(self.variant) > _MAX_ROW_BYTES:
            return f"it takes keys of up to {_MAX_ROW_BYTES} bytes"
        return None

    def configs(self) -> Sequence[Config]:
        return super().configs() if self.variant.block_table else ({},)

    def steps(self, config: Config, step: Steps) -> None:
        if self.variant.block_table:
            super().steps(config, step)
            return
        rows = (self.target.shared_bytes - BARRIER_BYTES) // row_bytes(self.variant)
        stages = min((rows - COLUMNS) // BLOCK_N, _MAX_STAGES)
        tile_tokens = COLUMNS // self.variant.heads
        chunks = ceil_div(int(_BLOCKS * self.target.processors), ceil_div(self.tokens, tile_tokens))
        chunk = round_up(ceil_div(self.keys, chunks), _MIN_CHUNK)
        score = program("index_scores:hopper_index_scores", variant=self.variant, stages=stages)
        step.launch(score, **self.operands(step, tile_tokens, chunk))
