"""`mla_decode` and `sparse_mla`, and the packed cache.

Latent attention is decode with one key head, whose value is the first `v_dim` channels of its key.
Sparse attention is the same thing again: each token is a sequence, and its indices are a table of
pages that hold one key each.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tileops.backend import CACHE_LENGTH_STEP, Config, Steps, View, programs_in
from tileops_portable.attention.problem import MAX_LENGTH, positive_scale
from tileops_portable.attention.variant import ALIGN, AttentionVariant
from tileops_portable.attention.workers import count_workers, share_scratch, too_many_keys
from tileops_portable.authoring import (
    LOG2_E,
    RowKernel,
    TileKernel,
    ceil_div,
    dtype_name,
    read_rows,
    round_up,
    row_count,
    vector_of,
)

program = programs_in("tileops_portable.latent.programs")

MAX_WIDTH = 576
PANEL = 64
"""Tiles are padded with zeros to a multiple of so many channels."""
SCALED_CHANNELS = 128
CODES, SCALES, ROTARY = 512, 4, 64
"""A packed key: so many FP8 values, float32 scales and bfloat16 values, in this order."""
_MAX_V_DIM = 512
_BLOCK_N = 32


class LatentVariant(NamedTuple):
    """`kv_len` and `block_table` are those inputs' dtypes, or None."""

    dtype: str
    dim: int
    v_dim: int
    kv_len: str | None
    block_table: str | None
    packed: bool = False

    @property
    def sparse(self) -> bool:
        return self.kv_len is None

    @property
    def op(self) -> str:
        return "sparse_mla" if self.sparse else "mla_decode"

    @property
    def widths(self) -> tuple[int, int]:
        return round_up(self.dim, PANEL), round_up(self.v_dim, PANEL)

    @property
    def attention(self) -> AttentionVariant:
        return AttentionVariant(self.dtype, kv_len=self.kv_len, block_table=self.block_table)


def sections(packed: View) -> tuple[View, View, View]:
    """The codes, scales and rotary values of packed rows."""
    rotary = CODES + 4 * SCALES
    return (
        packed[..., :CODES].view(torch.float8_e4m3fn),
        packed[..., CODES:rotary].view(torch.float32),
        packed[..., rotary:].view(torch.bfloat16),
    )


class LatentAttention(TileKernel):
    name = "latent_attention"
    arguments = ("q", "cache", "kv_len", "block_table", "kv", "indices", "scale", "v_dim", "causal")
    asserts_bounds = True
    slots = 2
    """Blocks of keys in shared memory."""

    def prepare(self) -> None:
        q, sparse = self.first, "indices" in self.inputs
        self.cache = self.inputs["kv" if sparse else "cache"]
        self.table = self.inputs.get("indices" if sparse else "block_table")
        self.sequences, self.heads = q.shape[0], q.shape[-2]
        self.queries, self.page = (1, 1) if sparse else (q.shape[1], self.cache.shape[1])
        self.rows = self.queries * self.heads
        self.keys = (
            self.page * self.table.shape[1]
            if self.table
            else round_up(self.page, CACHE_LENGTH_STEP)
        )
        self.variant = LatentVariant(
            dtype=self.dtype,
            dim=q.shape[-1],
            v_dim=self.options["v_dim"],
            kv_len=self.dtype_of("kv_len"),
            block_table=dtype_name(self.table.dtype) if self.table else None,
            packed=self.cache.dtype == torch.uint8,
        )

    def rounds_cache_length(self) -> bool:
        return self.table is None

    def decline(self) -> str | None:
        if self.variant.dim > MAX_WIDTH or self.variant.v_dim > _MAX_V_DIM:
            return f"it takes keys up to {MAX_WIDTH} wide, and values up to {_MAX_V_DIM}"
        if max(self.keys, self.rows) > MAX_LENGTH:
            return f"it takes up to {MAX_LENGTH} keys, and as many heads of all queries"
        return super().decline() or too_many_keys(self.sequences, self.keys)

    def _shared_bytes(self, block_m: int) -> int:
        tiles = 2 * self.variant.widths[0] * (block_m + self.slots * _BLOCK_N)
        return tiles + block_m * (6 * _BLOCK_N + 36) + 2048

    def configs(self) -> Sequence[Config]:
        limit = self.target.shared_bytes
        tall = self.rows > 32 and self._shared_bytes(64) <= limit
        block_m, threads = (64, 256) if tall else (16, 128)
        resident = min(limit // self._shared_bytes(block_m), 256 // threads)
        most = self.target.processors * max(resident, 1) // ceil_div(self.rows, block_m)
        workers = count_workers(self.sequences, ceil_div(self.keys, _BLOCK_N), most, merge_cost=4)
        return [{"block_m": block_m, "threads": threads, "workers": workers}]

    def steps(self, config: Config, step: Steps) -> None:
        attend = program(
            "attention:latent_attention",
            variant=self.variant,
            block_m=config["block_m"],
            block_n=_BLOCK_N,
            threads=config["threads"],
            overlap=self.target.overlaps_launches(),
            slots=self.slots,
        )
        step.launch(attend, **self.operands(step, config["workers"]))

    def operands(
        self, step: Steps, workers: int, partials: torch.dtype = torch.float32
    ) -> dict[str, Any]:
        variant, rows = self.variant, (self.sequences, self.queries, self.heads)
        q = step.read(self.first, (*rows, variant.dim), ALIGN)
        q, scale = positive_scale(step, q, float(self.options["scale"]))
        pages = (self.cache.shape[0], self.page, self.cache.shape[-1])
        pool = step.read(self.cache, pages, vector_of(self.cache))
        cache, scales, rotary = sections(pool) if variant.packed else (pool, None, None)
        lse, unlimited = self.outputs["lse"], self.queries + self.keys
        if variant.sparse:
            lse = lse.as_strided((self.sequences, self.heads, 1), (1, self.sequences, 1))
        return {
            **{"q": q, "cache": cache, "scales": scales, "rotary": rotary, "lse": lse},
            "kv_len": step.read(self.inputs.get("kv_len")),
            "block_table": step.read(self.table),
            "out": step.write(self.outputs["out"], (*rows, variant.v_dim), ALIGN),
            **share_scratch(step, workers, (*rows, variant.widths[1]), partials),
            "scale_log2": scale * LOG2_E,
            "behind": unlimited,
            "ahead": 0 if self.options.get("causal") else unlimited,
        }


class PackMLACache(RowKernel):
    name = "pack_rows"
    arguments = ("kv",)

    def steps(self, config: Config, step: Steps) -> None:
        out = self.outputs["out"].view((row_count(self.first), -1))
        codes, scales, rotary = map(out.view, (torch.float8_e4m3fn, torch.float32, torch.bfloat16))
        pack = program("pack:pack_mla_cache", dtype=self.dtype)
        step.launch(pack, kv=read_rows(step, self.first), codes=codes, scales=scales, rotary=rotary)
