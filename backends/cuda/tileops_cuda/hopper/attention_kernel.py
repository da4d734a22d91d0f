"""Choose a configuration of a Hopper attention program, and launch it."""

import math
from collections.abc import Sequence

import torch

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.attention import BLOCK_M, Tiling, hopper_attention, uses_counter
from tileops_cuda.hopper.pipeline import needs_hopper
from tileops_portable.attention.problem import PIECE, AttentionKernel, AttentionProblem, packed
from tileops_portable.operands import with_scratch
from tileops_portable.target import round_up

# One section's keys and values fill at most half of L2, which keeps a copy for each partition.
_SECTION_BYTES = 24 << 20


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
        section_heads = fitting * problem.heads // problem.kv_heads
        return [{"block_n": block_n, "stages": stages, "section_heads": section_heads}]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target = AttentionProblem(call), self.target_of(call.device)
        widths, variant = _widths(problem), problem.variant
        piece = math.gcd(problem.page, config["block_n"]) if variant.paged else 1
        tiling = Tiling(*widths, config["block_n"], config["stages"], piece)
        program = target.load(hopper_attention, variant=variant, tiling=tiling)
        counter = (1,) if uses_counter(variant) else None
        program = with_scratch(program, 10, counter, call.device, torch.int32)
        blocks = min(problem.slots(BLOCK_M) * problem.heads, target.processors)
        section_heads = min(config["section_heads"], problem.batches * problem.heads)
        return problem.forward_launcher(self, program, blocks, section_heads)


PackedHopperAttention = packed(HopperAttention)
