"""The host's side of `programs/shares.py`: how many workers to start, and their scratch."""

from collections.abc import Sequence

import torch

from tileops.backend import Steps, View
from tileops_portable.attention.variant import LSE_COLUMNS
from tileops_portable.authoring import ceil_div, round_up

# The blocks of a whole batch are counted in int32.
_MAX_KEYS = 2**35
_MAX_SEQUENCES = 2**26
# Bytes. Rows that start within a sector of the cache are written far more slowly.
_SECTOR = 32


def too_many_keys(sequences: int, keys: int) -> str | None:
    if sequences * keys > _MAX_KEYS or sequences > _MAX_SEQUENCES:
        return f"it takes up to {_MAX_KEYS} keys in {_MAX_SEQUENCES} sequences"
    return None


def count_workers(sequences: int, blocks: int, most: int, merge_cost: int) -> int:
    """For sequences of up to so many blocks. Fewer than `most` may put the cuts on the ends of
    equal sequences, which is worth `merge_cost` more blocks for each worker."""
    total = sequences * blocks
    most = max(1, min(most, total))
    least = max(ceil_div(total, total // most + merge_cost), ceil_div(3 * most, 4))
    counts = range(most, least - 1, -1)
    return next((n for n in counts if n % sequences == 0 or sequences % n == 0), most)


def share_scratch(
    step: Steps, workers: int, out: Sequence[int], dtype: torch.dtype = torch.float32
) -> dict[str, View]:
    """For an output of that shape, with its width padded."""
    sequences, queries, heads, width = out
    padded = (2 * workers, queries, heads, round_up(width + LSE_COLUMNS, _SECTOR // dtype.itemsize))
    return {
        "partials": step.scratch("partials", padded, dtype)[..., : width + LSE_COLUMNS],
        "directory": step.scratch("directory", (sequences, 2), torch.int32),
    }
