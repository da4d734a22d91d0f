"""Run a call on TileOPs if it can be served exactly. If not, say why, and let the caller run the
model's own code."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _get_deterministic_algorithms
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx.node import map_aggregate

from tileops.integrations.transformers._support import REFUSALS, obstacle
from tileops_core.errors import UnsupportedError
from tileops_core.selection import current_selection
from tileops_core.sharding import is_dtensor
from tileops_core.torch_private import any_autocast_enabled

# What is kept in a module's `__dict__`, so that it follows copies and stays out of saved files.
POLICY = "_tileops_policy"
LEFT = "_tileops_left"

# The last two stand in for plain tensors while PyTorch traces.
_ORDINARY = (Tensor, nn.Parameter, NoneType, float, str, FakeTensor, FunctionalTensor)
_MAX_VERDICTS = 1024
_verdicts: dict[tuple[Any, ...], str | None] = {}
_traced_verdict: list[str | None] = [None]


@dataclass
class Policy:
    """One model's modules share it."""

    strict: bool = False
    warned: set[str] = field(default_factory=set)
    quiet: bool = False
    recurrences_pack: bool = False
    """Whether the model's recurrent layers all keep packed sequences apart."""

    def warn(self, reason: str, stacklevel: int = 2) -> None:
        if reason not in self.warned and not self.quiet:
            self.warned.add(reason)
            message = f"TileOPs leaves this to the model's own code: {reason}"
            warnings.warn(message, stacklevel=stacklevel + 1)


# For modules that `patch` never saw, whose configuration was given the implementation's name.
_DEFAULT_POLICY = Policy()


def policy_of(module: object) -> Policy:
    return getattr(module, POLICY, _DEFAULT_POLICY)


class Part:
    """Stands in for a module, for work that no module owns. It never warns or raises, and keeps
    its reason for `report`."""

    def __init__(self) -> None:
        vars(self)[POLICY] = Policy(quiet=True)


_FUSIONS = Part()


def offer(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`attempt` for a fusion. Its modules can still run one by one, so there is nothing to say."""
    return attempt(_FUSIONS, function, *args, **options)


def attempt(
    module: nn.Module | Part, function: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    """`function(*args, **options)` from `tileops.functional`, or None after `leave`."""
    for x in args:
        if type(x) not in _ORDINARY and (reason := subclass_obstacle(x)):
            return leave(module, reason)
    if is_compiling():  # A graph cannot catch an error, so ask first.
        if reason := _traced_obstacle(function, args, options):
            return leave(module, reason)
        return function(*args, **options)
    # Trying costs nothing when it works. But a refusal is slow, and a backward pass's comes late.
    asks = torch.is_grad_enabled() or LEFT in module.__dict__
    if asks and (reason := _remembered_obstacle(function, args, options)):
        return leave(module, reason)
    try:
        return function(*args, **options)
    except REFUSALS as error:
        reason = obstacle(function, args, options)
        if reason is None and not isinstance(error, UnsupportedError):
            raise  # A bad value, or a kernel that failed to build: neither is to be hidden.
        reason = reason or str(error)
    return leave(module, reason)


def subclass_obstacle(x: object) -> str | None:
    """A subclass, such as a quantised weight, gives PyTorch's own functions their meaning."""
    is_sharded = is_dtensor(x) or type(x).__name__ == "AsyncCollectiveTensor"
    if type(x) in _ORDINARY or is_sharded or not isinstance(x, Tensor):
        return None
    return f"it has a tensor of type {type(x).__name__}"


def leave(module: nn.Module | Part, reason: str) -> Any:
    """Note that this call runs on the model's own code, or raise if the model is strict."""
    if policy_of(module).strict:
        raise strict_error(f"{type(module).__name__}: {reason}")
    if is_dynamo_compiling():  # A warning would break the graph, so it is given while tracing.
        comptime(_note_while_tracing)
    else:
        _note(module, reason)


def strict_error(reason: str) -> UnsupportedError:
    return UnsupportedError(f"TileOPs cannot serve {reason}. With strict=False it runs in PyTorch.")


def describe(module: nn.Module | Part, reason: str) -> str:
    return f"{type(module).__name__.removeprefix('TileOPs')}: {reason}"


def _note(module: nn.Module | Part, reason: str) -> None:
    if module.__dict__.get(LEFT) != reason:
        module.__dict__[LEFT] = reason
        module.__dict__.get(POLICY, _DEFAULT_POLICY).warn(describe(module, reason))


def _remembered_obstacle(
    function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> str | None:
    """Kernels decline by dtype, width and options, so one answer serves every batch and length."""
    known: tuple[Any, ...] = (
        function,
        current_selection(),
        args[0].device,
        torch.is_grad_enabled(),
        any_autocast_enabled(),
        _get_deterministic_algorithms(),
    )
    values = [
        # The last size of a tensor of integers counts tokens.
        (x.dtype, x.requires_grad, x.dim() and x.is_floating_point() and x.size(-1))
        if isinstance(x, Tensor)
        else x
        for x in (*args, *options.values())
    ]
    known += tuple(values)
    try:
        return _verdicts[known]
    except KeyError:
        if len(_verdicts) >= _MAX_VERDICTS:
            _verdicts.clear()
        verdict = _verdicts[known] = obstacle(function, args, options)
        return verdict


def _traced_obstacle(
    function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> str | None:
    if not is_dynamo_compiling():  # `torch.export` runs this code as it is.
        return obstacle(function, args, options)
    comptime(_decide_while_tracing)
    return _last_traced_verdict()


def _decide_while_tracing(frame: ComptimeContext) -> None:
    """`comptime` runs this for real, on its caller's variables. It cannot return a value."""

    def fake(value: Any) -> Any:
        return value.node.meta["example_value"] if isinstance(value, torch.fx.Proxy) else value

    args, options = (frame.get_local(name).as_proxy() for name in ("args", "options"))
    function = frame.get_local("function").as_python_constant()
    _traced_verdict[0] = obstacle(function, *map_aggregate((args, options), fake))  # type: ignore


@torch.compiler.assume_constant_result
def _last_traced_verdict() -> str | None:
    return _traced_verdict[0]


def _note_while_tracing(frame: ComptimeContext) -> None:
    # Any public way to the module would guard on its identity, and compile each layer again.
    traced: Any = frame.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _note(traced.value, frame.get_local("reason").as_python_constant())
