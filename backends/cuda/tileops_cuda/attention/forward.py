"""Choose the tiles of Hopper's attention, and the order in which blocks take them."""

import math
from collections.abc import Sequence

import torch

from tileops.backend import Config, Steps, programs_in
from tileops_cuda.attention.tiling import Tiling
from tileops_cuda.hopper import BARRIER_BYTES, CONSUMERS, HopperKernel
from tileops_portable.attention.problem import FP8, AttentionKernel, unexpanded
from tileops_portable.authoring import VECTOR_BYTES, ceil_div, round_up

program = programs_in("tileops_cuda.attention.programs")

# One section's keys and values fill at most half of L2, which keeps a copy for each partition.
_SECTION_BYTES = 24 << 20
# From this many queries and keys, a larger tile repays what it wastes at the edges.
_LONG = 3072
_MOST_TILE_HEADS = 4


class HopperForward(HopperKernel, AttentionKernel):
    def prepare(self) -> None:
        super().prepare()
        self.width, self.v_width = round_up(self.dim, 64), round_up(self.v_dim, 64)
        self.narrow = max(self.width, self.v_width) <= 128


class HopperAttention(HopperForward):
    name = "hopper_attention"

    def prepare(self) -> None:
        super().prepare()
        if self.fp8:
            self.variant = self.variant._replace(fp8="qk")
        bias = self.inputs.get("bias")
        self.pairwise_bias = bias is not None and unexpanded(bias, 4).shape[2] > 1
        length = min(self.queries * self.batches // max(self.sequences, 1), self.behind)
        self.is_long = length >= _LONG

    def decline(self) -> str | None:
        if self.fp8 and self.first.dtype != FP8:
            return "its tensor cores take FP8 keys only with FP8 queries"
        if self.fp8 and self.is_wide:
            return self.narrow_only()
        if self.variant.biased:  # TMA needs its blocks to start on 16 bytes.
            keys = unexpanded(self.inputs["bias"], 4).shape[3]
            if keys != self.keys or "kv_start" in self.inputs or self.fp8 or not self.narrow:
                return "a bias needs a value for each key, heads up to 128, no kv_start and no FP8"
        return self.suits_tasks() or super().decline()

    def configs(self) -> Sequence[Config]:
        if halves := self.halves():
            return halves[0].configs()
        width, v_width = self.width, self.v_width
        # The widest block of keys that registers and shared memory hold.
        if self.pairwise_bias and self.variant.bias == "float32":
            block_n = 64
        elif self.is_wide:
            room = self.target.shared_bytes - BARRIER_BYTES - 2 * 128 * width
            block_n = min(room // (4 * (width + v_width)) // 16 * 16, 64)
        elif width <= 192 and v_width <= 128:
            block_n = 128
        else:
            block_n = 96 if v_width <= 192 and width + v_width <= 384 else 80
        fitting = max(1, _SECTION_BYTES // (2 * self.keys * (width + v_width)))
        small = width + v_width <= 128
        tilings = [(2, block_n, 3 if small or (self.fp8 and self.narrow) else 2)]
        place = 0 if self.is_long and not self.repeatable else 1
        if small and not self.variant.biased:
            tilings.insert(place, (3, block_n, 3))
        elif self.fp8 and self.narrow:  # A block's fixed costs weigh more beside a quicker product.
            tilings.insert(place, (2, 192, 2))
        elif not small and block_n > 64:  # Short sequences and narrow windows may gain from it.
            tilings.append((2, 64, 2 + (width + v_width <= 256)))
        heads = self.batches * self.heads
        sections = dict.fromkeys((min(fitting * self.group, heads), heads))
        return [
            {"block_n": block_n, "consumers": consumers, "stages": stages, "section_heads": section}
            for consumers, block_n, stages in tilings
            for section in sections
        ]

    def steps(self, config: Config, step: Steps) -> None:
        for call in self.halves() or [self]:
            call.launch(config, step)

    def _tiling(self, config: Config) -> Tiling:
        variant, consumers = self.variant, config["consumers"]
        # A bias takes the place of the output's tile. FP8 leaves room for one at any width.
        crowded = self.pairwise_bias and self.width + self.v_width > 128
        through_q = crowded or not (self.narrow or self.fp8)
        holds_q = self.narrow and consumers == CONSUMERS and not (through_q or self.fp8)
        # Reading keys once for two heads saves power, and so keeps a long call's clock up.
        cluster = 2 if self.is_long and self.group % 2 == 0 and not variant.ragged else 1
        # Fewer queries of more heads waste less of a packed sequence's last tile.
        plain = consumers == CONSUMERS and not (self.fp8 or variant.biased or self.repeatable)
        heads = math.gcd(self.group, _MOST_TILE_HEADS) if variant.varlen and plain else 1
        # After a short packed sequence the next queries come late, and would hold up its output.
        chained = holds_q and not variant.varlen
        sizes = (self.width, self.v_width, config["block_n"], config["stages"])
        return Tiling(*sizes, consumers, holds_q, through_q, cluster, heads, chained)

    def launch(self, config: Config, step: Steps) -> None:
        variant, tiling = self.variant, self._tiling(config)
        tiles = self.slots(self.queries, tiling.queries) * self.heads // tiling.heads
        operands = self.operands(step)
        if variant.biased:
            bias = operands["bias"]
            operands["bias"] = step.read(bias, align=VECTOR_BYTES // bias.dtype.itemsize)
        step.launch(
            program(
                "forward:hopper_attention",
                variant=variant,
                tiling=tiling,
                pairwise=self.pairwise_bias,
            ),
            **operands,
            counter=step.scratch("counter", (1,), torch.int32) if variant.ragged else None,
            blocks=min(tiles, self.target.processors // tiling.cluster * tiling.cluster),
            section_heads=ceil_div(config["section_heads"], tiling.heads),
        )
