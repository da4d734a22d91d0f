"""Every operator, by name."""

from tileops_core.spec import Spec
from tileops_core.specs.attention.attention import Attention
from tileops_core.specs.matmul.gemm import Gemm
from tileops_core.specs.rows.activation_backward import ActivationBackward
from tileops_core.specs.rows.rms_norm import RMSNorm, RMSNormBackward

SPECS: dict[str, Spec] = {
    spec.name: spec
    for spec in (Gemm(), ActivationBackward(), Attention(), RMSNorm(), RMSNormBackward())
}
