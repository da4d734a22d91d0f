"""The functions of the `flash_attn` package, on TileOPs' kernels.

Positional arguments, defaults and results are FlashAttention-2's, and version 3's keywords are
taken too. `num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` are hints for its kernels,
and are ignored. What cannot be served raises `UnsupportedError`.
"""

from typing import Any

import torch
from torch import Tensor

from tileops.functional import attention, attention_varlen
from tileops.integrations._flash_attn_cache import NewTokens
from tileops_core.checks import FP8, check_shape
from tileops_core.errors import UnsupportedError

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

Window = tuple[int | None, int | None]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    **version_3: Any,
) -> Any:
    """`attention` on `[B, S, H, D]`. With `return_attn_probs` it gives `(out, lse, empty)`."""
    sinks = _either(s_aux=s_aux, learnable_sink=learnable_sink)
    options = _options(q, k, softmax_scale, causal, window_size, softcap, sinks, **version_3)
    _refuse(dropout_p=dropout_p)
    if alibi_slopes is not None:
        exact = return_attn_probs or sinks is not None or not causal
        options["bias"] = _alibi(alibi_slopes, q, k.shape[1], None, exact)
    out, lse = attention(q, k, v, deterministic=deterministic, **options)
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    s_aux: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    **version_3: Any,
) -> Any:
    """`attention_varlen` on `[T, H, D]`, or on pages. `lse` is `[H, T]`."""
    sinks = _either(s_aux=s_aux, learnable_sink=learnable_sink)
    options = _options(q, k, softmax_scale, causal, window_size, softcap, sinks, **version_3)
    _refuse(dropout_p=dropout_p, alibi_slopes=alibi_slopes, seqused_q=seqused_q)
    table, rows = _either(block_table=block_table, page_table=page_table), k.shape[0]
    if table is not None:
        if seqused_k is None and cu_seqlens_k is not None:
            seqused_k = cu_seqlens_k.diff()
        cu_seqlens_k, rows = None, table.shape[-1] * k.shape[1]
    # They are only hints, and reading a tensor would wait for the device.
    longest_q = q.shape[0] if isinstance(max_seqlen_q, Tensor) else max_seqlen_q
    longest_k = rows if isinstance(max_seqlen_k, Tensor) else max_seqlen_k
    options |= {"kv_len": seqused_k, "block_table": table, "deterministic": deterministic}
    out, lse = attention_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, longest_q, longest_k, **options
    )
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    s_aux: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    **version_3: Any,
) -> Any:
    """Store `k` and `v` after each sequence's `cache_seqlens` tokens, and attend over the cache."""
    sinks = _either(s_aux=s_aux, learnable_sink=learnable_sink)
    options = _options(q, k_cache, softmax_scale, causal, window_size, softcap, sinks, **version_3)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    table = _either(block_table=block_table, page_table=page_table)
    if cu_seqlens_q is not None:
        _refuse("with cu_seqlens_q", cache_leftpad=cache_leftpad, alibi_slopes=alibi_slopes)
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k goes with v, and rotary_cos with rotary_sin; got only one of a pair")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos is for new keys, got no k")
    if k is not None and cache_seqlens is None:
        raise ValueError("cache_seqlens must say where k and v go, got None")

    # A cache without pages is a pool with one page for each sequence.
    pages = table
    if table is not None:
        _refuse("with pages", cache_batch_idx=cache_batch_idx)
    elif cache_batch_idx is not None:
        pages = table = cache_batch_idx[:, None]
    elif k is not None or cu_seqlens_q is not None:
        pages = torch.arange(batch, dtype=torch.int32, device=q.device)[:, None]
        table = None if cu_seqlens_q is None else pages
    room = k_cache.shape[1] * (1 if table is None else table.shape[-1])
    lengths = room if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)
    check_shape("cache_seqlens", lengths, (batch,), "one for each sequence")

    if k is not None and v is not None and pages is not None:
        added = NewTokens.of(k, cu_seqlens_k_new, batch)
        if rotary_cos is not None and rotary_sin is not None:
            start = lengths if rotary_seqlens is None else rotary_seqlens
            rotation = (start, rotary_cos, rotary_sin, rotary_interleaved)
            moving = causal or options["window"] != (-1, -1)
            q = NewTokens.of(q, cu_seqlens_q, batch).rotate(q, *rotation, moving)
            k = added.rotate(k, *rotation)
        slots = added.slots(lengths, pages, k_cache.shape[1])
        added.store(k_cache, k, slots, options["k_scale"])
        added.store(v_cache, v, slots, options["v_scale"])
        lengths = lengths + added.counts

    options |= {"kv_len": lengths, "block_table": table}
    if cu_seqlens_q is not None:
        out, lse = attention_varlen(
            q, k_cache, v_cache, cu_seqlens_q, None, len(q), room, **options
        )
    else:
        if table is None:
            k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        if alibi_slopes is not None:
            options["bias"] = _alibi(alibi_slopes, q, room, lengths, exact=True)
        out, lse = attention(q, k_cache, v_cache, kv_start=cache_leftpad, **options)
    return (out, lse) if return_softmax_lse else out


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on `[B, S, 3, H, D]`."""
    return flash_attn_func(*_unpack("qkv", qkv), *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` with `kv [B, S, 2, H, D]`."""
    return flash_attn_func(q, *_unpack("kv", kv), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | Tensor, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` on `[T, 3, H, D]`."""
    (q, k, v), lengths = _unpack("qkv", qkv), (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` with `kv [T, 2, H, D]`."""
    return flash_attn_varlen_func(q, *_unpack("kv", kv), *args, **kwargs)


def _unpack(name: str, packed: Tensor) -> Any:
    if packed.dim() < 4 or packed.shape[-3] != len(name):
        shape = list(packed.shape)
        raise ValueError(f"{name} must be [..., {len(name)}, head, channel], got shape {shape}")
    return packed.unbind(-3)


def _options(
    q: Tensor,
    k: Tensor,
    scale: float | None,
    causal: bool,
    window: Window,
    softcap: float | None,
    sinks: Tensor | None,
    /,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    qv: Tensor | None = None,
    attention_chunk: int = 0,
    num_splits: object = None,
    pack_gqa: object = None,
    sm_margin: object = None,
    scheduler_metadata: object = None,
) -> dict[str, Any]:
    _refuse(qv=qv, attention_chunk=attention_chunk)
    return {
        "causal": causal,
        "scale": scale,
        "window": tuple(-1 if side is None or side < 0 else side for side in window),
        "softcap": softcap if softcap and softcap > 0 else None,
        "sinks": sinks,
        # Servers pass these for any cache, and they apply only to FP8.
        "q_scale": q_descale if q.dtype == FP8 else None,
        "k_scale": k_descale if k.dtype == FP8 else None,
        "v_scale": v_descale if k.dtype == FP8 else None,
        "return_lse": True,
    }


def _either(**spellings: Tensor | None) -> Tensor | None:
    first, second = spellings.values()
    if first is not None and second is not None:
        raise ValueError(f"{' and '.join(spellings)} are the same argument, got both")
    return second if first is None else first


def _refuse(when: str = "", **unserved: object) -> None:
    for name, value in unserved.items():
        if isinstance(value, Tensor) or value:
            raise UnsupportedError(f"TileOPs' flash_attn takes no {name} {when}".strip())


def _alibi(slopes: Tensor, q: Tensor, keys: int, kv_len: Tensor | None, exact: bool) -> Tensor:
    """Under a causal mask, the last query's bias differs from each other's by a constant. So unless
    the scores must be `exact`, one row serves them all."""
    queries = q.shape[1] if exact else 1
    end = keys if kv_len is None else kv_len[:, None, None, None]
    position = torch.arange(-queries, 0, device=q.device)[:, None] + end
    distance = (position - torch.arange(keys, device=q.device)).abs()
    return -slopes.detach().float()[..., None, None] * distance
