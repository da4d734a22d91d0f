"""Say what this machine lacks for the `hip` backend, without importing TileLang."""

import os
import shutil

import torch

from tileops_portable import missing_tilelang

CHIPS = ("gfx90a", "gfx942", "gfx950")


def probe() -> str | None:
    if torch.version.hip is None:
        return f"PyTorch {torch.__version__} is built without ROCm; install a ROCm build of PyTorch"
    rocm_bin = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin")
    if not (shutil.which("hipcc") or shutil.which("hipcc", path=rocm_bin)):
        return f"hipcc is neither on PATH nor in {rocm_bin}; install ROCm, or set ROCM_PATH"
    chips = [_chip(index) for index in range(torch.cuda.device_count())]
    if not chips:
        return "no AMD GPU is visible; check the amdgpu driver and HIP_VISIBLE_DEVICES"
    if not set(chips) & set(CHIPS):
        return (
            f"the chip {', '.join(dict.fromkeys(chips))} is not supported; "
            f"use one of {', '.join(CHIPS)}"
        )
    return missing_tilelang()


def devices() -> list[str]:
    return [
        f"{torch.cuda.get_device_name(index)} ({_chip(index)})"
        for index in range(torch.cuda.device_count())
    ]


def _chip(index: int) -> str:
    """The name without its features, which follow it as in `gfx942:sramecc+:xnack-`."""
    return torch.cuda.get_device_properties(index).gcnArchName.partition(":")[0]
