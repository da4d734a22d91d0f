"""Mixtures of experts."""

from typing import Any

from torch import Tensor

from tileops import functional
from tileops.ops._base import _Op


class MoERouteOp(_Op):
    """`tileops.functional.moe_route` with its options bound."""

    def __init__(
        self,
        k: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int = 1,
    ) -> None:
        super().__init__(
            functional.moe_route,
            k=k,
            scoring=scoring,
            renormalize=renormalize,
            scale=scale,
            groups=groups,
            top_groups=top_groups,
        )

    def __call__(self, logits: Tensor, *, bias: Tensor | None = None) -> Any:
        return self._call(logits=logits, bias=bias)


class MoEOp(_Op):
    """`tileops.functional.moe` with its option bound.

    Its roofline counts every id, and as many experts as the ids could name.
    """

    def __init__(self, *, activation: str = "silu") -> None:
        super().__init__(functional.moe, activation=activation)

    def __call__(
        self,
        x: Tensor,
        w_gate_up: Tensor,
        w_down: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        w_scales: tuple[Tensor, Tensor] | None = None,
    ) -> Any:
        return self._call(
            x=x, w_gate_up=w_gate_up, w_down=w_down, ids=ids, weights=weights, w_scales=w_scales
        )
