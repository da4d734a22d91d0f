"""`rope`, and the gradients of its tables."""

import math
from typing import NamedTuple

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import (
    RowKernel,
    RowTile,
    ceil_div,
    row_count,
    vector_of,
    with_dimensions,
)
from tileops_portable.rows import program


class Pairing(NamedTuple):
    """Which channels of a head turn together."""

    dtype: str
    width: int
    pairs: int
    interleaved: bool
    vector: int
    """The channels in one access to `x`."""

    @property
    def tile(self) -> RowTile:
        """Of pairs. Interleaved ones come two channels at a time."""
        vector = max(self.vector // 2, 1) if self.interleaved else self.vector
        return RowTile(min(1 << (ceil_div(self.pairs, vector) - 1).bit_length(), 32), 1, vector)

    @property
    def channel_tile(self) -> RowTile:
        """The same threads' interleaved channels."""
        return self.tile._replace(vector=2 * self.tile.vector)


class _RopeKernel(RowKernel):
    def prepare(self) -> None:
        x, cos = self.inputs["x"], self.inputs.get("cos")
        width, pairs = x.shape[-1], cos.shape[-1] if cos else self.options["pairs"]
        interleaved = bool(self.options["interleaved"])
        self.pairing = Pairing(self.dtype, width, pairs, interleaved, vector_of(x, width, pairs))
        self.heads = with_dimensions(x.shape, 4), self.pairing.vector
        """The shape and alignment in which the programs see `x`."""


class Rope(_RopeKernel):
    name = "row_rope"
    arguments = ("x", "cos", "sin", "interleaved", "inverse")

    def steps(self, config: Config, step: Steps) -> None:
        step.launch(
            program("rope:rope", pairing=self.pairing, table_dtype=self.dtype_of("cos")),
            x=step.read(self.first, *self.heads),
            cos=self._table(step, self.inputs["cos"]),
            sin=self._table(step, self.inputs["sin"]),
            out=step.write(self.outputs["out"], *self.heads),
            sign=-1.0 if self.options["inverse"] else 1.0,
            blocks=ceil_div(row_count(self.first), self.pairing.tile.shape[0]),
        )

    def _table(self, step: Steps, table: View) -> View:
        if len(self.first.shape) > 4 and math.prod(table.shape[:-2]) > 1:
            # Batch dimensions that the program sees as one must broadcast all or not at all.
            table = step.copy_of(table.expand((*self.first.shape[:-3], *table.shape[-2:])))
        align = 1 if self.pairing.vector == 1 else vector_of(table)
        return step.read(table, with_dimensions(table.shape, 3), align)


class RopeTableBackward(_RopeKernel):
    name = "row_rope_table_backward"
    arguments = ("grad", "x", "pairs", "interleaved")

    def steps(self, config: Config, step: Steps) -> None:
        if self.pairing.pairs > 0:
            step.launch(
                program("rope:rope_table_backward", pairing=self.pairing),
                **{n: step.read(x, *self.heads) for n, x in self.inputs.items()},
                **{n: step.write(x, with_dimensions(x.shape, 3)) for n, x in self.outputs.items()},
                blocks=ceil_div(math.prod(self.first.shape[:-2]), self.pairing.tile.shape[0]),
            )
