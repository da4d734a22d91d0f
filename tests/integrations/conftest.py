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
    "phi3": {"partial_rotary_factor": 0.75},
    "granite": {"logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1},
    "olmoe": {"head_dim": 16, "num_experts": 2, "num_experts_per_tok": 2},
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
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 0,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "head_dim": 32,
        "v_head_dim": 64,
    },
}
# The ops of one call, by the end of the module's class name. gpt-oss's MLP is its whole MoE block.
OPS = {
    "Linear": ["gemm"],
    "RMSNorm": ["rms_norm"],
    "GptOssMLP": [],
    "MLP": ["gated_activation"],
    "Experts": ["moe"],
    "Router": ["gemm", "moe_route"],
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
                values = values * weight.shape[1 if family == "gpt_oss" else -1] ** -0.5
            weight.data.copy_(values.bfloat16())
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.copy_((torch.randn(buffer.shape, generator=generator) / 8).bfloat16())
        return model.to(device).eval()

    return make


@pytest.fixture
def on_kernels():
    """Inside it, each call of an attention module, or of one in `OPS`, must reach a kernel. The
    hooks that count them leave nothing to fuse."""

    @contextmanager
    def check(model, backend, attention="attention", training=False):
        expected, remainders, found = Counter(), Counter(), Counter()
        ops = {"Attention": [attention], **OPS}

        def count(module, inputs, output):
            expected.update(next(ops[end] for end in ops if type(module).__name__.endswith(end)))
            if type(module).__name__.endswith("Router") and module.weight.dtype != inputs[0].dtype:
                remainders.update(gemm=2 if training else 1)  # Of a float32 weight.
            for name, _ in module.named_parameters(recurse=False) if training else ():
                if name.endswith("bias"):  # Its gradient is a product too.
                    remainders["gemm" if name == "bias" else "grouped_gemm_backward"] += 1

        for module in model.modules():
            if type(module).__name__.endswith(tuple(ops)):
                module.register_forward_hook(count)
        with tileops.use_backend(backend), record_calls() as calls:
            yield
        assert expected.keys() >= {attention, "gemm", "rms_norm"}
        if training:
            expected["gemm"] *= 3  # One more for the input's gradient, and one for the weight's.
            expected.update({f"{op}_backward": n for op, n in expected.items() if op != "gemm"})
        for served, count in calls.items():
            assert served.backend == backend and served.kernel not in ("reference", "empty")
            if not served.op.startswith(("rope_qk", "cross_entropy")):  # No module owns these.
                found[served.op] += count
        if calls_of_moe := expected.pop("moe_backward", 0):  # That pass is made of smaller ops.
            expected["grouped_gemm_backward"] = 2 * calls_of_moe
            found = Counter({op: found[op] for op in expected})
        assert found == expected + remainders

    return check


@pytest.fixture
def tokens():
    return torch.randint(1, 96, (3, 14), generator=torch.Generator().manual_seed(1))
