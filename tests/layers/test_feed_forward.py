"""`LayerNorm`, `GatedMLP` and `MoE`, with PyTorch's and transformers' modules as the yardstick."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from tileops.layers import GatedMLP, LayerNorm, MoE
from tileops.layers._moe import router_logits
from tileops_conformance import tolerance

HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 128, 8, 2
DEEPSEEK = {"scoring": "sigmoid", "scale": 2.5, "groups": 4, "top_groups": 2}
# The block, its configuration, and the options that match it.
FAMILIES = {
    "mixtral": (MixtralSparseMoeBlock, {"num_local_experts": EXPERTS}, {}),
    "qwen3_moe": (Qwen3MoeSparseMoeBlock, {"num_experts": EXPERTS}, {"renormalize": False}),
    "deepseek_v3": (
        DeepseekV3MoE,
        {"n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
        {**DEEPSEEK, "num_shared_experts": 1},
    ),
}


def config(family, hidden=HIDDEN, **sizes):
    sizes |= {"intermediate_size": WIDTH, "moe_intermediate_size": WIDTH}
    return AutoConfig.for_model(
        family,
        hidden_size=hidden,
        num_experts_per_tok=TOP_K,
        experts_implementation="eager",
        **sizes,
    )


def randomised(module):
    """With values that bfloat16 holds exactly."""
    for tensor in module.state_dict().values():
        tensor.copy_((torch.randn(tensor.shape) * tensor.shape[-1] ** -0.5).bfloat16())
    return module


def moe_pair(family, hidden=HIDDEN):
    block, sizes, options = FAMILIES[family]
    theirs = randomised(block(config(family, hidden, **sizes)))
    ours = MoE(hidden, WIDTH, EXPERTS, TOP_K, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def clear_cut_inputs(block, hidden=HIDDEN):
    """Tokens whose routing no rounding of the logits changes."""
    x = torch.randn(256, hidden).bfloat16().float()
    ids = [block.gate(x + 0.03 * torch.randn_like(x))[2].sort().values for _ in range(32)]
    return x[(torch.stack(ids) == ids[0]).all(2).all(0)][:42].view(3, 14, hidden)


def results(layer, x, dtype, device="cpu"):
    layer, x = copy.deepcopy(layer).to(device, dtype), x.to(device, dtype).requires_grad_()
    names, inputs = zip(("x", x), *layer.named_parameters(), strict=True)
    out = layer(x)
    grad = torch.arange(out.numel()).sin().bfloat16().view(out.shape).to(out)
    found = dict(zip(names, torch.autograd.grad(out, inputs, grad), strict=True)) | {"out": out}
    return {name: value.detach().cpu() for name, value in found.items()}


def assert_as_accurate(ours, theirs, x, device):
    """In bfloat16, outputs and gradients."""
    exact, plain = results(theirs, x, torch.float64), results(theirs, x, torch.bfloat16)
    actual = results(ours, x, torch.bfloat16, device)
    assert actual.keys() == exact.keys()
    for name, found in actual.items():
        tolerance.assert_close(name, found, exact[name], plain[name], torch.bfloat16)


@pytest.mark.parametrize(
    ("size", "options", "shape"),
    [
        (6, {}, (2, 3, 6)),
        ([3, 6], {"eps": 0.1}, (2, 3, 6)),
        (6, {"bias": False}, (6,)),
        (6, {"elementwise_affine": False}, (0, 6)),
    ],
)
def test_layer_norm_stands_in_for_torch_nn(size, options, shape):
    ours, theirs = LayerNorm(size, **options), randomised(nn.LayerNorm(size, **options))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(shape)
    assert_close(results(ours, x, torch.float64), results(theirs, x, torch.float64))


def test_layer_norm_on_kernels(on_kernels):
    device, ops = on_kernels
    ours, theirs = LayerNorm(HIDDEN), randomised(nn.LayerNorm(HIDDEN))
    ours.load_state_dict(theirs.state_dict())
    assert_as_accurate(ours, theirs, torch.randn(3, 14, HIDDEN).bfloat16(), device)
    assert ops() >= {"layer_norm", "layer_norm_backward"}


@pytest.mark.parametrize(("activation", "name"), [("relu", "relu"), ("gelu_tanh", "gelu_new")])
def test_gated_mlp_with_biases(activation, name):
    ours = GatedMLP(HIDDEN, WIDTH, activation=activation, bias=True)
    theirs = LlamaMLP(config("llama", hidden_act=name, mlp_bias=True))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(HIDDEN)
    assert_close(results(ours, x, torch.float64), results(theirs, x, torch.float64))


def test_gated_mlp_on_kernels(on_kernels):
    device, ops = on_kernels
    ours, theirs = GatedMLP(HIDDEN, WIDTH), randomised(LlamaMLP(config("llama")))
    ours.load_state_dict(theirs.state_dict())
    assert_as_accurate(ours, theirs, torch.randn(3, 14, HIDDEN).bfloat16(), device)
    assert ops() == {"gated_mlp", "gemm", "gated_activation_rebuild"}


@pytest.mark.parametrize("family", FAMILIES)
def test_moe_in_float32(family):
    (ours, theirs), x = moe_pair(family), torch.randn(3, 14, HIDDEN)
    actual, expected = results(ours, x, torch.float32), results(theirs, x, torch.float32)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert ours(x[:0]).shape == (0, 14, HIDDEN)


@pytest.mark.parametrize("family", FAMILIES)
def test_moe_on_kernels(on_kernels, family):
    device, ops = on_kernels
    ours, theirs = moe_pair(family)
    assert_as_accurate(ours, theirs, clear_cut_inputs(theirs), device)
    assert ops() >= {"gemm", "moe_route", "moe"}


def test_a_float32_router_keeps_its_precision():
    x, weight = torch.randn(42, HIDDEN).bfloat16(), torch.randn(EXPERTS, HIDDEN)
    assert_close(router_logits(x, weight), x.float() @ weight.T, atol=3e-4, rtol=0)


def test_moe_compiles_as_one_graph():
    ours, theirs = moe_pair("deepseek_v3")
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (torch.randn(2, 5, HIDDEN), torch.randn(3, 9, HIDDEN)):
        assert_close(compiled(x), theirs(x), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_fp8_experts_stay_near_the_unquantised(on_kernels):
    device, ops = on_kernels
    ours, theirs = moe_pair("deepseek_v3", 128)
    x = clear_cut_inputs(theirs, 128)
    state = ours.to(device, torch.bfloat16).quantize_fp8_().state_dict()
    assert state["experts.gate_up_proj_scale_inv"].shape == (EXPERTS, 2, 1)
    assert state["shared_experts.up_proj.weight"].dtype == torch.float8_e4m3fn
    loaded = MoE(128, WIDTH, EXPERTS, TOP_K, fp8=True, **FAMILIES["deepseek_v3"][2])
    loaded.load_state_dict(state)
    actual, expected = loaded.to(device, torch.bfloat16)(x.to(device, torch.bfloat16)), theirs(x)
    assert_close(loaded.state_dict(), state, rtol=0, atol=0)
    # e4m3 errs by 2.7% on average, in the two factors of each of three products.
    assert (actual.cpu() - expected).norm() < 0.08 * expected.norm()
    assert ops() >= {"moe", "gemm_fp8", "quantize_fp8"}


@pytest.mark.parametrize("loaded", [False, True])
@torch.no_grad()
def test_an_fp8_expert_rounds_its_scales_as_fp8_linear_layers_do(on_kernels, loaded):
    device, ops = on_kernels
    sizes, options = (128, 128, 1, 1), {"num_shared_experts": 1, "pow2_scale": True}
    layer = MoE(*sizes, **options, device=device, dtype=torch.bfloat16)
    shared = layer.shared_experts
    layer.experts.gate_up_proj[0] = torch.cat([shared.gate_proj.weight, shared.up_proj.weight])
    layer.experts.down_proj[0] = shared.down_proj.weight
    state = layer.quantize_fp8_().state_dict()
    if loaded:
        layer = MoE(*sizes, **options, fp8=True, device=device, dtype=torch.bfloat16)
        layer.load_state_dict(state)
    x = torch.randn(9, 128, device=device, dtype=torch.bfloat16)
    once = layer.shared_experts(x).float()
    assert (state["experts.down_proj_scale_inv"].log2() % 1 == 0).all()
    assert layer.shared_experts.down_proj.pow2_scale
    # Other scales would round to other codes, and differ by about 5%.
    assert (layer(x) - 2 * once).norm() < 0.02 * once.norm()
    assert ops() >= {"moe", "gemm_fp8"}


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_a_captured_moe_follows_new_routing(captured, device, fp8):
    hidden = 128 if fp8 else HIDDEN
    layer = moe_pair("deepseek_v3", hidden)[0].to(device, torch.bfloat16)
    layer = layer.quantize_fp8_() if fp8 else layer
    x = torch.randn(42, hidden, device=device, dtype=torch.bfloat16)
    replay = captured(lambda: layer(x), device)
    for tokens in (torch.randn_like(x), x[:1].clone()):  # The second overloads two experts.
        x.copy_(tokens)
        assert_close(replay(), layer(x))


BAD_CALLS = [
    (
        lambda: LayerNorm(8, elementwise_affine=False)(torch.ones(2, 6)),
        r"end in \[8\], got \[2, 6\]",
    ),
    (lambda: GatedMLP(8, 0), "intermediate_size must be at least 1"),
    (lambda: GatedMLP(8, 8, activation="tanh"), "activation must be one of"),
    (lambda: MoE(8, 8, 4, 5), "k must be"),
    (lambda: MoE(8, 8, 4, 2, groups=3), "groups"),
    (lambda: MoE(8, 8, 4, 2, scoring="relu"), "scoring must be one of"),
    (lambda: MoE(8, 8, 4, 2)(torch.ones(4, 6)), r"end in 8, got \[4, 6\]"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[c[1] for c in BAD_CALLS])
def test_a_bad_call_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("heading", ["Experts", "Quantised layers"])
def test_the_documented_examples_run(heading):
    page = (Path(__file__).parents[2] / "docs/layers.md").read_text().split(f"## {heading}\n")[1]
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["out"].shape == (10, 256)
