"""Mixtures of experts."""

from typing import Any

from torch import Size, Tensor

from tileops._arguments import expert_arguments
from tileops.functional._op import _Op
from tileops.quant import Int4Experts, MXFP4Weight
from tileops_core.dispatch import OPERATORS

_MOE_ROUTE = OPERATORS["moe_route"]
_MOE = OPERATORS["moe"]
_STACKS = ("w_gate_up", "w_down", "gate_up_scale", "down_scale", "group_sizes")

Stack = Tensor | MXFP4Weight | Int4Experts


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
    w_gate_up: Stack,
    w_down: Stack,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "silu",
    w_scales: tuple[Tensor, Tensor] | None = None,
    pow2_scale: bool = False,
    gated: bool = True,
    interleaved: bool = False,
    limit: float | None = None,
    slope: float = 1.0,
    offset: float = 0.0,
) -> Tensor:
    """The weighted sum of each token's experts, which are MLPs. Differentiable unless FP8.

    Between its two products an expert computes
    `activation(min(gate, limit)) * (clamp(up, -limit, limit) + offset)`. gpt-oss's have
    `interleaved=True, limit=7, slope=1.702, offset=1`. It reads no value on the host, and gives the
    same bits on every run.

    Args:
        x: `[T, H]`, as is the result.
        w_gate_up: `[E, 2I, H]`, with the gate first.
        w_down: `[E, H, I]`. Both may be a `tileops.quant.MXFP4Weight`, or both `Int4Experts`. Those
            are frozen, and only the backward pass expands them, 1 GiB at a time.
        ids: `[T, k]`. An id of -1 or `E` is skipped, and a repeated one counts each time.
        weights: `[T, k]`, in `x`'s dtype or float32. They need not sum to 1.
        gate_up_bias, down_bias: `[E, 2I]` and `[E, H]`. The second is added before `weights`.
        activation: `"relu"`, `"silu"`, `"gelu"` or `"gelu_tanh"`; with no gate also `"relu2"`, the
            square of ReLU.
        w_scales: for `float8_e4m3fn` experts, the float32 scales of `w_gate_up`'s and of
            `w_down`'s 128 x 128 blocks. Activations are then quantised in blocks of 1 x 128.
        pow2_scale: round those activations' scales up to powers of two.
        gated: if False there is no `up`, and `w_gate_up` is `[E, I, H]`.
        interleaved: the gate is the even rows of `w_gate_up`.
        limit: positive, or None for no clamp.
        slope: positive. SiLU becomes `g * sigmoid(slope * g)`.
    """
    stacks: Any = (w_gate_up, w_down, *_scale_pair(w_scales), None)
    if not (isinstance(w_gate_up, Tensor) and isinstance(w_down, Tensor)):
        found = expert_arguments(dict(zip(_STACKS, stacks, strict=True)))
        _check_shapes(w_gate_up.shape, w_down.shape, gated)
        stacks = [found[name] for name in _STACKS]
    tensors = (x, *stacks[:2], ids, weights, *stacks[2:4], gate_up_bias, down_bias)
    gate = (gated, interleaved, limit, slope, offset)
    return _MOE(tensors, (activation, pow2_scale, *gate, stacks[4]))[0]


def _check_shapes(first: Size, second: Size, gated: bool) -> None:
    """Packing pads them, so the spec cannot."""
    if len(second) != 3 or first != (second[0], (2 if gated else 1) * second[2], second[1]):
        raise ValueError(
            f"w_gate_up and w_down must be [E, {'2I' if gated else 'I'}, H] and [E, H, I], "
            f"got shapes {list(first)} and {list(second)}"
        )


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

    def __init__(
        self,
        *,
        activation: str = "silu",
        pow2_scale: bool = False,
        gated: bool = True,
        interleaved: bool = False,
        limit: float | None = None,
        slope: float = 1.0,
        offset: float = 0.0,
    ) -> None:
        gate = {"gated": gated, "interleaved": interleaved}
        numbers = {"limit": limit, "slope": slope, "offset": offset}
        super().__init__(moe, activation=activation, pow2_scale=pow2_scale, **gate, **numbers)

    def __call__(
        self,
        x: Tensor,
        w_gate_up: Stack,
        w_down: Stack,
        ids: Tensor,
        weights: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        w_scales: tuple[Tensor, Tensor] | None = None,
    ) -> Any:
        stacks = {"w_gate_up": w_gate_up, "w_down": w_down, "w_scales": w_scales}
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return self._call(x=x, **stacks, ids=ids, weights=weights, **biases)
