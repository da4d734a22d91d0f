"""The portable attention kernels: forward, decode, mixed and backward."""

from abc import abstractmethod
from collections.abc import Sequence

import torch

from tileops.backend import Config, Steps, programs_in
from tileops_portable.attention.problem import AttentionBackwardKernel, AttentionKernel
from tileops_portable.attention.variant import (
    DECODE_SETUP,
    LSE_COLUMNS,
    OWNED,
    TASK_FIELDS,
    half_width,
)
from tileops_portable.attention.workers import count_workers, share_scratch, too_many_keys
from tileops_portable.authoring import MAX_EXTENT, ceil_div

program = programs_in("tileops_portable.attention.programs")

FEW_QUERIES = 16
_MOST_ROWS = 16
# The partial results that there is room for, for each task that runs at a time.
_PARTIALS = 4
# Blocks that stream keys on each processor; fewer where each leaves a partial output to merge.
_STREAMS, _FEW_STREAMS = 4, 3.9
_SMALL_BATCH = 512  # Heads, in all sequences.


class _TiledAttention(AttentionKernel):
    """Its program walks the keys as `programs/forward.py` does."""

    def tiles(self) -> Sequence[tuple[int, int, int]]:
        """Rows, keys and threads, from large to small."""
        usual = [(128, 64, 128 if self.v_dim <= 128 else 256), (64, 64, 128), (64, 32, 128)]
        return (
            [(128, 32, 256), (64, 32, 128), (64, 16, 128), (32, 16, 64)] if self.is_wide else usual
        )

    def configs(self) -> Sequence[Config]:
        if halves := self.halves():
            return halves[0].configs()
        rows, keys = 2 * max(self.width, self.v_width), (2 + self.fp8) * (self.width + self.v_width)
        return [
            {"block_m": m, "block_n": n, "threads": threads}
            for m, n, threads in self.tiles()
            if m * rows + n * keys <= self.target.shared_bytes
        ][:2]

    def steps(self, config: Config, step: Steps) -> None:
        for call in self.halves() or [self]:
            call.launch(config, step)

    @abstractmethod
    def launch(self, config: Config, step: Steps) -> None: ...


class FlashAttention(_TiledAttention):
    name = "flash_attention"

    def decline(self) -> str | None:
        return _plain_only(self) or self.suits_tasks() or super().decline()

    def launch(self, config: Config, step: Steps) -> None:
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
        if self.target.has_warpgroups():  # Their kernel multiplies and gathers faster.
            if self.queries * self.group > _MOST_ROWS:
                return f"over {_MOST_ROWS} rows for a key head are better dealt out as tasks"
            if self.variant.paged and self.variant.piece == 1:
                return "such pages are better dealt out as tasks"
        reason = _plain_only(self) or self.narrow_only() or super().decline()
        return reason or too_many_keys(self.batches, self.keys)

    def configs(self) -> Sequence[Config]:
        rows, processors = self.queries * self.group, self.target.processors
        block_m = 16 if rows <= 16 else 64
        narrow = self.dim + self.v_dim <= (160 if block_m == 16 else 256)
        block_n = 64 if narrow else 32
        tiles = self.kv_heads * ceil_div(rows, block_m)
        few = self.batches * tiles < processors
        most = int(processors * (_FEW_STREAMS if few else _STREAMS)) // tiles
        cost = ceil_div(min(self.keys, self.behind + self.queries), block_n) + DECODE_SETUP
        # Memory is the bound, so a few workers less cost nothing.
        counts = dict.fromkeys(
            count_workers(self.batches, cost, limit, merge_cost=cost * self.batches)
            for limit in (most, most // 2, 2 * most)
        )
        return [{"block_m": block_m, "block_n": block_n, "workers": count} for count in counts]

    def steps(self, config: Config, step: Steps) -> None:
        static = {**self.static, **config, "overlap": self.target.overlaps_launches()}
        # Starting early saves a small batch a microsecond, and costs a large one more.
        static["early"] = static["overlap"] and self.batches * self.heads <= _SMALL_BATCH
        out = (self.batches, self.queries, self.heads, self.v_width)
        scratch = share_scratch(step, static.pop("workers"), out)
        step.launch(program("decode:flash_decode", **static), **self.operands(step), **scratch)


def _plain_only(kernel: AttentionKernel) -> str | None:
    return "it takes no bias and no FP8" if kernel.variant.bias or kernel.fp8 else None


class TaskKernel(AttentionKernel):
    """Its program deals the call out as tasks, with `programs/dealing.py`."""

    def decline(self) -> str | None:
        tiles = self.batches * self.queries * self.group // 16 + self.sequences
        if max(self.queries * self.group, tiles * self.kv_heads) > MAX_EXTENT // 2:
            return f"it takes up to {MAX_EXTENT // 2} rows for each key head"
        return super().decline()

    def scratch(self, step: Steps, block_m: int, block_n: int, workers: int) -> Config:
        """For the most tasks that any lengths could make."""
        tiles = self.slots(self.queries * self.group, block_m)
        cut = min(_PARTIALS * workers // self.kv_heads, tiles * ceil_div(self.keys, block_n))
        # With room for one, nothing is cut, and so nothing depends on the rest of the batch.
        cut = 1 if self.options["deterministic"] else max(cut, 1)
        partials = (cut, self.kv_heads, block_m, self.v_width + LSE_COLUMNS)
        return {
            "listed": step.scratch("tasks", (1 + tiles + cut, TASK_FIELDS), torch.int32),
            "partials": step.scratch("partials", partials, torch.float32),
            "workers": workers,
        }


class MixedAttention(TaskKernel, _TiledAttention):
    name = "mixed_attention"

    def configs(self) -> Sequence[Config]:
        """A decoding sequence wastes most of a tall tile, which is for batches of long prompts."""
        prompts = self.batches * self.queries >= 256 * self.sequences
        tall_first = prompts and not self.options["deterministic"]
        return sorted(super().configs(), key=lambda config: config["block_m"], reverse=tall_first)

    def launch(self, config: Config, step: Steps) -> None:
        block_m, block_n = config["block_m"], config["block_n"]
        workers = self.target.processors * (2 if block_m > 64 else 3)
        static = {**self.static, **config, "overlap": self.target.overlaps_launches()}
        step.launch(
            program("mixed:mixed_attention", **static),
            **self.operands(step),
            **self.scratch(step, block_m, block_n, workers),
        )


class FlashAttentionBackward(AttentionBackwardKernel):
    name = "flash_attention_backward"
    statistics_bytes = 1024
    """Of shared memory, with wide heads."""

    def configs(self) -> Sequence[Config]:
        if self.is_wide:
            row_bytes = 4 * (half_width(self.dim) + half_width(self.v_dim))
            return [
                {"owned": owned, "walked": walked}
                for owned, walked in ((64, 32), (64, 16), (32, 16), (16, 16))
                if (owned + walked) * row_bytes + self.statistics_bytes <= self.target.shared_bytes
            ][:1]
        wide = self.width + self.v_width > 256
        return [{"walked": OWNED // 2 if wide or self.variant.softcap else OWNED}]

    def steps(self, config: Config, step: Steps) -> None:
        static = {**self.static, **config, "has_grad_lse": "grad_lse" in self.inputs}
        # Hopper has no other kernel for wide heads. Its products take whole panels of channels.
        in_panels = half_width(self.dim) % 64 == half_width(self.v_dim) % 64 == 0
        if self.is_wide and in_panels and self.target.has_warpgroups():
            static["warpgroups"] = True
        step.launch(program("backward:flash_attention_backward", **static), **self.operands(step))
