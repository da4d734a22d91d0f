"""Compile tile programs with nvcc."""

from collections.abc import Iterator
from typing import Any

from tilelang.contrib import nvcc

from tileops.backend import Profile
from tileops_cuda import resources
from tileops_portable.compiler import Compiler


class CudaCompiler(Compiler):
    def description(self) -> dict[str, Any]:
        return {"kind": "cuda", "arch": self.target.arch}

    def toolchain(self) -> str:
        return str(nvcc.toolchain_stamp())

    def pass_configs(self) -> dict[str, Any]:
        # A program keeps to Ampere's instructions unless it asks for others. Hopper's programs name
        # theirs and their warps' roles outright, so nothing is left for the compiler to choose.
        return {
            "tl.disable_wgmma": True,
            "tl.disable_tma_lower": True,
            "tl.disable_warp_specialized": True,
        }

    def inspect(self, traced: Any) -> Iterator[Profile]:
        passes = self.pass_configs_for(traced)
        return resources.profiles(self.compile(traced), self.target.arch, passes)
