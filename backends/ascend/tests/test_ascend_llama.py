"""A tiny patched Llama on the simulator."""

from collections import Counter

import pytest
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import tileops
from tileops.integrations.transformers import patch
from tileops_core.plan import record_calls

pytestmark = pytest.mark.compile

LAYERS, PROMPT, STEPS = 2, 20, 4


def llama(dtype):
    config = LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )
    model, generator = LlamaForCausalLM(config).eval(), torch.Generator().manual_seed(0)
    # The default weights are too small, and the norms too plain, to show a mistake.
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        values = 1 + values / 4 if "norm" in name else values * weight.shape[1] ** -0.5
        weight.data = values.bfloat16().to(dtype)
    return patch(model)


@torch.no_grad()
def logits(backend, dtype):
    """For a prefill of two prompts, the second padded on the left, and then for each new token."""
    tokens = torch.randint(96, (2, PROMPT + STEPS), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    mask[1, :7] = 0
    model, cache, found = llama(dtype), DynamicCache(), []
    with tileops.use_backend(backend):
        for start, end in zip((0, *range(PROMPT, PROMPT + STEPS)), range(PROMPT, 99), strict=False):
            step = model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
            found.append(step.logits[mask[:, start:end].bool()].double())
    return found


def test_it_gives_the_logits_of_the_reference_with_no_fallback(toolchain):
    with record_calls() as calls:
        ours = logits("ascend-sim", torch.bfloat16)
    exact, plain = (logits("reference", dtype) for dtype in (torch.float64, torch.bfloat16))
    assert len(ours) == 1 + STEPS
    for found, right, usual in zip(ours, exact, plain, strict=True):
        assert (found - right).abs().max() <= 2 * (usual - right).abs().max() < 0.2

    assert {served.backend for served in calls} == {"ascend-sim"}
    kernels = Counter()
    for served, count in calls.items():
        kernels[served.op, served.kernel] += count / len(ours)
    expected = {
        ("attention", "cube_attention"): LAYERS,
        ("gemm", "cube_gemm"): LAYERS + 1,
        ("rms_norm", "vector_rms_norm"): LAYERS + 1,
        **{(op, "composition"): LAYERS for op in ("joined_gemm", "gated_gemm", "gemm")},
    }
    assert kernels >= Counter(expected) and "add_rms_norm" in {op for op, _ in kernels}


def gradients(backend, dtype):
    model = llama(dtype).train()
    tokens = torch.randint(96, (2, PROMPT), generator=torch.Generator().manual_seed(1))
    with tileops.use_backend(backend):
        model(tokens, labels=tokens).loss.backward()
    return [weight.grad.double() for weight in model.parameters()]


def test_all_but_attention_trains_on_kernels(toolchain):
    with record_calls() as calls, pytest.warns(match="LlamaAttention.*attention_backward"):
        ours = gradients("ascend-sim", torch.bfloat16)
    exact, plain = (gradients("reference", dtype) for dtype in (torch.float64, torch.bfloat16))
    for found, right, usual in zip(ours, exact, plain, strict=True):
        assert (found - right).norm() <= 2 * (usual - right).norm() < 0.2 * right.norm()
    assert {served.op for served in calls} >= {"rms_norm_backward", "gated_activation_backward"}
