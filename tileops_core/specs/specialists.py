"""Specialist libraries, which the benchmark times beside a workload's peers where installed."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import FP8

Peer = Callable[..., Any]


def _flash_dense(
    library: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, deterministic: bool = False
) -> Any:
    return library.flash_attn_func(q, k, v, causal=causal, deterministic=deterministic)


def _flash_paged(
    library: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_len: Tensor,
    block_table: Tensor,
    causal: bool = False,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> Any:
    cache = {"cache_seqlens": kv_len, "page_table": block_table}
    packing = {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q}
    return library.flash_attn_with_kvcache(q, k, v, causal=causal, **cache, **packing)


def _flash_packed(
    library: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    causal: bool = False,
) -> Any:
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return library.flash_attn_varlen_func(q, k, v, *packing, causal=causal)


@cache
def _mla_schedule(library: Any, shape: torch.Size, lengths: Tensor) -> Any:
    """Its first call fills this in, and a model's layers share it."""
    return library.get_mla_metadata()


def _mla_decode(
    library: Any,
    q: Tensor,
    cache: Tensor,
    kv_len: Tensor,
    block_table: Tensor,
    scale: float,
    v_dim: int = 512,
) -> Any:
    schedule = _mla_schedule(library, q.shape, kv_len)
    return library.flash_mla_with_kvcache(
        q,
        cache[:, :, None],
        block_table,
        kv_len,
        v_dim,
        *schedule,
        softmax_scale=scale,
        causal=True,
    )


def _sparse_mla(
    library: Any, q: Tensor, kv: Tensor, indices: Tensor, scale: float, v_dim: int = 512
) -> Any:
    return library.flash_mla_sparse_fwd(q, kv[:, None], indices[:, None], scale, v_dim)


def _deep_gemm(
    library: Any, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype
) -> Tensor:
    out = a.new_empty((len(a), len(b)), dtype=out_dtype)
    library.fp8_gemm_nt((a, a_scale), (b, b_scale), out)
    return out


def _recurrence(
    name: str,
    library: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
    state: Tensor | None = None,
) -> Any:
    name = "kda" if log_decay.dim() == 4 else name
    function = getattr(library, f"{'chunk' if q.shape[1] > 1 else 'fused_recurrent'}_{name}")
    gates = {"g": log_decay} if beta is None else {"g": log_decay, "beta": beta}
    # As ours does, it finds the last state, which then gets no gradient.
    return function(q, k, v, **gates, initial_state=state, output_final_state=True)[0]


def _rms_norm(library: Any, x: Tensor, weight: Tensor, eps: float = 1e-6) -> Any:
    return library.liger_rms_norm(x, weight, eps, in_place=False)


def _layer_norm(library: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Any:
    return library.liger_layer_norm(x, weight, bias, eps)


def _swiglu(library: Any, gate: Tensor, up: Tensor) -> Any:
    return library.liger_swiglu(gate, up)


def _cross_entropy(library: Any, logits: Tensor, target: Tensor) -> Any:
    return library.liger_cross_entropy(logits, target)


def _linear_loss(library: Any, hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    return library.liger_fused_linear_cross_entropy(hidden, weight, target)


_FLASH = "FlashAttention-3", "flash_attn_interface"
_MLA = "FlashMLA", "flash_mla"
_FLA = "flash-linear-attention", "fla.ops"
_LIGER = "Liger", "liger_kernel.transformers.functional"
# The op, the library's name and module, a form of call, and whether its backward can be timed.
# Liger's other backward passes overwrite what they saved, and so cannot be repeated.
_SPECIALISTS: tuple[tuple[str, str, str, Peer, bool], ...] = (
    ("attention", *_FLASH, _flash_dense, True),
    ("attention", *_FLASH, _flash_paged, False),
    ("attention_varlen", *_FLASH, _flash_packed, True),
    ("attention_varlen", *_FLASH, _flash_paged, False),
    ("mla_decode", *_MLA, _mla_decode, False),
    ("sparse_mla", *_MLA, _sparse_mla, False),
    ("gemm_fp8", "DeepGEMM", "deep_gemm", _deep_gemm, False),
    ("linear_attention", *_FLA, partial(_recurrence, "simple_gla"), True),
    ("gated_delta_rule", *_FLA, partial(_recurrence, "gated_delta_rule"), True),
    ("rms_norm", *_LIGER, _rms_norm, True),
    ("layer_norm", *_LIGER, _layer_norm, True),
    ("gated_activation", *_LIGER, _swiglu, False),
    ("cross_entropy", *_LIGER, _cross_entropy, False),
    ("linear_cross_entropy", *_LIGER, _linear_loss, False),
)


def installed(op: str, arguments: Mapping[str, Any], backward: bool) -> Iterator[tuple[str, Peer]]:
    """The name and function of each that has a form for just these arguments."""
    for its_op, name, module, form, differentiable in _SPECIALISTS:
        wanted = its_op == op and (differentiable or not backward)
        if wanted and _takes(form, arguments) and find_spec(module.partition(".")[0]):
            yield name, partial(_call, module, form)


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _takes(form: Peer, arguments: Mapping[str, Any]) -> bool:
    given = _given(arguments)
    try:
        signature(form).bind(None, **given)
    except TypeError:
        return False
    if form is _deep_gemm:  # Only scales by block.
        return bool(given["b_scale"].dim() == 2 and len(given["b_scale"]) < len(given["b"]))
    return not any(isinstance(x, Tensor) and x.dtype in (FP8, torch.uint8) for x in given.values())


def _call(module: str, form: Peer, **arguments: Any) -> Any:
    return form(import_module(module), **_given(arguments))
