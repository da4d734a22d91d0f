"""Give PyTorch's `FlopCounterMode` each spec's count of operations.

Its module imports Triton, so we register when someone else imports it. An op's first call would be
too late: a counter copies the formulas when it is made.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tileops_core.torch_private import no_dispatch_modes

_COUNTER = "torch.utils.flop_counter"
_formulas: dict[Any, Callable[..., int]] = {}


def register_flops(op: Any, count: Callable[[tuple[Any, ...]], int]) -> None:
    """`count` takes the arguments of `torch.ops.tileops.<name>`, which is `op`."""

    def formula(*arguments: Any, out_val: Any) -> int:
        readable = all(_readable(t) for t in arguments if isinstance(t, Tensor))
        with no_dispatch_modes():  # Reading a length is no part of the user's program.
            return count(arguments if readable else tuple(map(_without_values, arguments)))

    _formulas[op] = formula
    if counter := sys.modules.get(_COUNTER):
        _hand_over(counter)


def _readable(tensor: Tensor) -> bool:
    """Whether its values exist, and the host may wait for them."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _without_values(argument: Any) -> Any:
    """Specs count a meta tensor's lengths as full. A symbolic size takes its example's value,
    since a compiler asks for counts too, and must not specialise the graph for them."""
    if isinstance(argument, Tensor):
        shape = [*map(_without_values, argument.shape)]
        return torch.empty(shape, dtype=argument.dtype, device="meta")
    if isinstance(argument, torch.SymInt | torch.SymFloat):
        return argument.node.hint or 0
    if isinstance(argument, list | tuple):
        return [*map(_without_values, argument)]
    return argument


def _hand_over(counter: ModuleType) -> None:
    for op, formula in _formulas.items():
        counter.flop_registry.setdefault(op, formula)


class _CounterImport:
    """Leaves every other import alone."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _COUNTER or (found := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = found.loader
        execute = loader.exec_module

        def execute_and_hand_over(module: ModuleType) -> None:
            execute(module)
            _hand_over(module)

        loader.exec_module = execute_and_hand_over
        return found


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _CounterImport())
