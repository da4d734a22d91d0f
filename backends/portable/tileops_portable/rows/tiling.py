"""How the row operators spread rows over threads."""

import math
from typing import NamedTuple

import tilelang.language as T
import torch
from torch import Tensor

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_portable.language import VECTOR_BYTES, Buffer, Expr
from tileops_portable.operands import Adapter, reader, scratch
from tileops_portable.target import HALF_DTYPES, MAX_EXTENT, TileKernel, ceil_div

_MIN_THREADS = 128
_LINE_BYTES = 128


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


class TallTile(NamedTuple):
    """A row is one vector in each of `lanes` threads, and a thread holds parts of `loads` rows."""

    lanes: int
    loads: int
    vector: int
    threads: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.threads // self.lanes * self.loads, self.lanes * self.vector

    def layout(self) -> Buffer:
        lanes, _, vector, threads = self
        at_once = threads // lanes
        return T.Fragment(
            self.shape,
            forward_thread_fn=lambda i, j: i % at_once * lanes + j // vector,
            forward_index_fn=lambda i, j: i // at_once * vector + j % vector,
        )


@T.macro
def alloc_rows(tile: RowTile | TallTile, dtype: str) -> Buffer:
    values = T.alloc_fragment(tile.shape, dtype)
    T.annotate_layout({values: tile.layout()})
    return values


def alloc_lanes(tile: RowTile) -> Buffer:
    """One float32 in each thread."""
    return alloc_rows(RowTile(tile.lanes, 1, 1), "float32")


@T.macro
def prefetch(tensor: Buffer, row: Expr, column: Expr, tile: RowTile) -> None:
    """Ask L2 for a tile of a matrix, which costs no registers."""
    (rows, chunk), step = tile.shape, _LINE_BYTES // tensor.dtype.bytes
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


def moved_last(meta: TensorMeta, dim: int) -> TensorMeta:
    """With that dimension at the end. A scalar becomes a row of one."""
    view = torch.empty_strided(meta.shape or (1,), meta.stride or (1,), device="meta")
    view = view.movedim(dim, -1)
    return meta._replace(shape=tuple(view.shape), stride=view.stride())


def rows_along(meta: TensorMeta, dim: int) -> Adapter:
    """Show an input as a matrix whose rows run along `dim`."""
    adapter = as_rows(moved_last(meta, dim))
    if adapter is None and len(meta.shape) == 2 and dim % 2 == 0:
        return lambda matrix: matrix.mT
    if adapter is None or dim in (-1, len(meta.shape) - 1):
        return adapter
    return lambda tensor: adapter(tensor.movedim(dim, -1))


def writing_along(program: Launcher, call: Call, dim: int) -> Launcher:
    """Let the program write the call's last output as a matrix whose rows run along `dim`."""
    out = [*call.outputs.values()][-1]
    moved = moved_last(out, dim)
    if dim in (-1, len(moved.shape) - 1):
        adapter = as_rows(moved)
        if adapter is None:
            return program
        return lambda *tensors: program(*tensors[:-1], adapter(tensors[-1]))

    def through_a_copy(*tensors: Tensor) -> None:
        rows = scratch(moved.shape, out.dtype, call.device)
        program(*tensors[:-1], rows.view(-1, moved.shape[-1]))
        tensors[-1].movedim(dim, -1).copy_(rows)

    return through_a_copy


class RowKernel(TileKernel):
    dtypes = (*HALF_DTYPES, torch.float32)

    def rows(self, call: Call) -> TensorMeta:
        """The first input, with its rows along the last dimension."""
        return call.tensors[self.arguments[0]]

    def decline(self, call: Call) -> str | None:
        rows = row_count(self.rows(call))
        if rows > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} rows, not {rows}"
        return super().decline(call)
