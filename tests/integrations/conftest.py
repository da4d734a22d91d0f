"""Tiny Hugging Face models with random weights."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tileops
from tileops_core.plan import record_calls

SIZES = {
    "vocab_size": 96,
    # One width for heads and for every norm, so that a GPU compiles few kernels.
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen3": {"attention_bias": True},
    "gemma2": {**ALTERNATING, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3_text": {**ALTERNATING, "query_pre_attn_scalar": 16},
    # Every expert is used, so that rounding cannot change the routing.
    "gpt_oss": {**ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 2},
    # It has a sliding mask, and passes no window to the attention hook.
    "qwen2_moe": {
        **ALTERNATING,
        "use_sliding_window": True,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}


@pytest.fixture
def tiny_model():
    """Makes an eager model. Equal arguments give equal weights, which bfloat16 holds exactly."""

    def make(family, dtype=torch.float32, device="cpu", **changes):
        config = AutoConfig.for_model(family, **{**SIZES, **FAMILIES.get(family, {}), **changes})
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager", dtype=dtype
        )
        generator = torch.Generator().manual_seed(0)
        # The default weights are too small, and the norms too plain, to show a mistake.
        for name, weight in model.named_parameters():
            values = torch.randn(weight.shape, generator=generator)
            if "norm" in name:
                values = 1 + values / 4
            elif weight.dim() > 1:
                values = values * weight.shape[1] ** -0.5
            weight.data.copy_(values.bfloat16())
        return model.to(device).eval()

    return make


@pytest.fixture
def on_kernels():
    """Inside it, each call of an attention, linear or norm module must reach a kernel."""

    @contextmanager
    def check(model, backend, attention="attention", training=False):
        expected, found = Counter(), Counter()
        ops = {"Attention": attention, "Linear": "gemm", "RMSNorm": "rms_norm"}
        for module in model.modules():
            for suffix, op in ops.items():
                if type(module).__name__.endswith(suffix):
                    module.register_forward_hook(lambda *_, op=op: expected.update([op]))
        with tileops.use_backend(backend), record_calls() as calls:
            yield
        assert len(expected) == 3
        if training:
            expected["gemm"] *= 3  # One more for the input's gradient, and one for the weight's.
            expected.update({f"{op}_backward": expected[op] for op in (attention, "rms_norm")})
        for served, count in calls.items():
            assert served.backend == backend and served.kernel not in ("reference", "empty")
            found[served.op] += count
        assert found == expected

    return check


@pytest.fixture
def tokens():
    return torch.randint(1, 96, (3, 14), generator=torch.Generator().manual_seed(1))
