"""Time contenders fairly: interleaved, from a cold L2 cache, by the median."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Contenders = Mapping[str, Callable[[], object]]

_FLUSH_BYTES = 256 << 20


def device_seconds(
    contenders: Contenders, repeats: int = 30, eager: bool = False
) -> dict[str, float]:
    """Median time of each contender's CUDA graph or `eager` call, with L2 flushed before each."""
    runs = {name: _warmed_up(run, eager) for name, run in contenders.items()}
    flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {n: [] for n in runs}
    names = list(runs)
    for repeat in range(repeats):
        # Rotate, since a contender inherits the power state that the one before it leaves.
        for name in names[repeat % len(names) :] + names[: repeat % len(names)]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.sum()  # A read: dirty lines would be written back on the contender's time.
            start.record()
            runs[name]()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3
        for name, pairs in events.items()
    }


def _warmed_up(run: Callable[[], object], eager: bool) -> Callable[[], object]:
    for _ in range(3):
        run()
    if eager:
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    graph.replay()
    return graph.replay


def host_seconds(
    contenders: Contenders, device: torch.device, repeats: int = 30, calls: int = 100
) -> dict[str, float]:
    """Median wall time per call, not waiting for an accelerator's queue."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for run in contenders.values():
        run()
    for _ in range(repeats):
        for name, run in contenders.items():
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}
