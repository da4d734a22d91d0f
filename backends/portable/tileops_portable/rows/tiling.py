"""How the row operators spread rows over threads."""

import math
from typing import NamedTuple

import tilelang.language as T
import torch

from tileops.backend import Call, Config, TensorMeta
from tileops_portable.language import VECTOR_BYTES, Buffer, Expr
from tileops_portable.operands import Adapter, reader
from tileops_portable.target import HALF_DTYPES, MAX_EXTENT, TileKernel, ceil_div

_MIN_THREADS = 128


class RowTile(NamedTuple):
    """`lanes` threads share a row, and each holds `loads` vectors of `vector` elements.

    A row wider than that is walked in chunks, and so read twice.
    """

    lanes: int
    loads: int
    vector: int

    @classmethod
    def fitting(cls, meta: TensorMeta, loads: int, max_lanes: int) -> "RowTile":
        """A tile that gives each thread about that many loads."""
        vector = VECTOR_BYTES // meta.dtype.itemsize
        vectors = ceil_div(meta.shape[-1], vector)
        lanes = min(1 << (ceil_div(vectors, loads) - 1).bit_length(), max_lanes)
        return cls(lanes, min(ceil_div(vectors, lanes), loads), vector)

    @classmethod
    def of(cls, config: Config) -> "RowTile":
        return cls(*(config[name] for name in cls._fields))

    @property
    def held(self) -> int:
        """The elements in each thread."""
        return self.loads * self.vector

    def column(self, lane: Expr, k: Expr) -> Expr:
        """Where in the tile a lane's element `k` lies."""
        return (k // self.vector * self.lanes + lane) * self.vector + k % self.vector

    @property
    def threads(self) -> int:
        return max(self.lanes, _MIN_THREADS)

    @property
    def shape(self) -> tuple[int, int]:
        return self.threads // self.lanes, self.lanes * self.loads * self.vector

    def layout(self) -> Buffer:
        """Neighbouring threads hold neighbouring vectors, so that every access is coalesced."""
        lanes, _, vector = self
        return T.Fragment(
            self.shape,
            forward_thread_fn=lambda i, j: i * lanes + j // vector % lanes,
            forward_index_fn=lambda i, j: j // (vector * lanes) * vector + j % vector,
        )


@T.macro
def alloc_rows(tile: RowTile, dtype: str) -> Buffer:
    values = T.alloc_fragment(tile.shape, dtype)
    T.annotate_layout({values: tile.layout()})
    return values


def alloc_lanes(tile: RowTile) -> Buffer:
    """One float32 in each thread."""
    return alloc_rows(RowTile(tile.lanes, 1, 1), "float32")


@T.macro
def prefetch(tensor: Buffer, row: Expr, column: Expr, tile: RowTile, step_bytes: int) -> None:
    """Ask L2 for a tile of a matrix, which costs no registers."""
    (rows, chunk), step = tile.shape, step_bytes // tensor.dtype.bytes
    for i, j in T.Parallel(rows, ceil_div(chunk, step)):
        if row + i < tensor.shape[0] and column + j * step < tensor.shape[1]:
            T.prefetch_l2(tensor[row + i, column + j * step])


def wide(value: Expr) -> Expr:
    return T.cast(value, "float32")


def row_count(meta: TensorMeta) -> int:
    return math.prod(meta.shape[:-1])


def is_aligned(width: int, dtype: str) -> bool:
    """Whether rows of that width can be read in whole vectors."""
    return width * T.dtype(dtype).bytes % VECTOR_BYTES == 0


def as_rows(meta: TensorMeta) -> Adapter:
    """Show a tensor as a matrix. Its rows are aligned if their width allows it."""
    vector = VECTOR_BYTES // meta.dtype.itemsize
    width = meta.shape[-1]
    return reader(meta, (row_count(meta), width), 1 if width % vector else vector)


class RowKernel(TileKernel):
    dtypes = (*HALF_DTYPES, torch.float32)

    def decline(self, call: Call) -> str | None:
        rows = row_count(call.tensors[self.arguments[0]])
        if rows > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} rows, not {rows}"
        return super().decline(call)
