"""Attention whose cost grows more slowly than the square of the length."""

from typing import Any

from torch import Tensor

from tileops import functional
from tileops.ops._base import _Op


class LinearAttentionOp(_Op):
    """`tileops.functional.linear_attention` with its options bound."""

    def __init__(self, *, scale: float | None = None, return_state: bool = False) -> None:
        super().__init__(functional.linear_attention, scale=scale, return_state=return_state)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor | None = None,
        *,
        state: Tensor | None = None,
    ) -> Any:
        return self._call(q=q, k=k, v=v, log_decay=log_decay, state=state)


class GatedDeltaRuleOp(_Op):
    """`tileops.functional.gated_delta_rule` with its options bound."""

    def __init__(self, *, scale: float | None = None, return_state: bool = False) -> None:
        super().__init__(functional.gated_delta_rule, scale=scale, return_state=return_state)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        *,
        state: Tensor | None = None,
    ) -> Any:
        return self._call(q=q, k=k, v=v, log_decay=log_decay, beta=beta, state=state)


class BlockSparseAttentionOp(_Op):
    """`tileops.functional.block_sparse_attention` with its options bound."""

    def __init__(self, block_size: int, *, scale: float | None = None) -> None:
        super().__init__(functional.block_sparse_attention, block_size=block_size, scale=scale)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor) -> Any:
        return self._call(q=q, k=k, v=v, block_indices=block_indices)
