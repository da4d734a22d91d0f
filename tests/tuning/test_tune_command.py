import json
import re

import pytest
import torch

from tileops.cli import main
from tileops.serving._server import Server, read_config

TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 96,
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SHUFFLED = {"quant_method": "gptq", "bits": 4, "desc_act": True}
SPARSE_FP8 = {
    "model_type": "deepseek_v32",
    "quantization_config": FP8,
    "hidden_size": 128,
    "num_key_value_heads": 2,
    "q_lora_rank": 128,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}


def saved(folder, encoding="utf-8", **changes):
    (folder / "config.json").write_text(json.dumps(TINY | changes), encoding)
    return str(folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:tuning .* left out")
@pytest.mark.parametrize("changes", [{}, SPARSE_FP8], ids=["llama", "deepseek"])
def test_it_tunes_once(tmp_path, capsys, monkeypatch, changes):
    monkeypatch.setattr("tileops_core.tuning.search.MOST_REPEATS", 1)
    command = ["tune", saved(tmp_path, **changes), "--backend", "interpreter", "--max-batch", "1"]
    counts = []
    for _ in range(2):
        assert main([*command, "--max-tokens", "1"]) == 0
        counts.append(int(re.search(r"(\d+) new tunings", capsys.readouterr().out)[1]))
    assert counts[0] > 0 and counts[1] == 0


def listed_calls(folder, **changes):
    config = read_config(saved(folder, **changes))
    return Server(config, torch.bfloat16, torch.device("cpu"), [16]).list_calls([(1, 1)])


@pytest.mark.parametrize(
    ("family", "windows"), [("mistral", {(31, 0)}), ("gemma2", {(31, 0), None})]
)
def test_each_window_is_tuned_on_the_paged_cache(tmp_path, family, windows):
    calls = listed_calls(tmp_path, model_type=family, sliding_window=32)
    assert {call.options["window"] for call in calls if "block_table" in call.tensors} == windows


@pytest.mark.parametrize("family", ["phimoe", "hunyuan_v1_moe"])
def test_routers_that_are_linear_layers_stay_unquantised(tmp_path, family):
    calls = listed_calls(tmp_path, model_type=family, head_dim=32, quantization_config=AWQ)
    assert "gemm_int4" in {call.op for call in calls}


@pytest.mark.parametrize(
    ("family", "fields", "dtype"),
    [("mixtral", AWQ, torch.int32), ("gpt_oss", {"quant_method": "mxfp4"}, torch.uint8)],
)
def test_experts_are_tuned_in_4_bits(tmp_path, family, fields, dtype):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32}
    calls = listed_calls(tmp_path, model_type=family, quantization_config=fields, **sizes)
    assert {call.tensors["w_down"].dtype for call in calls if call.op == "moe"} == {dtype}


@pytest.mark.parametrize(("scale_fmt", "pow2_scale"), [("ue8m0", True), ("float", False)])
def test_scale_fmt_decides_how_inputs_are_quantised(tmp_path, scale_fmt, pow2_scale):
    calls = listed_calls(tmp_path, quantization_config=FP8 | {"scale_fmt": scale_fmt})
    assert {c.options["pow2_scale"] for c in calls if c.op == "quantize_fp8"} == {pow2_scale}


def test_compressed_tensors_groups_are_tuned(tmp_path):
    e4m3 = {"type": "float", "num_bits": 8}
    fp8 = {"format": "float-quantized", "weights": e4m3 | {"strategy": "channel"}}
    fp8["input_activations"] = e4m3 | {"strategy": "token", "dynamic": True}
    int4 = {"format": "pack-quantized", "weights": {"num_bits": 4, "strategy": "channel"}}
    groups = {"a": fp8 | {"targets": ["Linear"]}, "b": int4 | {"targets": ["re:.*down_proj"]}}
    fields = {"quant_method": "compressed-tensors", "config_groups": groups}
    calls = listed_calls(tmp_path, quantization_config=fields)
    assert {c.options["block"] for c in calls if c.op == "quantize_fp8"} == {(1, 64), (1, 128)}
    assert {(c.options["k"], c.options["group_size"]) for c in calls if c.op == "gemm_int4"} == {
        (128, 128)
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows(tmp_path, encoding):
    assert read_config(saved(tmp_path, encoding) + "/config.json").hidden_size == 64


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({}, 1),
        ({"model_type": "gemma2"}, 2),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0, 1]}, 3),
    ],
)
def test_each_kind_of_layer_is_kept(tmp_path, changes, layers):
    assert read_config(saved(tmp_path, **changes)).num_hidden_layers == layers


@pytest.mark.parametrize(
    ("changes", "backend", "message"),
    [
        ({"model_type": "lama"}, "interpreter", "cannot use the configuration.*lama"),
        ({"quantization_config": {"bits": 4}}, "interpreter", "quant_method must be 'fp8' or"),
        ({"quantization_config": AWQ | {"bits": 8}}, "interpreter", "bits must be 4, got 8"),
        ({"quantization_config": AWQ | {"group_size": 0}}, "interpreter", "group_size.*got 0"),
        ({"model_type": "mixtral", "quantization_config": SHUFFLED}, "interpreter", "shuffled"),
        ({"quantization_config": FP8 | {"scale_fmt": "e4m3"}}, "interpreter", "scale_fmt must be"),
        ({"model_type": "gpt2"}, "interpreter", "laid out as Llama is, and gpt2 has no"),
        ({"vocab_size": 0}, "interpreter", "vocab_size must be a whole number from 1"),
        ({"num_key_value_heads": -1}, "interpreter", "num_key_value_heads must be a whole"),
        ({"num_hidden_layers": 1001}, "interpreter", "num_hidden_layers must be .* to 1,000"),
        ({"rms_norm_eps": float("nan")}, "interpreter", "rms_norm_eps must be a finite"),
        ({"rope_parameters": {"rope_theta": "1e4"}}, "interpreter", "rope_theta must be a finite"),
        ({"hidden_act": "nope"}, "interpreter", "hidden_act must be one of .*silu"),
        ({"quantization_config": "fp8"}, "interpreter", "quantization_config must be a JSON"),
        ({"hidden_size": 2**24}, "interpreter", "cannot serve this model.*allocate"),
        ({}, "reference", "nothing to tune"),
    ],
)
def test_refusals(tmp_path, capsys, changes, backend, message):
    assert main(["tune", saved(tmp_path, **changes), "--backend", backend]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_a_model_that_cannot_fit_is_refused_before_any_weight_is_made(tmp_path, monkeypatch):
    def fill(weight, *arguments, **options):
        assert weight.is_meta
        return weight

    monkeypatch.setattr(torch.Tensor, "normal_", fill)
    assert main(["tune", saved(tmp_path, hidden_size=2**24), "--backend", "interpreter"]) == 2


@pytest.mark.parametrize("option", ["--max-batch", "--max-tokens", "--page-size"])
def test_a_step_too_large_to_list_is_refused(capsys, option):
    assert main(["tune", "llama-3-8b", option, "2000000000"]) == 2
    assert "go up to 1,048,576" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_is_refused_first(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", f"{saved(tmp_path)}/config.json/cache")
    assert main(["tune", "llama-3-8b", "--backend", "interpreter"]) == 2
    assert "cannot write in" in capsys.readouterr().err
