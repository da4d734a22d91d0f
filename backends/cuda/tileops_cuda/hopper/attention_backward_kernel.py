"""Choose the tiles of Hopper's attention backward, share its work among the processors, and
launch it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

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
# So many waves of tiles balance well enough unshared, which bounds the sums of `dk` and `dv`.
_ENOUGH_WAVES = 4
# In steps: for a block to load its keys and store its results, or add them to the sums; to launch
# the kernels that clear and read the sums; and for those to pass over one tile.
_STORE_COST, _ADD_COST, _LAUNCH_COST, _TILE_COST = 3, 6, 8, 1 / 32


def _tiling(problem: AttentionProblem) -> Tiling:
    width, v_width = round_up(problem.dim, 64), round_up(problem.v_dim, 64)
    if max(width, v_width) <= 128:
        return Tiling(128, width, v_width)
    # A softcap's slopes would not fit in the registers as well.
    if width == 192 and v_width <= 128 and not problem.variant.softcap:
        return Tiling(128, 192, 128)
    return Tiling(64, round_up(width, 128), round_up(v_width, 128))


class _Load(NamedTuple):
    """An estimate of a call's tiles of keys, and of their steps."""

    tiles: int
    longest: int
    total: float

    def duration(self, parts: int, processors: int) -> float:
        """In steps, if so many blocks share each tile."""
        ends = _STORE_COST if parts == 1 else _ADD_COST
        blocks, longest = self.tiles * parts, ceil_div(self.longest, parts) + ends
        # The last blocks to start leave some processors idle. Equal ones run in whole waves.
        steps = max((self.total + blocks * ends) / processors + longest / 12, longest)
        if self.total > 0.8 * self.tiles * self.longest:
            steps = ceil_div(blocks, processors) * longest
        return steps if parts == 1 else steps + _LAUNCH_COST + self.tiles * _TILE_COST


def _load(call: Call, problem: AttentionProblem, tile: int) -> _Load:
    sequences = [(problem.sequences, problem.queries, problem.keys)]
    if problem.variant.varlen:
        # One sequence is as long as the hints say, and the others share the remaining rows.
        queries = min(call.options["max_seqlen_q"], problem.queries)
        keys = min(call.options["max_seqlen_k"], problem.keys)
        others = max(problem.sequences - 1, 1)
        rest = (others, (problem.queries - queries) // others, (problem.keys - keys) // others)
        sequences = [(1, queries, keys), rest]
    tiles, longest, total = 0, 0, 0.0
    for count, queries, keys in sequences:
        seen = min(queries, problem.behind + problem.ahead + tile)
        steps = problem.heads // problem.kv_heads * ceil_div(seen, BLOCK_M)
        here = count * problem.kv_heads * ceil_div(keys, tile)
        hidden_corner = max(min(seen, keys) - problem.ahead, 0) ** 2 / 2
        total += here * steps * (1 - hidden_corner / max(seen * keys, 1))
        tiles, longest = tiles + here, max(longest, steps)
    return _Load(tiles, longest, total)


def _parts(load: _Load, processors: int) -> Sequence[int]:
    """How many blocks may share a tile of keys: the best estimate, and its neighbours."""
    if load.tiles >= _ENOUGH_WAVES * processors:
        return [1]
    best = min(_PARTS, key=lambda parts: load.duration(parts, processors))
    return list(dict.fromkeys((best, 2 * best, max(best // 2, 1), 1)))


class HopperAttentionBackward(AttentionBackwardKernel):
    name = "hopper_attention_backward"
    deterministic = False

    def decline(self, call: Call) -> str | None:
        return needs_hopper(self.target_of(call.device)) or super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        problem, processors = AttentionProblem(call), self.target_of(call.device).processors
        tiling = _tiling(problem)
        return [
            {"parts": parts, "in_turns": in_turns, "section_heads": section_heads}
            for parts in _parts(_load(call, problem, tiling.keys), processors)
            for in_turns in ((True, False) if tiling.late_dq else (False,))
            for section_heads in (2, 1)
        ]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target = AttentionProblem(call), self.target_of(call.device)
        tiling = _tiling(problem)._replace(in_turns=config["in_turns"])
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
        # The last section is one wave of blocks: more would push each other's queries out of L2.
        wave = ceil_div(target.processors, slots // problem.batches)
        last_heads = min(wave, problem.batches * problem.kv_heads * parts)
        order = (head_parts, parts // head_parts, config["section_heads"], last_heads)
        return problem.backward_launcher(self, program, *order)


PackedHopperAttentionBackward = packed(HopperAttentionBackward)
