"""One program for operators that map elements. A thread moves one vector of each tensor.

Vectors are numbered across the rows, so blocks are full at any width, and each tensor has its own
row stride, so the halves of a fused projection are read in place.
"""

import math
from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from tileops.backend import Call, Config, Launcher
from tileops_portable.language import (
    VECTOR_BYTES,
    Buffer,
    Expr,
    assume_aligned,
    in_vectors,
    optional,
    quotient,
    strided,
)
from tileops_portable.operands import adapted, reader
from tileops_portable.rows.tiling import RowKernel, RowTile, alloc_rows
from tileops_portable.target import MAX_EXTENT, TileKernel, ceil_div, dtype_name

_MOST_INPUTS, _MOST_OUTPUTS = 3, 2


class ElementwiseOperator(TileKernel):
    """A subclass names up to three tensors of one shape and dtype, and gives the formula."""

    dtypes = RowKernel.dtypes

    @staticmethod
    def formula(values: Sequence[Expr], *options: Any) -> Sequence[Expr]:
        """Up to two results, from a float32 element of each tensor and the op's options."""
        raise NotImplementedError

    def decline(self, call: Call) -> str | None:
        rows, width, vector = _matrix(call)
        if rows * width // vector > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} vectors of {vector}, not {rows * width // vector}"
        return super().decline(call)

    def launcher(self, call: Call, config: Config) -> Launcher:
        rows, width, vector = _matrix(call)
        inputs, outputs = len(call.tensors), len(call.outputs)
        program = self.target_of(call.device).load(
            elementwise_program,
            operator=type(self),
            options=tuple(call.options.values()),
            dtype=dtype_name(call.tensors[self.arguments[0]].dtype),
            vector=vector,
            inputs=inputs,
            outputs=outputs,
        )
        blocks = ceil_div(rows * width // vector, RowTile(1, 1, vector).shape[0])
        gap, end = (None,) * (_MOST_INPUTS - inputs), (None,) * (_MOST_OUTPUTS - outputs)
        metas = (*call.tensors.values(), *call.outputs.values())
        return adapted(
            lambda *tensors: program(*tensors[:inputs], *gap, *tensors[inputs:], *end, blocks),
            [reader(meta, (rows, width), vector) for meta in metas],
        )


def _matrix(call: Call) -> tuple[int, int, int]:
    """The rows and the width to see the tensors as, and the elements in a vector."""
    meta = next(iter(call.tensors.values()))
    size, width = math.prod(meta.shape), math.prod(meta.shape[-1:])
    vector = VECTOR_BYTES // meta.dtype.itemsize
    if width % vector == 0:
        return size // width, width, vector
    return (size // width, width, 1) if size % vector else (size // vector, vector, vector)


def elementwise_program(
    operator: type[ElementwiseOperator],
    options: tuple[Any, ...],
    dtype: str,
    vector: int,
    inputs: int,
    outputs: int,
) -> Any:
    count, width = T.dynamic("count"), in_vectors("vectors", vector)
    tile = RowTile(1, 1, vector)
    threads = tile.shape[0]

    def matrices(names: str, used: int) -> list[Buffer]:
        return [
            strided(name, (count, width), dtype) if n < used else optional(1, None)
            for n, name in enumerate(names)
        ]

    (A, B, C), (Y, Z) = matrices("abc", inputs), matrices("yz", outputs)

    def results(tiles: Sequence[Buffer], i: Expr, j: Expr) -> Sequence[Expr]:
        return operator.formula([T.cast(values[i, j], "float32") for values in tiles], *options)

    @T.macro
    def load(tensor: Buffer, row: Buffer, part: Buffer) -> Buffer:
        values = alloc_rows(tile, dtype)
        for i, j in T.Parallel(threads, vector):
            values[i, j] = tensor[row[i], part[i] * vector + j]
        return values

    @T.macro
    def store(tiles: Sequence[Buffer], n: int, tensor: Buffer, row: Buffer, part: Buffer) -> None:
        found = alloc_rows(tile, dtype)
        for i, j in T.Parallel(threads, vector):
            found[i, j] = results(tiles, i, j)[n]
        for i, j in T.Parallel(threads, vector):
            tensor[row[i], part[i] * vector + j] = found[i, j]

    def transform(sources: Sequence[Buffer], targets: Sequence[Buffer], *place: Buffer) -> None:
        if vector > 1:
            assume_aligned(*sources, *targets)
        tiles = [load(source, *place) for source in sources]
        for n, target in enumerate(targets):
            store(tiles, n, target, *place)

    @T.prim_func
    def program(a: A, b: B, c: C, y: Y, z: Z, blocks: T.int32) -> None:
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        with T.Kernel(blocks, threads=threads) as block:
            row = T.alloc_fragment((threads,), "int32")
            part = T.alloc_fragment((threads,), "int32")
            for i in T.Parallel(threads):
                row[i] = quotient(block * threads + i, width // vector)
                part[i] = block * threads + i - row[i] * (width // vector)
            transform((a, b, c)[:inputs], (y, z)[:outputs], row, part)

    return program
