"""Find out whether the CUDA backends can run, without importing TileLang."""

import torch

from tileops_cuda import bundles
from tileops_cuda.toolkit import missing_host_compiler, missing_nvcc
from tileops_portable.probe import missing_tilelang

OLDEST_CAPABILITY = (8, 0)


def missing_requirement() -> str | None:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA; install a CUDA build of it"
    if not torch.cuda.is_available():
        return "PyTorch sees no NVIDIA GPU; check the driver and CUDA_VISIBLE_DEVICES"
    newest = max(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    if newest < OLDEST_CAPABILITY:
        return f"it needs a GPU from sm_80 (Ampere) on, and found {', '.join(describe_devices())}"
    arch = arch_of(newest)
    if bundles.for_arch(arch) or not (missing := missing_compiler(arch)):
        return None
    return f"{missing}. Or install a bundle from `tileops build --arch {arch}`"


def missing_compiler(arch: str | None = None) -> str | None:
    return missing_tilelang() or missing_nvcc(arch) or missing_host_compiler()


def arch_of(capability: tuple[int, int]) -> str:
    return "sm_{}{}".format(*capability)


def describe_bundles() -> list[str]:
    return [bundle.describe() for bundle in bundles.installed()]


def describe_devices() -> list[str]:
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{card.name} (sm_{card.major}{card.minor})" for card in cards]
