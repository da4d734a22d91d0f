"""Operators over rows and elements."""

from torch import Tensor

from tileops_core.dispatch import OPERATORS

_RMS_NORM = OPERATORS["rms_norm"]


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    """Normalise the last dimension by its root mean square, in float32. Differentiable.

    Args:
        weight: one factor for each column, in `x`'s dtype or float32.
        weight_offset: added to `weight`, if there is one; Gemma's is 1.
    """
    return _RMS_NORM((x, weight), (eps, weight_offset))[0]
