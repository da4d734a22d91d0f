"""The portable attention kernels: forward, decode and backward."""

from collections.abc import Sequence

from tileops.backend import Config, Steps, programs_in
from tileops_portable.attention.problem import AttentionBackwardKernel, AttentionKernel
from tileops_portable.attention.variant import OWNED
from tileops_portable.attention.workers import count_workers, share_scratch, too_many_keys
from tileops_portable.authoring import ceil_div

program = programs_in("tileops_portable.attention.programs")

FEW_QUERIES = 16
# Blocks that stream keys on each processor; fewer where each leaves a partial output to merge.
_STREAMS, _FEW_STREAMS = 4, 3.5


class FlashAttention(AttentionKernel):
    name = "flash_attention"

    def fits(self, block_m: int, block_n: int) -> bool:
        queries = block_m * max(self.width, self.v_width)
        return 2 * (queries + block_n * (self.width + self.v_width)) <= self.target.shared_bytes

    def configs(self) -> Sequence[Config]:
        tiles = [(128, 64, 128 if self.v_dim <= 128 else 256), (64, 64, 128), (64, 32, 128)]
        return [
            {"block_m": m, "block_n": n, "threads": threads}
            for m, n, threads in tiles
            if self.fits(m, n)
        ][:2]

    def steps(self, config: Config, step: Steps) -> None:
        step.launch(
            program("forward:flash_attention", **self.static, **config), **self.operands(step)
        )


class FlashDecode(AttentionKernel):
    name = "flash_decode"

    def rounds_cache_length(self) -> bool:
        return "block_table" not in self.inputs

    def decline(self) -> str | None:
        if self.queries > FEW_QUERIES:
            return f"it takes up to {FEW_QUERIES} queries"
        if self.options["deterministic"]:
            return "how it cuts a sequence's keys depends on the rest of the batch"
        return super().decline() or too_many_keys(self.batches, self.keys)

    def configs(self) -> Sequence[Config]:
        rows, processors = self.queries * self.heads // self.kv_heads, self.target.processors
        block_m = 16 if rows <= 16 else 64
        narrow = self.dim + self.v_dim <= (160 if block_m == 16 else 256)
        block_n = 64 if narrow else 32
        tiles = self.kv_heads * ceil_div(rows, block_m)
        few = self.batches * tiles < processors
        most = int(processors * (_FEW_STREAMS if few else _STREAMS)) // tiles
        seen = ceil_div(min(self.keys, self.behind + self.queries), block_n)
        # Memory is the bound, so a few workers less cost nothing.
        counts = dict.fromkeys(
            count_workers(self.batches, seen, limit, merge_cost=seen * self.batches)
            for limit in (most, most // 2, 2 * most)
        )
        return [{"block_m": block_m, "block_n": block_n, "workers": count} for count in counts]

    def steps(self, config: Config, step: Steps) -> None:
        static = {**self.static, **config, "overlap": self.target.overlaps_launches()}
        out = (self.batches, self.queries, self.heads, self.v_width)
        scratch = share_scratch(step, static.pop("workers"), out)
        step.launch(program("decode:flash_decode", **static), **self.operands(step), **scratch)


class FlashAttentionBackward(AttentionBackwardKernel):
    name = "flash_attention_backward"

    def configs(self) -> Sequence[Config]:
        wide = self.width + self.v_width > 256
        return [{"walked": OWNED // 2 if wide or self.variant.softcap else OWNED}]

    def steps(self, config: Config, step: Steps) -> None:
        static = {**self.static, **config, "has_grad_lse": "grad_lse" in self.inputs}
        step.launch(program("backward:flash_attention_backward", **static), **self.operands(step))
