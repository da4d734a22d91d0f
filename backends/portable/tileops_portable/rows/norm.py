"""RMSNorm, with or without a residual, LayerNorm, and their backwards."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from tileops.backend import Config, Steps
from tileops_portable.authoring import (
    RowKernel,
    RowTile,
    ceil_div,
    read_rows,
    row_count,
    write_rows,
)
from tileops_portable.rows import program


class Norm(NamedTuple):
    """What a norm's forward and backward programs are compiled for."""

    dtype: str
    weight_dtype: str | None
    bias_dtype: str | None
    width: int
    tile: RowTile
    centred: bool
    residual: bool

    @property
    def chunks(self) -> int:
        return ceil_div(self.width, self.tile.shape[1])


class _NormKernel(RowKernel):
    centred = False
    residual = False
    parameters: ClassVar[Mapping[str, str]] = {}
    """The program's names for tensors, where they are not the op's."""

    def variant(self, config: Config) -> Norm:
        dtypes = self.dtype, self.dtype_of("weight"), self.dtype_of("bias")
        return Norm(*dtypes, self.first.shape[-1], RowTile.of(config), self.centred, self.residual)

    def operands(self, step: Steps) -> dict[str, Any]:
        operands: dict[str, Any] = {
            "eps": float(self.options["eps"]),
            "offset": float(self.options.get("weight_offset", 0)),
        }
        for name, view in self.inputs.items():
            vector = name in ("weight", "bias")
            operands[self.parameters.get(name, name)] = (
                step.read(view) if vector else read_rows(step, view)
            )
        for name, view in self.outputs.items():
            operands[name] = (
                step.write(view) if name in ("dweight", "dbias") else write_rows(step, view)
            )
        return operands


class RMSNorm(_NormKernel):
    name = "row_rms_norm"
    arguments: ClassVar[tuple[str, ...]] = ("x", "weight", "eps", "weight_offset")

    def configs(self) -> Sequence[Config]:
        lanes = 512 if self.centred else 1024  # A bias needs more registers than 1,024 leave.
        tiles = (RowTile.fitting(self.first, loads, lanes) for loads in (4, 2))
        return [tile._asdict() for tile in dict.fromkeys(tiles)]

    def steps(self, config: Config, step: Steps) -> None:
        norm, overlaps = self.variant(config), self.target.overlaps_launches()
        step.launch(program("norm:row_norm", norm=norm, overlaps=overlaps), **self.operands(step))


class AddRMSNorm(RMSNorm):
    name = "row_add_rms_norm"
    arguments = ("x", "residual", "weight", "eps", "weight_offset")
    residual = True


class LayerNorm(RMSNorm):
    name = "row_layer_norm"
    arguments = ("x", "weight", "bias", "eps")
    centred = True


class RMSNormBackward(_NormKernel):
    name = "row_rms_norm_backward"
    arguments: ClassVar[tuple[str, ...]] = ("grad", "x", "weight", "eps", "weight_offset")

    def configs(self) -> Sequence[Config]:
        tile, deep = (RowTile.fitting(self.first, loads, 512) for loads in (2, 4))
        if self.centred and deep.lanes == 128:  # Its four reductions favour a small block.
            return [{**deep._asdict(), "resident": 3}]
        return [{**tile._asdict(), "resident": max(768 // tile.threads, 1)}]

    def steps(self, config: Config, step: Steps) -> None:
        norm, resident, operands = self.variant(config), config["resident"], self.operands(step)
        operands.pop("bias", None)  # Its gradient needs only its dtype.
        rows, chunk = norm.tile.shape
        blocks = min(ceil_div(row_count(self.first), rows), self.target.processors * resident)
        if summed := ("weight" in self.inputs) + ("bias" in self.inputs):
            shape = (blocks * rows, summed * norm.chunks * chunk)
            operands["shares"] = step.scratch("shares", shape, torch.float32)
        backward = program("norm_backward:row_norm_backward", norm=norm, resident=resident)
        step.launch(backward, **operands, blocks=blocks)


class AddRMSNormBackward(RMSNormBackward):
    name = "row_add_rms_norm_backward"
    arguments = ("grad", "grad_total", "total", "weight", "eps", "weight_offset")
    parameters: ClassVar[Mapping[str, str]] = {"grad_total": "bypass", "total": "x"}
    residual = True


class LayerNormBackward(RMSNormBackward):
    name = "row_layer_norm_backward"
    arguments = ("grad", "x", "weight", "bias", "eps")
    centred = True
