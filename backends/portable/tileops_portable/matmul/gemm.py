"""`gemm`: reduce a call to two or three dimensions, and choose its tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tileops.backend import Config, Steps, View, programs_in
from tileops_portable.authoring import TileKernel, ceil_div, dtype_name, round_up

program = programs_in("tileops_portable.matmul.programs")

ALIGN = 8
"""The rows of every matrix start and end on a multiple of this many elements."""
FEW_ROWS = 64
# A slice of K shorter than this costs more to add up than it saves.
_MIN_SLICE = 1024


class GemmVariant(NamedTuple):
    """What a GEMM program is compiled for. Sizes and strides are not among it."""

    dtype: str
    out_dtype: str
    trans_a: bool = False
    trans_b: bool = True
    batched: bool = False
    bias: bool = False
    activation: str | None = None


def count_slices(tiles: int, k: int, blocks: int) -> int:
    """Split-K: into how many slices to cut K, so that there is work for up to that many blocks."""
    return max(1, min(blocks // tiles, k // _MIN_SLICE))


def partial_products(step: Steps, slices: int, m: int, n: int) -> View:
    """Room for each slice's product. A program reads the number of slices from its shape, and
    needs no room for a single one."""
    shape = (slices, m, round_up(n, ALIGN)) if slices > 1 else (1, 0, ALIGN)
    return step.scratch("partials", shape, torch.float32)


def as_stored(matrix: View, transposed: bool) -> tuple[View, bool]:
    """A transposed view is read as its base, with the opposite flag."""
    if matrix.stride[-2] != 1 or matrix.stride[-1] == 1 or 1 in matrix.shape[-2:]:
        return matrix, bool(transposed)
    return matrix.mT, not transposed


class TiledGemm(TileKernel):
    name = "tiled_gemm"
    arguments = ("a", "b", "bias", "trans_a", "trans_b", "activation", "out_dtype")

    def prepare(self) -> None:
        self.a, trans_a = as_stored(self.inputs["a"], self.options["trans_a"])
        self.b, trans_b = as_stored(self.inputs["b"], self.options["trans_b"])
        out = self.outputs["out"]
        *batches, self.m, self.n = out.shape
        self.k = self.a.shape[-2 if trans_a else -1]
        self.batches = math.prod(batches)
        batched = len(self.b.shape) > 2 or (trans_a and self.batches > 1)
        if not batched:  # With one b, the batches of a are just more rows.
            self.m, self.batches = self.m * self.batches, 1
        self.stored_dtype = torch.float32 if out.dtype == torch.float64 else out.dtype
        self.variant = GemmVariant(
            dtype=self.dtype,
            out_dtype=dtype_name(self.stored_dtype),
            trans_a=trans_a,
            trans_b=trans_b,
            batched=batched,
            bias="bias" in self.inputs,
            activation=self.options["activation"],
        )

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.batches * ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def slicings(self, block_m: int, block_n: int) -> list[int]:
        """Into how many slices K may be cut: for a block on each SM, then twice and half that."""
        if self.variant.batched:
            return [1]
        tiles, blocks = self.tiles(block_m, block_n), self.target.processors
        counts = (blocks, 2 * blocks, blocks // 2)
        return list(dict.fromkeys(count_slices(tiles, self.k, count) for count in counts))

    def configs(self) -> Sequence[Config]:
        if self.m <= 16:
            tiles = [(16, 64, 128, 4, 128), (16, 32, 256, 4, 128)]
            if self.tiles(16, 32) <= self.target.processors:
                tiles.reverse()
        elif self.m <= FEW_ROWS:
            tiles = [(64, 64, 128, 3, 128), (64, 64, 64, 4, 128)]
        elif self.tiles(128, 128) < self.target.processors:
            tiles = [(64, 64, 128, 3, 128), (128, 128, 32, 4, 128)]
        else:
            tiles = [(128, 128, 32, 4, 128), (128, 256, 32, 4, 256)]
        return [
            {
                "block_m": m,
                "block_n": n,
                "block_k": k,
                "stages": min(stages, self.target.shared_bytes // (2 * (m + n) * k)),
                "threads": threads,
                "slices": slices,
            }
            for m, n, k, stages, threads in tiles
            for slices in self.slicings(m, n)
        ]

    def steps(self, config: Config, step: Steps) -> None:
        static = dict(config)
        tensors = self.tensors(step, static.pop("slices"))
        step.launch(program("gemm:tiled_gemm", variant=self.variant, **static), **tensors)

    def tensors(self, step: Steps, slices: int) -> dict[str, View | None]:
        m, n, k, batched = self.m, self.n, self.k, self.variant.batched
        batch = (self.batches,) if batched else ()
        b_batch = (math.prod(self.b.shape[:-2]),) if batched else ()
        return {
            "a": step.read(self.a, (*batch, *((k, m) if self.variant.trans_a else (m, k))), ALIGN),
            "b": step.read(self.b, (*b_batch, *self.b.shape[-2:]), ALIGN),
            "bias": step.read(self.inputs.get("bias")),
            "out": step.write(self.outputs["out"], (*batch, m, n), ALIGN, self.stored_dtype),
            "partials": None if batched else partial_products(step, slices, m, n),
        }
