"""Mixtures of experts."""

from typing import Any

from torch import Tensor

from tileops.functional._op import _Op
from tileops_core.dispatch import OPERATORS

_MOE_ROUTE = OPERATORS["moe_route"]
_MOE = OPERATORS["moe"]


def moe_route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """Choose each token's `k` experts, scoring in float32. Differentiable in `logits`.

    Args:
        logits: `[T, E]`.
        scoring: `"softmax"` or `"sigmoid"`.
        renormalize: divide the chosen scores by their sum.
        scale: multiplies the weights, after renormalising.
        bias: `[E]`, added to the scores for the choice alone.
        groups, top_groups: choose only from the best `top_groups` of `groups` equal runs of
            experts. A group scores the sum of its best two, as in DeepSeek-V3.

    Returns:
        int32 `ids` and float32 `weights`, each `[T, k]`, the best expert first. A tie goes to the
        lower id.
    """
    weights, ids = _MOE_ROUTE((logits, bias), (k, scoring, renormalize, scale, groups, top_groups))
    return ids, weights


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    w_scales: tuple[Tensor, Tensor] | None = None,
    pow2_scale: bool = False,
) -> Tensor:
    """The weighted sum of each token's experts, which are gated MLPs. Differentiable unless FP8.

    It reads no value on the host, and gives the same bits on every run.

    Args:
        x: `[T, H]`, as is the result.
        w_gate_up: `[E, 2I, H]`, with the gate first.
        w_down: `[E, H, I]`.
        ids: `[T, k]`. An id of -1 or `E` is skipped, and a repeated one counts each time.
        weights: `[T, k]`, in `x`'s dtype or float32. They need not sum to 1.
        activation: `"relu"`, `"silu"`, `"gelu"` or `"gelu_tanh"`.
        w_scales: for `float8_e4m3fn` experts, the float32 scales of `w_gate_up`'s and of
            `w_down`'s 128 x 128 blocks. Activations are then quantised in blocks of 1 x 128.
        pow2_scale: round those activations' scales up to powers of two.
    """
    tensors = (x, w_gate_up, w_down, ids, weights, *_scale_pair(w_scales))
    return _MOE(tensors, (activation, pow2_scale))[0]


def _scale_pair(w_scales: tuple[Tensor, Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
    if w_scales is None:
        return None, None
    if not isinstance(w_scales, tuple | list) or len(w_scales) != 2:
        got = len(w_scales) if isinstance(w_scales, tuple | list) else type(w_scales).__name__
        raise TypeError(f"w_scales must be 2 tensors, w_gate_up's and w_down's scales, got {got}")
    return w_scales[0], w_scales[1]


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
            moe_route,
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
    """`tileops.functional.moe` with its options bound.

    Its roofline counts every id, and as many experts as the ids could name.
    """

    def __init__(self, *, activation: str = "silu", pow2_scale: bool = False) -> None:
        super().__init__(moe, activation=activation, pow2_scale=pow2_scale)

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
