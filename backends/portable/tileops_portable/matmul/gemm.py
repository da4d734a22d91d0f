"""`gemm`: reduce a call to two or three dimensions, and choose its tiles."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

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
    residual: bool = False
    low_rank: bool = False
    scaled: bool = False
    overlap: bool = False


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    threads: int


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


def tiling_of(config: Config) -> Tiling:
    return Tiling(*(config[name] for name in Tiling._fields))


class TiledGemm(TileKernel):
    name = "tiled_gemm"
    arguments: ClassVar[tuple[str, ...]] = (
        *("a", "b", "bias", "residual"),
        *("trans_a", "trans_b", "activation", "out_dtype"),
    )
    """As a step of another kernel it also takes a `scale` for the product, or `low` and `up`, and
    then adds `low @ up.T`."""
    splits = True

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
            residual="residual" in self.inputs,
            low_rank="low" in self.inputs,
            scaled=self.options.get("scale") is not None,
            overlap=self.target.overlaps_launches(),
        )

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.batches * ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def slicings(self, block_m: int, block_n: int) -> list[int]:
        """Into how many slices K may be cut: for a block on each SM, then twice and half that."""
        if self.variant.batched or not self.splits:
            return [1]
        tiles, blocks = self.tiles(block_m, block_n), self.target.processors
        counts = (blocks, 2 * blocks, blocks // 2)
        return list(dict.fromkeys(count_slices(tiles, self.k, count) for count in counts))

    def configs(self) -> Sequence[Config]:
        if self.m <= 16:
            tiles = [(16, 64, 128, 4, 128), (16, 32, 256, 4, 128)]
            if self.tiles(16, 32) <= self.target.processors:
                tiles.reverse()
            if 0.75 <= self.tiles(16, 16) / self.target.processors <= 3:  # All run at once.
                tiles = [(16, 16, 256, 4, 64), tiles[0]]
        elif self.m <= 32:
            tiles = [(32, 64, 128, 4, 128), (64, 64, 128, 3, 128)]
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
        tiling, tensors = tiling_of(config), self.tensors(step, config["slices"])
        multiply = program("gemm:tiled_gemm", variant=self.variant, tiling=tiling)
        step.launch(multiply, **tensors)

    def tensors(self, step: Steps, slices: int) -> dict[str, Any]:
        m, n, batched = self.m, self.n, self.variant.batched
        batch = (self.batches,) if batched else ()
        b_batch = (math.prod(self.b.shape[:-2]),) if batched else ()
        # Its own sizes: as a step of another kernel, it may be padded beyond the output's.
        a_shape = (math.prod(self.a.shape[:-1]) // self.batches, self.a.shape[-1])
        residual, low, up = map(self.inputs.get, ("residual", "low", "up"))
        if residual and residual.dtype != self.stored_dtype:
            residual = step.copy_of(residual, self.stored_dtype)
        return {
            "scale": float(self.options["scale"]) if self.variant.scaled else 1.0,
            "residual": step.read(residual, (*batch, m, n), ALIGN),
            "low": step.read(low, align=ALIGN),
            "up": step.read(up if self.variant.trans_b else up and up.mT, align=ALIGN),
            "a": step.read(self.a, (*batch, *a_shape), ALIGN),
            "b": step.read(self.b, (*b_batch, *self.b.shape[-2:]), ALIGN),
            "bias": step.read(self.inputs.get("bias")),
            "out": step.write(self.outputs["out"], (*batch, m, n), ALIGN, self.stored_dtype),
            "partials": None if batched else partial_products(step, slices, m, n),
        }


class OfProducts(TileKernel):
    """A kernel that runs `gemm`'s kernels as its steps."""

    products: ClassVar[Sequence[type[TiledGemm]]] = (TiledGemm,)
    """The first that does not decline is used, and the last takes everything."""

    def multiply(
        self,
        step: Steps,
        out: View,
        trans_b: bool = True,
        scale: float | None = None,
        **inputs: View | None,
    ) -> None:
        given = {name: view for name, view in inputs.items() if view is not None}
        options = {"trans_a": False, "trans_b": trans_b, "activation": None, "scale": scale}
        kernels = (kind(self.target, given, {"out": out}, options) for kind in self.products)
        next(kernel for kernel in kernels if not kernel.decline()).default_steps(step)
