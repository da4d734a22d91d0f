"""Matrix products."""

from tileops_core.spec import Spec
from tileops_core.specs.matmul.conv2d import Conv2d
from tileops_core.specs.matmul.gemm import Gemm
from tileops_core.specs.matmul.gemm_fp8 import GemmFP8
from tileops_core.specs.matmul.grouped_gemm import GroupedGemm, GroupedGemmBackward
from tileops_core.specs.matmul.linear_loss import LinearCrossEntropy, LinearCrossEntropyBackward
from tileops_core.specs.matmul.low_rank import LowRankGemm, LowRankGemmBackward
from tileops_core.specs.matmul.projections import GatedGemm, GatedMLP, JoinedGemm
from tileops_core.specs.matmul.quantize_fp8 import QuantizeFP8

SPECS: tuple[Spec, ...] = (
    Gemm(),
    JoinedGemm(),
    GatedGemm(),
    GatedMLP(),
    LowRankGemm(),
    LowRankGemmBackward(),
    LinearCrossEntropy(),
    LinearCrossEntropyBackward(),
    QuantizeFP8(),
    GemmFP8(),
    GroupedGemm(),
    GroupedGemmBackward(),
    Conv2d(),
)
