"""Normalisation layers."""

import torch
from torch import Tensor, nn

from tileops.functional import rms_norm


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, with its arguments and state dict, on `rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        dims = len(self.normalized_shape)
        if x.shape[-dims:] != self.normalized_shape:
            raise ValueError(
                f"x's shape must end in {list(self.normalized_shape)}, got {list(x.shape)}"
            )
        eps = self.eps
        if eps is None:  # PyTorch's default: the epsilon of the type that it computes in.
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        if dims == 1:
            return rms_norm(x, self.weight, eps)
        weight = None if self.weight is None else self.weight.flatten()
        return rms_norm(x.flatten(-dims), weight, eps).view(x.shape)
