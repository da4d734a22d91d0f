"""A routed call, ready to run on any tensors with the same metadata."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tileops_core.allocation import allocator
from tileops_core.bounds import assert_on_device
from tileops_core.plugin import Call, Config, Launcher
from tileops_core.registry import device_of
from tileops_core.routing import Route
from tileops_core.spec import Spec, Tensors


class Served(NamedTuple):
    op: str
    backend: str
    kernel: str


REHEARSAL = "rehearsal"
"""The name of a kernel that only lists its calls."""

_recorders: list[Counter[Served]] = []
_warned_fallbacks: set[tuple[str, str]] = set()


@contextmanager
def record_calls() -> Iterator[Counter[Served]]:
    """Count the calls that each kernel serves inside the block, on every thread."""
    counts: Counter[Served] = Counter()
    _recorders.append(counts)
    try:
        yield counts
    finally:
        _recorders[:] = [other for other in _recorders if other is not counts]


class Plan:
    """Allocates a call's outputs and hands them to its kernel's launcher."""

    def __init__(self, spec: Spec, route: Route, config: Config | None = None) -> None:
        call, kernel = route.call, route.require_kernel()
        _warn_of_fallback(route)
        self._spec = spec
        self._call = call
        self._served = Served(spec.name, route.backend, kernel.name)
        launch = kernel.launcher(call, kernel.configs(call)[0] if config is None else config)
        names = spec.tensor_names
        taken = [names.index(name) for name in kernel.arguments if name in names]
        self.launch = _taking(launch, taken, len(names))
        """Takes all of the op's tensors, and then its outputs."""
        self._outputs = [(out.shape, out.stride, out.dtype) for out in call.outputs.values()]
        self._allocators = [allocator(*output, call.device) for output in self._outputs]
        self._device, self._recorders = call.device, [] if kernel.name == REHEARSAL else _recorders
        self._has_values = kernel.name != REHEARSAL and _has_values_to_check(spec, call)
        self._kernel_asserts = kernel.asserts_bounds and call.device.type != "cpu"
        self._device_asserts = self._has_values and device_of(call.device).has.assertions

    def run(self, tensors: Tensors, outputs: Sequence[Tensor] | None = None) -> tuple[Tensor, ...]:
        if self._has_values:
            strict = os.environ.get("TILEOPS_CHECK") == "1"
            if strict or not self._kernel_asserts:
                self._check_values(tensors, strict)
        results: tuple[Tensor, ...] = ()
        if outputs is None:
            for allocate in self._allocators:  # A comprehension would cost a call of its own.
                results += (allocate(),)
        else:
            results = tuple(outputs)
        self.launch(*(tensors + results))
        for counts in self._recorders:
            counts[self._served] += 1
        return results

    def takes_as_first_output(self, out: Tensor) -> bool:
        """Kernels are promised outputs that are laid out as they were described, and aligned."""
        return (out.shape, out.stride(), out.dtype) == self._outputs[0] and out.data_ptr() % 16 == 0

    def allocate_outputs(self, skip: int = 0) -> list[Tensor]:
        return [allocate() for allocate in self._allocators[skip:]]

    def _check_values(self, tensors: Tensors, strict: bool) -> None:
        """On the host where the device cannot assert, or where the user has asked for it."""
        spec = self._spec
        arguments = spec.named(tensors, tuple(self._call.options.values()))
        if (strict or not self._device_asserts) and not is_capturing(self._device):
            spec.check_values(**arguments)
            if strict:
                spec.check_hints(**arguments)
        elif not self._kernel_asserts:  # A capture cannot wait, so there any device must assert.
            assert_on_device(spec.name, spec.bounds(**arguments))


def _has_values_to_check(spec: Spec, call: Call) -> bool:
    if type(spec).bounds is Spec.bounds or call.device.type == "meta":
        return False
    has_results = spec.mutates or any(0 not in out.shape for out in call.outputs.values())
    return bool(has_results) and any(name in call.tensors for name in spec.checked)


def is_capturing(device: torch.device) -> bool:
    # A type of device without graphs lacks the function.
    return bool(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)())


def _taking(launch: Launcher, taken: list[int], inputs: int) -> Launcher:
    if taken == list(range(inputs)):
        return launch
    return lambda *given: launch(*map(given.__getitem__, taken), *given[inputs:])


def _warn_of_fallback(route: Route) -> None:
    if route.fell_back_from is None or (route.fell_back_from, route.call.op) in _warned_fallbacks:
        return
    _warned_fallbacks.add((route.fell_back_from, route.call.op))
    warnings.warn(
        f"{route.call.op} falls back from {route.fell_back_from!r} to {route.backend!r}:"
        f"{route.reasons()}",
        stacklevel=2,
    )
