"""Time a patched model's first answers in a new process.

Give it an empty `TILEOPS_CACHE_DIR` and `TILELANG_CACHE_DIR`, with or without a bundle installed.
`--steady` then generates and trains, so that the two ways' results and speeds can be compared.
"""

import argparse
import json
import sys
import time
import timeit
from pathlib import Path
from typing import Any

import torch

import tileops
from tileops._demo.random_model import random_weights, stock_model
from tileops.integrations.transformers import patch
from tileops.serving._models import RANDOM_MODELS
from tileops_core.disk_cache import write_output
from tileops_core.provenance import provenance

REQUESTS = ((1, 20), (1, 700), (8, 100), (40, 30))
NEW_TOKENS = 8


def seconds_to_answer(model: Any, batch: int, length: int) -> float:
    """A batch's prompts have unequal lengths."""
    tokens = torch.randint(1, model.config.vocab_size, (batch, length), device=model.device)
    mask = torch.ones_like(tokens)
    mask[1:2, : length // 2] = 0
    start = time.perf_counter()
    model.generate(tokens, attention_mask=mask, max_new_tokens=NEW_TOKENS, pad_token_id=0).cpu()
    return time.perf_counter() - start


def steady(model: Any) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, model.config.vocab_size, (4, 2048), generator=generator).cuda()
    prompt = tokens[:1, :512]

    def generate() -> list[int]:
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, max_new_tokens=32)[0, 512:].tolist()

    def train() -> list[float]:
        model.zero_grad()
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        return [loss.item(), model.lm_head.weight.grad.float().norm().item()]

    found: dict[str, Any] = {"tokens": generate()}
    found["generate_seconds"] = min(timeit.repeat(generate, number=1))
    patch(model.train().requires_grad_(), strict=True, fused_loss=True)
    found["loss_and_gradient_norm"] = train()
    return found | {"train_seconds": min(timeit.repeat(train, number=1))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=RANDOM_MODELS, default="llama-3.2-1b")
    parser.add_argument("--steady", action="store_true")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    device, sizes = torch.device("cuda"), RANDOM_MODELS[arguments.model]
    model = patch(stock_model(sizes, random_weights(sizes, 1, device)), strict=True)
    model.generation_config.eos_token_id = None
    seconds = {f"{b}x{n}": seconds_to_answer(model, b, n) for b, n in REQUESTS}
    found = {"model": arguments.model, "first_answer_seconds": seconds}
    found |= {**tileops.cache_info()._asdict(), "imported_tilelang": "tilelang" in sys.modules}
    found |= steady(model) if arguments.steady else {}
    print(text := json.dumps(provenance(device) | found, indent=1))
    if arguments.json:
        write_output(arguments.json, text.encode())


if __name__ == "__main__":
    main()
