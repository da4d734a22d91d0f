"""How the kernels of `programs/dense_loop.py` cut a product into tiles."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

from tileops.backend import Config
from tileops_cuda.hopper import SWIZZLE_BYTES, HopperKernel
from tileops_cuda.matmul.costs import Costs
from tileops_cuda.matmul.tiles import MOST_SLOTS, Build, Choice
from tileops_portable.authoring import ceil_div

_CANDIDATES = 6
_LEAST_SLICE = 256
_MOST_IN_BAND = 8
LAG = 300
"""The cycles by which a consumer follows the one before it."""


class Layout(NamedTuple):
    """An operand's tile in a slot."""

    box: int
    """The run-time size of each box that loads it."""
    room: int
    loaded: int
    """Of those bytes."""


def tile_layout(size: int, down: bool = False, total: int | None = None, parts: int = 1) -> Layout:
    """For so many rows or columns, in so many `parts`. K may run `down` the matrix, and a box is
    then a panel of columns. TMA is slow past a matrix's end, so it loads at most the `total`."""
    if down:
        return Layout(math.gcd(size, 64), size * SWIZZLE_BYTES, size * SWIZZLE_BYTES)
    rows = min(size, total or size) if parts == 1 else size
    return Layout(rows // parts, size * SWIZZLE_BYTES, rows * SWIZZLE_BYTES)


def _band(rows: int) -> int:
    """The least height that needs no more bands. A low last band shares its tiles of `b` poorly,
    which matters when there are few bands."""
    return ceil_div(rows, ceil_div(rows, _MOST_IN_BAND))


class CutProduct(HopperKernel):
    costs: ClassVar[Costs]
    m: int
    n: int
    k: int
    tiles: Callable[[int, int], int]

    @abstractmethod
    def builds(self) -> Sequence[Build]:
        """Its programs, by rising number of consumers."""

    @abstractmethod
    def layouts(self, choice: Choice) -> tuple[Layout, Layout]:
        """That of `a`, and that of `b`."""

    def may_split(self) -> bool:
        return True

    def may_store_twice(self) -> bool:
        return True

    def out_width(self, choice: Choice) -> int:
        """What a tile's wide side gives."""
        return choice.sides[1]

    def lag(self, turns: int) -> int:
        """With several tiles, one consumer then multiplies while another stores."""
        return LAG if turns > 1 else 0

    def choices(self, build: Build) -> Iterator[Choice]:
        """Of the widths that make equally many tiles, only the least."""
        talls = (64, 128) if build.consumers == 2 else (64 * build.consumers,)
        for swapped in build.swaps:
            for tall in talls:
                before = 0
                for wide in build.widths:
                    block_m, block_n = (wide, tall) if swapped else (tall, wide)
                    if (tiles := self.tiles(block_m * build.cluster, block_n)) != before:
                        for slices in self._slicings(build, tiles):
                            yield build.choice(block_m, block_n, swapped, slices)
                    before = tiles

    def _slicings(self, build: Build, clusters: int) -> set[int]:
        processors, deepest = self.target.processors, self.k // _LEAST_SLICE
        if build.halves:
            return {1} if deepest >= 2 else set()
        tiles = clusters * build.cluster
        if not self.may_split() or deepest < 2 or tiles > 2 * processors:
            return {1}
        most = max(1, min(processors // tiles, deepest))
        return {1, 2, ceil_div(most, 2), most}

    def time(self, choice: Choice) -> float:
        tiles = self.tiles(choice.block_m * choice.cluster, choice.block_n) * choice.cluster
        time = self.costs.time(choice, tiles, (self.m, self.n, self.k), self.target.processors)
        # A pair's second block must have rows of its own.
        return time * (choice.cluster if self.m <= choice.block_m else 1)

    @cached_property
    def ranked(self) -> list[Choice]:
        """Each program's best is among them, so compiling one call's serves any number of rows.
        With a short K, one that halves it has none."""
        best = [sorted(self.choices(build), key=self.time)[:_CANDIDATES] for build in self.builds()]
        ranked = sorted((choice for some in best for choice in some), key=self.time)
        kept = {*ranked[:_CANDIDATES], *(some[0] for some in best if some)}
        return [choice for choice in ranked if choice in kept]

    def configs(self) -> Sequence[Config]:
        return [choice._asdict() for choice in self.ranked]

    def cut(self, config: Config) -> tuple[Build, dict[str, int]]:
        """The program's build, and the arguments that it gathers in a `Cut`."""
        choice = Choice(**config)
        build = next(build for build in self.builds() if build.has(choice))
        a, b = self.layouts(choice)
        items = self.tiles(choice.block_m * choice.cluster, choice.block_n) * choice.slices
        clusters = min(items, self.target.processors // build.blocks)
        part = SWIZZLE_BYTES // min(next(iter(self.outputs.values())).dtype.itemsize, 4)
        tail = self.out_width(choice) % part or part
        return build, {
            "block_m": choice.block_m,
            "block_n": choice.block_n,
            "swapped": int(choice.swapped),
            "moves": int(self.may_store_twice()),
            "a_box": a.box,
            "b_box": b.box,
            "a_bytes": a.room,
            "slot_bytes": a.room + b.room,
            "loaded_bytes": a.loaded + b.loaded,
            "slots": min(build.ring_bytes // (a.room + b.room), MOST_SLOTS),
            "tail_rows": tail if choice.swapped else 64,
            "tail_columns": part if choice.swapped else tail,
            "blocks": build.blocks * clusters,
            "band": _band(ceil_div(self.m, choice.block_m * choice.cluster)),
            "lag": self.lag(ceil_div(items, clusters)),
        }
