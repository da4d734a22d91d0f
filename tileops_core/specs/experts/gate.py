"""What an expert does between its two products."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops_core.checks import check_choice, check_flag, check_number
from tileops_core.specs.rows import activation_backward

_SQUARED_RELU = "relu2"


class Gate(NamedTuple):
    """`activation(min(gate, limit)) · (clamp(up, ±limit) + offset)`, or only the first factor if it
    is not `gated`. With a `slope`, SiLU is `g · sigmoid(slope · g)`."""

    activation: str = "silu"
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None
    slope: float = 1.0
    offset: float = 0.0

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Gate":
        return cls(**{name: arguments[name] for name in cls._fields if name in arguments})

    @property
    def halves(self) -> int:
        """The first product's results for each of the second's inputs."""
        return 2 if self.gated else 1

    def check(self) -> None:
        check_flag("gated", self.gated)
        check_flag("interleaved", self.interleaved)
        ungated = [] if self.gated else [_SQUARED_RELU]
        check_choice("activation", self.activation, [*activation_backward.ACTIVATIONS, *ungated])
        check_number("offset", self.offset)
        for name in ("slope",) if self.limit is None else ("slope", "limit"):
            check_number(name, value := getattr(self, name))
            if value <= 0:
                raise ValueError(f"{name} must be positive, got {value}")
        if self.slope != 1 and self.activation != "silu":
            raise ValueError(f"slope goes with the activation 'silu', got {self.activation!r}")
        if not self.gated and (self.interleaved or self.offset):
            raise ValueError("interleaved and offset go with gated experts, got gated=False")

    def apply(self, both: Tensor) -> Tensor:
        gate, up = self._split(both)
        return self._opened(gate) if up is None else self._opened(gate) * self._shifted(up)

    def backward(self, grad: Tensor, both: Tensor) -> Tensor:
        """The gradient of `both`."""
        (gate, up), limit = self._split(both), torch.inf if self.limit is None else self.limit
        dgate = grad if up is None else grad * self._shifted(up)
        if self.activation == _SQUARED_RELU:
            dgate = dgate * 2 * gate.relu()
        else:
            dgate = dgate * activation_backward.slope(self.slope * gate, self.activation)
        dgate = dgate.masked_fill(gate > limit, 0)
        if up is None:
            return dgate
        dup = (grad * self._opened(gate)).masked_fill(up.abs() > limit, 0)
        return torch.stack([dgate, dup], -1 if self.interleaved else -2).flatten(-2)

    def _split(self, both: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.gated:
            return both, None
        if self.interleaved:
            return both[..., ::2], both[..., 1::2]
        inner = both.shape[-1] // 2
        return both[..., :inner], both[..., inner:]

    def _opened(self, gate: Tensor) -> Tensor:
        gate = gate if self.limit is None else gate.clamp(max=self.limit)
        if self.activation == _SQUARED_RELU:
            return gate.relu().square()
        if self.slope != 1:
            return gate * torch.sigmoid(self.slope * gate)
        return activation_backward.ACTIVATIONS[self.activation](gate)

    def _shifted(self, up: Tensor) -> Tensor:
        return (up if self.limit is None else up.clamp(-self.limit, self.limit)) + self.offset
