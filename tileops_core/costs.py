"""The work in each of a spec's workloads, found with no device and almost no memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tileops_core.cases import Inputs, Workload
from tileops_core.spec import Backward, Roofline, Spec
from tileops_core.specs import SPECS


class Cost(NamedTuple):
    name: str
    workload: Workload
    arguments: dict[str, Any]
    """Only lengths and indices have values."""
    roofline: Roofline


class _Shapes(Inputs):
    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device="meta")

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return self.randn(*shape)


class _WithoutValues(TorchFunctionMode):
    """What meets a meta tensor loses its values too, so that the two kinds can mix."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        named = kwargs or {}
        if any(isinstance(x, Tensor) and x.is_meta for x in _leaves([*args, *named.values()])):
            args, named = _on_meta(args), {name: _on_meta(x) for name, x in named.items()}
        return function(*args, **named)


def _leaves(value: Any) -> list[Any]:
    return [x for part in value for x in _leaves(part)] if type(value) in (list, tuple) else [value]


def _on_meta(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_on_meta, value))
    return value.to("meta") if isinstance(value, Tensor) else value


def costs(spec: Spec) -> list[Cost]:
    """An op with no workloads of its own has the calls that others' backward passes make to it."""
    own = [work for work in spec.workloads() if not (work.host or work.backward)]
    with _WithoutValues():
        calls = [(work.name, work, _arguments(work)) for work in own] or [*_in_backward(spec)]
        return [
            Cost(name, work, given, spec.roofline(*spec.split(given)))
            for name, work, given in calls
        ]


def _arguments(workload: Workload) -> dict[str, Any]:
    try:
        return workload.arguments(_Shapes(torch.bfloat16, torch.device("cpu")))
    except RuntimeError:  # It reads its own data, which must then be made in full.
        return workload.arguments(Inputs(torch.bfloat16, torch.device("cpu")))


def _in_backward(wanted: Spec) -> Iterator[tuple[str, Workload, dict[str, Any]]]:
    for spec in SPECS.values():
        for work in spec.workloads():
            calls = _backward_calls(spec, _arguments(work)) if work.backward else {}
            if wanted.name in calls:
                yield f"{spec.name} {work.name}", work, calls[wanted.name]


def _backward_calls(spec: Spec, arguments: dict[str, Any]) -> dict[str, dict[str, Any]]:
    calls: dict[str, dict[str, Any]] = {}

    def run(op: str, **given: Any) -> tuple[Tensor, ...]:
        calls.setdefault(op, {n: x for n, x in given.items() if n in SPECS[op].parameters})
        described = SPECS[op].infer(**SPECS[op].named(*SPECS[op].split(given)))
        return tuple(torch.empty(out.shape, dtype=out.dtype, device="meta") for out in described)

    outputs, named = run(spec.name, **arguments), spec.named(*spec.split(arguments))
    if spec.gradients is not None:
        saved = dict(zip(spec.outputs, outputs, strict=True))
        spec.gradients(Backward(named, saved, outputs, frozenset(spec.tensor_names), run))
    return calls
