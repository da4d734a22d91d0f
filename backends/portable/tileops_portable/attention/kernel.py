"""Choose a configuration of a portable attention program, and launch it."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_portable.attention.backward import OWNED, flash_attention_backward
from tileops_portable.attention.decode import flash_decode
from tileops_portable.attention.forward import flash_attention
from tileops_portable.attention.gradients import PLANES, STAT_ROWS
from tileops_portable.attention.problem import (
    AttentionBackwardKernel,
    AttentionKernel,
    AttentionProblem,
    packed,
)
from tileops_portable.attention.variant import tile_width
from tileops_portable.attention.workers import count_workers, too_many_keys, with_share_scratch
from tileops_portable.operands import with_scratch
from tileops_portable.target import ceil_div

FEW_QUERIES = 16
# Blocks that stream keys on each processor; fewer where each leaves a partial output to merge.
_STREAMS, _FEW_STREAMS = 4, 3.5


def _forward_bytes(problem: AttentionProblem, block_m: int, block_n: int) -> int:
    width, v_width = tile_width(problem.dim), tile_width(problem.v_dim)
    return 2 * (block_m * max(width, v_width) + block_n * (width + v_width))


class FlashAttention(AttentionKernel):
    name = "flash_attention"

    def configs(self, call: Call) -> Sequence[Config]:
        problem, limit = AttentionProblem(call), self.target_of(call.device).shared_bytes
        tiles = [(128, 64, 128 if problem.v_dim <= 128 else 256), (64, 64, 128), (64, 32, 128)]
        fitting = [
            {"block_m": m, "block_n": n, "threads": threads}
            for m, n, threads in tiles
            if _forward_bytes(problem, m, n) <= limit
        ]
        return fitting[:2]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem = AttentionProblem(call)
        program = self.target_of(call.device).load(
            flash_attention, variant=problem.variant, dim=problem.dim, v_dim=problem.v_dim, **config
        )
        return problem.forward_launcher(self, program)


class FlashDecode(AttentionKernel):
    name = "flash_decode"

    def decline(self, call: Call) -> str | None:
        if call.tensors["q"].shape[1] > FEW_QUERIES:
            return f"it takes up to {FEW_QUERIES} queries"
        if call.options["deterministic"]:
            return "how it cuts a sequence's keys depends on the rest of the batch"
        problem = AttentionProblem(call)
        return super().decline(call) or too_many_keys(problem.batches, problem.keys)

    def configs(self, call: Call) -> Sequence[Config]:
        problem, target = AttentionProblem(call), self.target_of(call.device)
        rows = problem.queries * problem.heads // problem.kv_heads
        block_m = 16 if rows <= 16 else 64
        narrow = problem.dim + problem.v_dim <= (160 if block_m == 16 else 256)
        block_n = 64 if narrow else 32
        tiles = problem.kv_heads * ceil_div(rows, block_m)
        few = problem.batches * tiles < target.processors
        most = int(target.processors * (_FEW_STREAMS if few else _STREAMS)) // tiles
        seen = ceil_div(min(problem.keys, problem.behind + problem.queries), block_n)
        # Memory is the bound, so a few workers less cost nothing.
        counts = dict.fromkeys(
            count_workers(problem.batches, seen, limit, merge_cost=seen * problem.batches)
            for limit in (most, most // 2, 2 * most)
        )
        return [{"block_m": block_m, "block_n": block_n, "workers": count} for count in counts]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target = AttentionProblem(call), self.target_of(call.device)
        program = target.load(
            flash_decode,
            variant=problem.variant,
            dim=problem.dim,
            v_dim=problem.v_dim,
            block_m=config["block_m"],
            block_n=config["block_n"],
            overlap=target.overlaps_launches(),
        )
        out = (problem.batches, problem.queries, problem.heads, tile_width(problem.v_dim))
        program = with_share_scratch(program, 10, config["workers"], out, call.device)
        return problem.forward_launcher(self, program)


def statistics_shape(problem: AttentionProblem) -> tuple[int, ...]:
    return problem.heads, len(PLANES), problem.slots(STAT_ROWS) * STAT_ROWS


class FlashAttentionBackward(AttentionBackwardKernel):
    name = "flash_attention_backward"

    def configs(self, call: Call) -> Sequence[Config]:
        problem = AttentionProblem(call)
        wide = tile_width(problem.dim) + tile_width(problem.v_dim) > 256
        return [{"walked": OWNED // 2 if wide or problem.variant.softcap else OWNED}]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem = AttentionProblem(call)
        program = self.target_of(call.device).load(
            flash_attention_backward,
            variant=problem.variant,
            has_grad_lse="grad_lse" in call.tensors,
            dim=problem.dim,
            v_dim=problem.v_dim,
            **config,
        )
        program = with_scratch(program, 15, statistics_shape(problem), call.device)
        return problem.backward_launcher(self, program)


PackedFlashAttention = packed(FlashAttention)
PackedFlashAttentionBackward = packed(FlashAttentionBackward)
