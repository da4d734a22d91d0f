"""A model of a tile's time in `programs/dense_loop.py`, which chooses among the tiles."""

from typing import NamedTuple

from tileops_cuda.matmul.tiles import Choice
from tileops_portable.authoring import ceil_div

NARROW = 96
"""The widest tile of a short program."""


class Costs(NamedTuple):
    """Microseconds, fitted to times on an H200."""

    depth: int
    """The columns of K in one step."""
    sizes: tuple[float, float]
    """The bytes of an element of `a`, and of `b`."""
    multiplying: float
    """For a step of a tile of 128 by 256."""
    power: float
    """The share that is added to that when all processors work, and the clock falls."""
    per_consumer: float
    sharing: float
    """For a step's loads, of 768 bytes for each column of K."""
    crowding: float
    """What is added to that when all processors load."""
    least: float
    tile: float
    storing: float
    splitting: float
    adding: float
    """For a million partial sums."""
    memory: float
    """For 4 MB of operands."""
    pairing: float = 4
    """A cluster starts later, and saves power, which pays in a long call."""
    third: float = 0
    """The share that is added with a third consumer, which leaves the ring fewer slots."""
    joining: float = 0
    """For adding up two halves of K within a cluster."""
    fetching: float = 0
    """For the longer program of a tile that is not narrow."""
    uneven: float = 0
    """For a tile whose width is not a multiple of 64."""

    def time(
        self, choice: Choice, tiles: int, shape: tuple[int, int, int], processors: int
    ) -> float:
        """Less the launch's own. `shape` is M, N and K."""
        (m, n, k), (a_size, b_size) = shape, self.sizes
        parts = 2 if choice.halves else choice.slices
        items = tiles * parts
        waves, area = ceil_div(items, processors), choice.block_m * choice.block_n / (128 * 256)
        busy = items / (waves * processors)
        loaded = (min(choice.block_m, m) * a_size + choice.block_n * b_size) / 768
        step = _longest(
            self.multiplying * area * (1 + self.power * busy)
            + self.per_consumer * choice.sides[0] / 128,
            loaded * (self.sharing + self.crowding * busy),
            self.least,
        )
        steps = ceil_div(ceil_div(k, self.depth), parts)
        finishing = self.tile + self.storing * area + self.uneven * (choice.sides[1] % 64 > 0)
        work = waves * (steps * step + finishing) * (1 + self.third * (choice.sides[0] > 128))
        time = _longest(work, self.memory * (m * a_size + n * b_size) * k / 4e6)
        if choice.slices > 1:
            time += self.splitting + self.adding * choice.slices * m * n / 1e6
        time += self.joining if choice.halves else self.fetching * (choice.sides[1] > NARROW)
        return time if choice.cluster == 1 else 0.98 * time + self.pairing


def _longest(*times: float) -> float:
    """Of things that overlap, though never perfectly."""
    return float(sum([time**4 for time in times]) ** 0.25)


DENSE = Costs(
    depth=64, sizes=(2, 2), multiplying=0.5, power=0.1, per_consumer=0.03, sharing=0.3,
    crowding=0.03, least=0.08, tile=0.1, storing=1.9, splitting=1.8, adding=3.0, memory=0.98,
    third=0.02,
)  # fmt: skip
FP8 = Costs(
    depth=128, sizes=(1, 1), multiplying=0.48, power=0.4, per_consumer=0, sharing=0.87,
    crowding=0.24, least=0.1, tile=0, storing=2.1, splitting=1.7, adding=3.2, memory=0.93,
    pairing=0.05, joining=1.3, fetching=0.75, uneven=0.3,
)  # fmt: skip
INT4 = Costs(
    depth=128, sizes=(2, 0.53), multiplying=0.58, power=0.13, per_consumer=0.32, sharing=0.53,
    crowding=0.52, least=0.38, tile=0.6, storing=0.3, splitting=1.5, adding=2.1, memory=0.9,
)  # fmt: skip
