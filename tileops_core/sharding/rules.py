"""Along which dimensions each op can be split between ranks.

A rule labels the last dimensions of the op's inputs and outputs, as `einsum` does. The work may be
split along any label. `None` marks a dimension that must stay whole, and a tensor that is not named
stays whole. An input's dimension of size 1 broadcasts, and a label that the outputs lack is summed.
The backward pass needs no rule, because it runs on the forward's shards.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

Label = str | int
Labels = Mapping[str, tuple[Label | None, ...]]

HEAD = "head"
"""Split only into equal parts, which keeps each key head with its query heads."""

MAY_BE_PLAIN = frozenset(
    ("cos", "sin", "q_len", "kv_start", "kv_len", "block_table", "cu_seqlens_q", "cu_seqlens_k")
)
"""Descriptions of the batch, which every rank builds alike, and so need not be DTensors."""


def _gemm(a: Tensor, trans_a: bool, trans_b: bool, activation: str | None, **_: Any) -> Labels:
    batch = range(a.dim() - 2)
    k = "k" if activation is None else None  # An activation needs the finished sum.
    return {
        "a": (*batch, k, "m") if trans_a else (*batch, "m", k),
        "b": (*batch, "n", k) if trans_b else (*batch, k, "n"),
        "bias": ("n",),
        "out": (*batch, "m", "n"),
    }


def _attention(
    q_len: Tensor | None, block_table: Tensor | None, causal: bool, window: object, **_: Any
) -> Labels:
    # A shard of the queries does not know their positions.
    query = "query" if not causal and window is None and q_len is None else None
    keys = ("batch" if block_table is None else None, None, HEAD, None)
    return {
        **dict.fromkeys(("q", "out"), ("batch", query, HEAD, None)),
        **dict.fromkeys(("k", "v"), keys),
        **dict.fromkeys(("q_len", "kv_start", "kv_len"), ("batch",)),
        "sinks": (HEAD,),
        "block_table": ("batch", None),
        "lse": ("batch", HEAD, query),
    }


def _attention_varlen(**_: Any) -> Labels:
    return {**dict.fromkeys(("q", "k", "v", "out", "lse"), (HEAD, None)), "sinks": (HEAD,)}


def _merge_attention(**_: Any) -> Labels:
    return {
        **dict.fromkeys(("out_a", "out_b", "out"), ("batch", "query", HEAD, None)),
        **dict.fromkeys(("lse_a", "lse_b", "lse"), ("batch", HEAD, "query")),
    }


def _norm(x: Tensor, **_: Any) -> Labels:
    return dict.fromkeys(("x", "residual", "out", "total"), (*range(x.dim() - 1), None))


def _softmax(x: Tensor, dim: int, **_: Any) -> Labels:
    axes = tuple(None if axis == dim % x.dim() else axis for axis in range(x.dim()))
    return {"x": axes, "out": axes}


def _rope(x: Tensor, **_: Any) -> Labels:
    tokens = range(x.dim() - 2)
    return {
        **dict.fromkeys(("x", "out"), (*tokens, HEAD, None)),
        **dict.fromkeys(("cos", "sin"), (*tokens, None)),
    }


def _elementwise(**arguments: Any) -> Labels:
    dims = {name: x.dim() for name, x in arguments.items() if isinstance(x, Tensor)}
    return dict.fromkeys((*dims, "out"), tuple(range(max(dims.values()))))


RULES: Mapping[str, Callable[..., Labels]] = {
    "gemm": _gemm,
    "attention": _attention,
    "attention_varlen": _attention_varlen,
    "merge_attention": _merge_attention,
    "rope": _rope,
    **dict.fromkeys(("rms_norm", "add_rms_norm", "layer_norm"), _norm),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("gated_activation", "activation", "add", "mul"), _elementwise),
}
