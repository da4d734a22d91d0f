"""Products with INT4 weights."""

from tileops_core.spec import Spec
from tileops_core.specs.int4.gemm_int4 import DequantizeInt4, GemmInt4

SPECS: tuple[Spec, ...] = (GemmInt4(), DequantizeInt4())
