"""The projections of DeepSeek's lightning indexer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tileops.functional import rope
from tileops.layers._linear import Linear
from tileops.layers._norm import LayerNorm
from tileops.layers._rotary import Rotary
from tileops_core.specs.latent.packing import quantized


class Indexer(nn.Module):
    """Has the parameters of `DeepseekV32Indexer`. It rotates halves, whatever its layer does."""

    def __init__(self, hidden_size: int, q_rank: int, heads: int, dim: int, **factory: Any) -> None:
        super().__init__()
        self.num_heads, self.head_dim = heads, dim
        self.wq_b = Linear(q_rank, heads * dim, bias=False, **factory)
        self.wk = Linear(hidden_size, dim, bias=False, **factory)
        self.k_norm = LayerNorm(dim, eps=1e-6, **factory)
        self.weights_proj = Linear(hidden_size, heads, bias=False, **factory)

    def keys(self, x: Tensor, rotary: Rotary) -> Tensor:
        k = self.wk(x)
        return rope(self.k_norm(k).to(k.dtype)[:, None], *rotary)[:, 0]

    def forward(
        self,
        x: Tensor,
        compressed: Tensor,
        rotary: Rotary,
        fp8: bool,
        pick: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """The rows that each token attends to, which `pick` finds from queries and weights.

        The weights lack the model's constant factor, which changes no ranking.
        """
        q = rope(self.wq_b(compressed).unflatten(1, (self.num_heads, self.head_dim)), *rotary)
        weights = self.weights_proj(x).float()
        if not fp8:
            return pick(q, weights)
        codes, scales = quantized(q)
        return pick(codes, weights * scales)
