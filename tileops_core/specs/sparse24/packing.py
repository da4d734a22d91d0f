"""How a 2:4 matrix `[N, K]` is stored: as the two tensors that NVIDIA's sparse products read.

`values [N, K/2]` holds two elements of every group of four, in order. Each has a 2-bit place in
its group, and the eight places of 16 columns fill an int16, the first in the lowest bits.

`positions` has one row for every 16 of the matrix. There, the int16 of row `8·h + r` and of
columns `64·b + 16·c` onward is number `64·b + 8·r + 2·c + h`, so that each thread of a warp finds
its part in one 32-bit word. The padding has places 0 and 1.
"""

import torch
from torch import Tensor

_ROWS = 16
_COLUMNS = 128


def positions_shape(n: int, k: int) -> tuple[int, int]:
    return (n + _ROWS - 1) // _ROWS, (k + _COLUMNS - 1) // _COLUMNS * _COLUMNS


def compress(dense: Tensor) -> tuple[Tensor, Tensor]:
    """`values` and `positions` of a matrix with at most two non-zeros in every group."""
    n, k = dense.shape
    groups = dense.unflatten(1, (k // 4, 4))
    used = (groups != 0).unbind(2)
    # A group with fewer than two non-zeros keeps zeros instead, in places that still ascend.
    second = torch.maximum(used[3].byte() * 3, used[2].byte() + 1)
    first = (used[1] & ~used[0] & (second > 1)).byte() + (used[2] & used[3]).byte() * 2
    values = groups.gather(2, torch.stack([first, second], 2).long()).flatten(1)

    rows, columns = positions_shape(n, k)
    codes = dense.new_full((rows * _ROWS, columns // 4), 0b0100, dtype=torch.int16)
    codes[:n, : k // 4] = first + 4 * second
    words = codes[:, 0::4] | codes[:, 1::4] << 4 | codes[:, 2::4] << 8 | codes[:, 3::4] << 12
    return values, words.view(rows, 2, 8, columns // 64, 4).permute(0, 3, 2, 4, 1).flatten(1)


def expand(values: Tensor, positions: Tensor) -> Tensor:
    """The matrix that `compress` was given."""
    (n, kept), (rows, columns) = values.shape, positions.shape
    words = positions.reshape(rows, columns // 64, 8, 4, 2).permute(0, 4, 2, 1, 3)
    shifts = torch.arange(0, 16, 2, dtype=torch.int16, device=positions.device)
    places = (words[..., None] >> shifts & 3).reshape(rows * _ROWS, columns // 2)[:n, :kept]
    group_starts = torch.arange(kept, device=values.device) // 2 * 4
    return values.new_zeros(n, 2 * kept).scatter(1, group_starts + places, values)
