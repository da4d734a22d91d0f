"""`examples/llama.py`, with transformers' Llama as the yardstick."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/llama.py")))


def tiny(model_type="llama", **options):
    config = AutoConfig.for_model(
        model_type,
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        eos_token_id=None,
        **options,
    )
    model = AutoModelForCausalLM.from_config(config)
    # The default weights are too small, and the norms too plain, to show a mistake.
    for weight in model.parameters():
        values = torch.randn(weight.shape)
        values = 1 + values / 4 if weight.dim() == 1 else values * weight.shape[1] ** -0.5
        weight.data.copy_(values.bfloat16())
    return model


@pytest.fixture
def stock():
    return tiny()


@pytest.mark.parametrize(
    "options",
    [
        {"hidden_act": "gelu"},
        {"attention_bias": True, "mlp_bias": True},
        {"model_type": "mistral", "sliding_window": 4},
    ],
    ids=str,
)
def test_a_variant_gives_the_results_of_stock(options):
    stock, tokens = tiny(**options), torch.randint(96, (1, 12))
    model = example.convert(stock)
    torch.testing.assert_close(
        model.lm_head(model(tokens)), stock(tokens).logits, atol=1e-4, rtol=0
    )
    expected = stock.generate(tokens, max_new_tokens=6)[:, 12:]
    assert example.generate(model, tokens.tolist(), 6) == expected.tolist()


def test_weights_are_tied_only_if_stock_has_tied_them(stock):
    stock.config.tie_word_embeddings = True
    assert torch.equal(example.convert(stock).embed_tokens.weight, stock.model.embed_tokens.weight)


@pytest.mark.parametrize(
    ("name", "value"), [("model_type", "gemma"), ("model_type", "granite"), ("hidden_act", "relu2")]
)
def test_another_model_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*got '{value}'"):
        example.convert(tiny(**{name: value}))


def test_any_of_several_end_tokens_stops_a_sequence(stock):
    prompt = torch.tensor([[3, 4, 5]])
    third = int(stock.generate(prompt, max_new_tokens=3)[0, -1])
    stock.generation_config.eos_token_id = [95, third]
    expected = stock.generate(prompt, max_new_tokens=8)[:, 3:]
    assert example.generate(example.convert(stock), prompt.tolist(), 8) == expected.tolist()


def test_it_generates_the_likeliest_tokens(stock, on_kernels):
    device, ops = on_kernels
    prompts = [torch.randint(96, (length,)).tolist() for length in (14, 21)]
    answers = example.generate(example.convert(stock).to(device, torch.bfloat16), prompts, 5)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = stock(torch.tensor([prompt + answer])).logits[0, -6:-1]
        # They spread over about 5, and rounding may swap two that are close.
        assert len(answer) == 5 and (logits.amax(1) - logits[range(5), answer]).max() < 0.1
    assert ops() >= {"attention_varlen", "attention", "write_rotated_", "gated_gemm", "rope"}


def test_a_sequence_stops_at_its_end_token(stock):
    model, prompts = example.convert(stock), [[3, 4, 5], [6]]
    first, second = example.generate(model, prompts, 5)
    model.config.eos_token_id = end = next(token for token in first if token not in second)
    assert example.generate(model, prompts, 5) == [first[: first.index(end) + 1], second]


def test_it_trains_as_stock_does(stock, on_kernels):
    device, ops = on_kernels
    tokens, model = torch.randint(96, (3, 15)), example.convert(stock).to(device, torch.bfloat16)
    actual = list(example.train(model, tokens.to(device), steps=5, lr=3e-3))
    expected, optimiser = [], torch.optim.AdamW(stock.parameters(), lr=3e-3)
    for _ in actual:
        loss = F.cross_entropy(stock(tokens[:, :-1]).logits.mT, tokens[:, 1:])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        expected.append(loss.item())
    assert expected[-1] < expected[0] / 2
    assert actual == pytest.approx(expected, rel=0.05)
    trained = ("attention", "linear_cross_entropy", "rms_norm")
    backward = (f"{op}_backward" for op in trained)
    assert ops() >= {"gemm", "gated_mlp", "gated_activation_rebuild", *trained, *backward}


@pytest.mark.slow
def test_smollm2_gives_the_tokens_of_stock(missing_toolchain):
    try:
        tokenizer = example.AutoTokenizer.from_pretrained(example.MODEL)
        stock = example.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32)
    except OSError as error:
        missing_toolchain(f"cannot load {example.MODEL}: {error}")
    prompt = tokenizer.encode("The capital of Italy is")
    expected = stock.generate(torch.tensor([prompt]), max_new_tokens=8)[:, len(prompt) :]
    assert example.generate(example.convert(stock), [prompt], 8) == expected.tolist()
