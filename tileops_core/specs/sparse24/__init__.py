"""Products with 2:4 sparse weights."""

from tileops_core.spec import Spec
from tileops_core.specs.sparse24.gemm_sparse24 import GemmSparse24

SPECS: tuple[Spec, ...] = (GemmSparse24(),)
