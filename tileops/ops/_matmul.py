"""Matrix products."""

from typing import Any

import torch
from torch import Tensor

from tileops import functional
from tileops.ops._base import _Op


class GemmOp(_Op):
    """`tileops.functional.gemm` with its options bound."""

    def __init__(
        self,
        *,
        trans_a: bool = False,
        trans_b: bool = True,
        activation: str | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            functional.gemm,
            trans_a=trans_a,
            trans_b=trans_b,
            activation=activation,
            out_dtype=out_dtype,
        )

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
        return self._call(a=a, b=b, bias=bias)
