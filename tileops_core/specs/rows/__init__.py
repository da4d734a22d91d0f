"""Ops on rows and on elements."""

from tileops_core.spec import Spec
from tileops_core.specs.rows.activation import Activation
from tileops_core.specs.rows.activation_backward import ActivationBackward
from tileops_core.specs.rows.add_rms_norm import AddRMSNorm, AddRMSNormBackward
from tileops_core.specs.rows.arithmetic import Add, Mul, MulBackward
from tileops_core.specs.rows.cross_entropy import CrossEntropy, CrossEntropyBackward
from tileops_core.specs.rows.gated_activation import (
    GatedActivation,
    GatedActivationBackward,
    GatedActivationRebuild,
)
from tileops_core.specs.rows.gated_rms_norm import GatedRMSNorm, GatedRMSNormBackward
from tileops_core.specs.rows.layer_norm import LayerNorm, LayerNormBackward
from tileops_core.specs.rows.log_softmax import LogSoftmax, LogSoftmaxBackward
from tileops_core.specs.rows.reduce import Reduce, ReduceBackward
from tileops_core.specs.rows.rms_norm import RMSNorm, RMSNormBackward
from tileops_core.specs.rows.rope import Rope, RopeTableBackward
from tileops_core.specs.rows.rope_qk import RopeQK, WriteRotated
from tileops_core.specs.rows.sample import Sample
from tileops_core.specs.rows.softmax import Softmax, SoftmaxBackward

SPECS: tuple[Spec, ...] = (
    Activation(),
    ActivationBackward(),
    Rope(),
    RopeTableBackward(),
    RopeQK(),
    WriteRotated(),
    RMSNorm(),
    RMSNormBackward(),
    AddRMSNorm(),
    AddRMSNormBackward(),
    GatedRMSNorm(),
    GatedRMSNormBackward(),
    LayerNorm(),
    LayerNormBackward(),
    Softmax(),
    SoftmaxBackward(),
    LogSoftmax(),
    LogSoftmaxBackward(),
    Sample(),
    CrossEntropy(),
    CrossEntropyBackward(),
    Add(),
    Mul(),
    MulBackward(),
    Reduce(),
    ReduceBackward(),
    GatedActivation(),
    GatedActivationBackward(),
    GatedActivationRebuild(),
)
