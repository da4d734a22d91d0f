"""A patched model runs on the emulator from end to end."""

from collections import Counter

import pytest
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import tileops
from tileops.integrations.transformers import patch
from tileops_core.plan import record_calls

pytestmark = pytest.mark.compile

LAYERS = 2
STEPS = (20, 1, 1, 1, 1)


@torch.no_grad()
def logits(backend, dtype):
    config = LlamaConfig(
        vocab_size=96,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )
    model, generator = LlamaForCausalLM(config).eval(), torch.Generator().manual_seed(0)
    # The default weights are too small, and the norms too plain, to show a mistake.
    for weight in model.parameters():
        values = torch.randn(weight.shape, generator=generator)
        values = 1 + values / 4 if weight.dim() == 1 else values * weight.shape[1] ** -0.5
        weight.data = values.bfloat16().to(dtype)
    tokens = torch.randint(96, (2, sum(STEPS)), generator=generator)
    model, cache = patch(model), DynamicCache(config=config)
    with tileops.use_backend(backend):
        return [model(step, past_key_values=cache).logits for step in tokens.split(STEPS, 1)]


def test_llama_gives_the_references_logits_in_prefill_and_decode(emulator):
    with record_calls() as calls:
        found = logits("hip-sim", torch.bfloat16)
    exact, plain = (logits("reference", dtype) for dtype in (torch.float32, torch.bfloat16))

    for ours, right, rounded in zip(found, exact, plain, strict=True):
        assert (ours - right).norm() <= 2 * (rounded - right).norm()
        assert (ours - right).abs().max() <= 3 * (rounded - right).abs().max()
    kernels = Counter()
    for served, count in calls.items():
        assert served.backend == "hip-sim"
        kernels[served.kernel] += count
    assert kernels == {
        "tiled_gemm": (2 * LAYERS + 1) * len(STEPS),
        "tiled_joined_gemm": LAYERS * len(STEPS),
        "composition": LAYERS * len(STEPS),
        "row_rope_qk": LAYERS * len(STEPS),
        "row_rms_norm": (LAYERS + 1) * len(STEPS),
        "row_add_rms_norm": LAYERS * len(STEPS),
        "flash_attention": LAYERS,
        "flash_decode": LAYERS * (len(STEPS) - 1),
    }
