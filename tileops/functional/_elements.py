"""Operators over single elements."""

from typing import Any

import torch
from torch import Tensor

from tileops.functional._op import _Op
from tileops_core.dispatch import OPERATORS

_ACTIVATION = OPERATORS["activation"]
_ADD = OPERATORS["add"]
_MUL = OPERATORS["mul"]


def activation(x: Tensor, kind: str) -> Tensor:
    """An activation of each element, computed in float32. Differentiable.

    Args:
        kind: `"relu"`, `"silu"`, `"gelu"` or `"gelu_tanh"`.
    """
    return _ACTIVATION((x,), (kind,))[0]


def add(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a + b`, broadcast as in PyTorch. Differentiable.

    They have one dtype, but either may be a Python number or a float32 scalar.
    """
    return _ADD(_operands(a, b), ())[0]


def mul(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a * b`, broadcast as in PyTorch. Differentiable.

    They have one dtype, but either may be a Python number or a float32 scalar.
    """
    return _MUL(_operands(a, b), ())[0]


def _operands(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """Anything but a number beside a tensor is left for the spec to judge."""
    if isinstance(a, Tensor):
        return a, _scalar(b, a) if isinstance(b, int | float) else b
    return _scalar(a, b) if isinstance(a, int | float) and isinstance(b, Tensor) else a, b


def _scalar(number: float, beside: Tensor) -> Tensor:
    wide = beside.dim() > 0 and beside.dtype != torch.float64
    return beside.new_full((), number, dtype=torch.float32 if wide else beside.dtype)


class ActivationOp(_Op):
    """`tileops.functional.activation` with its option bound."""

    def __init__(self, kind: str) -> None:
        super().__init__(activation, kind=kind)

    def __call__(self, x: Tensor) -> Any:
        return self._call(x=x)


class _ArithmeticOp(_Op):
    def __call__(self, a: Tensor | float, b: Tensor | float) -> Any:
        a, b = _operands(a, b)
        return self._call(a=a, b=b)


class AddOp(_ArithmeticOp):
    """`tileops.functional.add`."""

    def __init__(self) -> None:
        super().__init__(add)


class MulOp(_ArithmeticOp):
    """`tileops.functional.mul`."""

    def __init__(self) -> None:
        super().__init__(mul)
