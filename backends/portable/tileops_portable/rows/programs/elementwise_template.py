"""One program for operators that map elements. A thread moves whole vectors of each tensor.

Vectors are numbered across the rows, so blocks are full at any width. Each tensor has its own
strides, so the halves of a fused projection are read in place, and so is a broadcast operand.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tilelang.language as T

from tileops_portable.authoring import (
    TallTile,
)
from tileops_portable.authoring.templates import ElementwiseOperator, Operand, Options
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    in_vectors,
    optional,
    quotient,
    strided,
)
from tileops_portable.rows.programs import formulas
from tileops_portable.rows.programs.tiling import alloc_rows, wide

Formula = Callable[[Sequence[Buffer], Expr, Expr], Sequence[Expr]]
"""The results for one place in the tiles."""


def elementwise_program(
    operator: type[ElementwiseOperator],
    options: Options,
    inputs: tuple[Operand, ...],
    outputs: tuple[Operand, ...],
    dimensions: int,
    tile: TallTile,
) -> Any:
    vectors, vector = tile.shape
    outer = [T.dynamic(f"size{dim}") for dim in range(dimensions - 1)]
    width = in_vectors("vectors", vector)

    def declare(names: str, used: Sequence[Operand]) -> list[Buffer]:
        given = [
            strided(name, (*outer, 1 if per_row else width), dtype)
            for name, (dtype, per_row) in zip(names, used, strict=False)
        ]
        return given + [optional(1, None) for _ in names[len(used) :]]

    (A, B, C), (X, Y, Z) = declare("abc", inputs), declare("xyz", outputs)

    def at(place: Sequence[Buffer], i: Expr, j: Expr, per_row: bool = False) -> tuple[Expr, ...]:
        return *(index[i] for index in place[:-1]), 0 if per_row else place[-1][i] * vector + j

    def formula_with(*numbers: Expr) -> Formula:
        given = options.given(*numbers)
        return lambda tiles, i, j: operator.formula(
            formulas, *(wide(values[i, j]) for values in tiles), *given
        )

    @T.macro
    def number(block: Expr) -> Buffer:
        numbers = T.alloc_fragment((vectors,), "int32")
        for i in T.Parallel(vectors):
            numbers[i] = block * vectors + i
        return numbers

    @T.macro
    def carry(index: Buffer, size: Expr) -> Buffer:
        """Leave the remainder in `index`, and return the quotient."""
        higher = T.alloc_fragment((vectors,), "int32")
        for i in T.Parallel(vectors):
            higher[i] = quotient(index[i], size)
            index[i] = index[i] - higher[i] * size
        return higher

    @T.macro
    def load(tensor: Buffer, per_row: bool, place: Sequence[Buffer]) -> Buffer:
        values = alloc_rows(tile, tensor.dtype)
        for i, j in T.Parallel(vectors, vector):
            values[i, j] = tensor[at(place, i, j, per_row)]
        return values

    @T.macro
    def store(
        results: Formula, tiles: Sequence[Buffer], n: int, tensor: Buffer, place: Sequence[Buffer]
    ) -> None:
        found = alloc_rows(tile, tensor.dtype)
        for i, j in T.Parallel(vectors, vector):
            found[i, j] = results(tiles, i, j)[n]
        for i, j in T.Parallel(vectors, vector):
            tensor[at(place, i, j)] = found[i, j]

    def transform(
        results: Formula, sources: Sequence[Buffer], targets: Sequence[Buffer], block: Expr
    ) -> None:
        given = list(zip(sources, inputs, strict=False))
        if vector > 1:
            assume_aligned(*(source for source, operand in given if not operand.per_row), *targets)
        place = [number(block)]
        for size in (width // vector, *outer[:0:-1]):
            place.insert(0, carry(place[0], size))
        tiles = [load(source, operand.per_row, place) for source, operand in given]
        for n, target in enumerate(targets):
            store(results, tiles, n, target, place)

    @T.prim_func
    def program(
        a: A, b: B, c: C,
        x: X, y: Y, z: Z,
        p: T.float32, q: T.float32, r: T.float32,
        blocks: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs({**QUICK_PROVER, "tl.enable_fast_math": operator.fast_math})
        with T.Kernel(blocks, threads=tile.threads) as block:
            transform(formula_with(p, q, r), (a, b, c), (x, y, z)[: len(outputs)], block)

    return program
