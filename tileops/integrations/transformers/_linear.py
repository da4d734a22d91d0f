"""`torch.nn.Linear`, on `gemm`."""

from torch import Tensor

from tileops import layers
from tileops.functional import gemm
from tileops.integrations.transformers._fallback import attempt
from tileops.integrations.transformers._style import Style


class Linear(Style, layers.Linear):
    op = "gemm"

    def fused(self, input: Tensor) -> Tensor | None:
        weight, bias = self.member("weight"), self.member("bias")
        if input.dim() != 1:
            return attempt(self, gemm, input, weight, bias)
        out = attempt(self, gemm, input[None], weight, bias)
        return None if out is None else out[0]
