"""Normalisation layers."""

import torch
from torch import Tensor, nn

from tileops.functional import layer_norm, rms_norm


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, with its arguments and state dict, on `rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        dims = _normalized_dims(x, self.normalized_shape)
        eps = self.eps
        if eps is None:  # PyTorch's default: the epsilon of the type that it computes in.
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        if dims == 1:
            return rms_norm(x, self.weight, eps)
        return rms_norm(x.flatten(-dims), _flat(self.weight), eps).view(x.shape)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, with its arguments and state dict, on `layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        dims = _normalized_dims(input, self.normalized_shape)
        if dims == 1:
            return layer_norm(input, self.weight, self.bias, self.eps)
        out = layer_norm(input.flatten(-dims), _flat(self.weight), _flat(self.bias), self.eps)
        return out.view(input.shape)


def _normalized_dims(x: Tensor, shape: tuple[int, ...]) -> int:
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"x's shape must end in {list(shape)}, got {list(x.shape)}")
    return len(shape)


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()
