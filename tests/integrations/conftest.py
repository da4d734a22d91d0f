"""Tiny Hugging Face models with random weights."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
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
def tokens():
    return torch.randint(1, 96, (3, 14), generator=torch.Generator().manual_seed(1))
