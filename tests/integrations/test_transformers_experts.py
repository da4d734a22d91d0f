"""Patched mixtures of experts give eager logits and gradients."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from tileops.integrations.transformers import patch, report

FAMILIES = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"]
KERNEL_BACKENDS = [("interpreter", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]


def outcome(model, tokens):
    """The logits, and each parameter's gradient under a loss that weighs all of them."""
    logits = model.train()(tokens.to(model.device), use_cache=False).logits.flatten(0, 1)
    F.cross_entropy(logits.float(), torch.arange(len(logits), device=model.device)).backward()
    found = {name: weight.grad for name, weight in model.named_parameters()} | {"logits": logits}
    model.zero_grad()
    return {name: value.detach().float().cpu() for name, value in found.items()}


@torch.no_grad()
def clear_cut_tokens(model):
    """Sequences whose routing survives several times the noise of bfloat16."""
    generator, chosen = torch.Generator().manual_seed(1), []
    tokens = torch.randint(1, 96, (256, 6), generator=generator)

    def shake(router, inputs, output):
        x = inputs[0].flatten(0, -2)
        for _ in range(32):
            ids = router.forward(x + 0.04 * torch.randn(x.shape, generator=generator))[2]
            chosen.append((ids.sort().values == output[2].sort().values).view(256, -1).all(1))

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(shake) for router in routers]
    model(tokens)
    for hook in hooks:
        hook.remove()
    kept = tokens[torch.stack(chosen).all(0)][:7]
    assert len(kept) == 7
    return kept


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3_moe", {"norm_topk_prob": True, "hidden_act": "gelu"}),
        ("deepseek_v3", {"norm_topk_prob": False}),
        ("gpt_oss", {"num_local_experts": 8}),
    ],
    ids=str,
)
def test_float32_on_the_reference(tiny_model, tokens, family, changes):
    model = patch(tiny_model(family, **changes))
    found = report(model)
    assert found.left.keys() == ({"model.rotary_emb"} if family == "deepseek_v3" else set())
    assert {"moe", "moe_route"} <= set(found.replaced.values())
    expected = outcome(tiny_model(family, **changes), tokens)
    assert_close(outcome(model, tokens), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
def test_logits_and_gradients_on_kernels(tiny_model, on_kernels, backend, device, family):
    stock = tiny_model(family)
    tokens = clear_cut_tokens(stock)
    expected = outcome(stock, tokens)
    model = tiny_model(family, torch.bfloat16, device)
    eager = outcome(model, tokens)
    with on_kernels(model, backend, training=True):
        actual = outcome(patch(model), tokens)
    assert sum(name.endswith(("mlp.gate.weight", "router.weight")) for name in expected) == 2
    for name, exact in expected.items():
        error, usual = ((found[name] - exact).norm() for found in (actual, eager))
        assert error <= 2 * usual < 0.2 * exact.norm(), name


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_the_balancing_loss_still_sees_the_routers(tiny_model, tokens, family):
    def balancing(model):
        loss = model(tokens, output_router_logits=True).aux_loss
        return loss, torch.autograd.grad(loss, model.model.layers[0].mlp.gate.weight)

    assert_close(balancing(patch(tiny_model(family))), balancing(tiny_model(family)))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_compiles_as_one_graph(tiny_model, tokens, family):
    torch.compiler.reset()
    model = torch.compile(patch(tiny_model(family)), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(model(tokens).logits, tiny_model(family)(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast(tiny_model, family):
    stock = tiny_model(family)
    tokens = clear_cut_tokens(stock)
    expected = stock(tokens).logits
    with torch.autocast("cpu", torch.bfloat16):
        eager, actual = stock(tokens).logits, patch(tiny_model(family))(tokens).logits
    assert actual.dtype == eager.dtype
    assert (actual - expected).norm() <= 2 * (eager - expected).norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_it_pickles_and_saves_as_a_stock_model(tiny_model, tokens, tmp_path, family):
    model = pickle.loads(pickle.dumps(patch(tiny_model(family))))
    assert "2 moe modules" in str(report(model))
    model.save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert_close(model(tokens).logits, stock(tokens).logits, atol=1e-4, rtol=1e-4)


def test_experts_with_another_activation_are_left(tiny_model, tokens):
    model = tiny_model("mixtral", hidden_act="relu2")
    expected = model(tokens).logits
    with pytest.warns(UserWarning, match="MixtralExperts: it has the activation ReLUSquared"):
        assert_close(patch(model)(tokens).logits, expected, atol=1e-4, rtol=1e-4)


def test_gpt_oss_clamps_as_its_modules_say(tiny_model, tokens):
    stock = tiny_model("gpt_oss")
    unclamped = stock(tokens).logits
    for layer in stock.model.layers:
        layer.mlp.experts.limit, layer.mlp.experts.alpha = 0.75, 1.3
    expected = outcome(stock, tokens)
    assert not torch.allclose(stock(tokens).logits, unclamped, atol=0.1)
    assert_close(outcome(patch(stock, strict=True), tokens), expected, atol=1e-4, rtol=1e-4)
