"""The calls that `tileops tune` lists reach every program that a server needs.

On the CPU, for narrow models on a small card, with nothing compiled or launched.
"""

import json
import random

import pytest
import torch

from tileops import layers
from tileops.backend import Backend
from tileops.serving._server import Server, read_config, steps
from tileops_core.compiling.listing import rehearsal
from tileops_core.registry import registry
from tileops_core.routing import route
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import RecipeKernel
from tileops_cuda.kernels import EVERY
from tileops_cuda.target import CudaTarget

pytestmark = pytest.mark.slow
AMPERE, HOPPER = (8, 0), (9, 0)
HIDDEN = 256
NARROW = {"hidden_size": HIDDEN, "intermediate_size": 896, "vocab_size": 2000}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": 2}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DEEPSEEK = {"num_key_value_heads": 4, "q_lora_rank": 128, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DEEPSEEK |= {"n_group": 4, "topk_group": 2}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}


@pytest.fixture
def programs_on():
    """From a card's capability to a function that gives the programs of some calls."""

    def on(capability):
        name, target = f"listed-{capability[0]}", CudaTarget(12, 227 << 10, capability)
        kernels = {
            op: [RecipeKernel(op, r, lambda device: target) for r in listed]
            for op, listed in EVERY.items()
        }
        registry().add(
            Backend(name=name, interface_version=1, device_type="cpu", kernels=kernels, auto=False)
        )

        def programs(calls):
            found = set()
            for call in calls:
                kernel = route(SPECS[call.op], call, (name, None)).require_kernel()
                for config in kernel.configs(call):
                    found.update(kernel.steps(call, config).programs)
            return found

        return programs

    yield on
    registry.cache_clear()


def server_of(config):
    return Server(config, torch.bfloat16, torch.device("cpu"), [16])


@pytest.mark.parametrize("capability", [AMPERE, HOPPER])
def test_the_sizes_that_are_tuned_reach_every_program(capability, programs_on):
    config = read_config("llama-3-8b")
    config.update(NARROW | {"num_hidden_layers": 1})
    server, programs = server_of(config), programs_on(capability)
    tuned = programs(server.list_calls(steps(64, 256, in_between=True)))
    draw, batches = random.Random(0), [*range(1, 65)] * 2
    with rehearsal() as calls:
        server.serve([(batch, round((4000 / batch) ** draw.random())) for batch in batches], "")
    assert len(tuned) > 10 and programs(calls) <= tuned


def mistral():
    attention = layers.GroupedQueryAttention(HIDDEN, 4, 1, window=(4095, 0))
    return attention, layers.GatedMLP(HIDDEN, 896), layers.PagedKVCache(4096, 16, 1, 64)


def qwen3_moe():
    experts = layers.MoE(HIDDEN, 128, 8, 2, renormalize=False)
    return layers.GroupedQueryAttention(HIDDEN, 4, 1), experts, layers.PagedKVCache(4096, 16, 1, 64)


def int4(group_size, shuffled):
    mlp = layers.GatedMLP(HIDDEN, 896)
    for name, linear in mlp.named_children():
        n, k = linear.weight.shape
        codes, zeros = torch.zeros(k // 8, n).int(), torch.zeros(k // group_size, n // 8).int()
        scales = torch.ones(k // group_size, n, dtype=torch.float16)
        g_idx = torch.randperm(k) // group_size if shuffled else None
        setattr(mlp, name, layers.Int4Linear.from_gptq(codes, zeros, scales, g_idx, version=1))
    return layers.GroupedQueryAttention(HIDDEN, 4, 1), mlp, layers.PagedKVCache(4096, 16, 1, 64)


def deepseek(fp8_weights, sparse=False, fp8_cache=False):
    kind = layers.DeepSeekSparseAttention if sparse else layers.MultiHeadLatentAttention
    attention = kind(HIDDEN, 4, q_lora_rank=128)
    for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj") * fp8_weights:
        setattr(attention, name, layers.FP8Linear.from_linear(getattr(attention, name)))
    routing = {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5}
    experts = layers.MoE(HIDDEN, 128, 8, 2, num_shared_experts=1, fp8=fp8_weights, **routing)
    indexed = {"index_head_dim": 128, "fp8": fp8_cache} if sparse else {}
    return attention, experts, layers.PagedLatentCache(4096, 16, **indexed)


MODELS = {
    "window": ({"model_type": "mistral", "sliding_window": 4096}, [mistral]),
    "experts": ({"model_type": "qwen3_moe", **EXPERTS}, [qwen3_moe]),
    "gptq": ({"model_type": "llama", "quantization_config": GPTQ}, [lambda: int4(64, True)]),
    "awq": ({"model_type": "llama", "quantization_config": AWQ}, [lambda: int4(128, False)]),
    "latent": (
        {"model_type": "deepseek_v3", "quantization_config": FP8, **DEEPSEEK},
        [lambda: deepseek(True)],
    ),
    "sparse": (
        {"model_type": "deepseek_v32", **DEEPSEEK},
        [lambda: deepseek(False, sparse=True), lambda: deepseek(False, True, fp8_cache=True)],
    ),
}


@torch.no_grad()
def serve(attention, mlp, cache):
    """Sequences arrive, with cached prefixes, while earlier ones decode."""
    draw, running = random.Random(0), []
    for prefix in [0] * 20 + [3000, 40_000]:
        running.append(cache.allocate())
        _ = cache.append({running[-1]: prefix}).slots  # As if to copy the prefix in.
        for new in (round(1000 ** draw.random()) + (17 if prefix else 0), 1):
            counts = dict.fromkeys(running, 1) | {running[-1]: new}
            x = torch.zeros(sum(counts.values()), HIDDEN, dtype=torch.bfloat16)
            mlp(attention(x, cache.append(counts)))


@pytest.mark.parametrize("model", MODELS)
def test_a_server_made_of_the_layers_needs_no_other_program(model, programs_on, tmp_path):
    fields, servers = MODELS[model]
    (tmp_path / "config.json").write_text(json.dumps(NARROW | fields))
    programs = programs_on(HOPPER)
    tuned = programs(server_of(read_config(str(tmp_path))).list_calls(steps(32, 512, True)))
    for make in servers:
        parts = [part.bfloat16() for part in make()]
        with rehearsal() as calls:
            serve(*parts)
        needed = programs(calls)
        assert len(needed) > 5
        assert sorted(needed - tuned) == []
