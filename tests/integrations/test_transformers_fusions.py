"""What `patch` fuses across modules gives stock's results, and bypasses nothing."""

import inspect
import io
import json
import sys
from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel

import tileops
from tileops.integrations.transformers import patch, report
from tileops_core.plan import record_calls

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "granite", "olmo2"]
# Every expert is used, so that rounding cannot change the routing.
EXPERTS = {"mixtral": {"num_local_experts": 2}, "qwen3_moe": {"num_experts": 2}, "olmoe": {}}
KERNEL_BACKENDS = [("interpreter", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
# By these, PyTorch would take a product, a norm, a rotation and a loss.
LEFT_TO_PYTORCH = {"linear", "mm", "addmm", "rsqrt", "neg", "_log_softmax", "_softmax"}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def step(model, tokens, **options):
    tokens = tokens.to(model.device)
    model.train().zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False, **options).loss
    loss.backward()
    with torch.no_grad():
        found = {"loss": loss, "logits": model.eval()(tokens).logits}
    found |= {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: value.detach().float().cpu() for name, value in found.items()}


def ops_of(calls):
    return {call.op for call in calls}


@pytest.mark.slow
@pytest.mark.parametrize("family", [*DENSE, *EXPERTS])
@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
def test_a_family_trains_on_kernels_alone(tiny_model, tokens, backend, device, family):
    sizes = {"num_hidden_layers": 1} if family[:5] != "gemma" else {}
    sizes |= EXPERTS.get(family, {})
    exact = step(tiny_model(family, **sizes), tokens)
    model = tiny_model(family, torch.bfloat16, device, **sizes)
    stock = step(model, tokens)
    patch(model, strict=True, fused_loss=True)
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with tileops.use_backend(backend), record_calls() as calls, profile:
        ours = step(model, tokens)

    assert ours.keys() == exact.keys() and not report(model).left
    assert_close(ours.pop("loss"), exact["loss"], atol=0, rtol=0.005)
    for name, found in ours.items():
        assert (found - exact[name]).norm() <= 2 * (stock[name] - exact[name]).norm(), name
    assert all(call.backend == backend and call.kernel != "reference" for call in calls)
    assert ops_of(calls) >= {"rope_qk", "linear_cross_entropy"}
    assert ("joined_gemm" in ops_of(calls)) == (family != "phi3")
    assert ops_of(calls) >= ({"moe"} if family in EXPERTS else {"gated_mlp", "gated_gemm"})
    used = {event.name.removeprefix("aten::") for event in profile.events()}
    assert "embedding" in used and not used & LEFT_TO_PYTORCH


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_heads_norm_is_part_of_its_rotation(tiny_model, tokens, family):
    model = patch(tiny_model(family))
    with torch.no_grad(), record_calls() as calls:
        model(tokens)
    norms = sum(n for call, n in calls.items() if call.op.endswith("rms_norm"))
    assert norms == sum(name.endswith(("layernorm", ".norm")) for name, _ in model.named_modules())


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_conv1d_and_gelu_move(family):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 96}
    stock = AutoModel.from_config(AutoConfig.for_model(family, **sizes)).eval()
    model, tokens = patch(deepcopy(stock).bfloat16(), strict=True), torch.randint(96, (2, 9))
    with torch.no_grad():
        exact, plain = (m(tokens)[0] for m in (stock, deepcopy(stock).bfloat16()))
        with tileops.use_backend("interpreter"), record_calls() as calls:
            found = model(tokens)[0]
    assert (found - exact).norm() <= 2 * (plain - exact).norm()
    assert ops_of(calls) == {"gemm", "activation", "layer_norm", "attention"}


FUSED = ["self_attn.k_proj", "self_attn.q_norm", "post_attention_layernorm", "mlp", "mlp.up_proj"]


@pytest.mark.parametrize("kind", ["output", "input", "backward", "forward"])
@pytest.mark.parametrize("name", [*(f"model.layers.0.{x}" for x in FUSED), "lm_head"])
def test_no_fusion_skips_a_change_made_later(tiny_model, tokens, name, kind):
    def changed(model):
        module = model.get_submodule(name)
        if kind == "output":
            module.register_forward_hook(lambda module, inputs, out: out.flip(-1))
        elif kind == "input":
            module.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(-1))
        elif kind == "backward":
            module.register_full_backward_hook(lambda module, into, out: (into[0] * 3,))
        else:
            module.forward = lambda x, own=module.forward: own(x).flip(-1)
        return step(model, tokens)

    model = patch(tiny_model("qwen3"), fused_loss=True)
    before = step(model, tokens)
    expected = changed(tiny_model("qwen3"))
    assert any(not torch.allclose(before[x], expected[x], **CLOSE) for x in expected)
    assert_close(changed(model), expected, **CLOSE)


def test_tables_whose_halves_differ_or_learn(tiny_model, tokens):
    def run(model, learns):
        shift = torch.linspace(0, 1, 64).requires_grad_(learns)
        model.model.rotary_emb.register_forward_hook(lambda m, x, out: [t + shift for t in out])
        return step(model, tokens), shift.grad

    for learns in (False, True):
        model = patch(tiny_model("llama"))
        assert_close(run(model, learns), run(tiny_model("llama"), learns), **CLOSE)
        assert ("model.rotary_emb" in report(model).left) == learns


def test_a_rotation_that_is_replaced_later_runs(tiny_model, tokens, monkeypatch):
    model = patch(tiny_model("llama"))
    file = sys.modules[type(model).__module__]
    monkeypatch.setattr(file, "apply_rotary_pos_emb", lambda q, k, cos, sin: (k[:, :1] + q, k))
    assert_close(step(model, tokens), step(tiny_model("llama"), tokens), **CLOSE)
    assert "replaced" in report(model).left["model.rotary_emb"]


def test_a_rotation_of_other_pairs_is_left(tiny_model, tokens):
    model = patch(tiny_model("ernie4_5"))
    assert_close(step(model, tokens), step(tiny_model("ernie4_5"), tokens), **CLOSE)
    assert "does not know" in report(model).left["model.rotary_emb"]


LOSS_OPTIONS = [
    {},
    {"num_items_in_batch": torch.tensor(100)},
    {"shift_labels": torch.arange(42).view(3, 14), "num_items_in_batch": 7},
    {"ignore_index": 11},
]


@pytest.mark.parametrize("options", LOSS_OPTIONS)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", ["gemma2", "granite", "mixtral"])
def test_the_loss_takes_transformers_options(tiny_model, tokens, family, fused, options):
    changes = {"final_logit_softcapping": 2.0, "output_router_logits": family == "mixtral"}
    expected = step(tiny_model(family, **changes), tokens, **options)
    model = patch(tiny_model(family, **changes), fused_loss=fused)
    with record_calls() as calls:
        assert_close(step(model, tokens, **options), expected, **CLOSE)
    assert report(model).replaced["loss"] == "linear_" * fused + "cross_entropy"
    assert report(model).replaced["loss"] in ops_of(calls)


def test_logits_are_left_out_only_in_training_with_labels(tiny_model, tokens):
    model = patch(tiny_model("llama"), fused_loss=True)
    assert model.train()(tokens, labels=tokens).logits is None
    assert model.train()(tokens).logits is not None
    assert model.eval()(tokens, labels=tokens).logits is not None
    assert patch(model).train()(tokens, labels=tokens).logits is not None


def test_a_loss_of_the_users_is_left(tiny_model, tokens):
    def own(logits, labels, **_):
        return logits.square().mean()

    for order in (1, -1):
        model = tiny_model("llama").train()
        changes = [lambda m: setattr(m, "loss_function", own), lambda m: patch(m, fused_loss=True)]
        for change in changes[::order]:
            change(model)
        out = model(tokens, labels=tokens)
        assert out.loss == out.logits.square().mean() and "loss" in report(model).left


def test_a_fused_model_keeps_its_names_and_can_be_copied(tiny_model, tokens, tmp_path):
    stock, model = tiny_model("llama"), patch(tiny_model("llama"), fused_loss=True)
    for name in ("", "model.layers.0", "model.layers.0.self_attn"):
        ours, theirs = (m.get_submodule(name) for m in (model, stock))
        assert type(ours) is not type(theirs) and str(type(ours)) == str(type(theirs))
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [
        "LlamaForCausalLM"
    ]
    torch.save(model, stored := io.BytesIO())
    for twin in (deepcopy(model), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)):
        assert twin.train()(tokens, labels=tokens).logits is None
        assert_close(step(twin, tokens), step(stock, tokens), **CLOSE)


@pytest.mark.parametrize("mode", ["checkpointed", "compiled", "autocast"])
def test_fused_training_in_other_modes(tiny_model, tokens, mode):
    def run(model, ours):
        if mode == "checkpointed":
            model.gradient_checkpointing_enable()
        if mode == "compiled" and ours:
            torch.compiler.reset()
            model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
        with torch.autocast("cpu", enabled=mode == "autocast"):
            return step(model, tokens)

    exact, stock = step(tiny_model("qwen3"), tokens), run(tiny_model("qwen3"), False)
    with record_calls() as calls:
        ours = run(patch(tiny_model("qwen3"), fused_loss=True), True)
    assert ops_of(calls) >= {"joined_gemm", "rope_qk", "gated_mlp", "linear_cross_entropy"}
    for name in exact.keys() - {"loss"}:
        allowed = 2 * (stock[name] - exact[name]).norm() + 1e-4 * exact[name].norm()
        assert (ours[name] - exact[name]).norm() <= allowed, name


def test_it_saves_no_logits_and_no_gated_product(tiny_model, tokens):
    model = patch(tiny_model("llama", intermediate_size=200), fused_loss=True).train()
    widths = {}

    def note(x):
        if x.dim() > 1 and x.shape[:-1].numel() == tokens.numel():
            widths[x.data_ptr()] = x.shape[-1]
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = model(tokens, labels=tokens).loss
    assert loss.requires_grad and [[*widths.values()].count(n) for n in (96, 200)] == [0, 4]
