"""`from_pretrained` gives the dequantised model."""

import os
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

import tileops
from tileops.integrations.transformers import from_pretrained, report
from tileops.layers import FP8Linear, Int4Linear
from tileops_core.plan import record_calls

KERNEL_BACKENDS = [("interpreter", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
INT4 = ["gptq", "gptq_v2", "awq", "packed", "packed, shuffled"]
FP8 = ["fp8", "fp8, e8m0", "fp8, channels"]
# e4m3 errs by 2.7% in each product's input, and up to eight products follow each other.
FP8_ERROR = 0.1


def distance(actual, expected):
    return ((actual.float().cpu() - expected).norm() / expected.norm()).item()


def quantised(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, FP8Linear | Int4Linear)}


@torch.no_grad()
def assert_same(model, expected, tokens, count, error=1e-5):
    assert len(quantised(model)) == count
    for name, layer in quantised(model).items():
        assert_close(layer.dequantize(), expected.get_submodule(name).weight, rtol=0, atol=0)
    assert distance(model(tokens).logits, expected(tokens).logits) < error


@pytest.mark.parametrize("kind", INT4 + FP8)
def test_each_format_gives_the_dequantised_model(checkpoint, llama, tokens, kind):
    folder, expected = checkpoint(llama, kind)
    model = from_pretrained(folder, strict=True)
    assert_same(model, expected, tokens, 14, FP8_ERROR if kind in FP8 else 1e-5)
    assert not model.training and not report(model).left
    assert model.lm_head.weight is model.model.embed_tokens.weight
    rounding = {getattr(layer, "pow2_scale", False) for layer in quantised(model).values()}
    assert rounding == {kind == "fp8, e8m0"}


@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
@pytest.mark.parametrize(
    ("family", "kind", "ops", "error"),
    [
        ("llama", "gptq_v2", {"gemm_int4"}, 0.03),
        ("llama", "fp8, channels", {"gemm_fp8"}, FP8_ERROR),
        ("mixtral", "fp8", {"gemm_fp8", "moe"}, FP8_ERROR),
        ("mixtral", "packed", {"gemm_int4", "moe"}, 0.03),
    ],
)
def test_a_checkpoint_runs_on_kernels(
    checkpoint, tiny_model, tokens, backend, device, family, kind, ops, error
):
    # Every expert is used, so that rounding cannot change the routing.
    stock = tiny_model(family, num_hidden_layers=1, num_local_experts=2)
    folder, expected = checkpoint(stock, kind)
    model = from_pretrained(folder, dtype=torch.bfloat16, device_map=device, strict=True)
    with tileops.use_backend(backend), record_calls() as calls, torch.no_grad():
        logits = model(tokens.to(device)).logits
    assert distance(logits, expected(tokens).logits) < error
    assert {call.op for call in calls} >= ops
    assert all(call.backend == backend and call.kernel != "reference" for call in calls)


@pytest.mark.parametrize(
    ("family", "kind", "linears"),
    [("mixtral", "fp8", 4), ("qwen3_moe", "fp8, e8m0", 4), ("deepseek_v3", "fp8", 8)],
)
def test_fp8_experts(checkpoint, tiny_model, tokens, family, kind, linears):
    sizes = {"num_experts_per_tok": 8, "topk_group": 4, "hidden_size": 192, "num_hidden_layers": 1}
    folder, expected = checkpoint(tiny_model(family, **sizes), kind)
    model = from_pretrained(folder, strict=True)
    assert_same(model, expected, tokens, linears, FP8_ERROR)
    assert report(model).replaced["model.layers.0.mlp.experts"] == "moe"
    experts, stock = (each.model.layers[0].mlp.experts for each in (model, expected))
    assert experts.pow2_scale == (kind == "fp8, e8m0")
    for name in ("gate_up_proj", "down_proj"):
        codes, scales = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
        spread = scales.kron(torch.ones(1, 128, 128))[:, : codes.shape[1], : codes.shape[2]]
        assert torch.equal(codes.float() * spread, getattr(stock, name))


@pytest.mark.parametrize(
    ("family", "kind", "linears"),
    [("mixtral", "gptq", 4), ("qwen3_moe", "awq", 4), ("deepseek_v3", "packed", 8)],
)
def test_int4_experts(checkpoint, tiny_model, tokens, family, kind, linears):
    folder, expected = checkpoint(tiny_model(family, hidden_size=208, num_hidden_layers=1), kind)
    model = from_pretrained(folder, strict=True)
    assert_same(model, expected, tokens, linears)
    assert report(model).replaced["model.layers.0.mlp.experts"] == "moe"
    experts, stock = (each.model.layers[0].mlp.experts for each in (model, expected))
    for index, dense in enumerate((stock.gate_up_proj, stock.down_proj)):
        assert torch.equal(experts.stack(index).dequantize(torch.float32), dense)


def test_dense_experts_stay_beside_4_bit_attention(checkpoint, tiny_model, tokens):
    folder, expected = checkpoint(tiny_model("mixtral"), "awq", r".*self_attn\..*proj")
    assert_same(from_pretrained(folder), expected, tokens, 8)


def test_gptqmodels_exceptions(checkpoint, llama, tokens):
    dynamic = {r"-:.*\.0\.mlp": {}, r"+:.*\.1\.mlp\.down": {"group_size": 64}}
    options = {"model.layers.1.mlp.down_proj": {"group": 64}}
    modules = r"(?!.*\.0\.mlp).*_proj"
    folder, expected = checkpoint(llama, "gptq", modules, options, dynamic=dynamic)
    assert_same(from_pretrained(folder), expected, tokens, 11)


def test_a_quantised_head_is_not_tied(checkpoint, tiny_model, tokens):
    stock = tiny_model("llama", tie_word_embeddings=False)
    folder, expected = checkpoint(stock, "gptq", "lm_head", lm_head=True)
    assert_same(from_pretrained(folder, tie_word_embeddings=True), expected, tokens, 1)


def test_autogptqs_biases_of_zeros_are_dropped(checkpoint, llama, tokens):
    name = "model.layers.0.mlp.up_proj"
    biases = {f"{name}.bias": torch.zeros(208)}
    folder, expected = checkpoint(llama, "gptq", edit=lambda stored: stored.update(biases))
    model = from_pretrained(folder)
    assert_same(model, expected, tokens, 14)
    assert model.get_submodule(name).bias is None


def test_transformers_options_and_files_are_honoured(checkpoint, llama, tokens):
    llama.generation_config.max_new_tokens = 3
    folder, expected = checkpoint(llama, "awq")
    model = from_pretrained(folder.parent, subfolder=folder.name, num_hidden_layers=1, dtype="half")
    assert len(quantised(model)) == 7 and model.name_or_path == str(folder.parent)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert model.config.to_dict()["quantization_config"]["quant_method"] == "awq"
    model = deepcopy(from_pretrained(folder, fused_loss=True))
    assert torch.equal(model.generate(tokens), expected.generate(tokens, max_new_tokens=3))
    assert model.train()(tokens, labels=tokens).logits is None
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(folder / "again")


def test_an_unquantised_checkpoint_is_patched(llama, tokens, tmp_path):
    llama.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path)
    assert_same(model, llama, tokens, 0)
    assert not report(model).left


def test_the_progress_bar_counts_matrices(checkpoint, llama, capsys):
    from_pretrained(checkpoint(llama, "gptq")[0])
    last = capsys.readouterr().err.split("\r")[-1]
    assert "Loading quantised weights" in last and "14/14" in last


def test_transformers_reads_block_fp8_alike(checkpoint, tiny_model, tokens):
    sizes = {"hidden_size": 256, "num_local_experts": 2, "num_hidden_layers": 1}
    folder, _ = checkpoint(tiny_model("mixtral", **sizes), "fp8")
    expanded = FineGrainedFP8Config(dequantize=True)
    expected = AutoModelForCausalLM.from_pretrained(folder, quantization_config=expanded)
    assert_same(from_pretrained(folder), expected, tokens, 4, FP8_ERROR)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors_own_bytes(tiny_model, tokens, tmp_path, missing_toolchain, preset):
    try:
        from compressed_tensors import ModelCompressor, quantization
        from compressed_tensors.quantization.utils import calculate_qparams
    except ImportError as error:
        missing_toolchain(f"compressed-tensors is not installed: {error}")
    model = tiny_model("llama", hidden_size=256, intermediate_size=384, num_hidden_layers=1)
    expected = deepcopy(model)
    model.bfloat16()
    groups = {"all": quantization.preset_name_to_scheme(preset, ["Linear"])}
    if preset == "W4A16":  # One group for each row, in the modules of a second rule.
        rows = quantization.QuantizationArgs(num_bits=4, strategy="channel")
        groups["rows"] = quantization.QuantizationScheme(targets=["re:.*down_proj"], weights=rows)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*v_pr"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            down, across = module.weight_scale.shape
            tiles = module.weight.data.unflatten(0, (down, -1)).unflatten(2, (across, -1))
            found = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = found
            codes = quantization.quantize(module.weight.data, *found, scheme.weights).float()
            dense = quantization.dequantize(codes, *(x.float() for x in found), scheme.weights)
            expected.get_submodule(name).weight.data = dense
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    compressor.update_config(tmp_path)
    ours = from_pretrained(tmp_path, dtype=torch.float32)
    assert_same(ours, expected, tokens, 6, FP8_ERROR if "FP8" in preset else 1e-5)


MEASURE = """
import re, sys
from pathlib import Path
from tileops.integrations.transformers import from_pretrained

def kibibytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

from_pretrained(sys.argv[1], num_hidden_layers=1)  # For all that a first load imports.
before = kibibytes("VmRSS")
model = from_pretrained(sys.argv[1])
print(1024 * (kibibytes("VmHWM") - before))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_takes_little_more_memory_than_the_checkpoint(checkpoint, tiny_model):
    def deepen(stored):
        for key in [key for key in stored if ".0." in key]:
            stored |= {key.replace(".0.", f".{n}."): stored[key].clone() for n in range(1, 48)}

    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 1}
    folder, _ = checkpoint(tiny_model("llama", **sizes), "gptq", edit=deepen)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('hidden_layers": 1', 'hidden_layers": 48'))
    # Or the allocator would keep what is freed.
    settings = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536"}
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE, folder], env=settings))
    size = sum(file.stat().st_size for file in folder.iterdir())
    assert 0.8 * size < peak < 1.35 * size
