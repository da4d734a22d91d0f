"""Latent attention in plain PyTorch, which has no fused peer for it."""

from typing import Any

from torch import Tensor


def attend(q: Tensor, cache: Tensor, scale: float, v_dim: int, **_: Any) -> Tensor:
    rows = cache[:, None]
    return ((q.float() @ rows.float().mT * scale).softmax(-1).to(q.dtype)) @ rows[..., :v_dim]
