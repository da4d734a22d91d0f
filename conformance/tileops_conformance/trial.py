"""One case in one dtype: how to make its inputs, run it and judge the results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileops_conformance.memory import (
    guarded,
    poisoned_allocations,
    same_storage_bits,
    twin,
    unchanged,
)
from tileops_conformance.tolerance import assert_close, is_close
from tileops_core.cases import Case, Excerpt, Inputs
from tileops_core.checks import FLOATS
from tileops_core.devices import Device, moved
from tileops_core.dispatch import OPERATORS
from tileops_core.plan import Plan
from tileops_core.plugin import Config
from tileops_core.registry import device_of
from tileops_core.routing import Route, describe_call, route
from tileops_core.selection import current_selection
from tileops_core.spec import Spec

Named = dict[str, Any]
Outputs = Sequence[Tensor]
Upstream = dict[str, Tensor | None]
"""The gradient that reaches each output, in order."""


@dataclass(frozen=True, repr=False)
class Trial:
    spec: Spec
    case: Case
    dtype: torch.dtype
    device: torch.device
    forward_only: bool = False
    """Whether tests of other things leave out the backward pass, which the backend lacks."""

    @property
    def id(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.spec.name}-{self.case.kind}-{self.case.name}-{dtype}"

    @property
    def hardware(self) -> Device:
        return device_of(self.device)

    def at_home(self, arguments: Named) -> Named:
        """Where references are computed."""
        return moved(arguments, self.hardware.home)

    def calls(self) -> Iterator[Named]:
        """The arguments of the case's first call, and then of its later ones."""
        make = Inputs(self.dtype, self.hardware.home)
        return (moved(call(make), self.device) for call in (self.case.arguments, *self.case.then))

    def arguments(self) -> Named:
        return next(self.calls())

    def excerpts(self, arguments: Named, entries: int) -> Iterable[Excerpt]:
        """The case's own smaller calls, or else those on each end of the batch."""
        if self.case.excerpts is not None:
            return self.case.excerpts(arguments)
        batched = self.case.batched
        return [
            Excerpt(
                {name: x[end] if name in batched else x for name, x in arguments.items()},
                dict.fromkeys((*batched, *self.spec.outputs), end),
            )
            for end in (slice(entries), slice(-entries, None))
        ]

    def has_gradients(self) -> bool:
        return not self.forward_only and self.spec.without_gradient(self.arguments()) is None

    def expendable(self, arguments: Named) -> Named:
        """The same call, on copies of the tensors that it changes."""
        return {n: twin(x) if n in self.spec.mutates else x for n, x in arguments.items()}

    def route(self, arguments: Named) -> Route:
        call = describe_call(self.spec, *self.spec.split(arguments))
        return route(self.spec, call, current_selection())

    def run(self, arguments: Named) -> Outputs:
        """The outputs, or what an in-place op makes of copies of its targets."""
        arguments = self.expendable(arguments)
        with poisoned_allocations():
            outputs = OPERATORS[self.spec.name](*self.spec.split(arguments))
        return outputs or [arguments[name] for name in self.spec.mutates]

    def run_guarded(self, arguments: Named, chosen: Route, config: Config) -> Outputs:
        """As `run`, in one configuration. It may change nothing but its outputs and targets."""
        given = self.expendable(arguments)
        with unchanged(arguments), guarded(chosen.call) as outputs, poisoned_allocations():
            Plan(self.spec, chosen, config).run(self.spec.split(given)[0], outputs)
        return outputs or [given[name] for name in self.spec.mutates]

    def reference(self, arguments: Named) -> Outputs:
        given = self.expendable(self.at_home(arguments))
        return self.spec.reference(**self.spec.named(*self.spec.split(given)))

    def assert_outputs(
        self, arguments: Named, outputs: Outputs, context: str = "", others: Sequence[Outputs] = ()
    ) -> None:
        """`others` may stand in for plain PyTorch's results as the yardstick."""
        arguments = self.at_home(arguments)
        described = self.spec.validate(*self.spec.split(arguments))
        exact = self.reference(in_float64(arguments))
        plain = [*map(self._rounded, exact)] if self._plain_overflows else self.reference(arguments)
        names = self.spec.outputs or self.spec.mutates
        for i, (name, out) in enumerate(zip(names, outputs, strict=True)):
            label = context + name
            if described:
                assert out.dtype == described[i].dtype, f"{label} has dtype {out.dtype}"
                dense = out.is_contiguous(memory_format=described[i].memory_format)
                assert dense, f"{label} has strides {out.stride()}"
            found, right, usual = out.detach().to(exact[i].device), exact[i], plain[i]
            if self.case.gives_nan:
                nan = right.isnan()
                assert found[nan].isnan().all(), f"{label} is a number where it must be NaN"
                found, right, usual = (
                    t.where(~nan, t.new_zeros(())) for t in (found, right, usual)
                )
            if not any(is_close(found, right, other[i], self.dtype) for other in others):
                assert_close(label, found, right, usual, self.dtype)

    def assert_in_place(self, expected: Outputs, changed: Named, context: str = "") -> None:
        for name, right in zip(self.spec.mutates, expected, strict=True):
            same = same_storage_bits(changed[name], right)
            assert same, f"{context}{name}, or memory around it, is wrong"

    def assert_known(self, arguments: Named, outputs: Outputs) -> None:
        for name, value, index in self.case.known:
            part = outputs[self.spec.outputs.index(name)].to(self.hardware.home)[index]
            known = value(self.at_home(arguments)) if callable(value) else value
            exact = torch.as_tensor(known, dtype=torch.float64, device=part.device).expand_as(part)
            assert_close(f"the known part of {name}", part, exact, exact, self.dtype)

    def upstream(self, arguments: Named) -> Upstream:
        """A random gradient for each float output that the case uses."""
        make = Inputs(self.dtype, self.hardware.home, seed=1)
        outputs = self.spec.validate(*self.spec.split(arguments))
        return {
            name: make.randn(*out.shape, dtype=out.dtype).to(self.device)
            if out.dtype in FLOATS and name not in self.case.unused
            else None
            for name, out in zip(self.spec.outputs, outputs, strict=True)
        }

    def with_leaves(self, arguments: Named) -> Named:
        """The same call, strides included, with every tensor that can requiring a gradient."""
        wanted = (n for n, x in arguments.items() if _is_float(x) and n not in self.spec.constants)
        return arguments | {name: arguments[name].detach().requires_grad_() for name in wanted}

    def gradients(
        self, function: Callable[[Named], Outputs], arguments: Named, upstream: Upstream
    ) -> Named:
        tracked = self.with_leaves(arguments)
        leaves = {name: x for name, x in tracked.items() if x is not arguments[name]}
        pairs = zip(function(tracked), upstream.values(), strict=True)
        used = {out: grad.to(out.dtype) for out, grad in pairs if grad is not None}
        found = torch.autograd.grad(
            list(used), list(leaves.values()), list(used.values()), materialize_grads=True
        )
        return dict(zip(leaves, found, strict=True))

    def assert_gradients(self, arguments: Named, upstream: Upstream, found: Named) -> None:
        arguments, upstream = self.at_home(arguments), self.at_home(upstream)
        exact = self.gradients(self.reference, in_float64(arguments), upstream)
        if self._plain_overflows:
            plain = {name: self._rounded(grad) for name, grad in exact.items()}
        else:
            plain = self.gradients(self.reference, arguments, upstream)
        for name, grad in self.at_home(found).items():
            assert_close(f"the gradient of {name}", grad, exact[name], plain[name], self.dtype)

    @property
    def _plain_overflows(self) -> bool:
        """Not in the wider dtypes that the reference backend also gets."""
        return self.case.overflows and self.dtype in self.case.dtypes

    def _rounded(self, exact: Tensor) -> Tensor:
        """Off by two roundings to the trial's dtype, if that had no limit to its range."""
        return exact.detach() * (1 + torch.finfo(self.dtype).eps)


def in_float64(arguments: Named) -> Named:
    return {name: x.double() if _is_float(x) else x for name, x in arguments.items()}


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
