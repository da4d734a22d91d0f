"""What `patch` keeps, what it leaves alone, and what it refuses."""

import copy
import pickle

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, BloomConfig, BloomForCausalLM
from transformers.masking_utils import create_causal_mask, create_chunked_causal_mask
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from tileops import UnsupportedError, layers
from tileops.integrations.transformers import _attention, patch, report
from tileops_core.plan import record_calls

BOUNDS = torch.tensor([0, 14, 28, 42])
PADDED = torch.tensor([[0] + [1] * 13] * 3)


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

    def spy(*tensors, **options):
        seen.extend(options[name] for name in ("q_len", "kv_start", "kv_len"))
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
    assert type(model.model.norm) is layers.LayerNorm and not report(model).left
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


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": torch.tensor([[1] * 5 + [0] + [1] * 8] * 3)}, "holes"),
        ({"attention_mask": torch.zeros(3, 1, 14, 14)}, "ready-made mask"),
        ({"cu_seq_lens_q": BOUNDS}, "without the other"),
        (
            {"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": BOUNDS, "attention_mask": PADDED},
            "with an attention_mask",
        ),
        ({"position_bias": torch.zeros(14, 14)}, "position_bias"),
        ({"output_attentions": True}, "output_attentions"),
    ],
)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_what_cannot_be_served_raises(tiny_model, tokens, family, inputs, message):
    with pytest.raises(UnsupportedError, match=message):
        patch(tiny_model(family))(tokens, **inputs)


def test_a_compiled_model_also_refuses_holes(tiny_model, tokens):
    torch.compiler.reset()
    model = torch.compile(patch(tiny_model("llama")), fullgraph=True, backend="aot_eager")
    with torch.no_grad(), pytest.raises(RuntimeError, match="holes"):
        model(tokens, attention_mask=torch.tensor([[1, 0] * 7] * 3))


def test_other_patterns_raise(tiny_model):
    config = patch(tiny_model("llama")).config
    arguments = (config, torch.zeros(1, 8, 64), None, None)
    with pytest.raises(UnsupportedError, match="pattern"):
        create_causal_mask(*arguments, or_mask_function=lambda b, h, q, k: k == 5)
    image = torch.tensor([[-1, -1, 0, 0, 0, -1, -1, -1]])
    with pytest.raises(UnsupportedError, match="pattern"):
        create_causal_mask(*arguments, block_sequence_ids=image)
    config.attention_chunk_size = 4
    with pytest.raises(UnsupportedError, match="pattern"):
        create_chunked_causal_mask(*arguments)


def test_dropout_raises_in_training(tiny_model, tokens):
    with pytest.raises(UnsupportedError, match="dropout"):
        patch(tiny_model("llama", attention_dropout=0.1)).train()(tokens)


def test_the_advised_way_out_trains(tiny_model, tokens):
    stock, model = tiny_model("qwen3"), patch(tiny_model("qwen3"))
    model.set_attn_implementation("eager")
    for each in (stock, model):
        each(tokens, labels=tokens).loss.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_only_a_transformers_model_is_taken():
    with pytest.raises(TypeError, match="PreTrainedModel, got Linear"):
        patch(nn.Linear(2, 2))
