"""`attention`, `attention_varlen`, `mla_decode` and `sparse_mla`, in one program's terms."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tileops.backend import Config, Steps, View
from tileops_ascend.attention.arguments import LENGTHS, OPTIONS, problem, program
from tileops_ascend.attention.merge import merge
from tileops_ascend.operands import (
    L1_PITCH,
    VECTOR_CORES,
    AscendKernel,
    dtype_name,
    in_rows,
    indices,
    matrix,
)

_BLOCK = 128
_FEW_ROWS = 32
_WIDEST = 1024
_LEAST_SPLIT = 2 * _BLOCK


def _tile_rows(longest: int, v_dim: int, latent: bool) -> int:
    """As many as leave room in UB for their float32 sums, twice. Latent rows are both keys and
    values, so gathering them takes less room."""
    if longest <= _FEW_ROWS or v_dim > (512 if latent else 256):
        return _FEW_ROWS
    return 128 if v_dim <= 128 else 64


def _tile_width(size: int) -> int:
    return -(-size // 64) * 64


def _direct_span(page: int) -> int | None:
    """The keys in a block that never crosses a page, if such a block is worth loading."""
    return next((span for span in range(_BLOCK, _BLOCK // 2 - 1, -1) if page % span == 0), None)


def _far(view: View, axis: int) -> bool:
    """Whether rows lie too far apart for a load into L1, in the tensor or in a copy of it."""
    return max(view.stride[axis], math.prod(view.shape[axis + 1 :])) > L1_PITCH


class _AttentionKernel(AscendKernel):
    latent = False
    """Whether there is one key head, whose value is the start of its key."""
    sparse = False
    """Whether a page outside the pool is ignored, and not read as zeros."""

    def decline(self) -> str | None:
        if self.latent and self.inputs["q"].shape[-1] > _WIDEST:
            return f"rows of over {_WIDEST} channels do not fit on chip"
        if "k" in self.inputs and self.inputs["k"].dtype.itemsize == 1:
            return "k is FP8, which the 910B lacks"
        return super().decline()

    def attend(
        self, step: Steps, tensors: Sequence[View], longest: int, far_rows: bool, **lengths: View
    ) -> None:
        """Launch the program.

        Args:
            tensors: `q`, `k`, `v`, `out` and `lse`, each `[batch or page, row, head, channel]`.
            longest: the most rows that a sequence is expected to have for one key head.
            far_rows: whether the keys or the values are `_far`.
            lengths: any that are not inputs of that name.
        """
        q, k, v, out, lse = tensors
        options, dim, v_dim = self.options, q.shape[-1], out.shape[-1]
        lengths = {**self.inputs, **lengths}
        boundaries, table = lengths.get("cu_seqlens_q"), lengths.get("block_table")
        span = None if far_rows else _direct_span(k.shape[1]) if table else _BLOCK
        forward = program(
            "forward:attention",
            dtype=dtype_name(q.dtype),
            rows=_tile_rows(longest, v_dim, self.latent),
            dim=_tile_width(max(dim, min(v_dim, 128))),
            v_dim=_tile_width(v_dim),
            gathered=not span,
            # Narrow rows are gathered twice, which saves compiling another program for them.
            shared=self.latent and not span and dim > 64,
        )
        q, k, v = in_rows(step, q), in_rows(step, k, 1), in_rows(step, v, 1)
        keys = k.shape[1] * (table.shape[1] if table else 1)
        batch = boundaries.shape[0] - 1 if boundaries else q.shape[0]
        splits = self._splits(q, k.shape[2], batch, keys)
        parts = step.scratch("parts", (splits, *out.shape), torch.float32)
        lses = step.scratch("lses", (splits, *lse.shape), torch.float32)
        values: dict[str, Any] = {}
        # Packed sequences are all in the one entry of their batch dimension.
        for name, view in (("q", q), ("out", out), ("lse", lses[0] if splits > 1 else lse)):
            values |= {**matrix(name, view), f"{name}_token": view.stride[1]}
            values[f"{name}_batch"] = view.stride[0] if view.shape[0] > 1 else 0
        for name, view in (("k", k), ("v", v)):
            values |= {**matrix(name, view, 1), f"{name}_head": view.stride[2]}
            values[f"{name}_page"] = view.stride[0] if view.shape[0] > 1 else 0
        if splits > 1:
            values["lse"] = lses
        values |= problem(step, lengths, options, q, keys)
        step.launch(
            forward,
            **values,
            kv_heads=k.shape[2],
            group=q.shape[2] // k.shape[2],
            v_dim=v_dim,
            span=span or _BLOCK,
            splits=splits,
            parts=parts if splits > 1 else None,
            parts_pitch=v_dim,
            parts_split=math.prod(out.shape),
            lse_split=math.prod(lse.shape),
            sparse=self.sparse,
            pages=k.shape[0] if table else max(batch, 1),
            page=k.shape[1],
            table_step=table.shape[1] if table else 0,
            **indices(step, "block_table", table),
        )
        if splits > 1:
            merge(step, (out, lse), (parts[0], lses[0]), (parts[1:], lses[1:]))

    def _splits(self, q: View, kv_heads: int, batch: int, keys: int) -> int:
        """Enough for two turns of each cube core."""
        # Splits change the order of the sums. A huge bias leaves their lse too coarse to merge.
        if self.repeatable or "bias" in self.inputs:
            return 1
        tiles = max(batch * kv_heads, math.prod(q.shape[:3]) // _FEW_ROWS)
        return max(min(VECTOR_CORES // tiles, keys // _LEAST_SPLIT), 1)


class Attention(_AttentionKernel):
    name = "cube_attention"
    arguments = (
        "q",
        "k",
        "v",
        "sinks",
        "bias",
        "q_scale",
        "k_scale",
        "v_scale",
        "block_table",
        *LENGTHS,
        *OPTIONS,
    )

    def steps(self, config: Config, step: Steps) -> None:
        (q, k, v), (out, lse) = (self.inputs[name] for name in "qkv"), self.outputs.values()
        longest = q.shape[1] * q.shape[2] // k.shape[2]
        self.attend(step, (q, k, v, out, lse.mT[..., None]), longest, _far(k, -3) or _far(v, -3))


class PackedAttention(_AttentionKernel):
    name = "cube_packed_attention"
    arguments = (*Attention.arguments, "max_seqlen_q", "max_seqlen_k")

    def steps(self, config: Config, step: Steps) -> None:
        (q, k, v), (out, lse) = (self.inputs[name] for name in "qkv"), self.outputs.values()
        longest = (self.options["max_seqlen_q"] or q.shape[0]) * q.shape[1] // k.shape[-2]
        keys = (k, v) if "block_table" in self.inputs else (k[None], v[None])
        tensors = (q[None], *keys, out[None], lse.mT[None, ..., None])
        self.attend(step, tensors, longest, _far(k, -3) or _far(v, -3))


class MLADecode(_AttentionKernel):
    name = "cube_mla_decode"
    arguments = ("q", "cache", "kv_len", "block_table", "scale", "v_dim", "causal")
    latent = True

    def steps(self, config: Config, step: Steps) -> None:
        (q, cache, *_), (out, lse) = self.inputs.values(), self.outputs.values()
        k = in_rows(step, cache)[:, :, None]
        self.attend(
            step, (q, k, k, out, lse.mT[..., None]), q.shape[1] * q.shape[2], _far(cache, -2)
        )


class SparseMLA(_AttentionKernel):
    name = "cube_sparse_mla"
    arguments = ("q", "kv", "indices", "scale", "v_dim")
    latent = sparse = True

    def decline(self) -> str | None:
        if self.inputs["kv"].dtype != self.inputs["q"].dtype:
            return "a packed kv holds FP8, which the 910B lacks"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        # Each token is a sequence, and its indices are its table of one-row pages.
        (q, kv, chosen), (out, lse) = self.inputs.values(), self.outputs.values()
        k = in_rows(step, kv)[:, None, None]
        tensors = (q[:, None], k, k, out[:, None], lse.mT[:, None, :, None])
        self.attend(step, tensors, q.shape[1], far_rows=False, block_table=chosen)
