"""Whether the backend's kernels take a call, and its backward pass. Nothing here launches."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tileops._arguments import spec_arguments
from tileops_core.dispatch import OPERATORS
from tileops_core.errors import BackendUnavailableError, UnsupportedError
from tileops_core.routing import describe_call, route
from tileops_core.selection import current_selection
from tileops_core.spec import Backward

REFUSALS = (UnsupportedError, BackendUnavailableError, TypeError, ValueError)
"""What an op raises, before any launch, for a call that it does not take."""


def obstacle(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> str | None:
    """Why `function(*args, **options)` would fail. The tensors may be a compiler's fake ones."""
    op = function.__name__
    operator, device = OPERATORS[op], args[0].device
    given = spec_arguments(inspect.signature(function).bind(*args, **options).arguments)
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    needed = frozenset(n for n, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())

    def run(op: str, **arguments: Any) -> tuple[Tensor, ...]:
        spec = OPERATORS[op].spec
        call = replace(describe_call(spec, *spec.split(arguments)), device=device)
        found = route(spec, call, current_selection())
        if found.kernel is None:
            reasons = "; ".join(dict.fromkeys(found.declined.values()))
            raise UnsupportedError(f"backend {found.backend!r} declines {op}: {reasons}")
        outputs = call.outputs.values()
        return tuple(torch.empty(out.shape, dtype=out.dtype, device="meta") for out in outputs)

    with _disable_current_modes():
        arguments = {name: _example(value) for name, value in given.items()}
        for name, x in tensors.items():
            dtype = operator.dtype_under_autocast(name, x)
            arguments[name] = torch.empty(_example(x.shape), dtype=dtype, device="meta")
            if name in needed:
                arguments[name].requires_grad_()
        spec = operator.spec
        try:
            outputs = run(op, **arguments)
            if needed and spec.gradients is not None:
                named = spec.named(*spec.split(arguments))
                if kind := spec.without_gradient(named):
                    return f"{kind} has no backward pass"
                saved = dict(zip(spec.outputs, outputs, strict=True))
                grads = tuple(None if n in spec.for_backward else x for n, x in saved.items())
                spec.gradients(Backward(named, saved, grads, needed, run))
        except REFUSALS as error:
            return str(error) if isinstance(error, UnsupportedError) else f"{op}: {error}"
    return None


def _example(value: Any) -> Any:
    """The value that a symbolic number has in the call being traced. This adds no guard."""
    if isinstance(value, tuple):
        return tuple(map(_example, value))
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 2 if value.node.hint is None else value.node.hint  # None: it depends on data.
    return value
