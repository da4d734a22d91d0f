"""Choose the tiles of Hopper's attention, and the order in which blocks take them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tileops.backend import Config, Steps, programs_in
from tileops_cuda.hopper import CONSUMERS, HopperKernel
from tileops_portable.attention.problem import PIECE, AttentionKernel
from tileops_portable.authoring import round_up

program = programs_in("tileops_cuda.attention.programs")

# One section's keys and values fill at most half of L2, which keeps a copy for each partition.
_SECTION_BYTES = 24 << 20
# From this many queries and keys, a third consumer repays what a taller tile wastes at the edges.
_LONG = 3072


class Tiling(NamedTuple):
    width: int
    v_width: int
    """The head sizes rounded up to 64; TMA pads with zeros."""
    block_n: int
    stages: int
    piece: int
    """With pages, how many keys one load brings; else 1."""
    consumers: int = CONSUMERS

    @property
    def block_m(self) -> int:
        return 64 * self.consumers

    @property
    def narrow(self) -> bool:
        """Whether there is shared memory for an output tile. Without, the output leaves through
        `q`'s tile, and so delays the next."""
        return max(self.width, self.v_width) <= 128

    @property
    def holds_q(self) -> bool:
        """Whether there are registers for it."""
        return self.narrow and self.consumers == CONSUMERS


class HopperAttention(HopperKernel, AttentionKernel):
    name = "hopper_attention"

    def prepare(self) -> None:
        super().prepare()
        self.width, self.v_width = round_up(self.dim, 64), round_up(self.v_dim, 64)

    def decline(self) -> str | None:
        if self.variant.paged:
            if self.page % PIECE:
                return f"TMA needs pages of a multiple of {PIECE} keys"
            if "kv_start" in self.inputs:
                return "its blocks of keys start on a page, so it takes no kv_start with pages"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        width, v_width = self.width, self.v_width
        # The widest block of keys that registers and shared memory hold.
        if width <= 192 and v_width <= 128:
            block_n = 128
        else:
            block_n = 96 if v_width <= 192 and width + v_width <= 384 else 80
        stages = 3 if width + v_width <= 128 else 2
        fitting = max(1, _SECTION_BYTES // (2 * self.keys * (width + v_width)))
        tilings = [(2, block_n, stages)]
        if width + v_width <= 128:
            length = min(self.queries * self.batches // self.sequences, self.behind)
            first = length >= _LONG and not self.repeatable
            tilings.insert(0 if first else 1, (3, block_n, stages))
        else:  # Short sequences and narrow windows may gain from a smaller block.
            tilings.append((2, 64, stages + (width + v_width <= 256)))
        heads = self.batches * self.heads
        sections = dict.fromkeys((min(fitting * self.heads // self.kv_heads, heads), heads))
        return [
            {"block_n": block_n, "consumers": consumers, "stages": stages, "section_heads": section}
            for consumers, block_n, stages in tilings
            for section in sections
        ]

    def steps(self, config: Config, step: Steps) -> None:
        block_n, variant = config["block_n"], self.variant
        piece = math.gcd(self.page, block_n) if variant.paged else 1
        tiling = Tiling(
            self.width, self.v_width, block_n, config["stages"], piece, config["consumers"]
        )
        step.launch(
            program("forward:hopper_attention", variant=variant, tiling=tiling),
            **self.operands(step),
            counter=step.scratch("counter", (1,), torch.int32) if variant.ragged else None,
            blocks=min(
                self.slots(self.queries, tiling.block_m) * self.heads, self.target.processors
            ),
            section_heads=config["section_heads"],
        )
