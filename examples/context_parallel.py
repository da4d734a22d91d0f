"""Causal attention over a sequence that is split between ranks, with its gradients.

    torchrun --nproc-per-node 2 examples/context_parallel.py

Each rank keeps its queries while the keys and values travel round a ring, and `merge_attention`
joins the partial results. It runs on GPUs with NCCL, or else on the CPU with gloo.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tileops.functional import attention, merge_attention


def own_tokens(x: Tensor) -> Tensor:
    """This rank's part of `[B, S, ...]`: an early and a late chunk, so all have the same work."""
    rank, chunks = dist.get_rank(), x.unflatten(1, (2 * dist.get_world_size(), -1))
    return torch.cat([chunks[:, rank], chunks[:, -1 - rank]], dim=1)


def ring_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Takes and gives `own_tokens`. `k` and `v` have one shape."""
    rank, ranks, half = dist.get_rank(), dist.get_world_size(), q.shape[1] // 2
    out, lse = attention(q, k, v, causal=True, return_lse=True)
    kv = torch.stack([k, v])
    for step in range(1, ranks):
        kv = PassOn.apply(kv)
        k, v = kv
        if (rank - step) % ranks < rank:  # Their early chunk precedes both of ours.
            part = attention(q, k[:, :half], v[:, :half], return_lse=True)
            out, lse = merge_attention(out, lse, *part)
        else:  # Both of their chunks lie between ours.
            part = attention(q[:, half:], k, v, return_lse=True)
            late_out, late_lse = merge_attention(out[:, half:], lse[..., half:], *part)
            out = torch.cat([out[:, :half], late_out], dim=1)
            lse = torch.cat([lse[..., :half], late_lse], dim=-1)
    return out


class PassOn(torch.autograd.Function):
    """Give a tensor to the next rank and take the previous one's. Gradients go the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return shift(x, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return shift(grads[0].contiguous(), -1)


def shift(x: Tensor, by: int) -> Tensor:
    rank, ranks, received = dist.get_rank(), dist.get_world_size(), torch.empty_like(x)
    send = dist.P2POp(dist.isend, x, (rank + by) % ranks)
    receive = dist.P2POp(dist.irecv, received, (rank - by) % ranks)
    for request in dist.batch_isend_irecv([send, receive]):
        request.wait()
    return received


def compare(device: torch.device) -> dict[str, float]:
    """The ring's relative errors, against attention over the whole sequence on one device."""
    torch.manual_seed(0)  # Every rank draws the same sequence.
    shapes = [(1, 64 * dist.get_world_size(), heads, 64) for heads in (4, 2, 2, 4)]
    *whole, grad = (torch.randn(shape, dtype=torch.bfloat16).to(device) for shape in shapes)
    parts = [own_tokens(x).requires_grad_() for x in whole]

    out = ring_attention(*parts)
    found = out, *torch.autograd.grad(out, parts, own_tokens(grad))
    out = attention(*(x.requires_grad_() for x in whole), causal=True)
    expected = map(own_tokens, (out, *torch.autograd.grad(out, whole, grad)))
    return {
        name: ((x - y).norm() / y.norm()).item()
        for name, x, y in zip(("out", "dq", "dk", "dv"), found, expected, strict=True)
    }


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    errors = ", ".join(f"{name} {error:.1e}" for name, error in compare(device).items())
    print(f"rank {dist.get_rank()} on {device}, relative errors: {errors}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
