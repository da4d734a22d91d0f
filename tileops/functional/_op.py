"""What every op class shares: bound options, and the roofline of its last call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileops._arguments import spec_arguments
from tileops_core.dispatch import OPERATORS


class _Op:
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function = function
        self._options = options
        self._last: dict[str, tuple[Sequence[int], torch.dtype]] | None = None
        self._last_values: dict[str, Any] = {}

    def _call(self, **arguments: Any) -> Any:
        result = self._function(**arguments, **self._options)
        operator = OPERATORS[self._function.__name__]
        arguments = spec_arguments(arguments)
        # Shapes and not tensors, which would keep their memory alive.
        self._last = {
            name: (tensor.shape, operator.dtype_under_autocast(name, tensor))
            for name, tensor in arguments.items()
            if isinstance(tensor, Tensor)
        }
        self._last_values = {
            name: value
            for name, value in arguments.items()
            if name in operator.spec.checked or not isinstance(value, Tensor)
        }
        return result

    def eval_roofline(self) -> tuple[int, int]:
        """The last call's `(flops, nbytes)`, counting each input and output once.

        Only the rows that its lengths cover count. They are read now, from the device.
        """
        if self._last is None:
            raise RuntimeError(f"call this {type(self).__name__} before eval_roofline()")
        tensors = {
            name: torch.empty(shape, dtype=dtype, device="meta")
            for name, (shape, dtype) in self._last.items()
        }
        spec = OPERATORS[self._function.__name__].spec
        given = spec_arguments({**tensors, **self._last_values, **self._options})
        return spec.roofline(*spec.split(given))

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"{type(self).__name__}({options})"
