"""The output tiles of Hopper's products, and a model of their times that chooses among them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tileops_cuda.hopper import BARRIER_BYTES, CONSUMERS, SWIZZLE_BYTES
from tileops_portable.authoring import ceil_div

BLOCK_M = 64 * CONSUMERS
BLOCK_K = 64
_STORE_BYTES = 256
"""How much of each output row passes through shared memory at a time."""
_MAX_STAGES = 12

Tile = tuple[int, int]
TILES: tuple[Tile, ...] = (
    *((64, n) for n in (32, 64, 128, 192)),
    *((128, n) for n in (32, 96, 128, 160, 224, 256)),
    *((192, n) for n in (128, 192)),
)
"""All that `gemm` ever compiles for one dtype, pair of transposes and epilogue."""


def store_widths(block_n: int, itemsize: int) -> tuple[int, int]:
    """The columns of the buffer of whole swizzled panels, and of the one for any that are left."""
    rest = block_n % (SWIZZLE_BYTES // itemsize)
    return min(block_n - rest, _STORE_BYTES // itemsize), rest


def most_stages(shared_bytes: int, block_n: int, block_m: int = BLOCK_M) -> int:
    stored = max(sum(store_widths(block_n, size)) * size for size in (2, 4))
    ring_bytes = shared_bytes - block_m * stored - BARRIER_BYTES
    return min(ring_bytes // (2 * BLOCK_K * (block_m + block_n)), _MAX_STAGES)


class Choice(NamedTuple):
    block_n: int
    slices: int
    block_m: int


def by_speed(
    choices: Iterable[Choice],
    tiles: Callable[[int, int], int],
    sizes: tuple[int, int, int],
    processors: int,
) -> list[Choice]:
    """`tiles(block_m, block_n)` counts the output's, and `sizes` are M, N and K. The constants
    are microseconds, fitted to every choice on 140 shapes on an H200."""
    rows, columns, depth = sizes

    def time(choice: Choice) -> float:
        n, slices, m = choice
        items, k_blocks = tiles(m, n) * slices, ceil_div(ceil_div(depth, BLOCK_K), slices)
        waves, area = ceil_div(items, processors), m * n / (128 * 256)
        # A block of K waits for the tensor cores, for the L2 that all share, or for its barriers.
        loading = (m + n) / 384 * (0.032 + 0.303 * items / (waves * processors))
        step = _longest(0.647 * area, loading, 0.141)
        work = waves * (k_blocks * step + 0.89 * area + 0.309)
        padding = 0.017 * k_blocks * (-rows % m) / 64  # TMA is slower past a tensor's end.
        adding_up = (slices > 1) * (2.03 + 1.72e-6 * slices * rows * columns)
        return _longest(work, (rows + columns) * depth / 2e6) + padding + adding_up

    return sorted(choices, key=time)


def _longest(*times: float) -> float:
    """Of things that overlap, though never perfectly."""
    return sum(time**4 for time in times) ** 0.25
