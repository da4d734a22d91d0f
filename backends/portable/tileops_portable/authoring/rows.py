"""See a tensor as rows, and spread rows over threads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tileops.backend import Config, Steps, View
from tileops_portable.authoring.sizes import VECTOR_BYTES, ceil_div

_MIN_THREADS = 128


class RowTile(NamedTuple):
    """`lanes` threads share a row, and each holds `loads` vectors of `vector` elements.

    A row wider than that is walked in chunks, and so read twice.
    """

    lanes: int
    loads: int
    vector: int

    @classmethod
    def fitting(cls, rows: View, loads: int, max_lanes: int) -> "RowTile":
        """A tile that gives each thread about that many loads."""
        vector = vector_of(rows)
        vectors = ceil_div(rows.shape[-1], vector)
        lanes = min(1 << (ceil_div(vectors, loads) - 1).bit_length(), max_lanes)
        return cls(lanes, min(ceil_div(vectors, lanes), loads), vector)

    @classmethod
    def of(cls, config: Config) -> "RowTile":
        return cls(*(config[name] for name in cls._fields))

    @property
    def held(self) -> int:
        """The elements in each thread."""
        return self.loads * self.vector

    def column(self, lane: Any, k: Any) -> Any:
        """Where in the tile a lane's element `k` lies."""
        return (k // self.vector * self.lanes + lane) * self.vector + k % self.vector

    @property
    def threads(self) -> int:
        return max(self.lanes, _MIN_THREADS)

    @property
    def shape(self) -> tuple[int, int]:
        return self.threads // self.lanes, self.lanes * self.loads * self.vector


class TallTile(NamedTuple):
    """A row is one vector in each of `lanes` threads, and a thread holds parts of `loads` rows."""

    lanes: int
    loads: int
    vector: int
    threads: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.threads // self.lanes * self.loads, self.lanes * self.vector


def row_count(view: View) -> int:
    return math.prod(view.shape[:-1])


def vector_of(view: View, *widths: int) -> int:
    """The elements in 16 bytes, or 1 if one of the widths is no multiple of that."""
    vector = VECTOR_BYTES // view.dtype.itemsize
    return 1 if any(width % vector for width in widths) else vector


def with_dimensions(shape: Sequence[int], count: int) -> tuple[int, ...]:
    """The shape with leading dimensions added or joined, so that it has `count` of them."""
    padded = (1,) * count + tuple(shape)
    return math.prod(padded[: 1 - count]), *padded[1 - count :]


def moved_last(view: View, dim: int) -> View:
    """With that dimension at the end. A scalar becomes a row of one."""
    if not view.shape:
        return view[None]
    return view if dim in (-1, len(view.shape) - 1) else view.movedim(dim, -1)


def read_rows(step: Steps, view: View, dim: int = -1) -> View:
    """An input as a matrix whose rows run along `dim`, aligned if their width allows it."""
    return step.read(*_as_matrix(moved_last(view, dim)))


def write_rows(step: Steps, view: View, dim: int = -1) -> View | None:
    """The same for an output."""
    return step.write(*_as_matrix(moved_last(view, dim)))


def _as_matrix(view: View) -> tuple[View, tuple[int, int], int]:
    return view, (row_count(view), view.shape[-1]), vector_of(view, view.shape[-1])
