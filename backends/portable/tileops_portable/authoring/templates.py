"""Kernels that are only a formula, for one of two programs.

A formula gets float32 values and `math`, which is the module `rows/programs/formulas.py`.
Options that are numbers reach it at run time; the others are fixed in the program.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from tileops.backend import Config, Steps, View, programs_in
from tileops_portable.authoring.broadcasting import Broadcast
from tileops_portable.authoring.kernel import FLOAT_DTYPES, RowKernel, TileKernel
from tileops_portable.authoring.rows import (
    RowTile,
    TallTile,
    moved_last,
    read_rows,
    row_count,
    vector_of,
    write_rows,
)
from tileops_portable.authoring.sizes import MAX_EXTENT, ceil_div, dtype_name

_program = programs_in("tileops_portable.rows.programs")

Value = Any
_REDUCTION_BYTES = 16 << 10
_NUMBERS = ("p", "q", "r")
"""Both programs' parameters for options."""


class Operand(NamedTuple):
    dtype: str
    per_row: bool


class Options(NamedTuple):
    """What is fixed of a formula's options. `...` stands for a number."""

    values: tuple[Any, ...]

    def given(self, *numbers: Value) -> list[Any]:
        later = iter(numbers)
        return [next(later) if value is ... else value for value in self.values]


class Template(TileKernel):
    dtypes = FLOAT_DTYPES
    fast_math: ClassVar[bool] = False
    """Allow quick division and exponentials, which also flush subnormal values to 0."""
    _own: ClassVar[str | None] = None
    """An option that the template takes itself."""

    def prepare(self) -> None:
        self.tensors = [self.inputs[name] for name in self.arguments if name in self.inputs]
        values = [self.options[n] for n in self.arguments if n in self.options and n != self._own]
        self.fixed = Options(tuple(... if _is_number(value) else value for value in values))
        numbers = [float(value) for value in values if _is_number(value)]
        self.numbers = dict.fromkeys(_NUMBERS, 0.0) | dict(zip(_NUMBERS, numbers, strict=False))

    def decline(self) -> str | None:
        if self.fixed.values.count(...) > len(_NUMBERS):
            return f"a formula takes up to {len(_NUMBERS)} numbers"
        if omitted := [n for n in self.arguments if n not in {*self.inputs, *self.options}]:
            return f"it needs {omitted[0]}"
        return super().decline()


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class ElementwiseOperator(Template):
    """A subclass names up to three tensors that broadcast, then options, and gives the formula."""

    formula: ClassVar[Callable[..., Sequence[Value]]]
    """Up to three results, from `math`, an element of each tensor, and each option."""

    def prepare(self) -> None:
        super().prepare()
        self.views = [*self.tensors, *self.outputs.values()]
        self.seen = Broadcast(self.views)

    def decline(self) -> str | None:
        seen = self.seen
        if len(self.tensors) > 3 or len(self.outputs) > 3:
            return "a formula takes up to three tensors, and gives up to three"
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
        seen, inputs = self.seen, len(self.tensors)
        tile = TallTile(1, config["loads"], seen.vector, config["threads"])
        operands = [Operand(dtype_name(x.dtype), seen.per_row(n)) for n, x in enumerate(self.views)]
        mapping = _program(
            "elementwise_template:elementwise_program",
            operator=type(self),
            options=self.fixed,
            inputs=tuple(operands[:inputs]),
            outputs=tuple(operands[inputs:]),
            dimensions=len(seen.shape),
            tile=tile,
        )
        names = "abc"[:inputs] + "xyz"[: len(self.outputs)]
        tensors = {name: seen.view(step, n) for n, name in enumerate(names)}
        step.launch(
            mapping, **tensors, **self.numbers, blocks=ceil_div(seen.vectors, tile.shape[0])
        )


class RowOperator(Template, RowKernel):
    """A subclass names one or two tensors of one shape, any `per_row` ones, and then options.

    Rows lie along the option `dim` if there is one, and else along the last dimension. The output
    is like the first tensor.
    """

    _own = "dim"
    per_row: ClassVar[int] = 0
    """How many tensors, up to two, hold just one element for each row."""
    exponential: ClassVar[bool] = False
    """Give the formulas `x - max(x)` in place of the first tensor's `x`. `term` must then be
    proportional to the exponential of that, since the sum is rescaled as the maximum grows."""
    zeros_add_nothing: ClassVar[bool] = False
    """Whether `term` is 0 for elements of 0, so that a row's end needs no mask."""
    term: ClassVar[Callable[..., Value]]
    """What an element adds to its row's total: from `math`, an element of each tensor, and each
    option but `dim`."""
    result: ClassVar[Callable[..., Value]]
    """From `math`, the row's total, and the rest of what `term` gets."""

    def prepare(self) -> None:
        super().prepare()
        self.matrices, self.dim = len(self.tensors) - self.per_row, self.options.get("dim", -1)

    @cached_property
    def rows(self) -> View:
        return moved_last(self.first, self.dim)

    def decline(self) -> str | None:
        alike = [*self.tensors[: self.matrices], *self.outputs.values()]
        if self.matrices > 2 or len(self.outputs) != 1:
            return "a formula takes up to two whole tensors, and gives one"
        if len({(view.shape, view.dtype) for view in alike}) > 1:
            return "it takes whole tensors of one shape and dtype"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        loads = 4 // self.matrices
        tiles = (RowTile.fitting(self.rows, n, 1024) for n in (loads, loads // 2))
        return [tile._asdict() for tile in dict.fromkeys(tiles)]

    def steps(self, config: Config, step: Steps) -> None:
        tile, matrices, dim = RowTile.of(config), self.matrices, self.dim
        count, width, (rows, chunk) = row_count(self.rows), self.rows.shape[-1], tile.shape
        chunk_bytes = matrices * rows * chunk * self.first.dtype.itemsize
        resident = 1024 // tile.threads
        room = (self.target.shared_bytes - _REDUCTION_BYTES) // resident // chunk_bytes
        kept = min(ceil_div(width, chunk) - 1, room)
        blocks = ceil_div(count, rows)
        if kept:
            blocks = min(blocks, self.target.processors * resident)
        mapping = _program(
            "row_template:row_program",
            operator=type(self),
            options=self.fixed,
            paired=matrices == 2,
            dtype=self.dtype,
            vector=vector_of(self.first, width),
            tile=tile,
            streamed=width > chunk,
            kept=kept,
        )
        views, (out,) = self.tensors, self.outputs.values()
        whole = (read_rows(step, view, dim) for view in views[:matrices])
        single = (step.read(view, (count,)) for view in views[matrices:])
        step.launch(
            mapping,
            **dict(zip(("first", "second"), whole, strict=False)),
            **dict(zip(("third", "fourth"), single, strict=False)),
            out=write_rows(step, out, dim),
            **self.numbers,
            blocks=blocks,
        )
