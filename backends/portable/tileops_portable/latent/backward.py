"""The backward of `sparse_mla`."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from tileops.backend import Config, Program, Steps
from tileops_portable.attention.variant import ALIGN
from tileops_portable.authoring import TileKernel, round_up
from tileops_portable.latent.attention import MAX_WIDTH, PANEL, program


class Tiling(NamedTuple):
    heads: int
    rows: int
    threads: int

    def shared_bytes(self, width: int, v_width: int) -> int:
        tiles = self.heads * (width + v_width + 2 * self.rows) + self.rows * width
        return 2 * tiles + 8 * (self.heads + self.rows) + 4 * self.threads


class SparseMLABackward(TileKernel):
    name = "gathered_mla_backward"
    arguments = ("grad", "q", "kv", "indices", "out", "lse", "grad_lse", "scale", "v_dim")
    deterministic = False
    tilings: ClassVar[Sequence[Tiling]] = (
        Tiling(64, 64, 256),
        Tiling(64, 32, 256),
        Tiling(32, 64, 256),
        Tiling(32, 32, 128),
        Tiling(32, 16, 128),
        Tiling(16, 64, 128),
        Tiling(16, 32, 128),
    )

    def prepare(self) -> None:
        _, self.heads, self.dim = self.inputs["q"].shape
        self.widths = round_up(self.dim, PANEL), round_up(self.options["v_dim"], PANEL)

    def decline(self) -> str | None:
        if self.dim > MAX_WIDTH:
            return f"it takes rows of up to {MAX_WIDTH} channels, not {self.dim}"
        if not self.configs():
            return "its tiles do not fit in the device's shared memory"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        return [
            tiling._asdict()
            for tiling in self.tilings
            if tiling.shared_bytes(*self.widths) <= self.target.shared_bytes
            and tiling.heads < 2 * max(self.heads, 16)
        ][:3]

    def program(self, **static: Any) -> Program:
        return program("backward:sparse_mla_backward", **static)

    def steps(self, config: Config, step: Steps) -> None:
        backward = self.program(
            dtype=self.dtype,
            index_dtype=self.dtype_of("indices"),
            has_grad_lse="grad_lse" in self.inputs,
            dim=self.dim,
            v_dim=self.options["v_dim"],
            tiling=Tiling(**config),
        )
        inputs = {
            name: step.read(view, align=ALIGN if name in ("grad", "q", "kv", "out") else 1)
            for name, view in self.inputs.items()
        }
        sums = step.scratch("sums", (inputs["kv"].shape[0], self.widths[0]), torch.float32)
        step.launch(
            backward, **inputs, **self.outputs, sums=sums, scale=float(self.options["scale"])
        )
