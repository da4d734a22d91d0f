"""`gated_rms_norm` and its backward."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import (
    MAX_EXTENT,
    RowKernel,
    RowTile,
    ceil_div,
    dtype_name,
    round_up,
    row_count,
    vector_of,
)
from tileops_portable.rows import program


class GatedNorm(NamedTuple):
    """What both programs are compiled for. `width` is a group's."""

    dtype: str
    weight_dtype: str
    width: int
    tile: RowTile
    gate_first: bool

    @property
    def chunks(self) -> int:
        return ceil_div(self.width, self.tile.shape[1])


class GatedRMSNorm(RowKernel):
    name = "row_gated_rms_norm"
    arguments: ClassVar[tuple[str, ...]] = (
        *("x", "gate", "weight"),
        *("eps", "activation", "gate_first", "group_size"),
    )

    def prepare(self) -> None:
        self.width = self.options["group_size"] or self.first.shape[-1]
        self.count, self.groups = row_count(self.first), self.first.shape[-1] // max(self.width, 1)

    def decline(self) -> str | None:
        if self.count * self.groups > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} groups, not {self.count * self.groups}"
        return super().decline()

    def fitting(self, loads: int, lanes: int) -> RowTile:
        return RowTile.fitting(self.first.as_strided((self.width,), (1,)), loads, lanes)

    def configs(self) -> Sequence[Config]:
        return [self.fitting(2, 1024)._asdict()]

    def variant(self, config: Config) -> GatedNorm:
        dtypes, first = (self.dtype, str(self.dtype_of("weight"))), self.options["gate_first"]
        return GatedNorm(*dtypes, self.width, RowTile.of(config), bool(first))

    def operands(self, step: Steps) -> dict[str, Any]:
        shape, align = (self.count, self.groups, self.width), vector_of(self.first, self.width)
        found: dict[str, Any] = {
            name: step.read(view, (1, *shape[1:]) if name == "weight" else shape, align)
            for name, view in self.inputs.items()
        }
        for name in self.outputs.keys() - {"dweight"}:
            found[name] = step.write(self.outputs[name], shape, align)
        silu = int(self.options["activation"] == "silu")
        return {**found, "eps": float(self.options["eps"]), "silu": silu}

    def steps(self, config: Config, step: Steps) -> None:
        norm, overlaps = self.variant(config), self.target.overlaps_launches()
        forward = program("gated_norm:gated_norm", norm=norm, overlaps=overlaps)
        step.launch(forward, **self.operands(step))


class GatedRMSNormBackward(GatedRMSNorm):
    name = "row_gated_rms_norm_backward"
    arguments = ("grad", *GatedRMSNorm.arguments)

    def configs(self) -> Sequence[Config]:
        tile = self.fitting(2, 512)
        return [{**tile._asdict(), "resident": 512 // tile.threads}]

    def steps(self, config: Config, step: Steps) -> None:
        norm, resident = self.variant(config), config["resident"]
        rows, room = norm.tile.shape[0], self.target.processors * resident // max(self.groups, 1)
        blocks, channels = min(ceil_div(self.count, rows), max(room, 1)), self.first.shape[-1]
        shares = step.scratch("shares", (blocks * rows, round_up(channels, 8)), torch.float32)
        step.launch(
            program("gated_norm:gated_norm_backward", norm=norm, resident=resident),
            **self.operands(step),
            shares=shares[:, :channels].view((blocks * rows, self.groups, self.width)),
            blocks=blocks,
        )
        add_up_shares(step, shares, self.outputs["dweight"])


def add_up_shares(step: Steps, shares: View, total: View) -> None:
    """Sum the rows of `shares`, whose width is a multiple of 8, and may exceed `total`'s size."""
    add_up = program("gated_norm:add_up_shares", dtype=dtype_name(total.dtype))
    step.launch(add_up, shares=shares, total=step.write(total, (math.prod(total.shape),)))
