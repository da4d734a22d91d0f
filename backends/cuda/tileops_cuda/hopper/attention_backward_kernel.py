"""Choose the tiles of Hopper's attention backward, share its work among the processors, and
launch it."""

import math
from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.attention_backward import hopper_attention_backward
from tileops_cuda.hopper.attention_backward_steps import Tiling
from tileops_cuda.hopper.attention_backward_walk import BLOCK_M
from tileops_cuda.hopper.pipeline import needs_hopper
from tileops_portable.attention.kernel import statistics_shape
from tileops_portable.attention.problem import AttentionBackwardKernel, AttentionProblem, packed
from tileops_portable.operands import with_scratch
from tileops_portable.target import ceil_div, round_up

_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# In steps: loading a block's keys and storing its results, and the two launches that parts add.
_BLOCK_COST = 3
_SPLIT_COST = 8


def _tiling(problem: AttentionProblem) -> Tiling:
    width, v_width = round_up(problem.dim, 64), round_up(problem.v_dim, 64)
    if max(width, v_width) <= 128:
        return Tiling(128, width, v_width)
    if width == 192 and v_width <= 128 and not problem.variant.softcap:
        return Tiling(128, 192, 128, order="last")
    return Tiling(64, round_up(width, 128), round_up(v_width, 128), order="last")


def _parts(call: Call, problem: AttentionProblem, keys: int, processors: int) -> int:
    """How many blocks should share a tile of keys, by an estimate of the launch's steps."""
    lengths = [(problem.queries, problem.keys, problem.sequences)]
    if problem.variant.varlen:
        # One sequence is as long as the hints say, and the others share the remaining rows.
        others = max(problem.sequences - 1, 1)
        queries = min(call.options["max_seqlen_q"], problem.queries)
        length = min(call.options["max_seqlen_k"], problem.keys)
        rest = ((problem.queries - queries) // others, (problem.keys - length) // others, others)
        lengths = [(queries, length, 1), rest]
    group = problem.heads // problem.kv_heads
    longest, total, tiles = 0, 0.0, 0
    for queries, length, count in lengths:
        seen = min(queries, problem.behind + problem.ahead + keys)
        steps = group * ceil_div(seen, BLOCK_M)
        here = count * problem.kv_heads * ceil_div(length, keys)
        # The corner of the scores that a causal mask hides.
        corner = max(min(seen, length) - problem.ahead, 0) ** 2 / 2
        total += here * steps * (1 - corner / max(queries * length, 1))
        longest, tiles = max(longest, steps), tiles + here

    def cost(parts: int) -> float:
        block = ceil_div(longest, parts) + _BLOCK_COST
        work = total + tiles * parts * _BLOCK_COST
        # Equal blocks run in whole waves. Cheap ones fill the gaps that dear ones leave.
        evenness = total / max(tiles * longest, 1)
        waves = ceil_div(tiles * parts, processors) * block * evenness
        packed = max(work / processors + block / 8, block)
        return max(packed, waves if evenness > 0.8 else 0) + _SPLIT_COST * (parts > 1)

    good_enough = 1.04 * min(map(cost, _PARTS))
    return next(parts for parts in _PARTS if cost(parts) <= good_enough)


class HopperAttentionBackward(AttentionBackwardKernel):
    name = "hopper_attention_backward"
    deterministic = False

    def decline(self, call: Call) -> str | None:
        return needs_hopper(self.target_of(call.device)) or super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        problem, processors = AttentionProblem(call), self.target_of(call.device).processors
        parts = _parts(call, problem, _tiling(problem).keys, processors)
        return [
            {"parts": n, "section_heads": 1, "last_waves": 2}
            for n in (parts, 2 if parts == 1 else 1)
        ]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target = AttentionProblem(call), self.target_of(call.device)
        tiling = _tiling(problem)._replace(**{k: config[k] for k in Tiling._fields if k in config})
        program = target.load(
            hopper_attention_backward,
            variant=problem.variant,
            has_grad_lse="grad_lse" in call.tensors,
            tiling=tiling,
        )
        parts, slots = config["parts"], problem.key_slots(tiling.keys)
        key_tiles = (problem.kv_heads, slots) if parts > 1 else (1, 1)
        key_sums = (*key_tiles, tiling.keys, tiling.width + tiling.v_width)
        accumulator = (problem.heads, problem.slots(BLOCK_M), BLOCK_M * tiling.width)
        program = with_scratch(program, 17, key_sums, call.device)
        program = with_scratch(program, 16, accumulator, call.device)
        program = with_scratch(program, 15, statistics_shape(problem), call.device)

        head_parts = math.gcd(parts, problem.heads // problem.kv_heads)
        query_parts, heads = parts // head_parts, problem.batches * problem.kv_heads * head_parts
        blocks_per_head = slots // problem.batches * query_parts
        last_heads = min(ceil_div(config["last_waves"] * target.processors, blocks_per_head), heads)
        order = (head_parts, query_parts, config["section_heads"], last_heads)
        return problem.backward_launcher(self, program, *order)


PackedHopperAttentionBackward = packed(HopperAttentionBackward)
