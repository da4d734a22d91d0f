"""Every portable kernel, bound to the device and to the emulator."""

from tileops_hip import _configs
from tileops_hip._emulator.target import EMULATED
from tileops_hip._target import target_of
from tileops_portable import OPS, class_name
from tileops_portable.kernels import BoundKernels


def _for_cdna(path: str) -> str:
    name = class_name(path)
    return f"{_configs.__name__}:{name}" if name in vars(_configs) else path


CDNA_OPS = {op: [*map(_for_cdna, paths)] for op, paths in OPS.items()}

on_device = BoundKernels(target_of, CDNA_OPS)
emulated = BoundKernels(lambda device: EMULATED, CDNA_OPS)
