"""Weights in compressed forms, such as those that `gemm_int4`, `gemm_sparse24` and `moe` take."""

from tileops.quant._int4 import Int4Weight
from tileops.quant._int4_experts import Int4Experts
from tileops.quant._mxfp4 import MXFP4Weight
from tileops.quant._sparse24 import Sparse24Weight

__all__ = ["Int4Experts", "Int4Weight", "MXFP4Weight", "Sparse24Weight"]
