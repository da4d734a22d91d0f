"""`causal_conv1d` and its backward."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from tileops.backend import Config, Steps, View, programs_in
from tileops_portable.authoring import (
    FLOAT_DTYPES,
    MAX_EXTENT,
    RowTile,
    TileKernel,
    ceil_div,
    round_up,
)
from tileops_portable.rows.gated_norm import add_up_shares

program = programs_in("tileops_portable.subquadratic.programs")

_THREADS = 128
_ALIGN = 8


class Filter(NamedTuple):
    """What a convolution's programs are compiled for."""

    dtype: str
    weight_dtype: str
    index_dtype: str | None
    width: int
    vector: int
    """The channels in a thread."""
    depth: int
    """The tokens whose loads are in flight together."""
    resident: int
    """The blocks that a processor holds, which caps their registers."""

    @property
    def tile(self) -> RowTile:
        return RowTile(_THREADS, 1, self.vector)


class CausalConv1d(TileKernel):
    name = "sliding_conv1d"
    arguments: ClassVar[tuple[str, ...]] = (
        *("x", "weight", "bias", "state", "cu_seqlens"),
        *("activation", "dilation"),
    )
    dtypes = FLOAT_DTYPES
    asserts_bounds = True
    longest_run = 64

    def prepare(self) -> None:
        self.length = self.inputs["x"].shape[1]
        self.width, self.dilation = self.inputs["weight"].shape[1], self.options["dilation"]
        self.sequences, self.reach, self.channels = [*self.outputs.values()][-1].shape
        self.overhang = self.reach if "grad" in self.inputs else 0

    def decline(self) -> str | None:
        packed = self.sequences if "cu_seqlens" in self.inputs else 1
        extent = self.length + packed * self.reach + 4 * self.longest_run * self.dilation
        if max(extent, self.channels * self.width) > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} weights, and as many tokens with their states"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        wide = self.width > 4 or self.first.dtype.itemsize > 2  # Those need more registers.
        shape = {"vector": 4 if wide else 8, "depth": 4, "resident": 4}
        return [{**shape, "run": self.longest_run, "ahead": 4}]

    def walk(self, config: Config, step: Steps) -> tuple[Filter, dict[str, Any]]:
        """What both passes take. A run is the tokens of one block, `dilation` apart."""
        dtypes = self.dtype, str(self.dtype_of("weight")), self.dtype_of("cu_seqlens")
        variant = Filter(*dtypes, self.width, *(config[name] for name in Filter._fields[4:]))
        batches, chunks = self.inputs["x"].shape[0], ceil_div(self.channels, variant.tile.shape[1])
        # Short runs read more rows twice, which pays only while processors are idle.
        run = batches * self.length * chunks // (8 * self.target.processors)
        run = min(round_up(max(run, 1), 8), config["run"])
        span = run * self.dilation
        parts = max(ceil_div(self.length + self.overhang, span), 1)
        slots = batches * parts
        if "cu_seqlens" in self.inputs:
            slots = (self.length + self.sequences * self.overhang) // span + self.sequences
        x, weight = self.rows(step, "x"), self.flat(step, "weight")
        return variant, {
            "x": x,
            "weight": weight,
            "bias": self.flat(step, "bias") or weight,
            "state": self.rows(step, "state") or x,
            "cu_seqlens": step.read(self.inputs.get("cu_seqlens")),
            "biased": int("bias" in self.inputs),
            "resumes": int("state" in self.inputs and self.reach > 0),
            "activates": int(self.options["activation"] is not None),
            **{"dilation": self.dilation, "run": run, "parts": parts, "ahead": config["ahead"]},
            "runs": slots * self.dilation,
        }

    def rows(self, step: Steps, name: str) -> View | None:
        view = self.inputs.get(name)
        return None if view is None or 0 in view.shape else step.read(view, align=_ALIGN)

    def flat(self, step: Steps, name: str) -> View | None:
        view = self.inputs.get(name)
        return view and step.read(view, (1, torch.Size(view.shape).numel()), _ALIGN)

    def steps(self, config: Config, step: Steps) -> None:
        out, last = self.outputs.values()
        if 0 in out.shape:
            step.copy(last, self.inputs.get("state"))
            return
        variant, operands = self.walk(config, step)
        written = step.write(out, align=_ALIGN)
        step.launch(
            program("causal_conv:causal_conv1d", conv=variant),
            **operands,
            out=written,
            last=step.write(last, align=_ALIGN) or written,
        )


class CausalConv1dBackward(CausalConv1d):
    name = "sliding_conv1d_backward"
    arguments = ("grad", "grad_state", *CausalConv1d.arguments)
    longest_run = 128

    def configs(self) -> Sequence[Config]:
        shape = {"vector": 4, "depth": 4, "resident": 4 if self.width <= 4 else 2}
        return [{**shape, "run": self.longest_run, "ahead": 8}]

    def steps(self, config: Config, step: Steps) -> None:
        dx, dweight, dbias, dstate = self.outputs.values()
        if 0 in dx.shape:
            step.copy(dstate, self.inputs["grad_state"])
            step.copy(dweight, None)
            step.copy(dbias, None)
            return
        variant, operands = self.walk(config, step)
        channels, runs = round_up(self.channels, _ALIGN), operands["runs"]
        weight_shares = step.scratch("weight_shares", (runs, channels * self.width), torch.float32)
        bias_shares = step.scratch("bias_shares", (runs, channels), torch.float32)
        grad, written = self.rows(step, "grad"), step.write(dx, align=_ALIGN)
        step.launch(
            program("causal_conv_backward:causal_conv1d_backward", conv=variant),
            **operands,
            **{"grad": grad, "grad_state": self.rows(step, "grad_state") or grad},
            **{"dx": written, "dstate": step.write(dstate, align=_ALIGN) or written},
            **{"weight_shares": weight_shares, "bias_shares": bias_shares},
        )
        add_up_shares(step, weight_shares, dweight)
        if "bias" in self.inputs:
            add_up_shares(step, bias_shares, dbias)
