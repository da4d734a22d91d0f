"""Softmax attention over `[batch, sequence, head, channel]` tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tileops_core.cases import Arguments, Case, Workload
from tileops_core.checks import (
    FLOATS,
    INDICES,
    check_dtype,
    check_flag,
    check_number,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Output, Spec
from tileops_core.specs.attention.attention_cases import attention_cases

MAX_HEAD_DIM = 256
# The reference scores this many pairs at a time, so its memory is linear in the length.
_SCORES_PER_CHUNK = 1 << 25


class Attention(Spec):
    """Sequence `b` owns the keys `kv_start[b] <= j < kv_len[b]`. Its query `i < q_len[b]` stands
    at position `kv_len[b] - q_len[b] + i`, which `causal` and `window` are measured from.

    A query with no key gives 0, and an `lse` of -inf or its sink. Lengths are clamped to the
    tensors' sizes.
    """

    name = "attention"
    outputs = ("out", "lse")
    autocast = ("q", "k", "v")
    checked = ("q_len", "kv_start", "kv_len")

    def infer(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
        q_len: Tensor | None = None,
        kv_start: Tensor | None = None,
        kv_len: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        deterministic: bool = False,
    ) -> tuple[Output, ...]:
        _check_tensors(q, k, v)
        batch, queries, heads, _ = q.shape
        if sinks is not None:
            check_dtype("sinks", sinks, (q.dtype, torch.float32))
            check_shape("sinks", sinks, (heads,), "one for each query head")
        for name, lengths in (("q_len", q_len), ("kv_start", kv_start), ("kv_len", kv_len)):
            if lengths is not None:
                check_dtype(name, lengths, INDICES)
                check_shape(name, lengths, (batch,), "one for each sequence")
        check_flag("causal", causal)
        check_flag("deterministic", deterministic)
        _check_score_options(scale, window, softcap)
        out = Output((batch, queries, heads, v.shape[3]), q.dtype)
        return out, Output((batch, heads, queries), torch.float32)

    def check_values(self, q: Tensor, k: Tensor, **arguments: Any) -> None:
        for name, limit in (
            ("q_len", q.shape[1]),
            ("kv_start", k.shape[1]),
            ("kv_len", k.shape[1]),
        ):
            lengths = arguments[name]
            for sequence, value in enumerate([] if lengths is None else lengths.tolist()):
                if not 0 <= value <= limit:
                    raise ValueError(f"{name}[{sequence}] must be within 0..{limit}, got {value}")

    def reference(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        q_len: Tensor | None,
        kv_start: Tensor | None,
        kv_len: Tensor | None,
        causal: bool,
        scale: float | None,
        window: tuple[int, int] | None,
        softcap: float | None,
        deterministic: bool,
    ) -> tuple[Tensor, ...]:
        batch, queries, heads, dim = q.shape
        keys, kv_heads = k.shape[1:3]
        if deterministic and batch > 1:
            # PyTorch's order of summation depends on the batch size.
            def alone(b: int) -> tuple[Tensor, ...]:
                qkv = (t[b : b + 1] for t in (q, k, v))
                lengths = (t if t is None else t[b : b + 1] for t in (q_len, kv_start, kv_len))
                given = (*qkv, sinks, *lengths, causal, scale, window, softcap, deterministic)
                return self.reference(*given)  # type: ignore[arg-type]

            return tuple(map(torch.cat, zip(*map(alone, range(batch)), strict=True)))

        def bounds(lengths: Tensor | None, default: int, limit: int) -> Tensor:
            given = torch.full((batch,), default, device=q.device) if lengths is None else lengths
            return given.long().clamp(0, limit)[:, None]

        q_end, kv_end = bounds(q_len, queries, queries), bounds(kv_len, keys, keys)
        query, key = torch.arange(queries, device=q.device), torch.arange(keys, device=q.device)
        live, owned = query < q_end, (key >= bounds(kv_start, 0, keys)) & (key < kv_end)
        # Unowned memory may hold NaN, which a weight of 0 would not cancel.
        q = q.where(live[..., None, None], 0).unflatten(2, (kv_heads, heads // kv_heads))
        k, v = (t.where(owned[..., None, None], 0) for t in (k, v))
        left, right = _reach(causal, window, queries + keys)

        outs, lses = [], []
        step = max(1, _SCORES_PER_CHUNK // max(1, batch * heads * keys))
        for first in range(0, max(queries, 1), step):
            rows = slice(first, first + step)
            ahead = key - (kv_end - q_end + query[rows])[..., None]
            visible = live[:, rows, None] & owned[:, None] & (ahead >= -left) & (ahead <= right)
            scores = torch.einsum("bqhgd,bkhd->bhgqk", q[:, rows], k).flatten(1, 2)
            scores = scores * (dim**-0.5 if scale is None else scale)
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            weights, lse = _softmax(scores, visible[:, None], sinks)
            weights = weights.to(v.dtype).unflatten(1, (kv_heads, heads // kv_heads))
            outs.append(torch.einsum("bhgqk,bkhd->bqhgd", weights, v).flatten(2, 3))
            lses.append(lse)
        return torch.cat(outs, 1), torch.cat(lses, 2)

    def flops(
        self, q: Tensor, v: Tensor, causal: bool, window: tuple[int, int] | None, **_: Any
    ) -> int:
        """Counts the mask's area, so a causal square is half of a full one. Lengths live on the
        device and are not read."""
        batch, queries, heads, dim = q.shape
        keys = v.shape[1]
        left, right = _reach(causal, window, queries + keys)

        def twice_area_up_to(ahead: int) -> int:
            def square(side: int) -> int:
                return max(side, 0) ** 2

            low, high = keys - queries + ahead, keys + ahead
            return square(high) - square(low) - square(high - keys) + square(low - keys)

        twice_area = twice_area_up_to(right) - twice_area_up_to(-left - 1)
        return batch * heads * twice_area * (dim + v.shape[3])

    def cases(self) -> Iterable[Case]:
        return attention_cases()

    def workloads(self) -> Iterable[Workload]:
        def sizes(
            batch: int, length: int, heads: tuple[int, int], dim: int, causal: bool
        ) -> Arguments:
            return lambda make: {
                "q": make.randn(batch, length, heads[0], dim),
                "k": make.randn(batch, length, heads[1], dim),
                "v": make.randn(batch, length, heads[1], dim),
                "causal": causal,
            }

        fa2 = {"FlashAttention-2": _sdpa_on(SDPBackend.FLASH_ATTENTION)}
        peers = {"cuDNN": _sdpa_on(SDPBackend.CUDNN_ATTENTION), **fa2}
        llama = sizes(4, 4096, (32, 8), 128, True)
        yield Workload("causal 4x4096 32/8 D128", llama, peers, 1.0)
        yield Workload("causal 1x16384 32/8 D128", sizes(1, 16384, (32, 8), 128, True), peers, 1.0)
        yield Workload("full 4x4096 32/8 D128", sizes(4, 4096, (32, 8), 128, False), peers, 0.95)
        yield Workload("causal 16x1024 32/32 D64", sizes(16, 1024, (32, 32), 64, True), peers, 0.95)
        yield Workload("causal 4x4096 32/8 D128 sm80", llama, fa2, 0.9, backend="cuda-sm80")
        yield Workload("host", sizes(1, 128, (8, 8), 128, True), {"SDPA": _sdpa}, 1.0, host=True)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_dtype("q", q, FLOATS)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_same_dtype(name, tensor, "q", q)
        if tensor.dim() != 4:
            raise ValueError(
                f"{name} must be [batch, sequence, head, channel], got shape {list(tensor.shape)}"
            )
        if tensor.shape[3] % 8 != 0 or not 0 < tensor.shape[3] <= MAX_HEAD_DIM:
            raise ValueError(
                f"{name}'s head size must be a multiple of 8 up to {MAX_HEAD_DIM}, "
                f"got {tensor.shape[3]}"
            )
    check_shape("k", k, (q.shape[0], *k.shape[1:3], q.shape[3]), "q's batch and head size")
    check_shape("v", v, (*k.shape[:3], v.shape[3]), "k's batch, length and heads")
    if k.shape[2] == 0 or q.shape[2] % k.shape[2] != 0:
        raise ValueError(
            f"q's head count must be a multiple of k's, got {q.shape[2]} and {k.shape[2]}; "
            "the layout is [batch, sequence, head, channel]"
        )


def _check_score_options(scale: float | None, window: object, softcap: float | None) -> None:
    if scale is not None:
        check_number("scale", scale)
    if softcap is not None:
        check_number("softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"softcap must be above 0, or None for no cap, got {softcap}")
    if window is not None:
        sides = window if isinstance(window, tuple | list) else ()
        if len(sides) != 2 or not all(isinstance(side, int) for side in sides):
            raise TypeError(f"window must be a pair of ints (left, right), got {window!r}")
        if min(sides) < -1:
            raise ValueError(f"window's sides must be at least 0, or -1 for no limit, got {window}")


def _reach(causal: bool, window: tuple[int, int] | None, unlimited: int) -> tuple[int, int]:
    """How far a query sees behind and ahead of its position."""
    left, right = (unlimited if side < 0 else min(side, unlimited) for side in window or (-1, -1))
    return left, 0 if causal else right


def _softmax(scores: Tensor, visible: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and lse of `[B, H, Sq, Sk]` scores, finite in value and gradient for empty rows."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)).where(visible, -torch.inf)
    sink = scores.new_full((1,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    logits = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1)
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.where(~empty, 0)
    weights = logits.softmax(-1).where(~empty, 0)
    return weights[..., :-1], logits.logsumexp(-1).where(~empty[..., 0], -torch.inf)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    grouped = q.shape[2] != k.shape[2]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
    return out.transpose(1, 2)


def _sdpa_on(backend: SDPBackend) -> Callable[..., Tensor]:
    def run(**arguments: Any) -> Tensor:
        with sdpa_kernel(backend):
            return _sdpa(**arguments)

    return run
