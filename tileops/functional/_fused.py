"""The ops that save layers and patched models launches and memory, as their specs describe."""

from torch import Tensor

from tileops_core.dispatch import OPERATORS

_JOINED_GEMM = OPERATORS["joined_gemm"]
_GATED_GEMM = OPERATORS["gated_gemm"]
_GATED_MLP = OPERATORS["gated_mlp"]
_LOW_RANK_GEMM = OPERATORS["low_rank_gemm"]
_ROPE_QK = OPERATORS["rope_qk"]
_WRITE_ROTATED = OPERATORS["write_rotated_"]


def joined_gemm(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    b2: Tensor,
    bias0: Tensor | None,
    bias1: Tensor | None,
    bias2: Tensor | None,
) -> tuple[Tensor, ...]:
    return _JOINED_GEMM((a, b0, b1, b2, bias0, bias1, bias2), ())


def gated_gemm(a: Tensor, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _GATED_GEMM((a, gate, up), (activation,))[0]


def gated_mlp(
    a: Tensor, gate: Tensor, up: Tensor, down: Tensor, residual: Tensor | None, activation: str
) -> Tensor:
    return _GATED_MLP((a, gate, up, down, residual), (activation,))[0]


def low_rank_gemm(
    a: Tensor,
    b: Tensor,
    down: Tensor,
    up: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    dropped: Tensor | None,
    scale: float,
) -> Tensor:
    return _LOW_RANK_GEMM((a, b, down, up, bias, residual, dropped), (scale,))[0]


def rope_qk(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    *,
    whole: bool = False,
) -> tuple[Tensor, ...]:
    return _ROPE_QK((q, k, cos, sin, q_weight, k_weight), (eps, weight_offset, whole, False))


def write_rotated_(
    keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor, cos: Tensor, sin: Tensor
) -> None:
    _WRITE_ROTATED((keys, values, k, v, slots, cos, sin), ())
