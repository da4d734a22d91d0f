"""What happens to `q·k` before the softmax: FP8's scales, the soft cap and the bias."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import tilelang.language as T

from tileops_portable.attention.programs.softmax import Scales, apply_softcap
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.authoring import LOG2_E
from tileops_portable.language import Buffer, Expr, optional, strided

_HIDDEN = -T.infinity("float32")


def bias_tensor(variant: AttentionVariant) -> Buffer:
    """`[batch, head, query, key]`, of size 1 where it broadcasts."""
    return strided("bias", (None,) * 4, variant.bias) if variant.bias else optional(1, None)


def scale_tensors(variant: AttentionVariant) -> list[Buffer]:
    """The types of `q_scale`, `k_scale` and `v_scale`: `[sequence, key head]`, which broadcast."""
    return [
        strided(f"{name}_scale", (None, None), "float32")
        if name in variant.scaled
        else optional(1, None)
        for name in "qkv"
    ]


def broadcast(tensor: Buffer, *index: Expr) -> Expr:
    """Staying inside the tensor both repeats a dimension of size 1 and spares a bounds check."""
    pairs = zip(index, tensor.shape, strict=True)
    return tensor[tuple(T.max(T.min(at, size - 1), 0) for at, size in pairs)]


def with_bias(product: Expr, scales: Scales, bias: Expr) -> Expr:
    """The score in natural units: in base 2, the least float32 bias would overflow."""
    score = product * (scales[0] / LOG2_E)
    if bias.dtype == "uint8":
        return T.if_then_else(bias != 0, score, _HIDDEN)
    return score + T.cast(bias, "float32")


@dataclass(frozen=True)
class Scoring:
    """For one sequence and one key head."""

    variant: AttentionVariant
    scales: Scales
    sign: Expr
    """Of the product of `q`'s and `k`'s scales, whose size is in `scales`. None without them."""
    v_scale: Expr

    @property
    def exponent(self) -> Expr:
        """What multiplies a finished score in the softmax. It is positive."""
        return T.float32(LOG2_E) if self.variant.biased else self.scales[0]

    @property
    def late_sign(self) -> Expr:
        """The sign, if it may wait until the scores are finished: a cap keeps it, a bias not."""
        return None if self.variant.biased else self.sign

    def unsigned(self) -> "Scoring":
        """For a softmax that applies `late_sign` itself."""
        return self if self.variant.biased else replace(self, sign=None)


@T.macro
def read_scoring(
    variant: AttentionVariant,
    scales: Scales,
    tensors: tuple[Buffer, ...],
    sequence: Expr,
    kv_head: Expr,
) -> Scoring:
    q, k, v = T.meta_var(
        [
            broadcast(tensor, sequence, kv_head) if name in variant.scaled else T.float32(1)
            for name, tensor in zip("qkv", tensors, strict=True)
        ]
    )
    result = Scoring(variant, scales, None, v)
    if "q" in variant.scaled or "k" in variant.scaled:
        product = q * k
        size = T.if_then_else(T.abs(product) > 0, T.abs(product), T.float32(1))
        sign = product / size
        both = (scales[0], scales[1] * size) if variant.softcap else (scales[0] * size, scales[1])
        result = Scoring(variant, both, sign, v)
    return result


@T.macro
def finish_scores(
    scoring: Scoring, scores: Buffer, bias: Callable[[Expr, Expr], Expr] | None
) -> None:
    """`bias(i, j)` is that of `scores[i, j]`."""
    if scoring.sign is not None:
        if T.Not(scoring.sign > 0):  # Rare: the softmax can fold in only a positive scale.
            for i, j in T.Parallel(*scores.shape):
                scores[i, j] *= scoring.sign
    apply_softcap(scoring.variant, scores, scoring.scales)
    if bias is not None and scoring.variant.biased:
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = with_bias(scores[i, j], scoring.scales, bias(i, j))
