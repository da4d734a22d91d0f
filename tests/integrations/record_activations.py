"""Record what SmolLM2 really feeds to attention, linear layers and norms.

Trained models have outliers in the tens of thousands, and attention that is nearly one-hot,
which random inputs never show. Run this ahead of the tests for a host that cannot download.
"""

import sys
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 203
ATTENTION_LAYERS = (0, 11, 12, 29)
# Layers 2 and 11 write the outliers into the residual stream, and layer 28 takes them out.
MODULES = (
    "layers.0.input_layernorm",
    "layers.3.input_layernorm",
    "layers.12.input_layernorm",
    "layers.28.post_attention_layernorm",
    "norm",
    "layers.0.self_attn.k_proj",
    "layers.12.self_attn.q_proj",
    "layers.29.self_attn.o_proj",
    "layers.11.mlp.down_proj",
    "layers.28.mlp.down_proj",
)
TEXT = """A lighthouse keeper on a small northern island kept a ledger of every ship that passed.
In 1887 she counted 412 vessels: 260 under sail, 149 under steam, and three that she could not
make out through the fog. Her grandson, who became an engineer, later typed the ledger into a
computer and wrote a few lines to add it up:

def total(rows):
    return sum(row["ships"] for row in rows if row["year"] >= 1880)

The answer, 9,731, surprised him, because the harbour's own records gave only 8,950. Where had the
other ships gone? He wrote to the museum, and a curator replied: "Many captains avoided the harbour
dues by anchoring behind the headland at night. Your grandmother saw them; the clerks did not."
Please summarise this story in two sentences, and say what fraction of the ships went unrecorded."""


def record(path):
    """Save `{op: {name: arguments}}`, in bfloat16."""
    found = {"attention": {}, "gemm": {}, "rms_norm": {}}

    def attend(module, query, key, value, mask, scaling, **others):
        if module.layer_idx in ATTENTION_LAYERS:
            q, k, v = (tensor.transpose(1, 2).clone() for tensor in (query, key, value))
            call = {"q": q, "k": k, "v": v, "scale": scaling}
            found["attention"][f"layers.{module.layer_idx}"] = call
        return sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, **others)

    def keep(name):
        def hook(module, inputs):
            x, weight = inputs[0].clone(), module.weight.data.clone()
            if isinstance(module, torch.nn.Linear):
                found["gemm"][name] = {"a": x, "b": weight}
            else:
                found["rms_norm"][name] = {"x": x, "weight": weight, "eps": module.variance_epsilon}

        return hook

    AttentionInterface.register("recording", attend)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16, attn_implementation="recording"
    ).model
    for name in MODULES:
        model.get_submodule(name).register_forward_pre_hook(keep(name))
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        model(tokens[:, :TOKENS])
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    torch.save(found, unfinished)
    unfinished.replace(path)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
