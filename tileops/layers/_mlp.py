"""The feed-forward block of Llama and its relatives."""

from functools import partial

import torch
from torch import Tensor, nn

from tileops.functional import gated_activation
from tileops.layers import _fused
from tileops.layers._linear import Linear
from tileops.layers._sizes import check_sizes
from tileops_core.checks import check_choice
from tileops_core.specs.rows.activation_backward import ACTIVATIONS


class GatedMLP(nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with the state dict of `LlamaMLP`.

    Args:
        activation: `"relu"`, `"silu"`, `"gelu"` or `"gelu_tanh"`.
        bias: give all three projections a bias.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str = "silu",
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        check_choice("activation", activation, ACTIVATIONS)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.activation = activation
        linear = partial(Linear, bias=bias, device=device, dtype=dtype)
        self.gate_proj: nn.Module = linear(hidden_size, intermediate_size)
        self.up_proj: nn.Module = linear(hidden_size, intermediate_size)
        self.down_proj: nn.Module = linear(intermediate_size, hidden_size)

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """Any `residual` is added to the result, inside the last product."""
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        out = _fused.mlp(x, (gate, up, down), residual, self.activation)
        if out is None:
            gated = gated_activation(gate(x), up(x), self.activation)
            return _fused.project_and_add(down, gated, residual)
        return out

    def extra_repr(self) -> str:
        return f"activation={self.activation}"
