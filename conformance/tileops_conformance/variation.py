"""A call that no case lists: one of an op's cases, with other sizes, options, values and views."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tileops_conformance.trial import Named, Trial, in_float64
from tileops_core import cases
from tileops_core.cases import Case, Check, Inputs
from tileops_core.devices import CPU, moved
from tileops_core.dispatch import find_operator
from tileops_core.registry import device_of
from tileops_core.spec import Backward, Spec
from tileops_core.specs import SPECS

VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    view.__name__: view
    for view in (cases.misaligned, cases.amid_poison, cases.every_other, cases.column_major)
}
RESULT_CHECKS = Check.VALUES | Check.CONFIGS | Check.IN_PLACE
_CHANGES = ("options", "sizes", "scales", "spikes", "views")
_ELEMENTS = 1 << 18
"""A small case may grow to about this many, and a large one to three times its own."""


class NotCalledError(LookupError):
    pass


@dataclass(frozen=True, repr=False)
class Variation:
    """Its `repr` is Python that makes it again."""

    op: str
    case: str
    """`kind-name`. With `forward`, it is a case of that op, whose backward pass makes the call."""
    dtype: torch.dtype
    forward: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    sizes: Mapping[int, int] = field(default_factory=dict)
    """Every dimension of one size gets the other."""
    scales: Mapping[str, float] = field(default_factory=dict)
    spikes: Mapping[str, float] = field(default_factory=dict)
    """A value for a few of a tensor's elements."""
    views: Mapping[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        given = ((item.name, getattr(self, item.name)) for item in fields(self))
        return f"Variation({', '.join(f'{name}={value!r}' for name, value in given if value)})"

    @property
    def source(self) -> Spec:
        return find_operator(self.forward or self.op).spec

    @property
    def base(self) -> Case:
        return cases_by_name(self.source)[self.case]

    @property
    def is_fixed(self) -> bool:
        """Whether it is the op's own case, as the spec lists it."""
        changed = any(getattr(self, name) for name in _CHANGES)
        return not changed and self.forward is None and self.dtype in self.base.dtypes

    def arguments(self, device: torch.device | str = CPU) -> Named:
        """Raises NotCalledError if the backward pass makes no such call."""
        place = torch.device(device)
        # Each device draws other random numbers, and the CPU's are the ones known to be valid.
        arguments = self._for_source(device_of(place).home if self.base.hardware else CPU)
        if self.forward is not None:
            calls = backward_calls(self.source, arguments)
            if self.op not in calls:
                raise NotCalledError(f"this {self.forward} call needs no {self.op}")
            arguments = calls[self.op]
        return moved(arguments, place)

    def trial(self, device: torch.device) -> Trial:
        case = self.base if self.is_fixed else replace(self.base, known=())
        case = replace(case, arguments=lambda make: self.arguments(make.device), then=())
        return Trial(find_operator(self.op).spec, case, self.dtype, device)

    def settled(self, wanted: Callable[["Variation"], bool]) -> "Variation":
        """With only the changes that keep it valid and `wanted`, taken in order."""
        kept = Variation(self.op, self.case, self.dtype, self.forward)
        given = kept._for_source(CPU)
        shapes = [x.shape for x in given.values() if isinstance(x, Tensor)]
        limit = max(3, _ELEMENTS / max(elements(given), 1))
        for kind in _CHANGES:
            for key, value in getattr(self, kind).items():
                change: dict[str, Any] = {kind: {**getattr(kept, kind), key: value}}
                more = replace(kept, **change)
                if more._growth(shapes) <= limit and more.is_valid() and wanted(more):
                    kept = more
        return kept

    def is_valid(self) -> bool:
        spec = self.source
        try:
            tensors, options = spec.split(self._for_source(CPU))
            spec.validate(tensors, options)
            named = spec.named(tensors, options)
            if any(named[name] is not None for name in spec.checked):
                spec.check_values(**named)
                spec.check_hints(**named)
        except (TypeError, ValueError, IndexError):
            return False
        return self.forward is None or not spec.without_gradient(named)

    def _growth(self, shapes: list[torch.Size]) -> float:
        """Of the work, which may be the product of sizes in different tensors."""
        return math.prod(
            max(new / old, 1) ** max(shape.count(old) for shape in shapes)
            for old, new in self.sizes.items()
        )

    def _for_source(self, device: torch.device) -> Named:
        arguments = {**self.base.arguments(Inputs(self.dtype, device)), **self.options}
        return {
            name: self._varied(name, x) if isinstance(x, Tensor) else x
            for name, x in arguments.items()
        }

    def _varied(self, name: str, x: Tensor) -> Tensor:
        for dim, size in enumerate(x.shape):
            if size in self.sizes:
                x = _resized(x, dim, self.sizes[size])
        if name in self.scales:
            x = x * self.scales[name]
        if name in self.spikes and x.numel():
            x = x.clone(memory_format=torch.contiguous_format)
            x.view(-1)[_random(x.numel(), 1 + x.numel() // 64)] = self.spikes[name]
        return VIEWS[self.views[name]](x) if name in self.views else x


def _resized(x: Tensor, dim: int, size: int) -> Tensor:
    """It grows by repeating entries at random, and the same ones in every tensor."""
    old = x.shape[dim]
    entries = torch.cat([torch.arange(min(old, size)), _random(old, max(size - old, 0))])
    return x.index_select(dim, entries.to(x.device))


def _random(limit: int, count: int) -> Tensor:
    return torch.randint(limit, (count,), generator=torch.Generator().manual_seed(limit))


def elements(arguments: Named) -> int:
    return sum(x.numel() for x in arguments.values() if isinstance(x, Tensor))


@cache
def cases_by_name(spec: Spec) -> dict[str, Case]:
    return {f"{case.kind}-{case.name}": case for case in spec.cases()}


def backward_calls(spec: Spec, arguments: Named) -> dict[str, Named]:
    """The first call to each op in the backward pass, with every result exact, and then rounded."""
    calls: dict[str, Named] = {}

    def run(op: str, **given: Any) -> tuple[Tensor, ...]:
        called = SPECS[op]
        named = called.named(*called.split(given))
        calls.setdefault(op, named)
        pairs = zip(called.reference(**in_float64(named)), called.infer(**named), strict=True)
        return tuple(found.to(like.dtype).contiguous() for found, like in pairs)

    outputs = run(spec.name, **arguments)
    make = Inputs(torch.float32, outputs[0].device, seed=1)
    grads = tuple(
        make.randn(*x.shape).to(x.dtype)
        if x.is_floating_point() and name not in spec.for_backward
        else None
        for name, x in zip(spec.outputs, outputs, strict=True)
    )
    saved, named = dict(zip(spec.outputs, outputs, strict=True)), calls.pop(spec.name)
    needed = frozenset(name for name in spec.tensor_names if named[name] is not None)
    assert spec.gradients is not None
    spec.gradients(Backward(named, saved, grads, needed - set(spec.constants), run))
    return calls
