"""`attention`, `attention_varlen`, `mla_decode` and `sparse_mla`, in one program's terms."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_ascend._kernels.operands import (
    L1_PITCH,
    LOWEST,
    AscendKernel,
    dense,
    dtype_name,
    in_rows,
    indices,
    matrix,
)

_BLOCK = 128
_FEW_ROWS = 32
_WIDEST = 1024
_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "q_len", "kv_start", "kv_len", "block_table")
_OPTIONS = ("causal", "scale", "window", "softcap", "deterministic")


def _tile_rows(longest: int, v_dim: int) -> int:
    """As many as leave room in UB for their float32 sums, twice."""
    if longest <= _FEW_ROWS or v_dim > 512:
        return _FEW_ROWS
    return 128 if v_dim <= 128 else 64


def _tile_width(size: int) -> int:
    return -(-size // 64) * 64


def _direct_span(page: int) -> int | None:
    """The keys in a block that never crosses a page, if such a block is worth loading."""
    return next((span for span in range(_BLOCK, _BLOCK // 2 - 1, -1) if page % span == 0), None)


def _far(meta: TensorMeta, axis: int) -> bool:
    """Whether rows lie too far apart for a load into L1, in the tensor or in a copy of it."""
    return max(meta.stride[axis], math.prod(meta.shape[axis + 1 :])) > L1_PITCH


class _AttentionKernel(AscendKernel):
    def _attend(
        self,
        call: Call,
        *,
        longest: int,
        page: int | None,
        far_rows: bool,
        latent: bool = False,
        sparse: bool = False,
    ) -> Callable[..., None]:
        """A launcher for tensors of `[batch or page, row, head, channel]`.

        Args:
            longest: the most rows that a sequence is expected to have for one key head.
            page: the size of a page, if the keys are paged.
            far_rows: whether the keys or the values are `_far`.
            latent: whether a value is the start of its key.
            sparse: whether a page outside the pool is ignored, and not read as zeros.
        """
        options, q_meta = call.options, call.tensors["q"]
        dim, v_dim = q_meta.shape[-1], call.outputs["out"].shape[-1]
        span = None if far_rows else _BLOCK if page is None else _direct_span(page)
        library = self.target.load(
            "attention.forward",
            dtype=dtype_name(q_meta.dtype),
            rows=_tile_rows(longest, v_dim),
            dim=_tile_width(max(dim, min(v_dim, 128))),
            v_dim=_tile_width(v_dim),
            gathered=not span,
            # Narrow rows are gathered twice, which saves compiling another program for them.
            shared=latent and not span and dim > 64,
        )
        scale = dim**-0.5 if options["scale"] is None else options["scale"]
        softcap = options.get("softcap") or 0.0
        left, right = options.get("window") or (-1, -1)
        right = 0 if options.get("causal") else right

        def launch(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            out: Tensor,
            lse: Tensor,
            sinks: Tensor | None = None,
            **lengths: Tensor | None,
        ) -> None:
            q, k, v = in_rows(q), in_rows(k, 1), in_rows(v, 1)
            boundaries, table = lengths.get("cu_seqlens_q"), lengths.get("block_table")
            batch = len(q) if boundaries is None else len(boundaries) - 1
            capacity = k.shape[1] * (1 if table is None else table.shape[1])
            unlimited = q.shape[1] + capacity
            values: dict[str, Any] = {}
            # Packed sequences are all in the one entry of their batch dimension.
            for name, tensor in (("q", q), ("out", out), ("lse", lse)):
                step = tensor.stride(0) if len(tensor) > 1 else 0
                values |= matrix(name, tensor)
                values |= {f"{name}_batch": step, f"{name}_token": tensor.stride(1)}
            for name, tensor in (("k", k), ("v", v)):
                step = tensor.stride(0) if len(tensor) > 1 else 0
                values |= matrix(name, tensor, 1)
                values |= {f"{name}_page": step, f"{name}_head": tensor.stride(2)}
            for name in _LENGTHS:
                values |= indices(name, lengths.get(name))
            self.target.launch(
                library,
                call.device,
                **values,
                batch=batch,
                queries=q.shape[1],
                capacity=capacity,
                kv_heads=k.shape[2],
                group=q.shape[2] // k.shape[2],
                dim=dim,
                v_dim=v_dim,
                left=unlimited if left < 0 else min(left, unlimited),
                right=unlimited if right < 0 else min(right, unlimited),
                span=span or _BLOCK,
                sparse=sparse,
                pages=max(batch, 1) if table is None else len(k),
                page=k.shape[1],
                table_step=0 if table is None else table.shape[1],
                scale=2 * scale / softcap if softcap else scale,
                softcap=softcap,
                sinks=None if sinks is None else dense(sinks.detach().float()),
                has_sinks=sinks is not None,
                lowest=LOWEST,
            )

        return launch


class Attention(_AttentionKernel):
    name = "cube_attention"
    arguments = ("q", "k", "v", "sinks", "q_len", "kv_start", "kv_len", "block_table", *_OPTIONS)

    def launcher(self, call: Call, config: Config) -> Launcher:
        q, k, v = (call.tensors[name] for name in "qkv")
        attend = self._attend(
            call,
            longest=q.shape[1] * q.shape[2] // k.shape[2],
            page=k.shape[1] if "block_table" in call.tensors else None,
            far_rows=_far(k, -3) or _far(v, -3),
        )

        def launch(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *rest: Any) -> None:
            *lengths, out, lse = rest
            named = dict(zip(self.arguments[4:], lengths, strict=False))
            attend(q, k, v, out, lse.mT[..., None], sinks, **named)

        return launch


class PackedAttention(_AttentionKernel):
    name = "cube_packed_attention"
    arguments = (
        *("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "sinks", "kv_len", "block_table"),
        *("max_seqlen_q", "max_seqlen_k", *_OPTIONS),
    )

    def launcher(self, call: Call, config: Config) -> Launcher:
        q, k, v = (call.tensors[name] for name in "qkv")
        paged = "block_table" in call.tensors
        attend = self._attend(
            call,
            longest=(call.options["max_seqlen_q"] or q.shape[0]) * q.shape[1] // k.shape[-2],
            page=k.shape[1] if paged else None,
            far_rows=_far(k, -3) or _far(v, -3),
        )

        def launch(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
            *given, out, lse = rest
            k, v = (k, v) if paged else (k[None], v[None])
            named = dict(zip(self.arguments[3:], given, strict=False))
            attend(q[None], k, v, out[None], lse.mT[None, ..., None], **named)

        return launch


class _LatentKernel(_AttentionKernel):
    """One key head, whose value is the start of its key."""

    def decline(self, call: Call) -> str | None:
        if call.tensors["q"].shape[-1] > _WIDEST:
            return f"rows of over {_WIDEST} channels do not fit on chip"
        return super().decline(call)


class MLADecode(_LatentKernel):
    name = "cube_mla_decode"
    arguments = ("q", "cache", "kv_len", "block_table", "scale", "v_dim", "causal")

    def launcher(self, call: Call, config: Config) -> Launcher:
        q, cache = call.tensors["q"], call.tensors["cache"]
        attend = self._attend(
            call,
            longest=q.shape[1] * q.shape[2],
            page=cache.shape[1] if "block_table" in call.tensors else None,
            far_rows=_far(cache, -2),
            latent=True,
        )

        def launch(
            q: Tensor, cache: Tensor, kv_len: Tensor, table: Tensor | None, out: Tensor, lse: Tensor
        ) -> None:
            k = in_rows(cache)[:, :, None]
            attend(q, k, k, out, lse.mT[..., None], kv_len=kv_len, block_table=table)

        return launch


class SparseMLA(_LatentKernel):
    name = "cube_sparse_mla"
    arguments = ("q", "kv", "indices", "scale", "v_dim")

    def decline(self, call: Call) -> str | None:
        if call.tensors["kv"].dtype != call.tensors["q"].dtype:
            return "a packed kv holds FP8, which the 910B lacks"
        return super().decline(call)

    def launcher(self, call: Call, config: Config) -> Launcher:
        heads = call.tensors["q"].shape[1]
        attend = self._attend(call, longest=heads, page=1, far_rows=False, latent=True, sparse=True)

        def launch(q: Tensor, kv: Tensor, chosen: Tensor, out: Tensor, lse: Tensor) -> None:
            # Each token is a sequence, and its indices are its table of one-row pages.
            k = in_rows(kv)[:, None, None]
            attend(q[:, None], k, k, out[:, None], lse.mT[:, None, :, None], block_table=chosen)

        return launch
