"""DeepSeek's multi-head latent attention and sparse attention."""

from typing import Any

from torch import Tensor

from tileops import functional
from tileops.ops._base import _Op


class MLADecodeOp(_Op):
    """`tileops.functional.mla_decode` with its options bound."""

    def __init__(
        self, *, scale: float, v_dim: int = 512, causal: bool = True, return_lse: bool = False
    ) -> None:
        super().__init__(
            functional.mla_decode, scale=scale, v_dim=v_dim, causal=causal, return_lse=return_lse
        )

    def __call__(
        self, q: Tensor, cache: Tensor, kv_len: Tensor, block_table: Tensor | None = None
    ) -> Any:
        return self._call(q=q, cache=cache, kv_len=kv_len, block_table=block_table)


class IndexScoresOp(_Op):
    """`tileops.functional.index_scores`."""

    def __init__(self) -> None:
        super().__init__(functional.index_scores)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        weights: Tensor,
        start: Tensor,
        end: Tensor,
        *,
        k_scale: Tensor | None = None,
        block_table: Tensor | None = None,
    ) -> Any:
        lengths = {"start": start, "end": end, "block_table": block_table}
        return self._call(q=q, k=k, weights=weights, k_scale=k_scale, **lengths)


class TopKIndicesOp(_Op):
    """`tileops.functional.topk_indices` with its options bound."""

    def __init__(self, k: int, *, page_size: int | None = None) -> None:
        super().__init__(functional.topk_indices, k=k, page_size=page_size)

    def __call__(self, scores: Tensor, *, block_table: Tensor | None = None) -> Any:
        return self._call(scores=scores, block_table=block_table)


class SparseMLAOp(_Op):
    """`tileops.functional.sparse_mla` with its options bound."""

    def __init__(self, *, scale: float, v_dim: int = 512, return_lse: bool = False) -> None:
        super().__init__(functional.sparse_mla, scale=scale, v_dim=v_dim, return_lse=return_lse)

    def __call__(self, q: Tensor, kv: Tensor, indices: Tensor) -> Any:
        return self._call(q=q, kv=kv, indices=indices)


class PackMLACacheOp(_Op):
    """`tileops.functional.pack_mla_cache`."""

    def __init__(self) -> None:
        super().__init__(functional.pack_mla_cache)

    def __call__(self, kv: Tensor) -> Any:
        return self._call(kv=kv)
