"""A patched PEFT model runs LoRA on our products, and all of PEFT's ways with adapters work."""

from copy import deepcopy

import peft
import pytest
import torch
from torch.testing import assert_close

import tileops
from tileops.integrations.transformers import patch, report
from tileops_core.plan import record_calls

KERNEL_BACKENDS = [("interpreter", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def adapter(**options):
    usual = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def adapted(model, **options):
    torch.manual_seed(0)
    device = model.device
    return peft.get_peft_model(model.cpu(), adapter(**options)).to(device)


def step(model, tokens):
    torch.manual_seed(1)
    model.train().zero_grad()
    loss = model(tokens.to(model.device), labels=tokens.to(model.device)).loss
    loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: x.detach().float().cpu() for name, x in {"loss": loss, **found}.items()}


def count(calls, op):
    return sum(n for call, n in calls.items() if call.op == op)


@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
def test_float32_adapters_train_on_kernels(tiny_model, tokens, backend, device):
    exact = step(adapted(tiny_model("llama")), tokens)
    model = adapted(tiny_model("llama", torch.bfloat16, device))
    stock = step(model, tokens)
    with tileops.use_backend(backend), record_calls() as calls:
        ours = step(patch(model, strict=True, fused_loss=True), tokens)
    assert ours.keys() == exact.keys() and not report(model).left
    assert_close(ours.pop("loss"), exact["loss"], atol=0, rtol=0.005)
    for name, found in ours.items():
        assert model.get_parameter(name).grad.dtype == torch.float32
        assert (found - exact[name]).norm() <= 2 * (stock[name] - exact[name]).norm(), name
    assert all(call.backend == backend and call.kernel != "reference" for call in calls)
    products = ("low_rank_gemm", "low_rank_gemm_backward", "gemm")
    assert [count(calls, op) for op in products] == [14, 14, 0]  # None for a frozen weight.


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"lora_dropout": 0.3}, True),
        ({"use_rslora": True, "rank_pattern": {"q_proj": 3}}, True),
        ({"bias": "all", "modules_to_save": ["norm"]}, True),
        ({"use_dora": True}, False),
        ({"lora_bias": True, "target_modules": ["q_proj"]}, False),
    ],
)
def test_kinds_of_adapter(tiny_model, tokens, options, fused):
    stock = adapted(tiny_model("qwen3"), **options)
    with record_calls() as calls:
        ours = step(patch(deepcopy(stock), fused_loss=True), tokens)
    assert_close(ours, step(stock, tokens), **CLOSE)
    assert bool(count(calls, "low_rank_gemm")) == fused


def test_dropout_on_kernels(tiny_model, tokens):
    exact = step(adapted(tiny_model("llama"), lora_dropout=0.3), tokens)
    model = adapted(tiny_model("llama", torch.bfloat16), lora_dropout=0.3)
    stock = step(model, tokens)
    with tileops.use_backend("interpreter"), record_calls() as calls:
        ours = step(patch(model, strict=True), tokens)
    assert count(calls, "low_rank_gemm") == 14
    for name in exact.keys() - {"loss"}:
        assert (ours[name] - exact[name]).norm() <= 2 * (stock[name] - exact[name]).norm(), name


@torch.no_grad()
def test_disabling_switching_merging_and_saving(tiny_model, tokens, tmp_path):
    def life(model, folder):
        yield model(tokens).logits
        with model.disable_adapter():
            yield model(tokens).logits
        torch.manual_seed(2)
        model.add_adapter("other", adapter(r=4, target_modules=["q_proj", "down_proj"]))
        model.set_adapter("other")
        yield model.eval()(tokens).logits
        yield model(tokens, adapter_names=["default", "__base__", "other"]).logits
        model.base_model.set_adapter(["default", "other"])
        yield model(tokens).logits
        model.set_adapter("default")
        model.merge_adapter()
        yield model(tokens).logits
        model.unmerge_adapter()
        yield model(tokens).logits
        model.save_pretrained(folder)
        yield peft.PeftModel.from_pretrained(tiny_model("llama"), folder)(tokens).logits
        yield model.merge_and_unload()(tokens).logits

    stock = adapted(tiny_model("llama")).eval()
    ours = [*life(patch(deepcopy(stock)), tmp_path / "ours")]
    assert_close(ours, [*life(stock, tmp_path / "stock")], **CLOSE)
    assert not any(torch.allclose(ours[0], other, **CLOSE) for other in ours[1:5])


@pytest.mark.parametrize("part", ["base_layer", "lora_A.default", "lora_B.default", ""])
def test_a_hook_on_any_part_runs(tiny_model, tokens, part):
    def hooked(model):
        layer = model.base_model.model.model.layers[0].mlp.down_proj
        layer.get_submodule(part).register_forward_hook(lambda module, x, out: out.flip(-1))
        return step(model, tokens)

    stock = adapted(tiny_model("llama"))
    assert_close(hooked(patch(deepcopy(stock))), hooked(stock), **CLOSE)


def test_it_compiles(tiny_model, tokens):
    stock = adapted(tiny_model("llama", num_hidden_layers=1))
    model = patch(deepcopy(stock), fused_loss=True)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    with record_calls() as calls:
        assert_close(step(model, tokens), step(stock, tokens), **CLOSE)
    assert count(calls, "low_rank_gemm") >= 7
