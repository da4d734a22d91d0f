"""Matrix products."""

from tileops_core.spec import Spec
from tileops_core.specs.matmul.gemm import Gemm

SPECS: tuple[Spec, ...] = (Gemm(),)
