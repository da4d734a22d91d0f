"""How an `[N, K]` matrix of 4-bit codes and its groups lie in memory.

`codes` is int32 `[N / 16, 2 K]`, with N padded to 16 and K to 64. Each run of 128 words holds 16
rows by 64 columns, so that 16 bytes are one thread's share of four tensor-core operands. With
`row = 8 r + g` and `column = 16 w + 8 c + 2 t + e`, a code is nibble `4 e + 2 c + r` of word
`16 g + 4 t + w`.

`scales` is int32 `[groups, N]`, with N padded alike: the bits of a float32 scale, whose lowest
four hold the zero point instead. Being integers, neither tensor changes when a model is cast.

With an `order`, the stored column `j` is the matrix's column `order[j]`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tileops_core.checks import INDICES, check_count, check_dtype, check_shape

VERSION = 2
"""State dicts record it. Version 1 is packed alike, but has an `order` only if it is shuffled."""
TILE_ROWS = 16
TILE_COLUMNS = 64
TILE_WORDS = TILE_ROWS * TILE_COLUMNS // 8
GROUP_STEP = 16
"""One tensor-core product spans this many columns, which must share a scale."""


def packed_shapes(n: int, k: int, group_size: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of `codes` and of `scales`."""
    row_tiles = (n + TILE_ROWS - 1) // TILE_ROWS
    words = (k + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_WORDS
    return (row_tiles, words), ((k + group_size - 1) // group_size, row_tiles * TILE_ROWS)


def check_group_size(group_size: int, k: int) -> None:
    check_count("group_size", group_size, 1)
    if group_size % GROUP_STEP and group_size < k:
        raise ValueError(
            f"group_size must be a multiple of {GROUP_STEP} or cover all {k} columns, "
            f"got {group_size}"
        )


def check_packed(
    codes: Tensor, scales: Tensor, order: Tensor | None, n: int, k: int, group_size: int
) -> None:
    check_count("n", n)
    check_count("k", k)
    check_group_size(group_size, k)
    codes_shape, scales_shape = packed_shapes(n, k, group_size)
    check_dtype("codes", codes, [torch.int32])
    check_shape("codes", codes, codes_shape, "N / 16 and 2 K, padded to whole tiles")
    check_dtype("scales", scales, [torch.int32])
    check_shape("scales", scales, scales_shape, "K / group_size, and N padded to 16")
    if order is not None:
        check_dtype("order", order, INDICES)
        check_shape("order", order, (k,), "K")


def nibbles(words: Tensor) -> Tensor:
    """uint8 `[..., 8]`, the lowest first."""
    return torch.stack([((words >> shift) & 15).to(torch.uint8) for shift in range(0, 32, 4)], -1)


def pack_codes(values: Tensor) -> Tensor:
    """From uint8 `[N, K]` in `0..15`."""
    values = pad(values, (0, -values.shape[1] % TILE_COLUMNS, 0, -values.shape[0] % TILE_ROWS))
    down, across = values.shape[0] // TILE_ROWS, values.shape[1] // TILE_COLUMNS
    # [down, r, g, across, w, c, t, e] to [down, across, g, t, w, e, c, r].
    tiles = values.reshape(down, 2, 8, across, 4, 2, 4, 2).permute(0, 3, 2, 6, 4, 7, 5, 1)
    tiles = tiles.reshape(down, across * TILE_WORDS, 8)
    words = tiles[..., 0].int()
    for place in range(1, 8):
        words |= tiles[..., place].int() << 4 * place
    return words.contiguous()


def unpack_codes(codes: Tensor, n: int, k: int) -> Tensor:
    down, across = codes.shape[0], codes.shape[1] // TILE_WORDS
    tiles = nibbles(codes).reshape(down, across, 8, 4, 4, 2, 2, 2).permute(0, 7, 2, 1, 4, 6, 3, 5)
    return tiles.reshape(down * TILE_ROWS, across * TILE_COLUMNS)[:n, :k]


def storable(scales: Tensor) -> Tensor:
    """The nearest float32 that leaves room for a zero point. 16-bit scales do not change."""
    rounded = (scales.float().view(torch.int32) + 8) & -16
    # A GPU's NaN has every bit of its mantissa set, and would round up to -0.
    return rounded.masked_fill(scales.isnan(), 0x7FC00000).view(torch.float32)


def pack_scales(scales: Tensor, zeros: Tensor) -> Tensor:
    """From floats and integers in `0..15`, both `[groups, N]`."""
    words = storable(scales).view(torch.int32) | zeros.int()
    return pad(words, (0, -words.shape[1] % TILE_ROWS)).contiguous()


def dequantize(
    codes: Tensor,
    scales: Tensor,
    order: Tensor | None,
    n: int,
    k: int,
    group_size: int,
    dtype: torch.dtype,
) -> Tensor:
    """`(code - zero) * scale` as `[N, K]`, rounded once."""
    wide = torch.promote_types(dtype, torch.float32)
    group = torch.arange(k, device=codes.device) // group_size
    zero = (scales[:, :n] & 15).T.to(torch.int8)[:, group]
    scale = (scales[:, :n] & -16).view(torch.float32).T.to(wide)[:, group]
    stored = ((unpack_codes(codes, n, k).to(torch.int8) - zero) * scale).to(dtype)
    return (stored if order is None else stored[:, order.argsort()]).contiguous()
