"""One case in one dtype: how to make its inputs, run it and judge the results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileops_conformance.memory import poisoned_allocations
from tileops_conformance.tolerance import assert_close
from tileops_core.cases import Case, Inputs
from tileops_core.dispatch import OPERATORS
from tileops_core.spec import Spec

Named = dict[str, Any]
Outputs = Sequence[Tensor]


@dataclass(frozen=True, repr=False)
class Trial:
    spec: Spec
    case: Case
    dtype: torch.dtype
    device: torch.device

    @property
    def id(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.spec.name}-{self.case.kind}-{self.case.name}-{dtype}"

    def calls(self) -> Iterator[Named]:
        """The arguments of the case's first call, and then of its later ones."""
        make = Inputs(self.dtype, self.device)
        return (arguments(make) for arguments in (self.case.arguments, *self.case.then))

    def arguments(self) -> Named:
        return next(self.calls())

    def select(self, arguments: Named, entries: slice) -> Named:
        """The call on some entries of its batch."""
        return {n: x[entries] if n in self.case.batched else x for n, x in arguments.items()}

    def run(self, arguments: Named) -> Outputs:
        with poisoned_allocations():
            return OPERATORS[self.spec.name](*self.spec.split(arguments))

    def reference(self, arguments: Named) -> Outputs:
        return self.spec.reference(**self.spec.named(*self.spec.split(arguments)))

    def assert_outputs(self, arguments: Named, outputs: Outputs, context: str = "") -> None:
        described = self.spec.validate(*self.spec.split(arguments))
        exact, plain = self.reference(_in_float64(arguments)), self.reference(arguments)
        for i, (name, out) in enumerate(zip(self.spec.outputs, outputs, strict=True)):
            label = context + name
            assert out.dtype == described[i].dtype, f"{label} has dtype {out.dtype}"
            assert out.is_contiguous(), f"{label} has strides {out.stride()}"
            assert_close(label, out.detach(), exact[i], plain[i], self.dtype)

    def assert_known(self, arguments: Named, outputs: Outputs) -> None:
        for name, value, index in self.case.known:
            part = outputs[self.spec.outputs.index(name)][index]
            known = value(arguments) if callable(value) else value
            exact = torch.as_tensor(known, dtype=torch.float64, device=part.device).expand_as(part)
            assert_close(f"the known part of {name}", part, exact, exact, self.dtype)

    def upstream(self, arguments: Named) -> Outputs:
        """A random gradient for each output."""
        make = Inputs(self.dtype, self.device, seed=1)
        outputs = self.spec.validate(*self.spec.split(arguments))
        return [make.randn(*out.shape, dtype=out.dtype) for out in outputs]

    def assert_gradients(self, arguments: Named, upstream: Outputs, found: Named) -> None:
        exact = gradients(self.reference, _in_float64(arguments), upstream)
        plain = gradients(self.reference, arguments, upstream)
        for name, grad in found.items():
            assert_close(f"the gradient of {name}", grad, exact[name], plain[name], self.dtype)


def with_leaves(arguments: Named) -> Named:
    """The same call, strides included, with every float tensor requiring a gradient."""
    return {n: x.detach().requires_grad_() if _is_float(x) else x for n, x in arguments.items()}


def gradients(function: Callable[[Named], Outputs], arguments: Named, upstream: Outputs) -> Named:
    tracked = with_leaves(arguments)
    leaves = {name: x for name, x in tracked.items() if _is_float(x)}
    outputs = function(tracked)
    grads = [grad.to(out.dtype) for grad, out in zip(upstream, outputs, strict=True)]
    found = torch.autograd.grad(outputs, list(leaves.values()), grads)
    return dict(zip(leaves, found, strict=True))


def _in_float64(arguments: Named) -> Named:
    return {name: x.double() if _is_float(x) else x for name, x in arguments.items()}


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
