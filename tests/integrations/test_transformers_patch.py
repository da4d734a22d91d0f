"""What `patch` keeps, what it leaves alone, and what `report` says of it."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, BloomConfig, BloomForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from benchmarks.architectures import tiny
from tileops import UnsupportedError, layers
from tileops.integrations.transformers import _attention, patch, report
from tileops_core.plan import record_calls


def test_state_dict_and_ties_are_kept(tiny_model):
    model = tiny_model("llama")
    before = model.state_dict(keep_vars=True)
    assert patch(patch(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert isinstance(model.model.norm, LlamaRMSNorm)
    assert all(isinstance(model.model.layers[0].mlp, kind) for kind in (LlamaMLP, layers.GatedMLP))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stays_patched(tiny_model, tokens, clone):
    model = patch(tiny_model("gemma2"))
    other = clone(model)
    assert report(other) == report(model)
    assert torch.equal(other(tokens).logits, model(tokens).logits)


def test_a_saved_model_loads_stock_or_by_implementation_name(tiny_model, tokens, tmp_path):
    patch(tiny_model("llama")).save_pretrained(tmp_path)
    assert report(AutoModelForCausalLM.from_pretrained(tmp_path)).replaced == {}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="tileops")
    with record_calls() as calls:
        actual = model(tokens).logits
    assert [(served.op, count) for served, count in calls.items()] == [("attention", 2)]
    torch.testing.assert_close(actual, tiny_model("llama")(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_no_lengths_are_passed_without_padding(tiny_model, tokens, monkeypatch, family):
    seen, attention = [], _attention.attention

    @functools.wraps(attention)
    def spy(*tensors, **options):
        seen.extend(options.get(name) for name in ("q_len", "kv_start", "kv_len"))
        return attention(*tensors, **options)

    monkeypatch.setattr(_attention, "attention", spy)
    model = patch(tiny_model(family))
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3)
    assert seen == [None] * 18


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ClampedRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x).clamp(-1, 1)


def test_unknown_modules_are_left_and_reported(tiny_model, tokens):
    model = tiny_model("llama")
    model.lm_head.__class__ = DoubledLinear
    model.model.norm.__class__ = ClampedRMSNorm
    wrapped = model.model.layers[0].mlp.up_proj
    wrapped.forward = lambda x: -nn.Linear.forward(wrapped, x)
    expected = model(tokens).logits
    found = report(patch(model))
    assert set(found.left) == {"lm_head", "model.norm", "model.layers.0.mlp.up_proj"}
    assert "left in PyTorch (1): ClampedRMSNorm" in str(found)
    assert "attention, 13 gemm modules, 2 gated_activation modules, 4 rms_norm" in str(found)
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("activation", "moves"),
    [*((name, True) for name in ("swish", "relu", "gelu", "gelu_new")), ("quick_gelu", False)],
)
def test_an_mlp_moves_only_with_a_known_activation(tiny_model, activation, moves):
    model, x = (
        tiny_model("llama", torch.float64, hidden_act=activation),
        torch.randn(5, 64).double(),
    )
    expected = model.model.layers[0].mlp(x)
    found = report(patch(model))
    assert "model.layers.0.mlp" in (found.replaced if moves else found.left)
    torch.testing.assert_close(model.model.layers[0].mlp(x), expected)


def test_a_hook_on_an_activation_still_runs(tiny_model, tokens):
    model = tiny_model("llama")
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, inputs, out: -out)
    expected = model(tokens).logits
    assert "hooks on its activation" in report(patch(model)).left["model.layers.0.mlp"]
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)


def test_layer_norms_move(tiny_model, tokens):
    model = tiny_model("starcoder2")
    expected = model(tokens).logits
    with record_calls() as calls:
        actual = patch(model)(tokens).logits
    assert sum(count for served, count in calls.items() if served.op == "layer_norm") == 5
    assert isinstance(model.model.norm, layers.LayerNorm)
    assert not report(model).left
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_model_with_its_own_attention_keeps_it(tokens):
    model = BloomForCausalLM(BloomConfig(vocab_size=96)).eval()
    expected = model(tokens).logits
    assert "attention code of its own" in report(patch(model)).left["attention"]
    torch.testing.assert_close(model(tokens).logits, expected)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_norms_keep_their_rule_for_mixed_dtypes(tiny_model, family, dtypes):
    model, x = tiny_model(family, dtypes[0]), torch.randn(5, 64).to(dtypes[1])
    expected = model.model.norm(x)
    torch.testing.assert_close(patch(model).model.norm(x), expected, atol=0, rtol=1e-2)


def test_attention_can_be_moved_back(tiny_model, tokens):
    stock, model = tiny_model("qwen3"), patch(tiny_model("qwen3"))
    model.set_attn_implementation("eager")
    for each in (stock, model):
        each(tokens, labels=tokens).loss.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_only_a_transformers_model_is_taken():
    with pytest.raises(TypeError, match="PreTrainedModel, got Linear"):
        patch(nn.Linear(2, 2))


def test_a_wrapper_is_taken(tiny_model):
    wrapper = nn.ModuleDict({"policy": tiny_model("llama"), "value_head": nn.Linear(64, 1)})
    found = report(patch(wrapper, strict=True))
    assert {"attention", "policy.lm_head", "value_head"} <= found.replaced.keys()


def test_a_strict_refusal_leaves_the_model_as_it_was(tiny_model):
    model = tiny_model("llama", hidden_act="tanh")
    with pytest.raises(UnsupportedError, match="LlamaMLP: it has the activation Tanh"):
        patch(model, strict=True)
    assert report(model).replaced == {} and model.config._attn_implementation == "eager"


def test_patching_again_repeats_no_warning(tiny_model, recwarn):
    model = patch(tiny_model("llama", hidden_act="tanh"))
    first, found = len(recwarn), report(model)
    assert report(patch(model)) == found and len(recwarn) == first > 0


def test_report_does_not_claim_to_train_the_position_bias_of_t5(tokens):
    model = patch(tiny.tiny_model(tiny.tiny_config("t5"), AutoModelForSeq2SeqLM))
    assert "attention" in report(model).replaced
    with pytest.warns(UserWarning, match="bias that needs a gradient"):
        model(tokens, decoder_input_ids=tokens, labels=tokens).loss.backward()
    first = "encoder.block.0.layer.0.SelfAttention"
    assert "bias that needs a gradient" in report(model).left[first]
    assert model.get_submodule(first).relative_attention_bias.weight.grad.any()


def test_report_lists_rotation_loss_and_recurrences():
    found = report(patch(tiny.tiny_model(tiny.tiny_config("qwen3_next"))))
    assert "rotation" in found.left["model.rotary_emb"] and "loss" in found.replaced
    assert found.replaced["model.layers.0.linear_attn"] == "gated_delta_rule"
    found = report(patch(tiny.tiny_model(tiny.tiny_config("mamba"))))
    assert "attention" not in found.replaced
    assert "recurrence" in found.left["backbone.layers.0.mixer"]


def test_report_does_not_take_a_container_for_a_norm(tiny_model):
    class PreNormBlock(nn.Sequential):
        pass

    model = tiny_model("llama")
    model.model.norm = PreNormBlock(model.model.norm)
    assert not report(patch(model)).left


@pytest.mark.parametrize("family", ["bloom", "mpt", "roformer", "xglm", "gpt_neo"])
def test_loading_by_name_leaves_attention_of_its_own(tokens, family):
    config = tiny.tiny_config(family)
    with pytest.warns(UserWarning, match="attention code of its own"):
        model = tiny.tiny_model(config, attn_implementation="tileops")
    assert "attention" in report(model).left
    torch.testing.assert_close(model(tokens).logits, tiny.tiny_model(config)(tokens).logits)
