"""Kernels that are only a formula, for one of two programs.

A formula gets float32 values and `math`, which is the module `programs/formulas.py`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from tileops.backend import Config, Steps, View, programs_in
from tileops_portable.authoring import (
    FLOAT_DTYPES,
    MAX_EXTENT,
    RowKernel,
    RowTile,
    TallTile,
    TileKernel,
    ceil_div,
    dtype_name,
    moved_last,
    read_rows,
    row_count,
    vector_of,
    write_rows,
)
from tileops_portable.rows.broadcasting import Broadcast

program = programs_in("tileops_portable.rows.programs")

Value = Any
_REDUCTION_BYTES = 16 << 10


class Operand(NamedTuple):
    dtype: str
    per_row: bool


class ElementwiseOperator(TileKernel):
    """A subclass names up to three tensors that broadcast, and gives the formula."""

    dtypes = FLOAT_DTYPES
    fast_math: ClassVar[bool] = True
    """Allow quick division and exponentials, which also flush subnormal values to 0."""
    formula: ClassVar[Callable[..., Sequence[Value]]]
    """Up to two results, from `math`, an element of each tensor, and the op's options."""

    def prepare(self) -> None:
        self.views = [*self.inputs.values(), *self.outputs.values()]
        self.seen = Broadcast(self.views)

    def decline(self) -> str | None:
        seen = self.seen
        if seen.vectors > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} vectors of {seen.vector}, not {seen.vectors}"
        for out in self.outputs.values():
            if out.dtype not in self.dtypes:
                return f"it takes {' or '.join(map(str, self.dtypes))}, not {out.dtype}"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        loads = 8 if self.seen.vector == 1 else 2 if len(self.inputs) == 1 else 1
        return [{"loads": loads, "threads": 128}]

    def steps(self, config: Config, step: Steps) -> None:
        seen, inputs = self.seen, len(self.inputs)
        tile = TallTile(1, config["loads"], seen.vector, config["threads"])
        operands = [Operand(dtype_name(x.dtype), seen.per_row(n)) for n, x in enumerate(self.views)]
        mapping = program(
            "elementwise_template:elementwise_program",
            operator=type(self),
            options=tuple(self.options.values()),
            inputs=tuple(operands[:inputs]),
            outputs=tuple(operands[inputs:]),
            dimensions=len(seen.shape),
            tile=tile,
        )
        names = "abc"[:inputs] + "yz"[: len(self.outputs)]
        tensors = {name: seen.view(step, n) for n, name in enumerate(names)}
        step.launch(mapping, **tensors, blocks=ceil_div(seen.vectors, tile.shape[0]))


class RowOperator(RowKernel):
    """A subclass names one or two tensors of one shape, any `per_row` ones, and then `dim`."""

    per_row: ClassVar[int] = 0
    """How many tensors, up to two, hold just one element for each row."""
    exponential: ClassVar[bool] = False
    """Give the formulas `x - max(x)` in place of the first tensor's `x`. `term` must then be
    proportional to the exponential of that, since the sum is rescaled as the maximum grows."""
    term: ClassVar[Callable[..., Value]]
    """What an element adds to its row's total, from `math` and an element of each tensor."""
    result: ClassVar[Callable[..., Value]]
    """From `math`, the row's total, and an element of each tensor."""

    @classmethod
    def matrices(cls) -> int:
        return len(cls.arguments) - 1 - cls.per_row

    @cached_property
    def rows(self) -> View:
        return moved_last(self.first, self.options["dim"])

    def configs(self) -> Sequence[Config]:
        loads = 4 // self.matrices()
        tiles = (RowTile.fitting(self.rows, n, 1024) for n in (loads, loads // 2))
        return [tile._asdict() for tile in dict.fromkeys(tiles)]

    def steps(self, config: Config, step: Steps) -> None:
        tile, matrices, dim = RowTile.of(config), self.matrices(), self.options["dim"]
        count, width, (rows, chunk) = row_count(self.rows), self.rows.shape[-1], tile.shape
        chunk_bytes = matrices * rows * chunk * self.first.dtype.itemsize
        resident = 1024 // tile.threads
        room = (self.target.shared_bytes - _REDUCTION_BYTES) // resident // chunk_bytes
        kept = min(ceil_div(width, chunk) - 1, room)
        blocks = ceil_div(count, rows)
        if kept:
            blocks = min(blocks, self.target.processors * resident)
        mapping = program(
            "row_template:row_program",
            operator=type(self),
            dtype=self.dtype,
            vector=vector_of(self.first, width),
            tile=tile,
            streamed=width > chunk,
            kept=kept,
        )
        views, (out,) = [self.inputs[name] for name in self.arguments[:-1]], self.outputs.values()
        whole = (read_rows(step, view, dim) for view in views[:matrices])
        single = (step.read(view, (count,)) for view in views[matrices:])
        step.launch(
            mapping,
            **dict(zip(("first", "second"), whole, strict=False)),
            **dict(zip(("third", "fourth"), single, strict=False)),
            out=write_rows(step, out, dim),
            blocks=blocks,
        )
