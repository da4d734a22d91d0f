"""The timed calls of `moe_route` and `moe`, and their peers."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileops_core.cases import Arguments, Workload, compiled_peer, viewed
from tileops_core.specs.experts.moe_cases import mixture
from tileops_core.specs.experts.route_cases import DEEPSEEK, routing


def route_workloads() -> Iterator[Workload]:
    peers = {"PyTorch": _top_softmax, "torch.compile": compiled_peer(_top_softmax)}
    for tokens in (4096, 32):
        name = f"8 of 128, {tokens} tokens"
        yield Workload(name, routing(tokens, 128, 8), peers, compared=_weights)
    yield Workload("DeepSeek-V3, 32 tokens", routing(32, 256, 8, **DEEPSEEK), compared=_weights)


def _weights(arguments: dict[str, Any], output: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """Peers may break ties another way. The function gives the ids first, and the spec last."""
    return output[1] if isinstance(output, tuple) else output


def _top_softmax(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(1, dtype=torch.float32).topk(k)
    return ids, weights / weights.sum(1, keepdim=True)


def _layer(tokens: int) -> Arguments:
    """A layer of Qwen3-30B-A3B."""
    return viewed(mixture(tokens, 8, 128, 2048, 768), lambda w: w.softmax(1), "weights")


def moe_workloads() -> Iterator[Workload]:
    peers = {"sort and _grouped_mm": _sort_and_multiply}
    for tokens, floor in ((4096, 1.4), (32, 1.2)):
        yield Workload(f"8 of 128, H=2048, I=768, {tokens} tokens", _layer(tokens), peers, floor)
    yield Workload("backward, 4096 tokens", _layer(4096), peers, backward=True)


def _sort_and_multiply(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    keys, order = ids.flatten().sort()
    experts = torch.arange(len(w_down), device=x.device)
    offsets = torch.searchsorted(keys, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w_gate_up.mT, offsets).chunk(2, 1)
    rows = torch._grouped_mm(F.silu(gate) * up, w_down.mT, offsets)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (weights.to(x.dtype)[:, None] @ rows[places].unflatten(0, ids.shape))[:, 0]
