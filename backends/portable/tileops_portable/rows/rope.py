"""`rope`, the gradients of its tables, and the ops that rotate keys along with other work."""

import math
from typing import Any, NamedTuple

from tileops.backend import Config, Program, Steps, View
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
        x, cos = self.first, self.inputs.get("cos")
        width, pairs = x.shape[-1], cos.shape[-1] if cos else self.options["pairs"]
        pairs //= 2 if self.options.get("whole") else 1
        interleaved = bool(self.options.get("interleaved"))
        self.pairing = Pairing(self.dtype, width, pairs, interleaved, vector_of(x, width, pairs))

    def heads(self, x: View) -> tuple[View, tuple[int, ...], int]:
        """With the shape and alignment in which the programs see it."""
        return x, with_dimensions(x.shape, 4), self.pairing.vector

    def blocks(self, x: View) -> int:
        return ceil_div(row_count(x), self.pairing.tile.shape[0])

    def program(self, path: str, **static: Any) -> Program:
        overlaps = self.target.overlaps_launches()
        table = self.dtype_of("cos")
        return program(path, pairing=self.pairing, table_dtype=table, overlaps=overlaps, **static)

    def tables(self, step: Steps) -> dict[str, View]:
        return {name: self._table(step, self.inputs[name]) for name in ("cos", "sin")}

    def _table(self, step: Steps, table: View) -> View:
        if len(self.first.shape) > 4 and math.prod(table.shape[:-2]) > 1:
            # Batch dimensions that the program sees as one must broadcast all or not at all.
            table = step.copy_of(table.expand((*self.first.shape[:-3], *table.shape[-2:])))
        align = 1 if self.pairing.vector == 1 else vector_of(table)
        return step.read(table, with_dimensions(table.shape, 3), align)


class Rope(_RopeKernel):
    name = "row_rope"
    arguments = ("x", "cos", "sin", "interleaved", "inverse")

    def steps(self, config: Config, step: Steps) -> None:
        step.launch(
            self.program("rope:rope"),
            x=step.read(*self.heads(self.first)),
            **self.tables(step),
            out=step.write(*self.heads(self.outputs["out"])),
            sign=-1.0 if self.options["inverse"] else 1.0,
            blocks=self.blocks(self.first),
        )


class RopeQK(_RopeKernel):
    name = "row_rope_qk"
    arguments = (
        *("q", "k", "cos", "sin", "q_weight", "k_weight"),
        *("eps", "weight_offset", "whole", "inverse"),
    )

    def decline(self) -> str | None:
        _, width, pairs, *_ = self.pairing
        if "q_weight" in self.inputs and not width == 2 * pairs <= 2 * self.pairing.tile.shape[1]:
            return "it normalises only heads that turn whole, and that one tile holds"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        q, k, whole = self.inputs["q"], self.inputs["k"], bool(self.options["whole"])
        step.launch(
            self.program("rope_qk:rope_qk", weight_dtype=self.dtype_of("q_weight"), whole=whole),
            **{name: step.read(*self.heads(self.inputs[name])) for name in "qk"},
            **{name: step.read(self.inputs.get(name)) for name in ("q_weight", "k_weight")},
            **self.tables(step),
            **{name: step.write(*self.heads(out)) for name, out in self.outputs.items()},
            sign=-1.0 if self.options["inverse"] else 1.0,
            eps=float(self.options["eps"]),
            offset=float(self.options["weight_offset"]),
            q_blocks=self.blocks(q),
            blocks=self.blocks(q) + self.blocks(k),
        )


class WriteRotated(_RopeKernel):
    name = "scatter_rotated_rows"
    arguments = ("keys", "values", "k", "v", "slots", "cos", "sin")
    asserts_bounds = True

    def pools(self) -> dict[str, View | None]:
        pools = {name: self.inputs[name] for name in ("keys", "values")}
        return {name: x.in_rows(x.shape, self.pairing.vector) for name, x in pools.items()}

    def decline(self) -> str | None:
        if None in self.pools().values():
            return "it writes only to caches whose rows are contiguous and aligned"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        step.launch(
            self.program("rope_qk:write_rotated", slot_dtype=self.dtype_of("slots")),
            **self.pools(),
            **{name: step.read(*self.heads(self.inputs[name])) for name in "kv"},
            slots=step.read(self.inputs["slots"]),
            **self.tables(step),
            tiles=self.blocks(self.inputs["k"]),
        )


class RopeTableBackward(_RopeKernel):
    name = "row_rope_table_backward"
    arguments = ("grad", "x", "pairs", "interleaved")

    def steps(self, config: Config, step: Steps) -> None:
        if self.pairing.pairs > 0:
            step.launch(
                program("rope:rope_table_backward", pairing=self.pairing),
                **{n: step.read(*self.heads(x)) for n, x in self.inputs.items()},
                **{n: step.write(x, with_dimensions(x.shape, 3)) for n, x in self.outputs.items()},
                blocks=ceil_div(math.prod(self.first.shape[:-2]), self.pairing.tile.shape[0]),
            )
