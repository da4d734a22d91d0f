"""A spread of architectures gives stock's results on kernels. The whole sweep is a command."""

import pytest
import torch
from transformers import AutoModel, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

import tileops
from benchmarks.architectures import checks, tiny
from benchmarks.report.models import faults
from tileops.integrations.transformers import patch
from tileops_core.plan import record_calls

LEFT = {
    "doge": "kind of mask",
    "qwen4_text": "implementation's name",
    "bloom": "code of its own",
}


def assert_same(row):
    assert row["stock_fails"] == {}
    for way in ("patched", "by_name"):
        assert row[way]["checks"] == dict.fromkeys(checks.CHECKS, checks.SAME)
    assert faults(row) == []


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "bert", "lfm2_moe", "gemma4_text", "llama4_text"])
def test_causal_models_on_kernels(family):
    row = checks.compare(family, "interpreter", "cpu")
    assert_same(row)
    assert {"attention", "gemm"} <= row["patched"]["calls"].keys()
    assert row["by_name"]["calls"]["attention"] == row["patched"]["calls"]["attention"]


@pytest.mark.parametrize("family", LEFT)
def test_models_whose_attention_is_left(family):
    row = checks.compare(family, "reference", "cpu")
    assert_same(row)
    assert LEFT[family] in " ".join(row["patched"]["attention_left"])


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_models_with_sparse_attention(family):
    row = checks.compare(family, "reference", "cpu")
    assert_same(row)
    assert {"index_scores", "topk_indices", "sparse_mla"} <= row["patched"]["calls"].keys()


def test_the_comparison_sees_a_small_mistake(monkeypatch):
    def patch_wrongly(model):
        model.model.layers[0].self_attn.scaling *= 1.02
        return patch(model)

    monkeypatch.setattr(checks, "patch", patch_wrongly)
    row = checks.compare("llama", "reference", "cpu")
    assert all(outcome.startswith("differs") for outcome in row["patched"]["checks"].values())


@pytest.mark.parametrize(
    ("family", "auto", "changes", "attentions"),
    [
        ("llava", AutoModelForImageTextToText, {}, 4),
        ("bert", AutoModel, {"is_decoder": False}, 2),
        ("modernbert", AutoModel, {}, 2),
        ("bart", AutoModelForSeq2SeqLM, {}, 6),
        ("t5", AutoModelForSeq2SeqLM, {}, 6),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@torch.no_grad()
def test_other_kinds_of_model_on_kernels(family, auto, changes, attentions):
    config = tiny.tiny_config(family, **changes)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(8, 96, (2, 22), generator=generator)
    inputs = {"input_ids": tokens, "attention_mask": torch.tensor([[1] * 22, [1] * 20 + [0] * 2])}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens[:, :5]
    if family == "llava":
        tokens[:, 1:17] = config.image_token_id
        inputs["pixel_values"] = torch.randn(2, 3, 32, 32, generator=generator).half()
    exact = tiny.tiny_model(config, auto)(**inputs)[0]
    model = tiny.tiny_model(config, auto).half()
    usual = (model(**inputs)[0] - exact).norm()
    with tileops.use_backend("interpreter"), record_calls() as calls:
        actual = patch(model)(**inputs)[0]
    assert (actual - exact).norm() <= 2 * usual
    assert sum(n for served, n in calls.items() if served.op == "attention") == attentions
    assert "gemm" in {served.op for served in calls}
    assert {served.backend for served in calls} == {"interpreter"}
