"""Attention's memory is its outputs and a share linear in the length."""

import pytest
import torch

import tileops
from tileops.functional import attention

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["cuda", "cuda-sm80"])]

LENGTH = 131072


def extra_bytes(run):
    """The most memory that a call holds beyond what it returns."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = run()
    return torch.cuda.max_memory_allocated() - before - sum(t.nbytes for t in results)


@pytest.fixture
def qkv():
    fused = torch.randn(1, LENGTH, 4, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    return fused.split([2, 1, 1], dim=2)


def test_forward_reads_views_in_place_and_needs_no_scratch(backend, qkv):
    with tileops.use_backend(backend), torch.no_grad():
        assert extra_bytes(lambda: attention(*qkv, causal=True, return_lse=True)) < 1 << 20


def test_backward_needs_a_float32_copy_of_q_at_most(backend, qkv):
    with tileops.use_backend(backend):
        out = attention(*qkv, causal=True)
    grad = torch.randn_like(out)
    assert extra_bytes(lambda: torch.autograd.grad(out, qkv, grad)) < 2.1 * qkv[0].nbytes
