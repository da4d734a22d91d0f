"""Normalisation layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tileops.functional import layer_norm, rms_norm
from tileops.layers._plain import has_own_ops
from tileops.layers._sizes import check_tensor


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, with its arguments and state dict, on `rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        dims = _normalized_dims(x, self.normalized_shape)
        weight, eps = self.weight, self.eps
        if has_own_ops(weight):
            return F.rms_norm(x, self.normalized_shape, weight, eps)
        if eps is None:  # PyTorch's default: the epsilon of the type that it computes in.
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        if dims == 1:
            return rms_norm(x, weight, eps)
        return rms_norm(x.flatten(-dims), _flat(weight), eps).view(x.shape)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, with its arguments and state dict, on `layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        dims = _normalized_dims(input, self.normalized_shape)
        weight, bias = self.weight, self.bias
        if has_own_ops(weight) or has_own_ops(bias):
            return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        if dims == 1:
            return layer_norm(input, weight, bias, self.eps)
        out = layer_norm(input.flatten(-dims), _flat(weight), _flat(bias), self.eps)
        return out.view(input.shape)


def _normalized_dims(x: Tensor, shape: tuple[int, ...]) -> int:
    check_tensor("x", x)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"x's shape must end in {list(shape)}, got {list(x.shape)}")
    return len(shape)


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()
