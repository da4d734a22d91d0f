"""Time contenders fairly: interleaved, from a cold L2 cache, by the median."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tileops_core.devices import Device
from tileops_core.registry import device_of

Contenders = Mapping[str, Callable[[], object]]

_FLUSH_BYTES = 256 << 20
# Capturing a graph frees the allocator's cache. For some milliseconds after gigabytes are freed,
# a kernel gets a tenth less bandwidth.
_SETTLE_SECONDS = 0.1
# Enough work, about a millisecond, for the host to get ahead of the device as it does in training.
_EAGER_FLUSHES = 16
_BRIEF_FLUSHES = 2


def device_seconds(
    contenders: Contenders,
    device: torch.device,
    repeats: int = 30,
    eager: bool = False,
    brief: bool = False,
) -> dict[str, float]:
    """Median time of each contender's graph or `eager` call, with L2 flushed before each.

    `brief` leaves out the waits. It suits bare launches that are compared only with each other.
    A device with no events is timed from the host, up to the end of each call's work.
    """
    found = device_of(device)
    if not found.has.events:
        waiting = {name: partial(_run_and_wait, run, found) for name, run in contenders.items()}
        return host_seconds(waiting, device, repeats, calls=1)
    with found.module.device(device):
        runs = {name: _warmed_up(run, found, eager) for name, run in contenders.items()}
        flushes = _BRIEF_FLUSHES if brief else _EAGER_FLUSHES if eager else 1
        return _between_events(runs, found, repeats, flushes, 0 if brief else _SETTLE_SECONDS)


def _run_and_wait(run: Callable[[], object], device: Device) -> None:
    run()
    device.synchronize()


def _between_events(
    runs: Contenders, device: Device, repeats: int, flushes: int, pause: float
) -> dict[str, float]:
    module = device.module
    flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device=device.place)
    module.synchronize()
    time.sleep(pause)
    events: dict[str, list[tuple[Any, Any]]] = {name: [] for name in runs}
    names = list(runs)
    for repeat in range(repeats):
        # Rotate, since a contender inherits the power state that the one before it leaves.
        for name in names[repeat % len(names) :] + names[: repeat % len(names)]:
            start, end = (module.Event(enable_timing=True) for _ in range(2))
            for _ in range(flushes):
                flush.sum()  # A read: dirty lines would be written back on the contender's time.
            start.record()
            runs[name]()
            end.record()
            events[name].append((start, end))
    module.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3
        for name, pairs in events.items()
    }


def _warmed_up(run: Callable[[], object], device: Device, eager: bool) -> Callable[[], object]:
    for _ in range(3):
        run()
    if eager or device.has.graph_class is None:
        return run
    _, replay = device.capture(run)
    replay()
    return replay


def host_seconds(
    contenders: Contenders, device: torch.device, repeats: int = 30, calls: int = 100
) -> dict[str, float]:
    """Median wall time per call, not waiting for an accelerator's queue."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    wait = device_of(device).synchronize
    for run in contenders.values():
        run()
    for _ in range(repeats):
        for name, run in contenders.items():
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}
