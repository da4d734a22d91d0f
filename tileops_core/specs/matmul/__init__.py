"""Matrix products."""

from tileops_core.spec import Spec
from tileops_core.specs.matmul.conv2d import Conv2d
from tileops_core.specs.matmul.gemm import Gemm
from tileops_core.specs.matmul.gemm_fp8 import GemmFP8
from tileops_core.specs.matmul.grouped_gemm import GroupedGemm, GroupedGemmBackward
from tileops_core.specs.matmul.quantize_fp8 import QuantizeFP8

SPECS: tuple[Spec, ...] = (
    Gemm(),
    QuantizeFP8(),
    GemmFP8(),
    GroupedGemm(),
    GroupedGemmBackward(),
    Conv2d(),
)
