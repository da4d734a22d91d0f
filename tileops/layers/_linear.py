"""Linear layers."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tileops.functional import gemm
from tileops.layers._fixed import refuse_codes
from tileops.layers._plain import has_own_ops
from tileops.layers._sizes import check_tensor


class Linear(nn.Linear):
    """`torch.nn.Linear`, with its arguments and state dict, on `gemm`."""

    def forward(self, input: Tensor) -> Tensor:
        check_tensor("input", input)
        weight, bias = self.weight, self.bias
        if has_own_ops(weight) or has_own_ops(bias):
            return F.linear(input, weight, bias)
        if input.dim() == 1:
            return gemm(input[None], weight, bias)[0]
        return gemm(input, weight, bias)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        refuse_codes(self, state, prefix, "an FP8Linear")
        super()._load_from_state_dict(state, prefix, *rest)
