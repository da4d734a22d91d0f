"""Choose a configuration of a Hopper attention program, and launch it."""

import math
from collections.abc import Sequence

import torch

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.attention import Tiling, hopper_attention
from tileops_cuda.hopper.pipeline import needs_hopper
from tileops_portable.attention.problem import PIECE, AttentionKernel, AttentionProblem, packed
from tileops_portable.operands import with_scratch
from tileops_portable.target import round_up

# One section's keys and values fill at most half of L2, which keeps a copy for each partition.
_SECTION_BYTES = 24 << 20
# From this many queries and keys, a third consumer repays what a taller tile wastes at the edges.
_LONG = 3072


def _widths(problem: AttentionProblem) -> tuple[int, int]:
    return round_up(problem.dim, 64), round_up(problem.v_dim, 64)


class HopperAttention(AttentionKernel):
    name = "hopper_attention"

    def decline(self, call: Call) -> str | None:
        if "block_table" in call.tensors:
            if call.tensors["k"].shape[1] % PIECE:
                return f"TMA needs pages of a multiple of {PIECE} keys"
            if "kv_start" in call.tensors:
                return "its blocks of keys start on a page, so it takes no kv_start with pages"
        return needs_hopper(self.target_of(call.device)) or super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        problem = AttentionProblem(call)
        width, v_width = _widths(problem)
        # The widest block of keys that registers and shared memory hold.
        if width <= 192 and v_width <= 128:
            block_n = 128
        else:
            block_n = 96 if v_width <= 192 and width + v_width <= 384 else 80
        stages = 3 if width + v_width <= 128 else 2
        fitting = max(1, _SECTION_BYTES // (2 * problem.keys * (width + v_width)))
        tilings = [(2, block_n, stages)]
        if width + v_width <= 128:
            length = min(problem.queries * problem.batches // problem.sequences, problem.behind)
            first = length >= _LONG and not call.deterministic
            tilings.insert(0 if first else 1, (3, block_n, stages))
        else:  # Short sequences and narrow windows may gain from a smaller block.
            tilings.append((2, 64, stages + (width + v_width <= 256)))
        heads = problem.batches * problem.heads
        sections = dict.fromkeys((min(fitting * problem.heads // problem.kv_heads, heads), heads))
        return [
            {"block_n": block_n, "consumers": consumers, "stages": stages, "section_heads": section}
            for consumers, block_n, stages in tilings
            for section in sections
        ]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target = AttentionProblem(call), self.target_of(call.device)
        widths, variant = _widths(problem), problem.variant
        piece = math.gcd(problem.page, config["block_n"]) if variant.paged else 1
        tiling = Tiling(*widths, config["block_n"], config["stages"], piece, config["consumers"])
        program = target.load(hopper_attention, variant=variant, tiling=tiling)
        counter = (1,) if variant.ragged else None
        program = with_scratch(program, 10, counter, call.device, torch.int32)
        blocks = min(problem.slots(tiling.block_m) * problem.heads, target.processors)
        return problem.forward_launcher(self, program, blocks, config["section_heads"])


PackedHopperAttention = packed(HopperAttention)
