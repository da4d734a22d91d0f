"""A checkpoint that cannot be loaded whole is refused, and the error names the cause."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tileops._checkpoints.formats import read_format
from tileops.integrations.transformers import from_pretrained

UP, NORM = "model.layers.1.mlp.up_proj", "model.norm.weight"
EXPERT = "model.layers.0.block_sparse_moe.experts.3"


def without(prefix):
    return lambda stored: [stored.pop(key) for key in [*stored] if key.startswith(prefix)]


def changed(key, change):
    return lambda stored: stored.update({key: change(stored.get(key))})


def shortened(key):
    return changed(key, lambda tensor: tensor[:-1])


BAD_TENSORS = [
    ("gptq", without(f"{UP}.qzeros"), f"lacks {UP}.qzeros"),
    ("awq", without(f"{UP}.qweight"), f"lacks {UP}.qweight"),
    ("gptq_v2", without(f"{UP}.g_idx"), f"lacks {UP}.g_idx"),
    ("fp8", without(f"{UP}.weight_scale_inv"), f"lacks {UP}.weight_scale_inv"),
    ("packed", without(UP), f"lacks {UP}.weight"),
    ("awq", without("model.layers.0.self_attn.q_proj.bias"), "lacks .*q_proj.bias"),
    ("gptq", without(NORM), f"lacks {NORM}"),
    ("gptq", shortened(NORM), rf"{NORM} must have shape \[64\], got \[63\]"),
    ("gptq", shortened(f"{UP}.scales"), rf"{UP}.scales must have shape \[2, 208\].*\[1, 208\]"),
    ("fp8", changed(f"{UP}.weight", torch.Tensor.half), f"{UP}.weight must have dtype.*e4m3"),
    ("gptq", changed(f"{UP}.g_idx", torch.zeros_like), f"{UP}: g_idx must use each"),
    ("packed", changed(f"{UP}.weight_shape", lambda x: x - 1), f"{UP}: weight_shape must hold"),
    ("fp8", changed(f"{UP}.input_scale", lambda _: torch.ones(1)), "input_scale is no part of"),
    ("awq", changed("model.layers.0.mlp.act_fn.scales", lambda _: torch.ones(208)), "act_fn.sca"),
]


@pytest.mark.parametrize(("kind", "edit", "message"), BAD_TENSORS, ids=[c[2] for c in BAD_TENSORS])
def test_a_bad_tensor(checkpoint, llama, kind, edit, message):
    with pytest.raises(ValueError, match=message):
        from_pretrained(checkpoint(llama, kind, edit=edit)[0])


def test_a_bad_file(checkpoint, llama):
    folder, _ = checkpoint(llama, "awq")
    shard, index = folder / "part-1.safetensors", folder / "model.safetensors.index.json"
    (lost, _), *rest = load_file(shard).items()
    save_file(dict(rest), shard)
    with pytest.raises(ValueError, match=f"{shard.name} lacks {lost}"):
        from_pretrained(folder)
    for damage, name in (
        (lambda: shard.write_bytes(shard.read_bytes()[:-9]), shard.name),
        (shard.unlink, shard.name),
        (lambda: index.write_text("[]"), index.name),
        (index.unlink, "model.safetensors"),
    ):
        damage()
        with pytest.raises(OSError, match=name):
            from_pretrained(folder)


def test_an_unquantised_model_is_not_half_loaded_either(llama, tmp_path):
    kept = {key: tensor for key, tensor in llama.state_dict().items() if key != NORM}
    llama.save_pretrained(tmp_path, state_dict=kept)
    with pytest.raises(ValueError, match=f"lacks {NORM}"):
        from_pretrained(tmp_path)


def fused(stored):
    """As transformers holds experts, with no module for each."""
    without("model.layers.0.block_sparse_moe.experts")(stored)
    codes = torch.zeros(8, 64, 128, dtype=torch.float8_e4m3fn)
    stored["model.layers.0.mlp.experts.down_proj"] = codes


BAD_MODULES = [
    ("mixtral", "gptq_v2", {}, "experts: TileOPs has no experts in gptq with shuffled groups"),
    ("mixtral", "gptq_v2", {"desc_act": False}, "w1 has shuffled groups, which experts cannot"),
    ("mixtral", "awq", {"edit": without(f"{EXPERT}.w2.scales")}, f"lacks {EXPERT}.w2.scales"),
    (
        "mixtral",
        "gptq",
        {"dynamic": {r"+:.*experts\.5\.w2": {"group_size": 64}}},
        "5.w2 is quantised otherwise than the experts beside it",
    ),
    ("llama", "gptq", {"quant_method": "mxfp4"}, "is quantised, but the quantization_config"),
    ("mixtral", "fp8, channels", {}, "no experts in FP8 with a scale for each channel"),
    ("mixtral", "fp8", {"edit": without(f"{EXPERT}.w3")}, f"lacks {EXPERT}.w3"),
    ("mixtral", "fp8", {"edit": shortened(f"{EXPERT}.w2.weight")}, f"{EXPERT}.w2.weight must"),
    ("mixtral", "fp8", {"edit": fused}, "down_proj has dtype torch.float8_e4m3fn, in a layout"),
    ("qwen2_moe", "fp8", {}, "width must be a multiple of 128, got 32"),
    ("llama", "fp8", {"modules": ".*embed_tokens"}, "embed_tokens is a quantised Embedding"),
    ("llama", "gptq", {"dynamic": {"-:.*up_proj": {}}}, "up_proj is quantised, but"),
    ("llama", "gptq", {"group_size": 64}, r"qzeros must have shape"),
    ("llama", "gptq", {"modules": "none"}, "but no quantised layer"),
    ("llama", "gptq", {"quant_method": "bitsandbytes"}, "quant_method must be.*'bitsandbytes'"),
]


@pytest.mark.parametrize(
    ("family", "kind", "options", "message"), BAD_MODULES, ids=[c[3] for c in BAD_MODULES]
)
def test_a_module_that_cannot_be_served(checkpoint, tiny_model, family, kind, options, message):
    with pytest.raises(ValueError, match=message):
        from_pretrained(checkpoint(tiny_model(family), kind, **options)[0])


def test_options_that_cannot_be_honoured(checkpoint, llama, tmp_path):
    folder, _ = checkpoint(llama, "awq")
    with pytest.raises(ValueError, match="does not take tp_plan"):
        from_pretrained(folder, tp_plan="auto")
    with pytest.raises(TypeError, match="loads every tensor, or raises"):
        from_pretrained(folder, ignore_mismatched_sizes=True)
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb", "layers.0")}
    places |= {"lm_head": "cpu", "model.layers.1": "disk"}
    with pytest.raises(ValueError, match=r"device_map offloads model\.layers\.1"):
        from_pretrained(folder, device_map=places, offload_folder=tmp_path)


GPTQ = {"quant_method": "gptq", "bits": 4}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4, E4M3 = {"num_bits": 4, "strategy": "channel"}, {"num_bits": 8, "type": "float"}


def compressed(stored="pack-quantized", weights=INT4, **group):
    groups = {"g": {"targets": ["Linear"], "weights": weights, **group}}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": groups}


def by_channel(**inputs):
    weights = E4M3 | {"strategy": "channel"}
    return compressed("float-quantized", weights, input_activations=inputs and E4M3 | inputs)


BAD_FORMATS = [
    ("gptq", "it must be a JSON object"),
    (GPTQ | {"bits": 8}, "bits must be 4, got 8"),
    (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format must be .* got 'marlin'"),
    (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "its other name says 'gptq'"),
    (GPTQ | {"group_size": 24}, "group_size must be a multiple of 16"),
    (GPTQ | {"pack_dtype": "int16"}, "pack_dtype must be"),
    (GPTQ | {"rotation": "hadamard"}, "cannot honour rotation"),
    (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}}}, r"in dynamic\['\+:.\*mlp'\], bits must be 4"),
    (GPTQ | {"dynamic": {"-:(": {}}}, "no regular expression"),
    (GPTQ | {"quant_method": "awq", "version": "gemv"}, "version must be 'gemm', got 'gemv'"),
    (FP8 | {"weight_block_size": None}, "weight_block_size must be"),
    (FP8 | {"activation_scheme": "static"}, "activation_scheme must be 'dynamic'"),
    (compressed("nvfp4-pack-quantized"), "format must be .* got 'nvfp4-pack-quantized'"),
    (compressed(weights=INT4 | {"num_bits": 8}), r"config_groups\['g'\], num_bits must be 4"),
    (compressed(input_activations=E4M3), "cannot honour input_activations"),
    (compressed() | {"transform_config": {"config_groups": 1}}, "cannot honour transform_config"),
    (compressed() | {"kv_cache_scheme": E4M3}, "cannot honour kv_cache_scheme"),
    (by_channel(strategy="tensor", dynamic=False), "dynamic must be True"),
]


@pytest.mark.parametrize(("fields", "message"), BAD_FORMATS, ids=[c[1] for c in BAD_FORMATS])
def test_an_unknown_format(fields, message):
    with pytest.raises(ValueError, match=message):
        read_format(fields)
