"""Time transformers' `generate_batch` on a Llama with random weights, patched and stock.

A run counts all of the call: making the cache, capturing graphs, the prompts and the new tokens.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from tileops._demo.random_model import random_weights, stock_model
from tileops.integrations.transformers import patch
from tileops.serving._models import RANDOM_MODELS
from tileops_core.disk_cache import write_output
from tileops_core.plan import record_calls
from tileops_core.provenance import provenance

PROMPTS, NEW_TOKENS = 128, 128


def prompts(vocabulary: int, seed: int) -> list[list[int]]:
    """Of `16 + 2000·u²` tokens, for evenly spaced `u` in a shuffled order."""
    generator = torch.Generator().manual_seed(seed)
    shares = (torch.randperm(PROMPTS, generator=generator) + 0.5) / PROMPTS
    lengths = (16 + 2000 * shares**2).long().tolist()
    return [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in lengths]


def tokens_per_second(model: Any, seed: int, **options: Any) -> float:
    inputs = prompts(model.config.vocab_size, seed)
    config = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    start = time.perf_counter()
    results = model.generate_batch(inputs, config, progress_bar=False, **options)
    seconds = time.perf_counter() - start
    new = sum(len(result.generated_tokens) for result in results.values())
    if new != PROMPTS * NEW_TOKENS:
        raise RuntimeError(f"generate_batch gave {new} of {PROMPTS * NEW_TOKENS} tokens")
    return new / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=RANDOM_MODELS, default="llama-3-8b")
    parser.add_argument("--stock", action="store_true", help="time the unpatched model too")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    device, sizes = torch.device("cuda"), RANDOM_MODELS[arguments.model]
    weights = random_weights(sizes, 1, device)
    model = patch(stock_model(sizes, weights), strict=True)
    with record_calls() as calls:
        rates = {f"patched, call {n}": tokens_per_second(model, n) for n in (1, 2)}
    if arguments.stock:
        rates["stock"] = tokens_per_second(stock_model(sizes, weights), 1)
    kernels = sorted({f"{call.backend}: {call.kernel}" for call in calls})
    found = {"model": arguments.model, "new_tokens_per_second": rates, "kernels": kernels}
    print(text := json.dumps(provenance(device) | found, indent=1))
    if arguments.json:
        write_output(arguments.json, text.encode())


if __name__ == "__main__":
    main()
