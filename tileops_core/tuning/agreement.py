"""Whether two configurations gave the same result, up to rounding."""

from collections.abc import Iterator

import torch
from torch import Tensor

# Results are compared in float32 a piece at a time, since one may fill much of the device.
_PIECE = 1 << 24
# float32 sums taken in another order differ by several units.
_WIDE_ROUNDINGS = 32


def rounding_of(*dtypes: torch.dtype) -> float:
    """The coarsest relative rounding among those that are half precision or wider."""
    floats = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
    units = (torch.finfo(d).eps * (1 if d.itemsize == 2 else _WIDE_ROUNDINGS) for d in floats)
    return max(units, default=0.0)


def is_telling(result: Tensor) -> bool:
    """A result of nothing but zeros and NaN, as from a dummy call, would hide a wrong kernel."""
    return any(piece.nan_to_num(0, 0, 0).any() for piece in _pieces(result))


def agree(found: Tensor, right: Tensor, rounding: float) -> bool:
    """Within two roundings at the worst place, and one on average. Integers and FP8 are equal."""
    if not right.is_floating_point() or right.element_size() == 1:
        return torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (found, right)))
    sizes = []
    for ours, theirs in zip(_pieces(found), _pieces(right), strict=True):
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        error = (ours - theirs).abs().where(~same, 0)
        both = torch.stack([error, theirs.abs().nan_to_num(0, 0)])
        sizes.append(torch.stack([both.amax(1), both.mean(1) * (len(ours) / right.numel())]))
    largest, mean = torch.stack(sizes, -1)
    (worst, peak), (usual, size) = largest.amax(1).tolist(), mean.sum(1).tolist()
    return bool(worst <= 2 * rounding * peak and usual <= rounding * size)


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    wide = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return (piece.to(wide) for piece in tensor.reshape(-1).split(_PIECE))
