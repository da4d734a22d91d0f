"""The backward of `sparse_mla` on Hopper."""

from typing import Any

from tileops.backend import Program
from tileops_cuda.hopper import HopperKernel
from tileops_cuda.latent.attention import BLOCK, WIDTHS, program
from tileops_portable.latent.backward import SparseMLABackward, Tiling


class HopperSparseMLABackward(HopperKernel, SparseMLABackward):
    name = "hopper_sparse_mla_backward"
    tilings = (Tiling(BLOCK, BLOCK, 256),)

    def decline(self) -> str | None:
        if (self.dim, self.options["v_dim"]) != WIDTHS or 2 * self.heads <= BLOCK:
            return "it is laid out for over 32 heads, keys 576 wide and values 512 wide"
        return super().decline()

    def program(self, **static: Any) -> Program:
        return program("backward:hopper_sparse_mla_backward", **static)
