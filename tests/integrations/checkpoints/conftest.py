"""Quantised checkpoints, written here from each format's description, with no code of TileOPs."""

import json
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

GROUP = 32
GROUPED = {"bits": 4, "group_size": GROUP}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
E4M3 = {"type": "float", "num_bits": 8}


def compressed(stored, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": {"0": group}}


def packed(nibbles, dim):
    """Eight neighbours along `dim` in each int32, the first in the low bits."""
    nibbles = nibbles.long().movedim(dim, -1)
    words = F.pad(nibbles, (0, -nibbles.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (words << torch.arange(0, 32, 4)).sum(-1).int().movedim(-1, dim)


def rounded(w, group, shuffled=False, symmetric=False):
    """Codes `[N, K]`, zeros and scales `[N, groups]`, each column's group, and what they mean."""
    k = w.shape[1]
    groups = (torch.randperm(k) if shuffled else torch.arange(k)) // group
    parts = [w[:, groups == each] for each in range(-(-k // group))]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=0)
    scales = (high.maximum(-low) / 7 if symmetric else (high - low) / 15).half().clamp(min=1e-6)
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    codes = ((w / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return codes, zeros, scales, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def gptq(w, group=GROUP, shuffled=False, version=1):
    codes, zeros, scales, g_idx, dense = rounded(w, group, shuffled)
    qzeros = packed(zeros.T, 1) - (0x11111111 if version == 1 else 0)
    stored = {"qweight": packed(codes.T, 0), "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}
    return stored, dense


def awq(w, group=GROUP):
    codes, zeros, scales, _, dense = rounded(w, group)
    rows = torch.arange(len(w)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    words = {"qweight": packed(codes[rows].T, 1), "qzeros": packed(zeros[rows].T, 1)}
    return words | {"scales": scales.T}, dense


def pack_quantized(w, shuffled=False):
    codes, _, scales, g_idx, dense = rounded(w, GROUP, shuffled, symmetric=True)
    stored = {"packed": packed(codes, 1), "scale": scales, "shape": torch.tensor(w.shape)}
    stored |= {"g_idx": g_idx} if shuffled else {}
    return {f"weight_{name}": tensor for name, tensor in stored.items()}, dense


def fp8(w, per_channel=False, e8m0=False):
    """Neighbouring scales differ severalfold, so that taking the wrong one shows."""
    block = (1, w.shape[1]) if per_channel else (128, 128)
    largest = F.max_pool2d(w.abs()[None], block, ceil_mode=True)[0]
    scales = largest / 448 * (1 + 7 * torch.rand_like(largest))
    scales = scales.log2().ceil().exp2() if e8m0 else scales
    spread = scales.kron(torch.ones(block))[: w.shape[0], : w.shape[1]]
    codes = (w / spread).to(torch.float8_e4m3fn)
    scales = (scales.log2() + 127).byte() if e8m0 else scales
    name = "weight_scale" if per_channel else "weight_scale_inv"
    return {"weight": codes, name: scales}, codes.float() * spread


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
FORMATS = {
    "gptq": (gptq, {"quant_method": "gptq", **GROUPED}),
    "gptq_v2": (
        partial(gptq, shuffled=True, version=2),
        {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "desc_act": True, **GROUPED},
    ),
    "awq": (awq, {"quant_method": "awq", "version": "GEMM", **GROUPED}),
    "packed": (pack_quantized, compressed("pack-quantized", INT4)),
    "packed, shuffled": (
        partial(pack_quantized, shuffled=True),
        compressed("pack-quantized", INT4 | {"actorder": "group"}),
    ),
    "fp8": (fp8, BLOCKS),
    "fp8, e8m0": (partial(fp8, e8m0=True), BLOCKS | {"scale_fmt": "ue8m0"}),
    "fp8, channels": (
        partial(fp8, per_channel=True),
        compressed(
            "float-quantized",
            E4M3 | {"strategy": "channel"},
            E4M3 | {"strategy": "token", "dynamic": True},
        ),
    ),
}
PROJECTIONS = r".*(_proj|_with_mqa|\.w\d)$"


@pytest.fixture
def checkpoint(tmp_path):
    """Saves a model, quantised, in three shards that split its layers. Gives the folder, and the
    stock model of the dequantised weights."""

    def write(model, kind, modules=PROJECTIONS, options=None, edit=None, packer=None, **changes):
        """`options` maps a module to its packer's. `edit` changes the tensors in place."""
        torch.manual_seed(0)
        (pack, fields), plain, folder = FORMATS[kind], tmp_path / "dense", tmp_path / "quantised"
        pack = packer or pack
        model.save_pretrained(plain)
        dense, stored = load_file(plain / "model.safetensors"), {}
        for key, tensor in dense.items():
            prefix = key.removesuffix(".weight")
            if prefix != key and re.match(modules, prefix):
                parts, dense[key] = pack(tensor.float(), **(options or {}).get(prefix, {}))
                stored |= {f"{prefix}.{name}": part.contiguous() for name, part in parts.items()}
            else:
                stored[key] = tensor
        expected = type(model).from_pretrained(
            None, config=model.config, state_dict=dense, dtype=torch.float32
        )
        if edit:
            edit(stored)
        model.generation_config.save_pretrained(folder)
        config = model.config.to_dict() | {"quantization_config": fields | changes}
        (folder / "config.json").write_text(json.dumps(config))
        places = {key: f"part-{number % 3}.safetensors" for number, key in enumerate(stored)}
        for shard in {*places.values()}:
            save_file({key: stored[key] for key in stored if places[key] == shard}, folder / shard)
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder, expected

    return write


@pytest.fixture
def llama(tiny_model):
    """Its MLP has two blocks of FP8, and a short last group."""
    return tiny_model("llama", intermediate_size=208, attention_bias=True)
