"""Choose the kernel for a call. Nothing here compiles or launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops_core.composition import Composition, Part
from tileops_core.errors import BackendUnavailableError, UnsupportedError
from tileops_core.plugin import Backend, Call, Kernel, TensorMeta
from tileops_core.reference import ReferenceKernel
from tileops_core.registry import registry
from tileops_core.selection import Selection
from tileops_core.spec import Options, Output, Spec, Tensors
from tileops_core.specs import SPECS

EMPTY_KERNEL = "empty"
"""The name under which the core itself serves calls with no data."""


@dataclass(frozen=True)
class Route:
    """Where a call goes, and who declined it on the way."""

    call: Call
    backend: str
    kernel: Kernel | None
    declined: Mapping[str, str]
    fell_back_from: str | None = None

    def reasons(self) -> str:
        return "".join(f"\n  {name}: {reason}" for name, reason in self.declined.items())

    def require_kernel(self) -> Kernel:
        if self.kernel is None:
            raise UnsupportedError(
                f"no kernel of backend {self.backend!r} takes this {self.call.op} call:"
                f"{self.reasons()}\nTo run such calls in plain PyTorch, call "
                f'tileops.set_backend("{self.backend}", fallback="reference").'
            )
        return self.kernel


def describe_call(
    spec: Spec, tensors: Tensors, options: Options, outputs: Sequence[Output] | None = None
) -> Call:
    """Reduce a call to metadata. It is validated, unless the `outputs` of that are given."""
    outputs = spec.validate(tensors, options) if outputs is None else outputs
    given = {n: t for n, t in zip(spec.tensor_names, tensors, strict=True) if t is not None}
    named_options = dict(zip(spec.option_names, options, strict=True))
    return Call(
        op=spec.name,
        device=next(iter(given.values())).device,
        tensors={name: _input_meta(tensor) for name, tensor in given.items()},
        options=named_options,
        outputs=dict(zip(spec.outputs, map(_output_meta, outputs), strict=True)),
        deterministic=bool(
            torch.are_deterministic_algorithms_enabled() or named_options.get("deterministic")
        ),
    )


def _input_meta(tensor: Tensor) -> TensorMeta:
    aligned = tensor.data_ptr() % 16 == 0
    return TensorMeta(tuple(tensor.shape), tensor.stride(), tensor.dtype, aligned)


def _output_meta(output: Output) -> TensorMeta:
    shape, channels_last = tuple(output.shape), output.memory_format == torch.channels_last
    strides, step = [0] * len(shape), 1
    for axis in (1, 3, 2, 0) if channels_last else reversed(range(len(shape))):
        strides[axis] = step
        step *= shape[axis] if channels_last else max(shape[axis], 1)  # As PyTorch does.
    return TensorMeta(shape, tuple(strides), output.dtype)


def route(spec: Spec, call: Call, selection: Selection) -> Route:
    name, fallback = selection
    try:
        chosen = route_on(_backend(name, call.device), spec, call)
    except BackendUnavailableError as error:
        if fallback is None:
            raise
        chosen = Route(call, name, None, {name: str(error)})
    if chosen.kernel is not None or fallback is None:
        return chosen
    second = route_on(_backend(fallback, call.device), spec, call)
    declined = {**chosen.declined, **second.declined}
    return Route(call, second.backend, second.kernel, declined, fell_back_from=chosen.backend)


def _backend(name: str, device: torch.device) -> Backend:
    if name == "auto":
        return registry().automatic(device.type)
    backend = registry().require(name)
    if backend.device_type not in (None, device.type) and device.type != "meta":
        raise ValueError(
            f"backend {backend.name!r} needs tensors on a {backend.device_type} device, "
            f"got tensors on {device}"
        )
    return backend


def has_data(call: Call) -> bool:
    return all(0 not in meta.shape for meta in call.tensors.values())


def route_on(backend: Backend, spec: Spec, call: Call) -> Route:
    if call.device.type == "meta" or not has_data(call):
        # There is no data to work on, so no kernel has to handle the case.
        return Route(call, backend.name, ReferenceKernel(spec, EMPTY_KERNEL), {})
    kernels, declined = registry().kernels(backend, spec.name, call.device.type)
    if not kernels:
        declined[backend.name] = no_kernel_for(spec.name)
    for kernel in kernels:
        reason = decline_reason(kernel, spec, call)
        if reason is None:
            return Route(call, backend.name, kernel, declined)
        declined[kernel.name] = reason
    composition = Composition(spec, call, partial(_part, backend, call))
    if composition.parts:
        if (reason := composition.decline(call)) is None:
            return Route(call, backend.name, composition, declined)
        declined[composition.name] = reason
    return Route(call, backend.name, None, declined)


def _part(backend: Backend, whole: Call, op: str, arguments: Mapping[str, Any]) -> Part:
    spec = SPECS[op]
    call = describe_call(spec, *spec.split(arguments))
    call = replace(call, device=whole.device, deterministic=whole.deterministic)
    found = route_on(backend, spec, call)
    return Part(spec, call, found.kernel, found.declined)


def no_kernel_for(op: str) -> str:
    return f"it has no {op} kernel"


def decline_reason(kernel: Kernel, spec: Spec, call: Call) -> str | None:
    used = [*call.tensors]
    used += [name for name, value in call.options.items() if value != spec.parameters[name].default]
    if ignored := [name for name in used if name not in kernel.arguments]:
        return f"it does not take {', '.join(ignored)}"
    if not set(spec.added) & set(kernel.arguments) and (form := spec.added_form(call.tensors)):
        return f"it does not take {form}"
    if call.deterministic and not kernel.deterministic:
        return "it does not promise the same bits on every run"
    return kernel.decline(call)
