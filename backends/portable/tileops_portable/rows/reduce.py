"""`reduce`, and the backward of its extremes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tileops.backend import Config, Steps
from tileops_portable.authoring import (
    FLOAT_DTYPES,
    MAX_EXTENT,
    RowOperator,
    RowTile,
    TallTile,
    TileKernel,
    Value,
    ceil_div,
    vector_of,
)
from tileops_portable.rows import program

_BLOCKS_PER_PROCESSOR = 4
_LEAST_TILES_IN_A_SHARE = 2


class Fold(NamedTuple):
    tile: RowTile | TallTile
    axis: int
    """The one that is reduced: 0 runs down the columns."""
    extreme: bool


class Reduce(TileKernel):
    name = "strip_reduce"
    arguments = ("x", "kind", "dim", "keepdim")
    dtypes = FLOAT_DTYPES

    def prepare(self) -> None:
        """See `x` as a batch of matrices, to be reduced along `axis`."""
        shape = self.first.shape or (1,)
        dim = self.options["dim"] % len(shape)
        outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
        self.axis = int(inner == 1)
        self.shape = (1, outer, shape[dim]) if self.axis else (outer, shape[dim], inner)

    def decline(self) -> str | None:
        if (results := math.prod(self.outputs["out"].shape)) > MAX_EXTENT:
            return f"it gives up to {MAX_EXTENT} results, not {results}"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        if self.axis:
            return [RowTile.fitting(replace(self.first, shape=self.shape), 4, 256)._asdict()]
        return [TallTile(8, 4, vector_of(self.first), 256)._asdict()]

    def steps(self, config: Config, step: Steps) -> None:
        shape, axis, kind = self.shape, self.axis, self.options["kind"]
        tile = (RowTile if axis else TallTile)(**config)
        length, vector = shape[1 + axis], vector_of(self.first, shape[-1])
        strips = shape[0] * ceil_div(shape[2 - axis], tile.shape[1 - axis])
        shares = min(
            self.target.processors * _BLOCKS_PER_PROCESSOR // strips,
            length // (tile.shape[axis] * _LEAST_TILES_IN_A_SHARE),
        )

        def results(count: int) -> tuple[int, ...]:
            return (*shape[: 1 + axis], count, *shape[2 + axis :])

        fold, sign = Fold(tile, axis, kind in ("max", "min")), -1.0 if kind == "min" else 1.0
        static = {"dtype": self.dtype, "vector": vector, "fold": fold, "shared": shares > 1}
        step.launch(
            program("reduce:reduce_program", **static),
            x=step.read(self.first, shape, vector),
            out=step.write(self.outputs["out"], results(1)),
            shares=step.scratch("shares", results(shares), torch.float32) if shares > 1 else None,
            sign=sign,
            scale=1 / length if kind == "mean" else sign,
        )


class ReduceBackward(RowOperator):
    name = "row_reduce_backward"
    arguments = ("x", "grad", "out", "dim")
    per_row = 2

    @staticmethod
    def term(math: Any, x: Value, grad: Value, out: Value) -> Value:
        return math.one_if(x == out)

    @staticmethod
    def result(math: Any, total: Value, x: Value, grad: Value, out: Value) -> Value:
        return grad / total * math.one_if(x == out)
