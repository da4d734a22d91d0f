"""Measure what FP8 and INT4 linear layers cost SmolLM2 in perplexity, and show its answers.

Every linear layer is quantised by rounding, with no calibration, except the tied output layer.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tileops
from tileops.integrations.transformers import patch
from tileops.layers import FP8Linear, Int4Linear
from tileops_core.disk_cache import write_output
from tileops_core.plan import record_calls
from tileops_core.provenance import provenance

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
FORMATS: dict[str, Callable[[Any], nn.Module]] = {
    "unquantised": lambda linear: linear,
    "fp8": FP8Linear.from_linear,
    "int4, groups of 32": partial(Int4Linear.from_linear, group_size=32),
    "int4, groups of 64": partial(Int4Linear.from_linear, group_size=64),
    "int4, groups of 128": Int4Linear.from_linear,
}
# Written for this script, so the model cannot have learnt it by heart.
TEXT = """\
A river rarely keeps to one course for long. Water on the outside of a bend moves faster than \
water on the inside, so it wears away one bank and drops sand on the other. Over many years the \
bend grows into a loop, until a flood cuts across its neck and leaves a curved lake behind. \
Farmers who live on such a plain know that the soil is rich for the same reason that their houses \
are at risk.

Bread needs only flour, water, salt and yeast, but it also needs time. The yeast feeds on sugars \
in the flour and gives off a gas, which the dough traps in thousands of small bubbles. A cold \
kitchen slows the process down, and many bakers prefer it that way, because the loaf has more \
flavour. In the oven the bubbles swell for the last time, and then the crust hardens around them.

When the first railway reached the town, few people expected it to change much. Within ten years \
the weekly market had doubled in size, fresh fish arrived from the coast each morning, and the \
clock on the church had been set to the same time as the one in the capital. The old inn, where \
travellers had once changed horses, was turned into a school.

A computer program spends much of its time waiting for memory. The processor can add two numbers \
far more quickly than it can fetch them, so it keeps the data that it used most recently in a \
small store close at hand. A program that works through its data in order makes good use of this \
store, while one that jumps from place to place may run ten times more slowly, even though it \
does exactly the same arithmetic."""


@torch.no_grad()
def measure(device: torch.device, dtype: torch.dtype, tokens: int, new_tokens: int) -> list[Any]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = tokenizer(TEXT, return_tensors="pt").input_ids[:, :tokens].to(device)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    ).to(device)
    rows = []
    for name, quantise in FORMATS.items():
        model = patch(AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device))
        for path, module in list(model.model.named_modules()):
            if isinstance(module, nn.Linear):
                model.model.set_submodule(path, quantise(module))
        with record_calls() as calls:
            loss = F.cross_entropy(model(text).logits[0, :-1].float(), text[0, 1:])
            answer = model.generate(**chat, max_new_tokens=new_tokens, do_sample=False)
        row = {
            "format": name,
            "tokens": text.numel(),
            "perplexity": round(loss.exp().item(), 2),
            "answer": tokenizer.decode(
                answer[0, chat.input_ids.shape[1] :], skip_special_tokens=True
            ),
            "kernels": sorted({f"{served.op}: {served.kernel}" for served in calls}),
        }
        print(f"{name:20} perplexity {row['perplexity']:6.2f}  {row['answer']!r}", flush=True)
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="reference", help="default: reference, in float32")
    parser.add_argument("--device", default="cpu", type=torch.device, help="default: cpu")
    parser.add_argument("--tokens", default=1024, type=int, help="score at most so many tokens")
    parser.add_argument("--new-tokens", default=8, type=int, help="the answer's length")
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    dtype = torch.float32 if arguments.backend == "reference" else torch.bfloat16
    header = {**provenance(arguments.device), "backend": arguments.backend, "dtype": str(dtype)}
    with tileops.use_backend(arguments.backend):
        rows = measure(arguments.device, dtype, arguments.tokens, arguments.new_tokens)
    if arguments.json:
        found = {**header, "model": MODEL, "question": QUESTION, "results": rows}
        write_output(arguments.json, json.dumps(found, indent=2).encode() + b"\n")


if __name__ == "__main__":
    main()
