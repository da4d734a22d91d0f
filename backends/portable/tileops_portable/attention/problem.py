"""Read any of the four attention ops as the one problem that the programs solve."""

from typing import Any, ClassVar, Self

import torch

from tileops.backend import CACHE_LENGTH_STEP, Steps, View
from tileops_portable.attention.variant import (
    ALIGN,
    MOST_CHANNELS,
    STAT_ROWS,
    AttentionVariant,
    half_width,
    tile_width,
)
from tileops_portable.authoring import HALF_DTYPES, LOG2_E, TileKernel, ceil_div, round_up

PIECE = 16
# The queries in a usual tile, and the fewest keys that repay dealing out tasks.
_TILE, _LONG = 128, 1024
# Positions are int32, and a position plus a window must fit.
MAX_LENGTH = 2**28
FP8 = torch.float8_e4m3fn
SCALES = ("q_scale", "k_scale", "v_scale")
# Tensors that broadcast, and their dimensions.
_BROADCAST = {"bias": 4, **dict.fromkeys(SCALES, 2)}
_HEAD_TENSORS = ("grad", "q", "k", "v", "out", "dq", "dk", "dv")
# Padded and packed batches give their lengths to the same two parameters of a program.
_PARAMETERS = {
    "q_len": "q_bounds",
    "kv_start": "k_bounds",
    "cu_seqlens_q": "q_bounds",
    "cu_seqlens_k": "k_bounds",
}
_COMMON_ARGUMENTS = (
    *("sinks", "kv_len", *_PARAMETERS, "max_seqlen_q", "max_seqlen_k"),
    *("causal", "scale", "window", "softcap", "deterministic"),
)


def positive_scale(step: Steps, q: View, scale: float) -> tuple[View, float]:
    """The online softmax folds the scale into its exponent, so its sign must move to `q`."""
    if scale > 0:
        return q, scale
    return step.copy_of(q, factor=-1.0 if scale else 0.0), -scale or 1.0


class AttentionKernel(TileKernel):
    """A forward kernel, for padded and for packed batches."""

    arguments: ClassVar[tuple[str, ...]] = (*"qkv", "block_table", *_BROADCAST, *_COMMON_ARGUMENTS)
    dtypes = (*HALF_DTYPES, FP8)
    asserts_bounds = True

    def prepare(self) -> None:
        inputs, options = self.inputs, self.options
        varlen, table = "cu_seqlens_q" in inputs, inputs.get("block_table")
        self.batches, self.queries, self.heads, self.dim = _batched("q", inputs["q"])
        _, self.page, self.kv_heads, self.v_dim = _batched("v", inputs["v"])
        self.group, self.fp8 = self.heads // self.kv_heads, inputs["k"].dtype == FP8
        self.keys = self.page * (table.shape[1] if table else 1)
        if self.rounds_cache_length():
            self.keys = round_up(self.keys, CACHE_LENGTH_STEP)
        self.sequences = inputs["cu_seqlens_q"].shape[0] - 1 if varlen else self.batches
        # Starting a block early is harmless only where all the keys before it are the sequence's.
        in_pieces = table and "kv_start" not in inputs and self.page % PIECE == 0
        self.variant = AttentionVariant(
            dtype="bfloat16" if self.first.dtype == FP8 else self.dtype,
            varlen=varlen,
            softcap=options["softcap"] is not None,
            sinks=self.dtype_of("sinks"),
            q_bounds=self.dtype_of("cu_seqlens_q" if varlen else "q_len"),
            k_bounds=self.dtype_of("cu_seqlens_k" if varlen else "kv_start"),
            kv_len=self.dtype_of("kv_len"),
            block_table=self.dtype_of("block_table"),
            piece=PIECE if in_pieces else 1,
            bias={"bool": "uint8"}.get(bias := self.dtype_of("bias") or "", bias) or None,
            fp8="kv" * self.fp8,
            scaled="".join(name[0] for name in SCALES if name in inputs),
        )
        self.scale = self.dim**-0.5 if options["scale"] is None else float(options["scale"])
        unlimited = self.queries + self.keys
        self.behind, ahead = (
            unlimited if side < 0 else min(side, unlimited)
            for side in options["window"] or (-1, -1)
        )
        self.ahead = 0 if options["causal"] else ahead
        self.align = 2 * ALIGN if self.fp8 else ALIGN
        self.dim, self.v_dim = round_up(self.dim, self.align), round_up(self.v_dim, self.align)
        self.width, self.v_width = tile_width(self.dim), tile_width(self.v_dim)
        self.is_wide = max(self.dim, self.v_dim) > MOST_CHANNELS
        self.static = {"variant": self.variant, "dim": self.dim, "v_dim": self.v_dim}

    def decline(self) -> str | None:
        if (longest := max(self.queries, self.keys)) > MAX_LENGTH:
            return f"it takes up to {MAX_LENGTH} rows, not {longest}"
        if self.variant.bias == "float64":
            return "it takes no bias of float64"
        return super().decline()

    def narrow_only(self) -> str | None:
        return f"it takes heads up to {MOST_CHANNELS}" if self.is_wide else None

    def halves(self) -> list[Self]:
        """For values that are too wide, a call on each half of their channels. Each finds the
        scores for itself."""
        if self.v_dim <= MOST_CHANNELS:
            return []
        cut = half_width(self.v_dim)
        return [
            type(self)(
                self.target,
                {**self.inputs, "v": self.inputs["v"][..., channels]},
                {**self.outputs, "out": self.outputs["out"][..., channels]},
                self.options,
                self.repeatable,
            )
            for channels in (slice(cut), slice(cut, None))
        ]

    def suits_tasks(self) -> str | None:
        """Why the call is better dealt out as tasks than by tiles of one head, if it is."""
        if self.variant.paged:
            return "a paged cache is better dealt out as tasks"
        # The choice of a kernel must not depend on the rest of the batch.
        if self.options["deterministic"] or self.keys < max(2 * self.queries, _LONG):
            return None
        idle = 2 * self.slots(self.queries, _TILE) * self.heads <= self.target.processors
        if self.variant.varlen or idle or 2 * self.queries <= _TILE:
            return "few queries over many keys are better dealt out as tasks"
        return None

    def slots(self, rows: int, tile: int) -> int:
        """As `Sequences.slots`, for the queries or the keys."""
        if self.variant.varlen:
            return rows // tile + self.sequences + 2
        return self.batches * ceil_div(rows, tile)

    def operands(self, step: Steps) -> dict[str, Any]:
        """The arguments that every program takes."""
        tensors = self._tensors(step)
        for name in "qkv":
            if tensors[name].dtype == FP8 and name not in self.variant.fp8:
                tensors[name] = step.copy_of(tensors[name], self.outputs["out"].dtype)
        tensors["q"], scale = positive_scale(step, tensors["q"], self.scale)
        return tensors | self._score_options(scale)

    def _tensors(self, step: Steps) -> dict[str, Any]:
        tensors = {}
        for bring, views in ((step.read, self.inputs), (step.write, self.outputs)):
            for name, view in views.items():
                if name in _BROADCAST:
                    view = unexpanded(view, _BROADCAST[name])
                align = self.align if name in _HEAD_TENSORS else 1
                tensors[_PARAMETERS.get(name, name)] = bring(view, _batched(name, view), align)
        return tensors

    def _score_options(self, scale: float) -> dict[str, Any]:
        softcap = self.options["softcap"]
        return {
            "scale_log2": (scale if softcap is None else softcap) * LOG2_E,
            "cap_scale": 0.0 if softcap is None else scale / softcap,
            "behind": self.behind,
            "ahead": self.ahead,
        }


class AttentionBackwardKernel(AttentionKernel):
    arguments = ("grad", "q", "k", "v", "out", "lse", "grad_lse", "bias", *_COMMON_ARGUMENTS)
    asserts_bounds = False

    def operands(self, step: Steps) -> dict[str, Any]:
        shape = (self.heads, self.variant.planes, self.slots(self.queries, STAT_ROWS) * STAT_ROWS)
        own = {"stats": step.scratch("stats", shape, torch.float32), "scale": self.scale}
        return self._tensors(step) | self._score_options(self.scale) | own


def unexpanded(view: View, rank: int) -> View:
    """With so many dimensions, each of size 1 where it repeats. Booleans become bytes."""
    missing = rank - len(view.shape)
    shape = [1 if step == 0 else size for size, step in zip(view.shape, view.stride, strict=True)]
    seen = view.as_strided((*[1] * missing, *shape), (*[0] * missing, *view.stride))
    return seen.view(torch.uint8) if view.dtype == torch.bool else seen


def _batched(name: str, view: View) -> tuple[int, ...]:
    """A tensor's shape. Packed tensors gain a batch dimension of 1; a pool of pages has one."""
    rank = 4 if name in _HEAD_TENSORS else 3 if name.endswith("lse") else len(view.shape)
    return (1,) * (rank - len(view.shape)) + view.shape
