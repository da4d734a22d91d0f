"""Mixtures of experts."""

from tileops_core.spec import Spec
from tileops_core.specs.experts.moe import MoE
from tileops_core.specs.experts.mxfp4 import DequantizeMXFP4
from tileops_core.specs.experts.route import MoERoute, MoERouteBackward
from tileops_core.specs.experts.steps import MoECombine, MoEDispatch, MoEGate, MoEGateBackward

SPECS: tuple[Spec, ...] = (
    MoERoute(),
    MoERouteBackward(),
    MoE(),
    MoEDispatch(),
    MoECombine(),
    MoEGate(),
    MoEGateBackward(),
    DequantizeMXFP4(),
)
