"""`tileops.get_op`."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from tileops import functional
from tileops_core.dispatch import find_operator
from tileops_core.spec import Spec


def get_op(name: str) -> Callable[..., Any]:
    """The function of any op, a plugin's included.

    For one of `tileops.functional` it is that function. Any other has its spec's signature, and
    returns the output, or a tuple of several, or the tensor that it changed in place.
    Call this outside `torch.compile`; the function itself compiles.

    Raises:
        ValueError: if no op has that name, or two plugins do.
    """
    if not isinstance(name, str):
        raise TypeError(f"an op's name must be a str, got {type(name).__name__}")
    return getattr(functional, name) if name in functional.__all__ else _function_of(name)


@cache
def _function_of(name: str) -> Callable[..., Any]:
    operator = find_operator(name)
    spec = operator.spec
    names, count, mutates = tuple(spec.parameters), len(spec.tensor_names), spec.mutates
    defaults = {n: p.default for n, p in spec.parameters.items() if p.default is not p.empty}

    def function(*args: Any, **kwargs: Any) -> Any:
        # Not `Signature.bind`, which would take longer than the rest of a call.
        given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        repeated = any(each in kwargs for each in names[: len(args)])
        if len(args) > len(names) or repeated or given.keys() != set(names):
            raise TypeError(
                f"{name} takes ({', '.join(names)}), got {len(args)} by position and "
                f"{list(kwargs)} by name"
            )
        values: Any = [tuple(given[n]) if isinstance(given[n], list) else given[n] for n in names]
        outputs = operator(tuple(values[:count]), tuple(values[count:]))
        outputs = outputs or tuple([given[each] for each in mutates])
        return outputs[0] if len(outputs) == 1 else outputs

    function.__name__ = function.__qualname__ = name
    function.__doc__ = inspect.getdoc(spec)
    vars(function)["__signature__"] = inspect.Signature(list(spec.parameters.values()))
    return function


def workload_function(spec: Spec) -> Callable[..., Any]:
    """The op's public form, unless that bundles the tensors which a workload gives one by one."""
    function = get_op(spec.name)
    if set(inspect.signature(function).parameters) <= set(spec.parameters):
        return function
    return lambda **arguments: find_operator(spec.name)(*spec.split(arguments))[0]
