"""Reduce a `gemm_sparse24` call to the matrices that its programs see."""

import math
from typing import Any

from tileops.backend import Call, Launcher
from tileops_portable.gemm.parts import ALIGN, GemmVariant
from tileops_portable.gemm.problem import through_padded, with_partials
from tileops_portable.operands import adapted, reader
from tileops_portable.target import ceil_div, dtype_name, round_up

# A slice of K shorter than this costs more to add up than it saves.
_MIN_SLICE = 1024


class SparseProblem:
    def __init__(self, call: Call) -> None:
        self._call = call
        *rows, self.k = call.tensors["a"].shape
        self.m, self.n = math.prod(rows), call.tensors["values"].shape[0]

    def tiles(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def slices(self, block_m: int, block_n: int, blocks: int) -> int:
        """Into how many slices to cut K, so that there is work for up to that many blocks."""
        return max(1, min(blocks // self.tiles(block_m, block_n), self.k // _MIN_SLICE))

    def variant(self) -> GemmVariant:
        dtype = dtype_name(self._call.tensors["a"].dtype)
        return GemmVariant(
            dtype=dtype,
            out_dtype=dtype,
            trans_a=False,
            trans_b=True,
            batched=False,
            bias="bias" in self._call.tensors,
            activation=None,
        )

    def launcher(self, program: Launcher, slices: int, *constants: Any) -> Launcher:
        """Wrap `program(a, values, positions, bias, out, partials, *constants)`."""
        tensors, device = self._call.tensors, self._call.device
        shape, padded_shape = (self.m, self.n), (self.m, round_up(self.n, ALIGN))
        adapters = (
            reader(tensors["a"], (self.m, self.k), ALIGN),
            reader(tensors["values"], align=ALIGN),
            reader(tensors["positions"], align=ALIGN),
            reader(tensors.get("bias")),
            reader(self._call.outputs["out"], shape, ALIGN) if shape == padded_shape else None,
        )
        program = with_partials(program, len(adapters), (slices, *shape), device)
        launch = adapted(program, adapters, *constants)
        if shape == padded_shape:
            return launch
        return through_padded(launch, len(adapters) - 1, padded_shape, self.n, tensors["a"].dtype)
