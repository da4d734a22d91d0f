"""Time whole jobs on a random model, beside stock PyTorch and its rivals."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from tileops._demo.jobs import OURS, STOCK, Job, Lengths, jobs_of, own_code_restored
from tileops._demo.random_model import random_weights, stock_model
from tileops.cli._common import print_served, print_table, served_rows
from tileops_core.benchmark import measure_peaks
from tileops_core.errors import UnsupportedError
from tileops_core.plan import Served, record_calls

_LOSS_TOLERANCE = 0.01
_BOUND = "reading the weights"
_RIVALS = ("liger-kernel", "fla-core", "causal-conv1d")
_WARM_UPS = 2
# So many runs are timed, or fewer once they have taken so long.
_MOST_RUNS, _SECONDS = 20, 1.0


def compare_jobs(
    sizes: Mapping[str, Any], kinds: Iterable[str], lengths: Lengths, device: torch.device
) -> Iterator[dict[str, Any]]:
    """Yields all the results so far after each job."""
    weights = random_weights(sizes, lengths.sequence, device)
    found: dict[str, dict[str, Any]] = {}
    calls: Counter[Served] = Counter()
    for job in (job for kind in kinds for job in jobs_of(kind, lengths)):
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(1, sizes["vocab_size"], job.shape, generator=generator).to(device)
        results = {name: _try(job, name, sizes, weights, tokens, calls) for name in job.contenders}
        if len(results) == 1 and device.type != "cpu":
            results[_BOUND] = {"tokens_per_second": _passes_over(weights, device)}
        found[job.name] = _judged(results)
        print(
            *(" ".join(row) + "\n" for row in _rows(job.name, found[job.name])), sep="", flush=True
        )
        agrees = all(each["agrees"] for each in found.values())
        setting = {"layers": sizes["num_hidden_layers"], "rivals": _installed_rivals()}
        yield {**setting, "jobs": found, "agrees": agrees, "kernels": served_rows(calls)}
    print_served(calls)
    print()
    rows = [row for name, result in found.items() for row in _rows(name, result)]
    print_table([["job", "contender", "tok/s", "peak GiB", "TileOPs is"], *rows])


def _installed_rivals() -> dict[str, str]:
    found = (each for name in _RIVALS for each in metadata.distributions(name=name))
    return {each.name: each.version for each in found}


def _try(
    job: Job,
    name: str,
    sizes: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    tokens: Tensor,
    calls: Counter[Served],
) -> dict[str, Any]:
    gc.collect()  # The last contender's model.
    model = stock_model(sizes, weights)
    try:
        with own_code_restored(model):
            return _measure(job, name, model, tokens, calls)
    except (torch.OutOfMemoryError, UnsupportedError, ImportError) as error:
        return {"not_run": str(error).partition(". ")[0]}
    except Exception as error:  # Whatever it is, the other results are still wanted.
        return {"failure": f"{type(error).__name__}: {error}"}


def _measure(
    job: Job, name: str, model: Any, tokens: Tensor, calls: Counter[Served]
) -> dict[str, Any]:
    device, on_cpu = torch.get_device_module(tokens.device), tokens.device.type == "cpu"
    with record_calls() as served:
        run = job.prepare(model, name, tokens)
        loss = run()
    calls.update(served)
    for _ in range(0 if on_cpu else _WARM_UPS - 1):
        run()
    if not on_cpu:
        device.reset_peak_memory_stats()
    seconds: list[float] = []
    while len(seconds) < (1 if on_cpu else _MOST_RUNS) and sum(seconds[:-1]) < _SECONDS:
        device.synchronize()
        start = time.perf_counter()
        run()
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    return {
        "tokens_per_second": job.tokens / statistics.median(seconds),
        **({} if on_cpu else {"peak_bytes": device.max_memory_allocated()}),
        **({} if loss is None else {"loss": loss.item()}),
    }


def _passes_over(weights: Mapping[str, Tensor], device: torch.device) -> float:
    """A second, at the copy bandwidth. An embedding counts only if it is the head too."""
    tied = "lm_head.weight" not in weights
    read = sum(x.nbytes for name, x in weights.items() if tied or "embed_tokens" not in name)
    return measure_peaks(device).bytes_per_second / read


def _judged(results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    ours = results[OURS]
    expected = results.get(STOCK, {}).get("loss", ours.get("loss", 0))
    close = abs(ours.get("loss", expected) - expected) <= _LOSS_TOLERANCE * abs(expected)
    return {"contenders": results, "agrees": close and "failure" not in ours}


def _rows(job: str, found: Mapping[str, Any]) -> Iterator[list[str]]:
    ours = found["contenders"][OURS].get("tokens_per_second")
    for name, result in found["contenders"].items():
        if (rate := result.get("tokens_per_second")) is None:
            yield [
                job,
                name,
                "-",
                "-",
                result.get("not_run") or f"FAILED {result['failure'][:200]}",
            ]
            continue
        peak = f"{result['peak_bytes'] / 2**30:.1f}" if "peak_bytes" in result else "-"
        verdict = "" if found["agrees"] else "at another loss than stock's"
        ratio = verdict if name == OURS else f"{ours / rate:.2f}×" if ours else "-"
        yield [job, name, f"{rate:,.1f}", peak, ratio]
