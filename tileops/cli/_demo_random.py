"""Compare TileOPs with stock PyTorch on a random model: the results, and the speed.

Two correct bfloat16 runs of a deep model differ by several percent, so no fixed tolerance between
them is sound. Both are measured against a float32 run, and ours may err twice as much as stock.
"""

import gc
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tileops._demo.phases import PHASES, Phase, Setting
from tileops._demo.random_model import random_weights, stock_model
from tileops.cli._common import print_served, print_table, served_rows
from tileops.integrations.transformers import patch
from tileops_core.plan import Served, record_calls

_ERROR_FACTOR = 2.0
# Unrelated logits are 1.4 apart. Past this, twice stock's error would accept too much.
_MAX_ERROR = 0.5


def compare(
    sizes: Mapping[str, Any],
    phases: Collection[str],
    prompt_tokens: int,
    new_tokens: int,
    repeats: int,
    device: torch.device,
) -> Iterator[dict[str, Any]]:
    """Yields all the results so far after each phase. `agrees` is false until the last ends."""
    layers, total = sizes["num_hidden_layers"], prompt_tokens + new_tokens
    weights = random_weights(sizes, total, device)
    print(f"{layers} layers, {prompt_tokens} prompt tokens, {new_tokens} decode steps", flush=True)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(sizes["vocab_size"], (1, total), generator=generator).to(device)
    setting = Setting(sizes, weights, tokens[:, :prompt_tokens], tokens[:, prompt_tokens:])

    found: dict[str, dict[str, Any]] = {}
    calls: Counter[Served] = Counter()
    for name in (name for name in PHASES if name in phases):
        start = time.perf_counter()
        try:
            found[name] = _measure(PHASES[name], setting, repeats, calls)
        except Exception as error:  # Whatever it is, the other phases' results are still wanted.
            traceback.print_exc()
            found[name] = {"agrees": False, "failure": f"{type(error).__name__}: {error}"}
        print(f"{name} took {time.perf_counter() - start:.1f} s", flush=True)
        agrees = all(phase in found and found[phase]["agrees"] for phase in phases)
        yield {"layers": layers, **found, "agrees": agrees, "kernels": served_rows(calls)}
    print()
    print_served(calls)
    print()
    _print_phases(found)


def _measure(
    kind: type[Phase], setting: Setting, repeats: int, calls: Counter[Served]
) -> dict[str, Any]:
    device = setting.prompt.device
    gc.collect()  # The last phase's models.
    if device.type == "cuda":
        torch.cuda.empty_cache()
    setting = kind.adapt(setting)
    expected = kind.expected(setting)
    with record_calls() as checked_calls:
        contenders = {
            "stock": kind(stock_model(setting.sizes, setting.weights), setting),
            "tileops": kind(patch(stock_model(setting.sizes, setting.weights)), setting),
        }
        errors = {name: _error(phase.results(), expected) for name, phase in contenders.items()}
    calls.update(checked_calls)

    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):  # Interleaved. The median drops a first run that is still cold.
        for name, phase in contenders.items():
            phase.rewind()
            start = _now(device)
            phase.run()
            seconds[name].append(_now(device) - start)
    count = kind.tokens(setting)
    rates = {name: count / statistics.median(times) for name, times in seconds.items()}
    return {
        "layers": setting.sizes["num_hidden_layers"],
        "tokens": count,
        "tokens_per_second": rates,
        "ratio": rates["tileops"] / rates["stock"],
        "error": errors,
        "agrees": errors["tileops"] <= min(_ERROR_FACTOR * errors["stock"], _MAX_ERROR),
    }


def _error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The worst relative distance: of a position's logits, or of a parameter's gradient."""
    distances = [
        (ours - exact).norm(dtype=torch.float32) / exact.norm(dtype=torch.float32)
        for ours, exact in zip(actual, expected, strict=True)
    ]
    return torch.stack(distances).max().item()


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def _print_phases(phases: Mapping[str, Any]) -> None:
    rows = [["", "TileOPs tok/s", "stock tok/s", "ratio", "TileOPs error", "stock error", "check"]]
    for phase, found in phases.items():
        if "failure" in found:
            rows.append([phase, *"-----", "FAILED"])
            continue
        rates = [f"{found['tokens_per_second'][name]:,.1f}" for name in ("tileops", "stock")]
        errors = [f"{found['error'][name]:.4f}" for name in ("tileops", "stock")]
        verdict = "agree" if found["agrees"] else "DISAGREE"
        rows.append([phase, *rates, f"{found['ratio']:.2f}×", *errors, verdict])
    print_table(rows)
    print(f"Errors are relative to a float32 run; TileOPs may have {_ERROR_FACTOR:g}× stock's.")
