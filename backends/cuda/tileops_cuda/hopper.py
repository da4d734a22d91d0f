"""What every kernel for Hopper (sm_90) shares. `pipeline.py` is the programs' side of it."""

from tileops_cuda.target import HOPPER, CudaTarget
from tileops_portable.authoring import TileKernel

WARP = 32
WARPGROUP = 128
# The barriers' shared memory, padded to the tiles' alignment.
BARRIER_BYTES = 1024
CONSUMERS = 2
# A swizzled tile is stored as panels of this many bytes of each row.
SWIZZLE_BYTES = 128


class HopperKernel(TileKernel):
    target: CudaTarget

    def decline(self) -> str | None:
        if self.target.capability != HOPPER:
            return f"it needs sm_90, and the device is {self.target.arch}"
        return super().decline()
