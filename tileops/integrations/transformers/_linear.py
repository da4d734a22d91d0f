"""`torch.nn.Linear`, on `gemm`."""

from torch import Tensor

from tileops import layers
from tileops.functional import gemm
from tileops.integrations.transformers._fallback import attempt
from tileops.integrations.transformers._style import Style


class Linear(Style, layers.Linear):
    op = "gemm"

    def fused(self, input: Tensor) -> Tensor | None:
        if input.dim() > 1:
            return attempt(self, gemm, input, self.weight, self.bias)
        out = attempt(self, gemm, input[None], self.weight, self.bias)
        return None if out is None else out[0]
