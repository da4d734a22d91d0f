"""How much device memory a model's largest calls take beyond their inputs."""

import pytest
import torch

import tileops
from tileops.functional import cross_entropy
from tileops.layers import MoE

pytestmark = pytest.mark.gpu
FACTORY = {"device": "cuda", "dtype": torch.bfloat16}


def peak_bytes(run):
    with tileops.use_backend("cuda"):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("experts", [8, 128])
@torch.no_grad()
def test_moe_needs_scratch_only_for_the_chosen_experts(experts):
    tokens, k, hidden, width = 32768, 2, 64, 128
    layer = MoE(hidden, width, experts, k, **FACTORY).experts
    x, weights = torch.randn(tokens, hidden, **FACTORY), torch.rand(tokens, k, device="cuda")
    ids = torch.randint(experts, (tokens, k), dtype=torch.int32, device="cuda")
    # For each choice: its input, both projections, the activation, and a float32 result.
    allowed = tokens * k * (2 * (hidden + 3 * width) + 4 * hidden)
    assert peak_bytes(lambda: layer(x, ids, weights)) <= allowed


def test_cross_entropy_holds_no_float32_copy_of_the_logits():
    logits = torch.randn(2048, 128256, **FACTORY, requires_grad=True)
    target = torch.randint(128256, (2048,), device="cuda")
    assert peak_bytes(lambda: cross_entropy(logits, target)) < 0.05 * logits.nbytes
    assert peak_bytes(lambda: cross_entropy(logits, target).backward()) < 1.05 * logits.nbytes
