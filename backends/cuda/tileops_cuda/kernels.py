"""This plugin's kernels, bound to the device's target."""

from tileops_cuda import AMPERE_OPS, HOPPER_OPS
from tileops_cuda.target import ampere_target_of, target_of
from tileops_portable import OPS
from tileops_portable.kernels import BoundKernels

ampere = BoundKernels(ampere_target_of, OPS, AMPERE_OPS)
portable = BoundKernels(target_of, OPS, AMPERE_OPS)
hopper = BoundKernels(target_of, HOPPER_OPS)
