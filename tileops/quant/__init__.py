"""Weights in the compressed forms that `gemm_int4` and `gemm_sparse24` take."""

from tileops.quant._int4 import Int4Weight
from tileops.quant._sparse24 import Sparse24Weight

__all__ = ["Int4Weight", "Sparse24Weight"]
