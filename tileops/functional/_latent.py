"""DeepSeek's multi-head latent attention (MLA) and sparse attention (DSA)."""

from typing import Any

from torch import Tensor

from tileops.functional._op import _Op
from tileops_core.dispatch import OPERATORS

_MLA_DECODE = OPERATORS["mla_decode"]
_INDEX_SCORES = OPERATORS["index_scores"]
_TOPK_INDICES = OPERATORS["topk_indices"]
_SPARSE_MLA = OPERATORS["sparse_mla"]
_PACK_MLA_CACHE = OPERATORS["pack_mla_cache"]


def mla_decode(
    q: Tensor,
    cache: Tensor,
    kv_len: Tensor,
    block_table: Tensor | None = None,
    *,
    scale: float,
    v_dim: int = 512,
    causal: bool = True,
    return_lse: bool = False,
) -> Any:
    """Attention of a few new tokens over a latent cache that all heads share. Not differentiable.

    A row of the cache is the key, and its first `v_dim` channels are the value. Query `i` stands
    at `p = kv_len[b] - Sq + i`. A query with no key gives 0 and an `lse` of -inf.

    Args:
        q: `[B, Sq, H, W]`. `W` and `v_dim` are multiples of 8; DeepSeek's are 576 and 512. Kernels
            take up to those, with `Sq` up to 16 and `H` up to 128.
        cache: `[B, Sk, W]`, which already holds the new tokens.
        kv_len: `[B]`, int32 or int64, new tokens included.
        block_table: `[B, max_pages]`, each sequence's pages in order. `cache` is then
            `[pages, page, W]`. Unused entries may hold anything.
        scale: multiplies `q·k`. It comes from the model's head size, and not from `W`.
        causal: keep the keys `j <= p`.
        return_lse: also return the float32 log-sum-exp of the scores, `[B, H, Sq]`.

    Returns:
        `out [B, Sq, H, v_dim]`, or `(out, lse)`.
    """
    outputs = _MLA_DECODE((q, cache, kv_len, block_table), (scale, v_dim, causal))
    return outputs if return_lse else outputs[0]


def index_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    start: Tensor,
    end: Tensor,
    *,
    k_scale: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    """The lightning indexer's float32 scores, `[T, S]`. Not differentiable.

    A score is `k_scale[s] * Σ_h weights[t, h] * relu(q[t, h] · k[s])` for
    `start[t] <= s < end[t]`, and -inf elsewhere.

    Args:
        q: `[T, H, D]`, which may be float8_e4m3fn. `D` is a multiple of 16. Kernels take `D` up to
            256 and `H` up to 128.
        k: `[S, D]`, in `q`'s dtype.
        weights: float32 `[T, H]`. Multiply an FP8 `q`'s scales into them.
        start, end: `[T]`, int32 or int64.
        k_scale: float32 `[S]`.
        block_table: `[T, max_pages]`, the pages of each token's sequence. `k` is then
            `[pages, page, D]`, `k_scale` is `[pages, page]`, and `S` is `max_pages * page`.
    """
    return _INDEX_SCORES((q, k, weights, start, end, k_scale, block_table), ())[0]


def topk_indices(
    scores: Tensor, k: int, *, block_table: Tensor | None = None, page_size: int | None = None
) -> Tensor:
    """The columns of each row's `k` largest scores, exactly, as int32 `[T, k]`.

    They are in ascending order, followed by -1 for each place that is left. A tie goes to the
    lower column. -inf and NaN are never picked.

    Args:
        scores: float32 `[T, S]`. `k` may exceed `S`.
        block_table, page_size: `[T, max_pages]` and the rows of a page. Each column is then
            replaced with its slot, `page_id * page_size + row`.
    """
    return _TOPK_INDICES((scores, block_table), (k, page_size))[0]


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float,
    v_dim: int = 512,
    return_lse: bool = False,
) -> Any:
    """Latent attention of each token over its own list of rows. Differentiable, unless packed.

    A token with no row gives 0 and an `lse` of -inf. The backward kernel adds up `kv`'s gradient
    in an order that varies, so it raises under `torch.use_deterministic_algorithms(True)`.

    Args:
        q: `[T, H, W]`. `W`, `v_dim`, `H` and `scale` are as in `mla_decode`.
        kv: `[S, W]` in `q`'s dtype, or uint8 `[S, 656]` from `pack_mla_cache`. For a paged cache,
            flatten the pages and pass slots as indices.
        indices: `[T, k]`, int32 or int64, in any order. One outside `0..S-1` is ignored, and a
            repeated one counts each time. No causal rule is applied.
        return_lse: also return the float32 log-sum-exp of the scores, `[H, T]`.

    Returns:
        `out [T, H, v_dim]`, or `(out, lse)`.
    """
    outputs = _SPARSE_MLA((q, kv, indices), (scale, v_dim))
    return outputs if return_lse else outputs[0]


def pack_mla_cache(kv: Tensor) -> Tensor:
    """Quantise latent rows `[..., 576]` to uint8 `[..., 656]` for `sparse_mla`.

    The layout is FlashMLA's: 512 e4m3 values, a float32 scale of `max(amax, 1e-4) / 448` for each
    128 of them, and the 64 rotary values in bfloat16.
    """
    return _PACK_MLA_CACHE((kv,), ())[0]


class MLADecodeOp(_Op):
    """`tileops.functional.mla_decode` with its options bound."""

    def __init__(
        self, *, scale: float, v_dim: int = 512, causal: bool = True, return_lse: bool = False
    ) -> None:
        super().__init__(mla_decode, scale=scale, v_dim=v_dim, causal=causal, return_lse=return_lse)

    def __call__(
        self, q: Tensor, cache: Tensor, kv_len: Tensor, block_table: Tensor | None = None
    ) -> Any:
        return self._call(q=q, cache=cache, kv_len=kv_len, block_table=block_table)


class IndexScoresOp(_Op):
    """`tileops.functional.index_scores`."""

    def __init__(self) -> None:
        super().__init__(index_scores)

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
        super().__init__(topk_indices, k=k, page_size=page_size)

    def __call__(self, scores: Tensor, *, block_table: Tensor | None = None) -> Any:
        return self._call(scores=scores, block_table=block_table)


class SparseMLAOp(_Op):
    """`tileops.functional.sparse_mla` with its options bound."""

    def __init__(self, *, scale: float, v_dim: int = 512, return_lse: bool = False) -> None:
        super().__init__(sparse_mla, scale=scale, v_dim=v_dim, return_lse=return_lse)

    def __call__(self, q: Tensor, kv: Tensor, indices: Tensor) -> Any:
        return self._call(q=q, kv=kv, indices=indices)


class PackMLACacheOp(_Op):
    """`tileops.functional.pack_mla_cache`."""

    def __init__(self) -> None:
        super().__init__(pack_mla_cache)

    def __call__(self, kv: Tensor) -> Any:
        return self._call(kv=kv)
