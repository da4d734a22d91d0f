"""Checkpoints whose bytes come from other projects' own packers.

GPTQModel and AutoAWQ ask for another PyTorch or for Triton, so the `dev` extra leaves them out.
These tests run where they, and torchao, can be imported.
"""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from tileops.integrations.transformers import from_pretrained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
GROUP = 32


def on_a_grid(w, shuffled):
    """A layer that 4 bits hold exactly, with its scales, zeros and each column's group."""
    n, k = w.shape
    groups = (torch.randperm(k) if shuffled else torch.arange(k)) // GROUP
    zeros = torch.randint(16, (n, k // GROUP)).float()
    scales = 2.0 ** -torch.randint(5, 8, zeros.shape)
    layer = torch.nn.Linear(k, n, bias=False)
    layer.weight.data = (torch.randint(16, (n, k)) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros, groups.int()


def by_gptqmodel(w, version):
    gptqmodel = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    layer, *grid = on_a_grid(w, shuffled=True)
    sizes = {"in_features": w.shape[1], "out_features": w.shape[0]}
    packed = TorchLinear(bits=4, group_size=GROUP, sym=False, desc_act=True, **sizes)
    packed.pack_original(layer, *grid)
    if version == 1:
        convert_gptq_v2_to_v1_format_module(packed, gptqmodel.QuantizeConfig(bits=4))
    return packed.state_dict(), layer.weight.data


def by_autoawq(w):
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    layer, scales, zeros, _ = on_a_grid(w, shuffled=False)
    grid = {"scales": scales.T.contiguous(), "zeros": zeros.T.contiguous()}
    return gemm.WQLinear_GEMM.from_linear(layer, 4, GROUP, **grid).state_dict(), layer.weight.data


PACKERS = {
    "gptq": partial(by_gptqmodel, version=1),
    "gptq_v2": partial(by_gptqmodel, version=2),
    "awq": by_autoawq,
}


@pytest.mark.parametrize("kind", PACKERS)
def test_int4_from_its_makers(checkpoint, tiny_model, tokens, kind):
    stock = tiny_model("llama", hidden_size=128, intermediate_size=192)
    folder, expected = checkpoint(stock, kind, packer=PACKERS[kind], desc_act=kind != "awq")
    model = from_pretrained(folder, strict=True)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "codes")}
    assert len(layers) == 14
    for name, layer in layers.items():
        assert torch.equal(layer.dequantize(), expected.get_submodule(name).weight)
    assert_close(model(tokens).logits, expected(tokens).logits, atol=1e-4, rtol=1e-4)


def test_mxfp4_from_torchao(tiny_model, tokens, tmp_path):
    """OpenAI's own packer is a part of Triton's repository, and of no package."""
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    expected = tiny_model("gpt_oss", intermediate_size=96)
    stored = expected.state_dict()
    for key in [key for key in stored if key.endswith(("gate_up_proj", "down_proj"))]:
        weight = stored.pop(key)
        packed = mx.MXTensor.to_mx(weight.mT.contiguous(), torch.float4_e2m1fn_x2, GROUP)
        stored[f"{key}_blocks"] = packed.qdata.view(torch.uint8).unflatten(-1, (-1, GROUP // 2))
        stored[f"{key}_scales"] = packed.scale.view(torch.uint8).view(*weight.mT.shape[:2], -1)
        weight.copy_(packed.dequantize(torch.float32).mT)
    save_file(stored, tmp_path / "model.safetensors")
    config = expected.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = from_pretrained(tmp_path, strict=True)
    assert model.model.layers[0].mlp.experts.down_proj_blocks.dtype == torch.uint8
    assert_close(model(tokens).logits, expected(tokens).logits, atol=1e-4, rtol=1e-4)
