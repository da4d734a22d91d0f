"""Run several linear layers, or one and an addition, as one op wherever that is exact."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tileops.functional import gemm
from tileops.functional._fused import gated_gemm, gated_mlp, joined_gemm
from tileops.layers._linear import Linear
from tileops.layers._plain import forwards_of, is_plain, is_plain_tensor
from tileops_core.torch_private import any_autocast_enabled

Call = Callable[..., Any]
"""`call(function, *args, **options)` runs an op. It may give None instead."""

_LINEAR = forwards_of(Linear)


def is_rows(x: Any) -> bool:
    return is_plain_tensor(x) and x.dim() > 1


def can_add(residual: Any, x: Tensor, weight: Tensor) -> bool:
    """Whether `x @ weight.T + residual` broadcasts nothing, and has `residual`'s dtype."""
    if not is_plain_tensor(residual) or residual.shape != (*x.shape[:-1], weight.shape[0]):
        return False
    if residual.dtype is torch.float32:
        return x.dtype is not torch.float64
    return residual.dtype is x.dtype and not any_autocast_enabled()


def run_mlp(
    call: Call, x: Tensor, weights: Sequence[Tensor], residual: Tensor | None, activation: str
) -> Tensor | None:
    """`weights` are the gate's, the up projection's and the down projection's."""
    gate, up, down = weights
    if residual is not None and not can_add(residual, x, down):
        out = run_mlp(call, x, weights, None, activation)
        return None if out is None else residual + out
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *weights)):
        return call(gated_mlp, x, gate, up, down, residual, activation)
    gated = call(gated_gemm, x, gate, up, activation)
    return None if gated is None else call(gemm, gated, down, residual=residual)


def mlp(
    x: Tensor, layers: Sequence[nn.Module], residual: Tensor | None, activation: str
) -> Tensor | None:
    """None if the layers must be called one by one."""
    if not (is_rows(x) and all(is_plain(each, _LINEAR) and each.bias is None for each in layers)):
        return None
    return run_mlp(_directly, x, [_weight_of(each) for each in layers], residual, activation)


def project(x: Tensor, layers: Sequence[nn.Module]) -> Sequence[Tensor]:
    """Each of three layers' results."""
    if is_rows(x) and all(is_plain(each, _LINEAR) for each in layers):
        biases: list[Any] = [each.bias for each in layers]
        return joined_gemm(x, *map(_weight_of, layers), *biases)
    return [each(x) for each in layers]


def project_and_add(layer: nn.Module, x: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return layer(x)
    if is_rows(x) and is_plain(layer, _LINEAR) and can_add(residual, x, _weight_of(layer)):
        return gemm(x, _weight_of(layer), layer.bias, residual=residual)  # type: ignore[arg-type]
    return residual + layer(x)


def _weight_of(layer: Any) -> Tensor:
    return layer.weight


def _directly(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return function(*args, **options)
