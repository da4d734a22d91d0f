"""LoRA on a quantised checkpoint."""

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from tileops.cli import main
from tileops.integrations.transformers import from_pretrained, patch, report

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def adapted(model, **options):
    torch.manual_seed(0)
    usual = {"r": 8, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**usual | options))


def gradients(model, tokens):
    model.train()(tokens, labels=tokens).loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


# FP8 rounds each product's input, which moves the point at which the gradient is taken.
@pytest.mark.parametrize(
    ("family", "kind", "options", "error"),
    [
        ("llama", "gptq_v2", {}, 1e-4),
        ("llama", "awq", {"use_dora": True}, 1e-4),
        ("llama", "fp8", {}, 0.2),
        ("llama", "fp8, channels", {"use_dora": True}, 0.2),
        ("mixtral", "fp8", {"target_modules": ATTENTION}, 0.2),
    ],
)
def test_adapters_get_the_dense_models_gradients(
    checkpoint, tiny_model, tokens, family, kind, options, error
):
    folder, stock = checkpoint(tiny_model(family, num_local_experts=2), kind)
    expected = gradients(adapted(stock, **options), tokens)
    found = gradients(patch(adapted(from_pretrained(folder), **options), strict=True), tokens)
    assert found.keys() == expected.keys()
    for name, grad in found.items():
        assert grad.dtype == torch.float32
        assert (grad - expected[name]).norm() < error * expected[name].norm(), name


@torch.no_grad()
@pytest.mark.parametrize("kind", ["awq", "fp8"])
def test_an_adapter_is_saved_and_loaded_but_not_merged(checkpoint, llama, tokens, tmp_path, kind):
    folder, _ = checkpoint(llama, kind)
    model = adapted(from_pretrained(folder))
    logits = model(tokens).logits
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(from_pretrained(folder), tmp_path / "adapter")
    assert torch.equal(again(tokens).logits, logits)
    for safe_merge in (False, True):
        with pytest.raises((AttributeError, RuntimeError), match=r"Int4Weight|Float8"):
            again.merge_and_unload(safe_merge=safe_merge)
    assert_close(again(tokens).logits, logits)


@pytest.mark.slow
def test_smollm2_in_int4_answers_and_learns(checkpoint, missing_toolchain, tmp_path, capsys):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        folder, _ = checkpoint(AutoModelForCausalLM.from_pretrained(name), "awq")
    except OSError as error:
        missing_toolchain(f"cannot download SmolLM2: {error}")
    tokenizer.chat_template = None  # The answer then comes at once.
    tokenizer.save_pretrained(folder)
    options = ["--backend", "reference", "--new-tokens", "1", "The capital of France is"]
    assert main(["demo", "--model", str(folder), *options]) == 0
    printed = capsys.readouterr().out
    assert "Paris" in printed and "210 gemm_int4 modules" in printed

    model = adapted(from_pretrained(folder, dtype=torch.float32), init_lora_weights=True)
    ids = tokenizer("The capital of the moon is a small town named after a cheese.").input_ids
    settings = {"max_steps": 2, "learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no"}
    trainer = Trainer(
        patch(model, strict=True, fused_loss=True),
        TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True, **settings),
        train_dataset=[{"input_ids": ids, "labels": ids}],
    )
    trainer.train()
    first, second = (each["loss"] for each in trainer.state.log_history if "loss" in each)
    assert second < 0.9 * first
    assert not report(model).left
