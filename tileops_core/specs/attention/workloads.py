"""The attention calls that the benchmark times, and their peers inside PyTorch."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tileops_core.cases import Arguments, Workload
from tileops_core.specs.attention.formula import unpaged
from tileops_core.specs.attention.inputs import boundaries, dense, packed, paged

_LLAMA = (32, 8)


def _square(batch: int, length: int, heads: tuple[int, int], dim: int, **options: Any) -> Arguments:
    return dense(batch, length, length, heads, dim, **{"causal": True, **options})


def attention_workloads() -> Iterator[Workload]:
    fa2 = {"FlashAttention-2": sdpa_on(SDPBackend.FLASH_ATTENTION)}
    peers = {"cuDNN": sdpa_on(SDPBackend.CUDNN_ATTENTION), **fa2}
    llama, long = _square(4, 4096, _LLAMA, 128), _square(1, 16384, _LLAMA, 128)
    # Few heads, or checking the result would take minutes.
    shorter, longest = (_square(1, length, (4, 1), 128) for length in (16384, 131072))
    yield Workload("causal 4x4096 32/8 D128", llama, peers, 1.0)
    yield Workload("causal 1x16384 32/8 D128", long, peers, 1.0)
    yield Workload("causal 1x16384 4/1 D128", shorter, peers)
    yield Workload("causal 1x131072 4/1 D128", longest, peers)
    yield Workload(
        "full 4x4096 32/8 D128", _square(4, 4096, _LLAMA, 128, causal=False), peers, 0.95
    )
    yield Workload("causal 16x1024 32/32 D64", _square(16, 1024, (32, 32), 64), peers, 0.95)
    yield Workload("causal 2x8192 32/8 D64", _square(2, 8192, (32, 8), 64), peers)
    yield Workload("causal 2x4096 16/8 D256", _square(2, 4096, (16, 8), 256), peers, 0.95)
    yield Workload("causal 4x4096 32/8 D128 sm80", llama, fa2, 0.9, backend="cuda-sm80")

    yield Workload("backward 4x4096 32/8 D128", llama, peers, 0.95, backward=True)
    yield Workload("backward 1x16384 32/8 D128", long, peers, backward=True)
    yield Workload("backward 1x16384 4/1 D128", shorter, peers, backward=True)
    yield Workload("backward 1x131072 4/1 D128", longest, peers, backward=True)

    mla, cudnn = _square(1, 4096, (128, 128), 192, v_dim=128), {"cuDNN": peers["cuDNN"]}
    yield Workload("MLA prefill 1x4096 128 D192/128", mla, cudnn, 0.95)
    yield Workload("backward MLA 1x4096 128 D192/128", mla, cudnn, backward=True)

    gemma = _square(2, 8192, (32, 16), 128, window=(1023, 0), softcap=50.0)
    yield Workload("window softcap 2x8192 32/16", gemma, {"FlexAttention": _flex}, 1.5)

    for batch, keys, floor in ((64, 4096, 0.97), (1, 32768, 0.95)):
        decode = paged(dense(batch, 1, keys, _LLAMA, 128, kv_len=[keys] * batch), 64)
        name = f"paged decode {batch}x{keys} 32/8"
        yield Workload(name, decode, peers, floor, for_peers=_without_pages)
    yield Workload("host", _square(1, 128, (8, 8), 128), {"SDPA": _sdpa}, 1.0, host=True)


def varlen_workloads() -> Iterator[Workload]:
    cu = boundaries(8000, 4100, 2048, 1500, 500, 200, 35, 1)
    uneven, fa2 = packed(cu, heads=_LLAMA, causal=True), {"FlashAttention-2": _flash_varlen}
    yield Workload("causal 1..8000 32/8", uneven, fa2, 1.6)
    yield Workload("backward 1..8000 32/8", uneven, fa2, backward=True)
    one = packed([0, 128], heads=(8, 8), causal=True)
    yield Workload("host", one, {"SDPA": _sdpa_on_one_sequence}, host=True)


def _without_pages(arguments: dict[str, Any]) -> dict[str, Any]:
    """For sequences that fill their pages."""
    caches = {name: unpaged(arguments[name], arguments["block_table"]) for name in "kv"}
    return {"q": arguments["q"], **caches}


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, **_: Any) -> Tensor:
    grouped = q.shape[2] != k.shape[2]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
    return out.transpose(1, 2)


def sdpa_on(backend: SDPBackend) -> Callable[..., Tensor]:
    def run(**arguments: Any) -> Tensor:
        with sdpa_kernel(backend):
            return _sdpa(**arguments)

    return run


def _sdpa_on_one_sequence(q: Tensor, k: Tensor, v: Tensor, causal: bool, **_: Any) -> Tensor:
    return _sdpa(q[None], k[None], v[None], causal)[0]


def _flash_varlen(q: Tensor, k: Tensor, v: Tensor, causal: bool, **given: Any) -> Tensor:
    # The public wrapper's arguments differ from one PyTorch release to the next.
    lengths = (given[f"{name}_{side}"] for name in ("cu_seqlens", "max_seqlen") for side in "qk")
    out: Tensor = torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, causal, False)[0]
    return out


@cache
def _compile_flex(
    length: int, behind: int, softcap: float, device: torch.device
) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # Slow.

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= query - behind)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    mask = create_block_mask(visible, None, None, length, length, device=device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, score_mod=capped, block_mask=mask, enable_gqa=True)


def _flex(
    q: Tensor, k: Tensor, v: Tensor, window: tuple[int, int], softcap: float, **_: Any
) -> Tensor:
    flex = _compile_flex(q.shape[1], window[0], softcap, q.device)
    out: Tensor = flex(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return out.transpose(1, 2)
