"""Operators over single elements."""

from typing import Any

from torch import Tensor

from tileops import functional
from tileops.functional._elements import _operands
from tileops.ops._base import _Op


class ActivationOp(_Op):
    """`tileops.functional.activation` with its option bound."""

    def __init__(self, kind: str) -> None:
        super().__init__(functional.activation, kind=kind)

    def __call__(self, x: Tensor) -> Any:
        return self._call(x=x)


class _ArithmeticOp(_Op):
    def __call__(self, a: Tensor | float, b: Tensor | float) -> Any:
        a, b = _operands(a, b)
        return self._call(a=a, b=b)


class AddOp(_ArithmeticOp):
    """`tileops.functional.add`."""

    def __init__(self) -> None:
        super().__init__(functional.add)


class MulOp(_ArithmeticOp):
    """`tileops.functional.mul`."""

    def __init__(self) -> None:
        super().__init__(functional.mul)
