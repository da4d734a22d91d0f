"""Tiny models on the simulator, with no fallback. The yardstick is stock transformers."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DeepseekV32Config, LlamaConfig, Qwen3MoeConfig
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

import tileops
from tileops.integrations.transformers import patch
from tileops.layers import DeepSeekSparseAttention, PagedLatentCache
from tileops_core.plan import record_calls

pytestmark = pytest.mark.compile

PROMPT, STEPS = 20, 4
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
LLAMA = partial(LlamaConfig, **SIZES)
# A near tie between two experts would swamp the comparison, so a token has all, in its own order.
EXPERTS = partial(
    Qwen3MoeConfig, **SIZES, num_experts=3, num_experts_per_tok=3, moe_intermediate_size=48
)
LAYER_OPS = {"attention", "gemm", "joined_gemm", "rms_norm", "rope_qk"}


@pytest.fixture
def ops(toolchain):
    """Gives the ops that ran, all of them on the simulator."""

    def ran():
        assert {call.backend for call in calls} == {"ascend-sim"}
        return {call.op for call in calls}

    with tileops.use_backend("ascend-sim"), record_calls() as calls:
        yield ran


def randomised(module, dtype):
    """The default weights are too small, and the norms too plain, to show a mistake."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        values = 1 + values / 4 if "norm" in name else values * weight.shape[-1] ** -0.5
        weight.data = values.bfloat16().to(dtype)
    return module


def stock(config, dtype=torch.bfloat16):
    model = AutoModelForCausalLM.from_config(config(), experts_implementation="eager")
    return randomised(model, dtype).eval()


def prompts():
    return torch.randint(3, 96, (2, PROMPT), generator=torch.Generator().manual_seed(1))


def assert_as_exact_as_stock(ours, run):
    """`run` gives a list of tensors, in a dtype."""
    for found, right, usual in zip(ours, run(torch.float64), run(torch.bfloat16), strict=True):
        assert (found - right).norm() <= 2 * (usual - right).norm() < 0.2 * right.norm()


@pytest.mark.parametrize(("config", "own"), [(LLAMA, "gated_gemm"), (EXPERTS, "moe")])
@torch.no_grad()
def test_a_patched_model_generates(ops, config, own):
    """The second prompt is padded on the left."""
    mask = torch.ones(2, PROMPT + STEPS, dtype=torch.long)
    mask[1, :7] = 0
    found = patch(stock(config), strict=True).generate(
        prompts(),
        attention_mask=mask[:, :PROMPT],
        max_new_tokens=STEPS,
        min_new_tokens=STEPS,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
    )
    assert ops() >= LAYER_OPS | {own}

    def at_once(dtype):
        positions = (mask.cumsum(1) - 1).clamp_min(0)
        whole = stock(config, dtype)(found.sequences, attention_mask=mask, position_ids=positions)
        return whole.logits[:, PROMPT - 1 : -1].unbind(1)

    assert_as_exact_as_stock(found.logits, at_once)


def training_step(model):
    loss = model.train()(prompts(), labels=prompts()).loss
    loss.backward()
    return loss.item(), [weight.grad for weight in model.parameters() if weight.requires_grad]


@pytest.mark.parametrize(
    ("config", "fused_loss", "own"),
    [
        (LLAMA, False, {"cross_entropy_backward", "gated_activation_rebuild"}),
        (LLAMA, True, {"linear_cross_entropy_backward"}),
        (EXPERTS, False, {"grouped_gemm_backward", "moe_gate_backward"}),
    ],
)
def test_a_patched_model_takes_a_training_step(ops, config, fused_loss, own):
    loss, gradients = training_step(patch(stock(config), strict=True, fused_loss=fused_loss))
    assert ops() >= LAYER_OPS | own | {"attention_backward", "rms_norm_backward"}
    assert loss == pytest.approx(training_step(stock(config, torch.float64))[0], rel=2**-8)
    assert_as_exact_as_stock(gradients, lambda dtype: training_step(stock(config, dtype))[1])


def test_lora_adapters_take_a_training_step(ops):
    def adapted(dtype=torch.bfloat16):
        model = get_peft_model(stock(LLAMA, dtype), LoraConfig(target_modules="all-linear"))
        return randomised(model, dtype)

    gradients = training_step(patch(adapted(), strict=True))[1]
    assert ops() >= {"low_rank_gemm", "low_rank_gemm_backward", "attention_backward"}
    assert_as_exact_as_stock(gradients, lambda dtype: training_step(adapted(dtype))[1])


@torch.no_grad()
def test_sparse_attention_decodes(ops):
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24}
    sizes |= {"v_head_dim": 64, "index_n_heads": 16, "index_head_dim": 32, "index_topk": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = DeepseekV32Config(hidden_size=64, **heads, **sizes, attn_implementation="eager")
    x = torch.randn(2, PROMPT + STEPS, 64, generator=torch.Generator().manual_seed(1)).bfloat16()

    def theirs(dtype):
        return randomised(v32.DeepseekV32Attention(config, 0), dtype)

    def at_once(dtype):
        length = x.shape[1]
        rotary = v32.DeepseekV32RotaryEmbedding(config)(x.to(dtype), torch.arange(length)[None])
        mask = torch.full((1, 1, length, length), -torch.inf, dtype=dtype).triu(1)
        if hasattr(v32, "create_compression_mask"):  # Then it takes a running count of the tokens.
            mask = torch.arange(length + 1, dtype=torch.int32).repeat(2, 1)
        return theirs(dtype)(x.to(dtype), rotary, mask)[0][:, PROMPT:]

    layer = DeepSeekSparseAttention(64, 4, **sizes, dtype=torch.bfloat16)
    layer.load_state_dict(theirs(torch.bfloat16).state_dict())
    cache = PagedLatentCache(4, 16, 48, index_head_dim=32, dtype=torch.bfloat16)
    sequences = [cache.allocate(), cache.allocate()]
    layer(x[:, :PROMPT].flatten(0, 1), cache.append(dict.fromkeys(sequences, PROMPT)))
    found = [
        layer(new, cache.append(dict.fromkeys(sequences, 1))) for new in x.split(1, 1)[PROMPT:]
    ]
    assert ops() >= {"index_scores", "topk_indices", "sparse_mla", "write_cache_"}
    exact = at_once(torch.float64)
    errors = (torch.cat(found, 1) - exact).norm(dim=-1) / exact.norm(dim=-1)
    # Rounding may decide a near tie for the last pick, which costs a token about a half.
    assert (errors < 2**-6).sum() >= errors.numel() - 1
