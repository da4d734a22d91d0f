"""Compare TileOPs with stock PyTorch on a random Llama: the logits, and the speed.

Two correct bfloat16 runs of a deep model differ by several percent, so no fixed tolerance between
them is sound. Both are measured against a float32 run, and ours may err twice as much as stock.
"""

import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.cli._common import print_served, print_table, served_rows
from tileops.cli._random_llama import float32_llama, llama, random_weights
from tileops.integrations.transformers import patch
from tileops_core.plan import record_calls

_ERROR_FACTOR = 2.0
# Unrelated logits are 1.4 apart. Past this, twice stock's error would accept too much.
_MAX_ERROR = 0.5
_CHECKED_POSITIONS = 128
_PHASES = ("prefill", "decode")


class _Run(NamedTuple):
    logits: dict[str, Tensor]
    seconds: dict[str, float]


def compare(
    sizes: Mapping[str, Any],
    prompt_tokens: int,
    new_tokens: int,
    repeats: int,
    device: torch.device,
) -> dict[str, Any]:
    layers, total = sizes["num_hidden_layers"], prompt_tokens + new_tokens
    weights = random_weights(sizes, total, device)
    print(f"{layers} layers, {prompt_tokens} prompt tokens, {new_tokens} decode steps", flush=True)
    models = {"stock": llama(sizes, weights), "tileops": patch(llama(sizes, weights))}
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(sizes["vocab_size"], (1, total), generator=generator).to(device)

    errors, calls = _errors(models, float32_llama(sizes, weights), tokens, prompt_tokens)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in models}
    for _ in range(repeats):  # Interleaved, and warm from the check above.
        for name, model in models.items():
            runs[name].append(_run(model, tokens, prompt_tokens, keep=1).seconds)

    phases = {}
    for phase, count in zip(_PHASES, (prompt_tokens, new_tokens), strict=True):
        rates = {name: count / statistics.median(s[phase] for s in runs[name]) for name in models}
        limit = min(_ERROR_FACTOR * errors[phase]["stock"], _MAX_ERROR)
        phases[phase] = {
            "tokens": count,
            "tokens_per_second": rates,
            "ratio": rates["tileops"] / rates["stock"],
            "error": errors[phase],
            "agrees": errors[phase]["tileops"] <= limit,
        }
    print()
    print_served(calls)
    print()
    _print_phases(phases)
    agrees = all(found["agrees"] for found in phases.values())
    return {"layers": layers, **phases, "agrees": agrees, "kernels": served_rows(calls)}


def _errors(
    models: Mapping[str, Any], exact: Any, tokens: Tensor, prompt_tokens: int
) -> tuple[dict[str, dict[str, float]], Any]:
    """The worst position's relative distance from the float32 logits, by phase and model."""
    step = -(-prompt_tokens // _CHECKED_POSITIONS)
    sampled = torch.arange((prompt_tokens - 1) % step, prompt_tokens, step, device=tokens.device)
    decoded = torch.arange(prompt_tokens, tokens.shape[1], device=tokens.device)
    logits = exact(tokens, use_cache=False, logits_to_keep=torch.cat([sampled, decoded])).logits[0]
    expected = dict(zip(_PHASES, logits.split([len(sampled), len(decoded)]), strict=True))
    errors: dict[str, dict[str, float]] = {phase: {} for phase in _PHASES}
    with record_calls() as calls:
        for name, model in models.items():
            for phase, actual in _run(model, tokens, prompt_tokens, sampled).logits.items():
                distance = (actual - expected[phase]).norm(dim=-1) / expected[phase].norm(dim=-1)
                errors[phase][name] = distance.max().item()
    return errors, calls


def _run(model: Any, tokens: Tensor, prompt_tokens: int, keep: int | Tensor) -> _Run:
    """Prefill, then decode the given tokens, so that a near tie cannot make two models diverge."""
    prompt, steps = tokens[:, :prompt_tokens], tokens[:, prompt_tokens:].split(1, dim=1)
    start = _now(tokens.device)
    prefill = model(prompt, use_cache=True, logits_to_keep=keep)
    middle = _now(tokens.device)
    cache = prefill.past_key_values
    decoded = [model(token, past_key_values=cache, use_cache=True).logits for token in steps]
    end = _now(tokens.device)
    return _Run(
        {"prefill": prefill.logits[0], "decode": torch.cat(decoded, dim=1)[0]},
        {"prefill": middle - start, "decode": end - middle},
    )


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def _print_phases(phases: Mapping[str, Any]) -> None:
    rows = [["", "TileOPs tok/s", "stock tok/s", "ratio", "TileOPs error", "stock error", "logits"]]
    for phase, found in phases.items():
        rates = [f"{found['tokens_per_second'][name]:,.1f}" for name in ("tileops", "stock")]
        errors = [f"{found['error'][name]:.4f}" for name in ("tileops", "stock")]
        verdict = "agree" if found["agrees"] else "DISAGREE"
        rows.append([phase, *rates, f"{found['ratio']:.2f}×", *errors, verdict])
    print_table(rows)
    print(f"Errors are relative to float32 logits; TileOPs may have {_ERROR_FACTOR:g}× stock's.")
