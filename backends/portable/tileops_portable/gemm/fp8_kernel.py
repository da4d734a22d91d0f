"""`gemm_fp8`, as a grouped product of one group."""

import torch
from torch import Tensor

from tileops.backend import Call, Config, Launcher
from tileops_portable.gemm.grouped_kernel import GroupedGemm
from tileops_portable.target import Target


def fp8_refusal(target: Target) -> str | None:
    if target.fp8_operands() is None:
        return "it needs FP8 tensor cores, which came with sm_89; Ampere has none"
    return None


class GemmFP8(GroupedGemm):
    name = "tiled_gemm_fp8"
    arguments: tuple[str, ...] = ("a", "b", "a_scale", "b_scale", "out_dtype")
    dtypes: tuple[torch.dtype, ...] = (torch.float8_e4m3fn,)

    def decline(self, call: Call) -> str | None:
        return fp8_refusal(self.target_of(call.device)) or super().decline(call)

    def launcher(self, call: Call, config: Config) -> Launcher:
        product = self.product(call, config)

        def launch(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
            product(a, b, None, out, a_scale, b_scale)

        return launch
