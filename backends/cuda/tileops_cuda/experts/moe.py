"""`moe`, with Hopper's grouped products wherever they suit."""

from typing import Any

from tileops_cuda.hopper import HopperKernel
from tileops_cuda.matmul.grouped import HopperGroupedGemm
from tileops_portable.experts.moe import Moe
from tileops_portable.matmul.grouped import GroupedGemm


class HopperMoe(HopperKernel, Moe):
    name = "hopper_moe"

    def grouped(self, *call: Any) -> GroupedGemm:
        kernel = HopperGroupedGemm(self.target, *call)
        return super().grouped(*call) if kernel.unsuited() else kernel
