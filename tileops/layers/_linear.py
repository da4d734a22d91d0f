"""Linear layers."""

from torch import Tensor, nn

from tileops.functional import gemm


class Linear(nn.Linear):
    """`torch.nn.Linear`, with its arguments and state dict, on `gemm`."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 1:
            return gemm(input[None], self.weight, self.bias)[0]
        return gemm(input, self.weight, self.bias)
