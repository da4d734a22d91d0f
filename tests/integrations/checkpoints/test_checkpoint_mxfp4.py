"""gpt-oss from its MXFP4 checkpoint, against transformers' own dequantised model."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Mxfp4Config

import tileops
from tileops.integrations.transformers import from_pretrained, patch, report
from tileops_core.plan import record_calls

KERNEL_BACKENDS = [("interpreter", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def folder(tiny_model, tmp_path):
    """Random codes, under the names and in the shapes of OpenAI's."""
    torch.manual_seed(0)
    model = tiny_model("gpt_oss", intermediate_size=96, num_hidden_layers=2)
    model.save_pretrained(tmp_path)
    stored = model.state_dict()
    for key in [key for key in stored if key.endswith(("gate_up_proj", "down_proj"))]:
        count, k, n = stored.pop(key).shape
        stored[f"{key}_blocks"] = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        stored[f"{key}_scales"] = torch.randint(121, 124, (count, n, k // 32), dtype=torch.uint8)
    save_file(stored, tmp_path / "model.safetensors")
    fields = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    config = model.config.to_dict() | {"quantization_config": fields}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def dequantised(folder):
    options = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(folder, **options).float()


def test_it_generates_as_the_dequantised_model(folder, tokens):
    model, expected = from_pretrained(folder, strict=True), dequantised(folder)
    assert report(model).replaced[EXPERTS] == "moe" and not report(model).left
    assert model.get_submodule(EXPERTS).down_proj_blocks.dtype == torch.uint8
    assert_close(model(tokens).logits, expected(tokens).logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(*(each.generate(tokens, max_new_tokens=3) for each in (model, expected)))
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_close(compiled(tokens).logits, expected(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
def test_lora_trains_through_it_on_kernels(folder, tokens, backend, device):
    def gradient(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config).to(device)
        model(tokens.to(device), labels=tokens.to(device)).loss.backward()
        return next(x.grad.cpu() for x in model.parameters() if x.requires_grad)

    expected = gradient(dequantised(folder))
    with tileops.use_backend(backend), record_calls() as calls:
        found = gradient(patch(from_pretrained(folder, dtype=torch.bfloat16), strict=True))
    assert (found - expected).norm() < 0.1 * expected.norm()
    assert {call.op for call in calls} >= {"moe", "moe_route", "dequantize_mxfp4"}
    assert all(call.backend == backend and call.kernel != "reference" for call in calls)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("down_proj_scales", None, "lacks .*down_proj_scales, which mxfp4 needs"),
        ("gate_up_proj_bias", None, "lacks .*gate_up_proj_bias"),
        ("down_proj_blocks", lambda x: x[:, 1:].clone(), "down_proj_blocks must have shape"),
        ("down_proj_scales", torch.Tensor.float, "down_proj_scales must have dtype torch.uint8"),
    ],
)
def test_a_damaged_tensor_is_named(folder, name, change, message):
    stored, key = load_file(folder / "model.safetensors"), f"{EXPERTS}.{name}"
    tensor = stored.pop(key)
    save_file(stored | ({key: change(tensor)} if change else {}), folder / "damaged")
    (folder / "damaged").replace(folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)
